"""A tiny checkpoint for each way in which quantised weights are stored."""

from safetensors.numpy import save_file

from jaxserve.checkpoint.source import Source
from jaxserve.offline.convert import convert
from tests.checkpoint.test_published import write_mixed, write_published
from tests.helpers.quantised import write_gguf
from tests.helpers.random_models import MODELS, random_tensors, write_model
from tests.helpers.serving import DATA


def write_k_types(folder):
    """As in a Q4_K_M file, the values' matrix has more bits than the queries' and the keys'."""
    wide = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
    write_model("qwen3", folder, **wide)
    save_file(random_tensors(MODELS["qwen3"][0] | wide, "own"), folder / "model.safetensors")
    types = {"attn_v": "Q6_K", "ffn_down": "Q5_K", "output": "Q6_K", "attn_output": "Q4_1"}
    return write_gguf(folder, folder / "k.gguf", lambda n: types.get(n.split(".")[-2], "Q4_K"))


def write_hybrid(folder):
    """Its value heads lie in another order, and its gates stay floats."""
    convert(Source(str(DATA / "quantised" / "qwen3_5.gguf")), folder, "int4")
    return folder


WRITERS = {
    "k types": write_k_types,
    "hybrid": write_hybrid,
    "desc_act": lambda folder: write_published("gptq-4-desc-act", folder),
    "fp8": lambda folder: write_published("fp8-fine", folder),
    "nvfp4": lambda folder: write_published("ct-nvfp4", folder),
    "nvfp4 and fp8": write_mixed,
    "by row": lambda folder: write_published("ct-w8a8", folder),
}
