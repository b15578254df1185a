"""Read a config's rotary position embedding and its scaling."""

import math
from typing import Any

from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_group,
    read_list,
    read_number,
    refuse_others,
)
from jaxserve.checkpoint.configs.records import (
    DividedScaling,
    Llama3Scaling,
    LongScaling,
    Rope,
    Scaling,
    YarnScaling,
)
from jaxserve.errors import StartError

# Keys that would change the rotation, with the values that do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "alpha": (1,),
    "extrapolation_factor": (1,),
    "long_mscale": (),
    "mrope_interleaved": (True,),
    "short_mscale": (),
}
_KINDS = "default, linear, llama3, longrope, proportional or yarn"


def rope_keys(config: Config) -> dict[str, Any]:
    """RoPE's settings, from `rope_parameters` or from `rope_theta` and `rope_scaling`."""
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        group = read_group(config, key)
        rope |= {"rope_type": group["type"], **group} if "type" in group else group
    return rope


def read_rope(
    config: Config, head_dim: int, *, may_be_partial: bool = False, **changes: Any
) -> Rope:
    """The config's RoPE, with `changes` in place of any of its settings."""
    rope = rope_keys(config) | changes
    refuse_others(rope, _NEUTRAL)
    theta, share = (
        read_number(rope, "rope_theta", 10_000),
        read_number(rope, "partial_rotary_factor", 1),
    )
    is_proportional = rope.get("rope_type") == "proportional"
    if share > 1 or (share < 1 and not (may_be_partial or is_proportional)):
        raise StartError(f"config.json: partial_rotary_factor = {share} is not supported")
    num_moving = int(head_dim * share) // 2
    num_pairs = head_dim // 2 if is_proportional else num_moving
    positions = read_count(config, "max_position_embeddings", 32_768)
    original = read_count(rope, "original_max_position_embeddings", positions)
    beta = rope.get("llama_4_scaling_beta") and read_number(rope, "llama_4_scaling_beta")
    return Rope(
        theta,
        num_pairs,
        _read_scaling(rope, num_pairs, original, positions),
        num_unrotated=num_pairs - num_moving,
        query_growth=(beta, original) if beta else None,
    )


def read_sections(config: Config, default: list[int]) -> tuple[int, ...]:
    """M-RoPE's pairs for time, row and column."""
    sections = {"mrope_section": rope_keys(config).get("mrope_section") or default}
    return tuple(read_list(sections, "mrope_section", 3, int))


def _read_scaling(rope: Config, num_pairs: int, original: int, positions: int) -> Scaling | None:
    def divisors(key: str) -> tuple[float, ...]:
        return tuple(
            read_number({key: x}, key) for x in read_list(rope, key, num_pairs, float, int)
        )

    kind = rope.get("rope_type", "default")
    if kind == "default":
        return None
    if kind == "divided":
        return DividedScaling(divisors("divisors"))
    if kind in ("linear", "proportional"):
        factor = read_number(rope, "factor", None if kind == "linear" else 1)
        return DividedScaling((factor,) * num_pairs)
    if kind == "llama3":
        low, high = read_number(rope, "low_freq_factor"), read_number(rope, "high_freq_factor")
        return Llama3Scaling(read_number(rope, "factor"), original, low, high)
    if kind == "longrope":
        factor = max(read_number(rope, "factor", positions / original), 1)
        gain = read_number(
            rope, "attention_factor", (1 + math.log(factor, max(original, 2))) ** 0.5
        )
        return LongScaling(divisors("short_factor"), divisors("long_factor"), original, gain)
    if kind == "yarn":
        return _read_yarn(rope, original, positions)
    raise StartError(f"config.json: rope_type {kind} is not supported; use {_KINDS}")


def _read_yarn(rope: Config, original: int, max_positions: int) -> YarnScaling:
    factor = read_number(rope, "factor", max_positions / original)
    growth = 0.1 * math.log(max(factor, 1))
    attention_factor = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    attention_factor *= read_number(rope, "attn_factor", 1)
    return YarnScaling(
        factor=factor,
        original_positions=original,
        beta_fast=read_number(rope, "beta_fast", 32),
        beta_slow=read_number(rope, "beta_slow", 1),
        attention_factor=read_number(rope, "attention_factor", attention_factor),
        truncate=bool(rope.get("truncate", True)),
    )
