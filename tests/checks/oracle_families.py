"""Regenerate data/families with transformers.

    pip install ".[oracle]" accelerate
    python -m tests.checks.oracle_families [NAME ...]

transformers saves a model of each family, which gives its config and its tensors' names and shapes.
It then loads seeded values under those names, continues each prompt greedily in float32, and scores
every token. It keeps no cache, so each logprob is that of one plain pass.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

from tests.helpers.families import FOLDER, NUM_OUTPUT, PROMPTS, write_checkpoint

SLIDING, FULL = "sliding_attention", "full_attention"
BASE = {
    "vocab_size": 576,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 540,
    "eos_token_id": 542,
}
HEADS, WINDOW = {"head_dim": 16}, {"sliding_window": 24}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
QWEN3_5 = (
    HEADS
    | MOE
    | {
        "layer_types": ["linear_attention", FULL],
        "shared_expert_intermediate_size": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        },
    }
)
GEMMA3 = HEADS | WINDOW | {"layer_types": [SLIDING, FULL], "query_pre_attn_scalar": 40}
GEMMA4 = HEADS | WINDOW | {"vocab_size": 550, "layer_types": [SLIDING, FULL], "global_head_dim": 32}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GPT_OSS = (
    HEADS
    | WINDOW
    | {
        "intermediate_size": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "rope_parameters": YARN | {"rope_theta": 1.5e5, "truncate": False},
    }
)
MINISTRAL3 = HEADS | {
    "rope_parameters": YARN
    | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 12.0],
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
SIGLIP, PIXTRAL = TOWER | {"image_size": 28, "patch_size": 14}, TOWER | {"model_type": "pixtral"}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
QWEN_TOWER |= {"out_hidden_size": 32, "patch_size": 4, "num_position_embeddings": 16}
QWEN3_VL = HEADS | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
}
DEEP_TOWER = QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 2]}
DELTA = {key: value for key, value in QWEN3_5.items() if key != "rope_parameters"}
ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
}
CONVOLVED = {"layer_types": ["conv", FULL], "block_multiple_of": 32}

# name -> the class, its text config, and for a multimodal one the rest of its config.
CASES = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", HEADS | MOE | {"norm_topk_prob": True}),
    "qwen3_moe-mixed": ("Qwen3MoeForCausalLM", HEADS | MOE | {"mlp_only_layers": [0]}),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", QWEN3_5, {"vision_config": QWEN_TOWER}),
    "gemma3": (
        "Gemma3ForCausalLM",
        HEADS
        | WINDOW
        | {
            "vocab_size": 550,  # to which llama.cpp cuts a Gemma's table
            "num_hidden_layers": 6,
            "intermediate_size": 32,
            "query_pre_attn_scalar": 16,
            "final_logit_softcapping": 8.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma3-multimodal": (
        "Gemma3ForConditionalGeneration",
        GEMMA3,
        {"vision_config": SIGLIP, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "intermediate_size": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 550,
            "final_logit_softcapping": 8.0,
        },
    ),
    "gemma4-experts": (
        "Gemma4ForConditionalGeneration",
        GEMMA4
        | K_IS_V
        | {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        {},
    ),
    "gemma4_unified": ("Gemma4UnifiedForCausalLM", GEMMA4 | K_IS_V),
    "gpt_oss": ("GptOssForCausalLM", GPT_OSS),
    "gpt_oss-mxfp4": ("GptOssForCausalLM", GPT_OSS),
    "mistral": ("MistralForCausalLM", HEADS | WINDOW),
    "ministral3": ("Ministral3ForCausalLM", MINISTRAL3),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        MINISTRAL3 | {"model_type": "ministral3"},
        {"vision_config": PIXTRAL},
    ),
    "phi3": (
        "Phi3ForCausalLM",
        {
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "original_max_position_embeddings": 40,
            "rope_parameters": LONG_ROPE,
        },
    ),
    "smollm3": ("SmolLM3ForCausalLM", {"num_attention_heads": 2, "no_rope_layer_interval": 2}),
    "granite": (
        "GraniteForCausalLM",
        {
            "num_attention_heads": 2,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.4,
            "logits_scaling": 0.5,
        },
    ),
    "granitemoe": (
        "GraniteMoeForCausalLM",
        {
            "num_local_experts": 6,
            "intermediate_size": 32,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.4,
        },
    ),
    "idefics3": (
        "Idefics3ForConditionalGeneration",
        {"model_type": "llama"},
        {"vision_config": SIGLIP, "tie_word_embeddings": False},
    ),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", QWEN3_VL, {"vision_config": DEEP_TOWER}),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        QWEN3_VL | MOE,
        {"vision_config": DEEP_TOWER},
    ),
    "qwen3_next": ("Qwen3NextForCausalLM", DELTA),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        LATENT
        | {
            "q_lora_rank": 32,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.7},
        },
    ),
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        HEADS | ROUTED | {"use_qk_norm": True, "attention_bias": True, "norm_topk_prob": False},
    ),
    "glm4_moe_lite": (
        "Glm4MoeLiteForCausalLM",
        LATENT | {"q_lora_rank": None, "rope_interleave": False},
    ),
    "minimax_m2": (
        "MiniMaxM2ForCausalLM",
        HEADS
        | {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 32,
            "rotary_dim": 8,
        },
    ),
    "lfm2": ("Lfm2ForCausalLM", CONVOLVED),
    "lfm2_moe": (
        "Lfm2MoeForCausalLM",
        MOE | {"layer_types": [FULL, "conv"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "olmo2": ("Olmo2ForCausalLM", {"hidden_size": 64, "intermediate_size": 32}),
}


def saved(kind, text, outer=None):
    """-> the config and the shapes of the tensors, as transformers writes them."""
    keys = BASE | text if outer is None else {"text_config": BASE | text, **outer}
    with tempfile.TemporaryDirectory() as folder:
        kind(kind.config_class(**keys)).save_pretrained(folder)
        with safe_open(f"{folder}/model.safetensors", "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        return json.loads((Path(folder) / "config.json").read_bytes()), shapes


def as_mxfp4(config, shapes):
    """Saving in this format takes a GPU, but transformers reads it anywhere."""
    for name in [name for name in shapes if name.endswith("_proj")]:
        count, depth, width = shapes.pop(name)
        shapes[f"{name}_scales"] = [count, width, depth // 32]
        shapes[f"{name}_blocks"] = [count, width, depth // 32, 16]
    config["quantization_config"] = {"quant_method": "mxfp4"}


@torch.no_grad()
def reference(model, prompt_ids):
    def logprobs(ids):
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)

    ids = list(prompt_ids)
    token_logprobs = logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()
    for _ in range(NUM_OUTPUT):
        logprob, token_id = logprobs(ids)[-1].max(0)
        token_logprobs.append(logprob.item())
        ids.append(token_id.item())
    return {"output_ids": ids[len(prompt_ids) :], "logprobs": [round(x, 6) for x in token_logprobs]}


def write_case(name):
    kind = getattr(transformers, CASES[name][0])
    config, shapes = saved(kind, *CASES[name][1:])
    if name.endswith("mxfp4"):
        as_mxfp4(config, shapes)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, shapes)
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    replies = [reference(model.float(), prompt) for prompt in PROMPTS]
    parts = {"config": config, "shapes": shapes, "replies": replies}
    lines = [f'"{key}": {json.dumps(part)}' for key, part in parts.items()]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or CASES:
        write_case(name)
