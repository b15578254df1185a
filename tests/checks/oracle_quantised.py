"""Have each format's own library write the fixtures in data/quantised.

    pip install ".[oracle]" compressed-tensors accelerate
    pip install --no-deps auto-gptq autoawq nvidia-modelopt
    python -m tests.checks.oracle_quantised [NAME ...]

A safetensors file holds the quantised modules of one layer of the random Qwen3, and in its metadata
the config and a hash of what the library decodes each to.
"""

import functools
import hashlib
import importlib.util
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4 import base as fp4_compressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.quant_scheme import MXFP4A16, NVFP4A16
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.helpers.random_models import MODELS, random_tensors

FOLDER = Path(__file__).parents[1] / "data" / "quantised"
GROUP = 32


def from_file(package, path):
    """The packages' own imports want a GPU and an older transformers."""
    (folder,) = importlib.util.find_spec(package).submodule_search_locations
    return runpy.run_path(f"{folder}/{path}")


def fine_fp8(weight):
    config = FineGrainedFP8Config(weight_block_size=(32, 32))
    quantiser = mock.Mock(quantization_config=config)
    parts = Fp8Quantize(quantiser).convert({"m.weight": [weight]})
    parts = {name.removeprefix("m."): tensor for name, tensor in parts.items()}
    values = Fp8Dequantize(quantiser)._dequantize_one(*parts.values(), output_dtype=torch.float32)
    return parts, values, config.to_dict()


def compressed(layout, **arguments):
    def make(weight):
        args = QuantizationArgs(**arguments)
        scheme = QuantizationScheme(targets=["Linear"], weights=args, format=layout)
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        groups = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        low, high = groups.amin((1, 3)), groups.amax((1, 3))
        if args.strategy == "tensor":
            low, high = low.min(), high.max()
        scale, zero = calculate_qparams(low, high, args)
        compressor = BaseCompressor.get_value_from_registry(layout)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        parts = compressor.compress(state, scheme)
        exact = parts | {"weight_scale": scale.float()}  # it decodes in the dtype of the scales
        config = QuantizationConfig(
            config_groups={"group_0": scheme}, format=layout, quantization_status="compressed"
        )
        return parts, compressor.decompress(exact, scheme)["weight"], config.model_dump(mode="json")

    return make


def four_bit_floats(layout, preset):
    def make(weight):
        scheme = QuantizationScheme(targets=["Linear"], **preset, format=layout)
        groups = weight.unflatten(1, (-1, scheme.weights.group_size))
        state = {"weight": weight}
        if preset is NVFP4A16:
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        limits = groups.amin(2), groups.amax(2), scheme.weights, state.get("weight_global_scale")
        compressor = BaseCompressor.get_value_from_registry(layout)
        parts = compressor.compress(state | {"weight_scale": calculate_qparams(*limits)[0]}, scheme)
        unrounded = functools.partial(fp4_compressor.unpack_fp4_from_uint8, dtype=torch.float32)
        with mock.patch.object(fp4_compressor, "unpack_fp4_from_uint8", unrounded):
            values = compressor.decompress(parts, scheme)["weight"]
        config = QuantizationConfig(
            config_groups={"group_0": scheme}, format=layout, quantization_status="compressed"
        )
        return parts, values, config.model_dump(mode="json")

    return make


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, steps, scale = NVFP4QTensor.quantize(weight, 16)
    parts = {"weight": packed._quantized_data, "weight_scale": steps, "weight_scale_2": scale}
    factors = {"scale": steps, "double_scale": scale, "block_sizes": {-1: 16}}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    values = packed.dequantize(torch.float32, **factors)
    return parts | {"input_scale": torch.tensor(0.5)}, values, config


def min_max(weight, groups, bits):
    """-> scales and zeros, [out, groups]. Zeros stay above 0, where decoders disagree."""
    parts = [weight[:, groups == index].float() for index in range(groups.max() + 1)]
    low, high = (
        torch.stack([reduce(part, 1) for part in parts], 1) for reduce in (torch.amin, torch.amax)
    )
    scales = ((high - low) / (2**bits - 2)).half()
    return scales, (0.5 - low / scales).round().clamp(1, 2**bits - 1)


def linear_of(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.float()
    return layer


def on_grid(weight, scales, zeros, groups, bits):
    steps = ((weight.float() / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return (steps - zeros[:, groups]) * scales[:, groups]


def awq(weight):
    utils = from_file("awq", "utils/packing_utils.py")
    stubs = {
        name: mock.Mock()
        for name in (
            "awq",
            "awq.utils",
            "awq.utils.module",
            "awq.utils.utils",
            "awq.utils.packing_utils",
        )
    }
    (folder,) = importlib.util.find_spec("awq").submodule_search_locations
    with mock.patch.dict(sys.modules, stubs):
        stubs["awq.utils.module"].try_import.return_value = None, ""
        stubs["awq.utils.utils"].get_best_device.return_value = "cpu"
        gemm = runpy.run_path(f"{folder}/modules/linear/gemm.py")["WQLinear_GEMM"]
    groups = torch.arange(weight.shape[1]) // GROUP
    scales, zeros = min_max(weight, groups, 4)
    source = linear_of(on_grid(weight, scales, zeros, groups, 4))
    layer = gemm.from_linear(
        source, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    values = utils["dequantize_gemm"](layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": GROUP,
        "zero_point": True,
        "version": "gemm",
    }
    return layer.state_dict(), values.T, config


def gptq(bits, group=GROUP, desc_act=False, is_v2=False):
    def make(weight):
        width, depth = weight.shape
        groups = torch.arange(depth) // (depth if group < 0 else group)
        groups = groups[torch.randperm(depth)] if desc_act else groups
        scales, zeros = min_max(weight, groups, bits)
        kind = from_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
        layer = kind(bits, group, depth, width, False)
        layer.pack(
            linear_of(on_grid(weight, scales, zeros, groups, bits)), scales, zeros, groups.int()
        )
        parts = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        layer.scales = layer.scales.float()
        if is_v2:  # as GPTQModel converts it
            parts["qzeros"] += 0x11111111 if bits == 4 else 0x01010101
        config = {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": group,
            "desc_act": desc_act,
            "sym": False,
        }
        config["checkpoint_format"] = "gptq_v2" if is_v2 else "gptq"
        return parts, layer(torch.eye(depth)).T, config

    return make


FP8, INT8, INT4 = {"num_bits": 8, "type": "float"}, {"num_bits": 8}, {"num_bits": 4}
FORMATS = {
    "fp8-fine": fine_fp8,
    "ct-fp8-channel": compressed("float-quantized", **FP8, strategy="channel"),
    "ct-fp8-tensor": compressed("float-quantized", **FP8, strategy="tensor"),
    "ct-fp8-block": compressed(
        "float-quantized", **FP8, strategy="block", block_structure=[16, 32]
    ),
    "ct-w8a8": compressed("int-quantized", **INT8, strategy="channel"),
    "ct-w8a16": compressed("pack-quantized", **INT8, group_size=GROUP),
    "ct-w4a16": compressed("pack-quantized", **INT4, group_size=16),
    "ct-w4a16-asymmetric": compressed("pack-quantized", **INT4, group_size=GROUP, symmetric=False),
    "ct-nvfp4": four_bit_floats("nvfp4-pack-quantized", NVFP4A16),
    "ct-mxfp4": four_bit_floats("mxfp4-pack-quantized", MXFP4A16),
    "modelopt-nvfp4": modelopt_nvfp4,
    "awq": awq,
    "gptq-4": gptq(4, 64),  # which leaves a short last group
    "gptq-4-desc-act": gptq(4, desc_act=True),
    "gptq-4-v2": gptq(4, is_v2=True),
    "gptq-8": gptq(8, -1),
}


def write_modules(name, make):
    tensors, hashes = {}, {}
    for key, array in random_tensors(*MODELS["qwen3"]).items():
        if key.startswith("model.layers.0.") and array.ndim == 2:
            parts, values, config = make(torch.tensor(array.astype(np.float32)).bfloat16())
            assert values.dtype == torch.float32
            module = key.removesuffix(".weight")
            tensors |= {f"{module}.{part}": x.contiguous() for part, x in parts.items()}
            hashes[key] = hashlib.sha256((values + 0).contiguous().numpy()).hexdigest()[:16]
    metadata = {"fixture": json.dumps({"quantization_config": config, "sha256": hashes})}
    save_file(tensors, FOLDER / f"{name}.safetensors", metadata)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    for name in sys.argv[1:] or FORMATS:
        write_modules(name, FORMATS[name])
