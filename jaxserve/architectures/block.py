"""A DFlash or DSpark checkpoint's config.json, read into a record and held against its target."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.architectures.families import read_architecture
from jaxserve.architectures.fields import read_count, read_group
from jaxserve.architectures.records import Architecture
from jaxserve.errors import StartError

MAX_BLOCK_TOKENS = 256


@dataclass(frozen=True)
class BlockArchitecture:
    layers: Architecture
    num_tokens: int  # in a block
    # Anchor-first: every token of the block predicts the next. Anchor-drop: each mask predicts
    # itself. Reading one as the other gives no error, only drafts that are never right.
    is_anchor_first: bool
    mask_id: int
    taps: tuple[int, ...]  # target layers whose output is read; -1 is the embedding
    markov_rank: int
    has_confidence_head: bool
    confidence_reads_markov: bool

    @property
    def max_drafts(self) -> int:
        return self.num_tokens if self.is_anchor_first else self.num_tokens - 1


def is_block_drafter(config: Mapping[str, Any]) -> bool:
    names = str(config.get("architectures"))
    return "DFlash" in names or "DSpark" in names or "dflash_config" in config


def read_block_architecture(config: Mapping[str, Any], target: Architecture) -> BlockArchitecture:
    """Reads the nested schema, which has `dflash_config`, and the flat one."""
    config = {**config, **read_group(config, "dflash_config")}
    layers = read_architecture({**config, "architectures": ["Qwen3ForCausalLM"]})
    _check_fit(config, layers, target)
    mask_id = config.get("mask_token_id")
    if not isinstance(mask_id, int) or not 0 <= mask_id < target.vocab_size:
        raise StartError(f"mask_token_id {mask_id} is not in the vocabulary of {target.vocab_size}")
    markov_rank = read_count(config, "markov_rank") if config.get("markov_rank") else 0
    if markov_rank and config.get("markov_head_type", "vanilla") != "vanilla":
        raise StartError(f"markov_head_type {config['markov_head_type']} is not supported")
    if not 2 <= read_count(config, "block_size") <= MAX_BLOCK_TOKENS:
        raise StartError(f"block_size must be from 2 to {MAX_BLOCK_TOKENS}")
    return BlockArchitecture(
        layers=layers,
        num_tokens=read_count(config, "block_size"),
        is_anchor_first=config.get("num_anchors") is not None or markov_rank > 0,
        mask_id=mask_id,
        taps=_taps(config, layers.num_layers, target.num_layers),
        markov_rank=markov_rank,
        has_confidence_head=bool(config.get("enable_confidence_head")),
        confidence_reads_markov=bool(markov_rank and config.get("confidence_head_with_markov")),
    )


def _check_fit(config: Mapping[str, Any], layers: Architecture, target: Architecture) -> None:
    pairs: dict[str, tuple[float, float]] = {
        "hidden_size": (layers.hidden_size, target.hidden_size),
        "vocab_size": (layers.vocab_size, target.vocab_size),
        "num_target_layers": (read_count(config, "num_target_layers"), target.num_layers),
    }
    like_the_target = {
        "num_attention_heads": (layers.num_heads, target.num_heads),
        "num_key_value_heads": (layers.num_kv_heads, target.num_kv_heads),
        "head_dim": (layers.head_dim, target.head_dim),
        "rope_theta": (layers.rope.theta, target.rope.theta),
    }
    if not target.gated_attention:  # a drafter's Qwen3 layers cannot copy Qwen3.5's heads
        pairs |= like_the_target
    for key, (own, wanted) in pairs.items():
        if own != wanted:
            raise StartError(f"{key} is {own}, but the target's is {wanted}")


def _taps(config: Mapping[str, Any], num_layers: int, target_layers: int) -> tuple[int, ...]:
    taps = config.get("target_layer_ids")
    if taps is None:  # the published default: evenly spaced, clear of both ends
        spacing = (target_layers - 4) / max(num_layers - 1, 1)
        taps = [round(1 + index * spacing) for index in range(num_layers)]
        taps = taps if num_layers > 1 else [target_layers // 2]
    in_range = isinstance(taps, list) and all(
        type(tap) is int and -1 <= tap < target_layers for tap in taps
    )
    if not taps or not in_range or taps != sorted(set(taps)):
        raise StartError(f"target_layer_ids {taps} must rise, within {target_layers} target layers")
    return tuple(taps)
