"""The shapes of published models, as configs for dummy weights."""

from jaxserve.cli.bench.shapes import QWEN3_4B


def shape(kind, vocab_size, hidden_size, intermediate_size, num_layers, heads, kv_heads, **keys):
    return keys | {
        "model_type": kind,
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 131_072,
    }


def routed(count, num_chosen, width, **keys):
    """DeepSeek's experts. Only the first layer is dense, so that two layers have one of each."""
    sizes = {"n_routed_experts": count, "num_experts_per_tok": num_chosen}
    return sizes | {"moe_intermediate_size": width, "first_k_dense_replace": 1} | keys


def latent(query_rank, plain_dim, value_dim):
    ranks = {"q_lora_rank": query_rank, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    return ranks | {"qk_nope_head_dim": plain_dim, "v_head_dim": value_dim}


def experts(count, num_chosen, width, **keys):
    return {
        "num_experts": count,
        "num_experts_per_tok": num_chosen,
        "moe_intermediate_size": width,
    } | keys


def with_tower(kind, text, **tower):
    return {"model_type": kind, "text_config": text, "vision_config": tower}


UNGROUPED = {"n_group": 1, "topk_group": 1}
M_ROPE = {"rope_parameters": {"mrope_section": [24, 20, 20], "mrope_interleaved": True}}
QWEN3_VL = M_ROPE | {"head_dim": 128}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
PUBLISHED = {
    "Qwen3-30B-A3B": QWEN3_4B
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    },
    "Gemma-4-26B-A4B": {
        "architectures": ["Gemma4ForCausalLM"],
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "granite-3.1-1b-a400m": shape(
        "granitemoe", 49_155, 1024, 512, 24, 16, 8, num_local_experts=32, num_experts_per_tok=8
    ),
    "DeepSeek-V3": shape(
        "deepseek_v3",
        129_280,
        7168,
        18_432,
        61,
        128,
        128,
        **routed(256, 8, 2048) | latent(1536, 128, 128),
    ),
    "GLM-4.5-Air": shape(
        "glm4_moe",
        151_552,
        4096,
        10_944,
        46,
        96,
        8,
        head_dim=128,
        attention_bias=True,
        **routed(128, 8, 1408, **UNGROUPED),
    ),
    "GLM-4.7-Flash": shape(
        "glm4_moe_lite",
        154_880,
        2048,
        10_240,
        47,
        20,
        20,
        **routed(64, 4, 1536, **UNGROUPED) | latent(768, 192, 256),
    ),
    "MiniMax-M2": shape(
        "minimax_m2",
        200_064,
        3072,
        1536,
        62,
        48,
        8,
        head_dim=128,
        rotary_dim=64,
        num_local_experts=256,
        num_experts_per_tok=8,
    ),
    "LFM2-1.2B": shape("lfm2", 65_536, 2048, 12_288, 16, 32, 8, full_attn_idxs=[1]),
    "LFM2-8B-A1B": shape(
        "lfm2_moe",
        65_536,
        2048,
        7168,
        24,
        32,
        8,
        **experts(32, 4, 1792, num_dense_layers=1, full_attn_idxs=[1]),
    ),
    "Qwen3-Next-80B-A3B": shape(
        "qwen3_next",
        151_936,
        2048,
        5120,
        48,
        16,
        2,
        head_dim=256,
        **experts(512, 10, 512, full_attention_interval=2),
    ),
    "Qwen3-VL-8B": with_tower(
        "qwen3_vl",
        shape("qwen3_vl_text", 151_936, 4096, 12_288, 36, 32, 8, **QWEN3_VL),
        out_hidden_size=4096,
    ),
    "Qwen3-VL-30B-A3B": with_tower(
        "qwen3_vl_moe",
        shape(
            "qwen3_vl_moe_text", 151_936, 2048, 6144, 48, 32, 4, **experts(128, 8, 768) | QWEN3_VL
        ),
        out_hidden_size=2048,
    ),
    "SmolVLM-256M": with_tower(
        "idefics3",
        shape("llama", 49_280, 576, 1536, 30, 9, 3),
        hidden_size=768,
        num_attention_heads=12,
        image_size=512,
        patch_size=16,
    )
    | {"scale_factor": 4, "image_token_id": 49_190},
    "Gemma-3-4B": with_tower(
        "gemma3",
        shape("gemma3_text", 262_208, 2560, 10_240, 34, 8, 4, sliding_window_pattern=2),
        **SIGLIP,
        image_size=896,
        patch_size=14,
    ),
    "Gemma-4-31B": with_tower(
        "gemma4",
        shape(
            "gemma4_text",
            262_144,
            5376,
            21_504,
            60,
            32,
            16,
            hidden_size_per_layer_input=0,
            use_bidirectional_attention="vision",
        ),
        **SIGLIP,
        standardize=True,
    ),
}


def shallow(name, num_layers=2):
    """Two layers have one of each kind. Further ones add only time to compile."""
    config, depth = PUBLISHED[name], {"num_hidden_layers": num_layers}
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | depth}
    return config | depth
