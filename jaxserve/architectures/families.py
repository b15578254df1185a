"""The table of families, which chooses the reader of a config.json."""

from jaxserve.architectures import llama, qwen2, qwen3, qwen3_5
from jaxserve.architectures.fields import Config
from jaxserve.architectures.records import Architecture
from jaxserve.errors import StartError

# By `model_type`: the reader, and the names that `architectures` may hold.
FAMILIES = {
    "llama": (llama.read, ["LlamaForCausalLM"]),
    "qwen2": (qwen2.read, ["Qwen2ForCausalLM"]),
    "qwen3": (qwen3.read, ["Qwen3ForCausalLM"]),
    "qwen3_5": (
        qwen3_5.read,
        ["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM", "Qwen3_5Model"],
    ),
}


def read_architecture(config: Config) -> Architecture:
    """Absent keys take the defaults that transformers gives the same family."""
    names = config.get("architectures") or [config.get("model_type")]
    name = str(names[0] if isinstance(names, list) else names)
    for model_type, (read, classes) in FAMILIES.items():
        if name in (model_type, *classes):
            return read(config)
    known = ", ".join(each for _, classes in FAMILIES.values() for each in classes)
    raise StartError(f"architecture {name} is not supported; use one of {known}")
