"""The table of families. Each is a module here, whose `read` makes a config an Architecture.

Absent keys take the defaults that transformers gives the same family.
"""

import importlib
import re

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
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "gemma3": "Gemma3ForConditionalGeneration Gemma3ForCausalLM Gemma3TextModel",
    "gemma4": "Gemma4ForConditionalGeneration Gemma4ForCausalLM",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration Gemma4UnifiedForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "mistral": "MistralForCausalLM MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "phi3": "Phi3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "idefics3": "Idefics3ForConditionalGeneration SmolVLMForConditionalGeneration smolvlm",
    "deepseek_v3": "DeepseekV3ForCausalLM KimiK25ForConditionalGeneration kimi_k2 kimi_k25",
    "glm4_moe": "Glm4MoeForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
    "lfm2": "Lfm2ForCausalLM",
    "lfm2_moe": "Lfm2MoeForCausalLM",
    "mpnet": "MPNetModel MPNetForMaskedLM",
    "modernbert": "ModernBertModel ModernBertForMaskedLM ModernBertForSequenceClassification",
    "bert": "BertModel BertForSequenceClassification RobertaModel RobertaForSequenceClassification "
    "XLMRobertaModel XLMRobertaForSequenceClassification",
}
# What some other architectures need, by a pattern of their names.
_LACKING = {
    "qwen4": "Qwen4's four residual streams, sparse attention and n-gram embeddings",
    "nemotronh|granitemoehybrid|mamba|falconh1|bamba": "Mamba's layers",
    "deepseekv4": "DeepSeek-V4's compressed KV, hyper-connections and hash routing",
    "deepseekv32|glmmoedsa": "the indexer of DeepSeek's sparse attention",
}


def read_architecture(config: Config) -> Architecture:
    return importlib.import_module(f"{__name__}.{family_of(config)}").read(config)


def family_of(config: Config) -> str:
    names = config.get("architectures") or [config.get("model_type")]
    if names == [None]:
        raise StartError("config.json has neither architectures nor model_type")
    name = str(names[0] if isinstance(names, list) else names)
    for family, classes in FAMILIES.items():
        if name in (family, f"{family}_text", *classes.split()):
            return family
    for pattern, parts in _LACKING.items():
        if re.search(pattern, name.lower().replace("_", "")):
            raise StartError(f"architecture {name} is not supported; jaxserve lacks {parts}")
    raise StartError(
        f"architecture {name} is not supported; the families are {', '.join(FAMILIES)}"
    )
