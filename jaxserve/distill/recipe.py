"""The drafter's size and the job's, from the target and the kind of device."""

from typing import Any, NamedTuple

from jaxserve.checkpoint.configs.decoder import SLIDING
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.config import VERSION

FORMAT_VERSION = 1  # of the output folder: its config.json, and the training state
MIN_DRAFT_VOCAB = 8192


class Recipe(NamedTuple):
    block_tokens: int
    conversation_tokens: int  # of the target's own, and of a reply whose request does not say
    batch_tokens: int  # in a step of training, on each device
    mlp_thirds: int  # the MLP's width, in thirds of the hidden size
    num_seqs: int  # that the engine writes at once


# On a CPU each verified draft costs time, so a longer block would not be used. Nor is there
# time to train a wide MLP.
ON_CPU, ON_GPU = Recipe(4, 256, 1024, 4, 64), Recipe(7, 1024, 4096, 8, 256)


def drafter_config(
    target: Architecture, recipe: Recipe, *, name: str, mask_id: int, window: int
) -> dict[str, Any]:
    """The config.json of a new drafter, in the format of vLLM's speculators.

    Its layers see `window` tokens, as many as they are trained on, so longer contexts do no harm.
    """
    hidden, depth = target.hidden_size, target.num_layers
    num_layers = min(2 + hidden // 2048, 5)
    num_taps = num_layers + 1
    taps = {1 + round((depth - 1) * index / (num_taps - 1)) for index in range(num_taps)}
    attention = target.attentions[0]  # its heads divide among as many devices as the target's do
    # The values are all that a block learns of the target's states, so they must not be narrow.
    fitting = range(attention.num_kv_heads, attention.num_heads + 1, attention.num_kv_heads)
    wide = (n for n in fitting if attention.num_heads % n == 0 and n * attention.head_dim >= 512)
    num_kv_heads = next(wide, attention.num_heads)
    vocab_size = max(MIN_DRAFT_VOCAB, target.vocab_size // 8 // 1024 * 1024)
    proposal = {"proposal_type": "greedy", "speculative_tokens": recipe.block_tokens}
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": name, "architectures": []},
        },
        "transformer_layer_config": {
            "model_type": "qwen3",
            "vocab_size": target.vocab_size,
            "hidden_size": hidden,
            "intermediate_size": -(-hidden * recipe.mlp_thirds // 3 // 128) * 128,
            "num_hidden_layers": num_layers,
            "num_attention_heads": attention.num_heads,
            "num_key_value_heads": num_kv_heads,
            "head_dim": attention.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": target.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
            "layer_types": [SLIDING] * num_layers,
            "use_sliding_window": True,
            "sliding_window": window,
        },
        "sliding_window_non_causal": True,
        "aux_hidden_state_layer_ids": sorted(taps),
        "block_size": recipe.block_tokens,
        "sample_from_anchor": True,
        "mask_token_id": mask_id,
        "draft_vocab_size": min(vocab_size, target.vocab_size * 7 // 8),
        "markov_rank": min(hidden // 4 // 32 * 32 or 32, 256),
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "dtype": "bfloat16",
    }


def stamped(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"jaxserve": {"version": VERSION, "format_version": FORMAT_VERSION}}
