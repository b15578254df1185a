"""FP8, FP4, compressed-tensors, AWQ and GPTQ, on what their own libraries wrote and decoded."""

import hashlib
import json
import re

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.quantisation import repacking
from jaxserve.checkpoint.source import Source
from jaxserve.checkpoint.tensors import SafetensorsFolder
from jaxserve.config import EngineConfig
from jaxserve.core.loading.placement import Placement
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.decoder_map import decoder_weights
from jaxserve.offline.convert import convert
from jaxserve.ops.quantised_matrix import KernelMatrix, QuantisedPanels
from pallas_kernels.matmul.quantised import Quantised
from tests.helpers.quantised import read_values, values_of
from tests.helpers.random_models import write_model
from tests.helpers.serving import DATA

FIXTURES = DATA / "quantised"
FORMATS = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))
DOWN = "model.layers.0.mlp.down_proj"
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
AUTO_ROUND = {"quant_method": "auto-round", "data_type": "int"}


def fixture_of(name):
    with safe_open(FIXTURES / f"{name}.safetensors", "numpy") as file:
        return json.loads(file.metadata()["fixture"])


def write_published(name, folder, change=lambda tensors: None, **settings):
    """The random Qwen3, with its first layer quantised and its second left alone."""
    fixture, stored = fixture_of(name), SafetensorsFolder(FIXTURES, f"{name}.safetensors")
    write_model("qwen3", folder, quantization_config=fixture["quantization_config"] | settings)
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: array for key, array in tensors.items() if key not in fixture["sha256"]}
    tensors |= {key: stored.read_raw(key) for key in stored.names()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_every_bit_is_the_librarys(tmp_path, monkeypatch, name):
    monkeypatch.setattr(
        repacking, "VALUES_AT_ONCE", 24 * 64
    )  # several runs of rows, the last short
    tensors = open_tensors(write_published(name, tmp_path))
    for key, wanted in fixture_of(name)["sha256"].items():
        matrix = tensors.read(key, tensors.shape(key))
        assert hashlib.sha256(values_of(matrix) + 0).hexdigest()[:16] == wanted, key
        assert isinstance(matrix.matrix if "desc-act" in name else matrix, Quantised)


@pytest.mark.parametrize(("depth", "group"), [(48, 16), (64, 8), (96, 48), (160, 64)])
@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_groups_of_any_size_keep_their_values(kind, depth, group):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, (3, depth), np.uint8)
    scale = rng.normal(size=(3, -(-depth // group))).astype(np.float32)
    steps = codes.view(repacking.E4M3).astype("f4") if kind == "fp8" else codes - np.float32(8)
    got = values_of(repacking.pack_groups(kind, codes, group, scale))
    np.testing.assert_array_equal(got, steps * scale.repeat(group, axis=1)[:, :depth])


def test_keys_that_change_nothing_are_accepted(tmp_path):
    dense = {"sparsity_config": {"format": "dense", "global_sparsity": 0.1}}
    for name, settings in (("awq", {"zero_point": False}), ("ct-w4a16", dense)):
        wanted = read_values(write_published(name, tmp_path / name))
        folder = write_published(name, tmp_path / name, **settings)
        config = json.loads((folder / "config.json").read_bytes())
        config["compression_config"] = config.pop("quantization_config")
        (folder / "config.json").write_text(json.dumps(config))
        np.testing.assert_equal(read_values(folder), wanted)


def with_zeros(word, **settings):
    """Arguments for `write_published`, with that word in every `qzeros`."""

    def change(tensors):
        for name in (name for name in tensors if name.endswith("qzeros")):
            tensors[name] = np.full(tensors[name].shape, word, np.uint32).view(np.int32)

    return {"change": change, **settings}


@pytest.mark.parametrize(
    ("name", "right", "stored"),
    [
        ("gptq-4", 0x77777777, 0x88888888),
        ("gptq-4-desc-act", 0x77777777, 0),
        ("gptq-4-v2", 0x88888888, 0x77777777),
        ("gptq-8", 0x7F7F7F7F, 0x80808080),
    ],
)
def test_symmetric_gptq_has_the_middle_zero_whatever_is_stored(tmp_path, name, right, stored):
    def down(word, **settings):
        folder = write_published(name, tmp_path, **with_zeros(word, **settings))
        tensors = open_tensors(folder)
        return values_of(tensors.read(f"{DOWN}.weight", (64, 96)))

    centred, shifted = down(right, sym=False), down(stored, sym=False)
    assert not np.array_equal(centred, shifted)
    for settings, wanted in [
        ({"sym": True}, centred),
        ({"sym": True, "dynamic": {"lm_head": {}, "-:.*attn.*": {}, ".*down": {}}}, centred),
        ({"sym": False, "dynamic": {r"+:.*\.down_proj": {"sym": True}}}, centred),
        ({"sym": True, "dynamic": {".*down": {"sym": False}, ".*": {"sym": True}}}, shifted),
        ({"sym": True, "dynamic": {".*up_proj": {"sym": False}}}, centred),
        (AUTO_ROUND | {"sym": False, "extra_config": {DOWN: {"sym": True}}}, centred),
    ]:
        np.testing.assert_array_equal(down(stored, **settings), wanted, str(settings))


def test_format_2_opens_whole_and_its_symmetric_zeros_are_put_right():
    """Release 0.1.0 wrote it with `--quantization int4`, from GPTQ whose stored zeros were 8."""
    values = read_values(DATA / "format-2")
    assert len(values) == 3
    ramp = np.tile(np.arange(16.0), (8, 2))
    np.testing.assert_array_equal(values[f"{DOWN}.weight"], (ramp - 8) / 2)
    up = values[f"{DOWN}.weight".replace("down", "up")]
    np.testing.assert_array_equal(up, ramp - np.arange(8)[:, None])
    np.testing.assert_array_equal(values["model.norm.weight"], range(4))


def described_by(folder, file_name, settings):
    """Its quantisation is then in that file alone."""
    config = json.loads((folder / "config.json").read_bytes())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / file_name).write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("name", "packing"),
    [("gptq-4", "auto_round:auto_gptq"), ("gptq-4-v2", "auto_round"), ("awq", "auto_round:awq")],
)
def test_auto_round_has_the_tensors_of_other_formats(tmp_path, name, packing):
    wanted = read_values(write_published(name, tmp_path))
    settings = AUTO_ROUND | {"bits": 4, "sym": False, "packing_format": packing}
    same_group = {"group_size": fixture_of(name)["quantization_config"]["group_size"]}
    settings["extra_config"] = {
        r"layers\.1.*": {"bits": 16, "data_type": "fp"},
        r"layers\.0.*": same_group,
    }
    np.testing.assert_equal(
        read_values(described_by(tmp_path, "quantization_config.json", settings)), wanted
    )


@pytest.mark.parametrize(
    ("name", "algorithm", "reshape"),
    [
        ("ct-fp8-tensor", "FP8", lambda x: x.reshape(())),
        ("ct-fp8-channel", "FP8_PER_CHANNEL_PER_TOKEN", np.ravel),
        ("ct-fp8-tensor", "FP8_PB_WO", lambda x: x.reshape(1, 1, 1, 1)),
    ],
)
def test_modelopt_fp8_is_described_in_a_file_of_its_own(tmp_path, name, algorithm, reshape):
    def as_modelopt(tensors):
        tensors |= {k: reshape(x) for k, x in tensors.items() if k.endswith("weight_scale")}
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = np.array(3, np.float32)

    wanted = read_values(write_published(name, tmp_path))
    settings = {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}
    described_by(write_published(name, tmp_path, as_modelopt), "hf_quant_config.json", settings)
    assert read_checkpoint(Source(str(tmp_path))).arch.quantisation.kind == "fp8"
    wanted["model.layers.0.self_attn.k_scale"] = [3]
    np.testing.assert_equal(read_values(tmp_path), wanted)


def write_mixed(folder):
    """As in NVIDIA's files, the MLP is NVFP4 and attention is FP8."""
    eight_bits = SafetensorsFolder(FIXTURES, "ct-fp8-tensor.safetensors")

    def attention_in_fp8(tensors):
        for name in [name for name in tensors if re.search(r"0\.self_attn\.._proj", name)]:
            del tensors[name]
        tensors |= {
            name: eight_bits.read_raw(name) for name in eight_bits.names() if "attn" in name
        }

    layers = {DOWN: {"quant_algo": "W4A16_NVFP4"}, "self_attn.q_proj": {"quant_algo": "FP8"}}
    return write_published(
        "modelopt-nvfp4", folder, attention_in_fp8, **MIXED, quantized_layers=layers
    )


def test_nvfp4_beside_fp8_keeps_the_values_of_each_when_it_is_converted(tmp_path):
    four, eight = (
        read_values(write_published(name, tmp_path / name))
        for name in ("modelopt-nvfp4", "ct-fp8-tensor")
    )
    convert(Source(str(write_mixed(tmp_path / "mixed"))), tmp_path / "converted")
    wanted = {name: (eight if "attn" in name else four)[name] for name in four}
    for name in ("mixed", "converted"):
        np.testing.assert_equal(read_values(tmp_path / name), wanted)


def test_a_side_file_of_another_format_is_refused_without_the_weights(tmp_path):
    (write_published("awq", tmp_path) / "model.safetensors").unlink()
    described_by(tmp_path, "hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}})
    with pytest.raises(StartError, match="quant_algo = W4A8_AWQ"):
        read_checkpoint(Source(str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "stored", "wanted"),
    [
        ("ct-fp8-channel", {"k_scale": [2], "v_scale": [3], "k_zero_point": [0]}, (2, 3)),
        ("ct-w4a16", {"k_scale": [[[1]], [[2]]], "v_scale": [0], "q_scale": [5]}, (2, 1)),
        ("fp8-fine", {"kv_scale": 4}, (4, 4)),
        ("fp8-fine", {"k_proj.output_scale": 2, "v_proj.output_scale": 3}, (2, 3)),
    ],
)
def test_kv_scales_are_found_under_each_spelling(tmp_path, name, stored, wanted):
    layer = "model.layers.0.self_attn."
    scales = {layer + part: np.array(x, np.float32) for part, x in stored.items()}
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    plain = read_values(write_published(name, tmp_path))
    write_published(name, tmp_path, lambda tensors: tensors.update(scales), kv_cache_scheme=scheme)
    plain |= {f"{layer}{part}_scale": [x] for part, x in zip("kv", wanted, strict=True)}
    np.testing.assert_equal(read_values(tmp_path), plain)


@pytest.mark.parametrize(
    ("name", "flag", "is_rounded"),
    [
        ("fp8-fine", "fp8", False),
        ("ct-fp8-channel", "fp8", False),
        ("awq", "int4", False),
        ("fp8-fine", "int4", True),
    ],
)
def test_a_flag_that_names_the_checkpoints_format_rounds_nothing(tmp_path, name, flag, is_rounded):
    source = Source(str(write_published(name, tmp_path / "source")))
    arch, placement = read_checkpoint(source).arch, Placement(EngineConfig(quantization=flag))
    tensors = placement.tensors(source)
    shapes = placement.params(decoder_weights(arch, tensors), tensors, arch).shapes
    assert isinstance(shapes["head"], KernelMatrix | QuantisedPanels) == is_rounded
    convert(source, tmp_path / "out", flag)
    kinds = json.loads((tmp_path / "out" / "jaxserve.json").read_bytes())["quantised"]
    assert ("lm_head.weight" in kinds) == is_rounded


def weights_of(**arguments):
    return {"config_groups": {"g": {"weights": {"num_bits": 4, "strategy": "group"} | arguments}}}


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method = bitsandbytes"),
        ("awq", {"version": "gemv"}, "version = gemv"),
        ("gptq-4", {"bits": 3}, "bits = 3"),
        ("gptq-4", {"dynamic": {"+:.*down": {"bits": 2}}}, "bits = 2"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "marlin"),
        ("fp8-fine", {"fmt": "e5m2"}, "fmt = e5m2"),
        ("fp8-fine", {"weight_block_size": [128]}, "weight_block_size"),
        ("ct-w4a16", {"format": "mxfp8-quantized"}, "mxfp8"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": 1}}}, "transform_config"),
        ("gptq-4", {"dynamic": {"+:(": {"sym": False}}}, "bad pattern"),
        ("gptq-4", AUTO_ROUND | {"data_type": "mx_fp"}, "data_type = mx_fp"),
        ("gptq-4", AUTO_ROUND | {"extra_config": {DOWN: {"bits": 2}}}, "bits = 2"),
        ("gptq-4", AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ("gptq-4", AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("fp8-fine", MIXED | {"quantized_layers": {DOWN: {"quant_algo": "INT4"}}}, "algo = INT4"),
        ("fp8-fine", {"quant_method": None, "quant_algo": "NVFP4_AWQ"}, "quant_algo = NVFP4_AWQ"),
        ("ct-w4a16", weights_of(type="float"), "num_bits = 4"),
        ("ct-w4a16", weights_of(strategy="tensor_group"), "tensor_group"),
    ],
)
def test_what_changes_the_maths_is_refused_from_the_config_alone(tmp_path, name, settings, cause):
    (write_published(name, tmp_path, **settings) / "model.safetensors").unlink()
    with pytest.raises(StartError, match=cause):
        read_checkpoint(Source(str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("awq", "qzeros", None, "qzeros is missing"),
        ("awq", "qweight", lambda x: x[:, :4].copy(), "qweight has shape"),
        ("gptq-4", "qzeros", lambda x: x[:, :3].copy(), "down_proj"),
        ("gptq-4", "g_idx", np.zeros_like, "g_idx does not make groups"),
        ("fp8-fine", "weight_scale_inv", None, "weight is F8_E4M3"),
        ("fp8-fine", "weight_scale_inv", lambda x: x.astype(np.int32), "is int32"),
        ("ct-w8a8", "weight_scale", lambda x: x[:5].copy(), "weight_scale has shape"),
        ("ct-nvfp4", "weight_global_scale", None, "weight_scale has shape"),
        ("modelopt-nvfp4", "weight_scale", lambda x: -x, "holds a NaN or a negative number"),
        (
            "modelopt-nvfp4",
            "weight_scale_2",
            lambda _: np.ones(3, "f4"),
            "weight_scale_2 has shape",
        ),
        ("ct-w8a8", "weight_global_scale", lambda _: np.ones(1, "f4"), "weight_global_scale"),
    ],
)
def test_a_damaged_module_is_named(tmp_path, name, part, change, cause):
    def damage(tensors):
        array = tensors.pop(f"{DOWN}.{part}", None)
        tensors |= {f"{DOWN}.{part}": change(array)} if change else {}

    with pytest.raises(StartError, match=cause):
        read_values(write_published(name, tmp_path, damage))
