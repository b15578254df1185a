"""FP8, compressed-tensors, AWQ and GPTQ, on what each format's own library wrote and decoded."""

import hashlib
import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from jaxserve.errors import StartError
from jaxserve.weights import packing
from jaxserve.weights.checkpoint import read_checkpoint
from jaxserve.weights.opening import open_tensors
from jaxserve.weights.source import Source
from jaxserve.weights.tensors import SafetensorsFolder
from pallas_kernels.matmul.quantised import Quantised
from tests.helpers.quantised import read_values, values_of
from tests.helpers.random_models import write_model
from tests.helpers.serving import DATA

FIXTURES = DATA / "quantised"
FORMATS = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))
DOWN = "model.layers.0.mlp.down_proj"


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
    monkeypatch.setattr(packing, "VALUES_AT_ONCE", 24 * 64)  # several runs of rows, the last short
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
    steps = codes.view(packing.E4M3).astype("f4") if kind == "fp8" else codes - np.float32(8)
    got = values_of(packing.pack_groups(kind, codes, group, scale))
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
        ("fp8-fine", {"scale_fmt": "ue8m0"}, "ue8m0"),
        ("fp8-fine", {"weight_block_size": [128]}, "weight_block_size"),
        ("ct-w4a16", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": 1}}}, "transform_config"),
        ("ct-w4a16", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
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
        ("ct-w8a8", "weight_global_scale", lambda _: np.ones(1, "f4"), "weight_global_scale"),
    ],
)
def test_a_damaged_module_is_named(tmp_path, name, part, change, cause):
    def damage(tensors):
        array = tensors.pop(f"{DOWN}.{part}", None)
        tensors |= {f"{DOWN}.{part}": change(array)} if change else {}

    with pytest.raises(StartError, match=cause):
        read_values(write_published(name, tmp_path, damage))
