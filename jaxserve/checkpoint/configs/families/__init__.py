"""The table of families. Each is a module here, whose `read` makes a config an Architecture.

Absent keys take the defaults that transformers gives the same family.
"""

import importlib

from jaxserve.checkpoint.configs.fields import Config
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.errors import StartError

# Each family's module, named for its `model_type`, and the names that `architectures` may hold.
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM Qwen3Model Qwen3ForSequenceClassification",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration Qwen3_5ForCausalLM Qwen3_5Model",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration Qwen3_5MoeForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration Gemma3ForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration Gemma4ForCausalLM",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration Gemma4UnifiedForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "mistral": "MistralForCausalLM MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "phi3": "Phi3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "granite": "GraniteForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "bert": "BertModel BertForSequenceClassification RobertaModel RobertaForSequenceClassification "
    "XLMRobertaModel XLMRobertaForSequenceClassification",
}


def read_architecture(config: Config) -> Architecture:
    names = config.get("architectures") or [config.get("model_type")]
    if names == [None]:
        raise StartError("config.json has neither architectures nor model_type")
    name = str(names[0] if isinstance(names, list) else names)
    for family, classes in FAMILIES.items():
        if name in (family, f"{family}_text", *classes.split()):
            return importlib.import_module(f"{__name__}.{family}").read(config)
    supported = ", ".join(" ".join(FAMILIES.values()).split())
    raise StartError(f"architecture {name} is not supported; use one of {supported}")
