"""Read a config's rotary position embedding and its scaling."""

import math

from jaxserve.architectures.fields import Config, read_count, read_group, read_number
from jaxserve.architectures.records import DividedScaling, Llama3Scaling, Rope, Scaling, YarnScaling
from jaxserve.errors import StartError


def read_rope(config: Config, max_positions: int, is_hybrid: bool) -> Rope:
    """Reads both spellings: `rope_parameters`, and `rope_theta` beside `rope_scaling`."""
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        group = read_group(config, key)
        rope |= {"rope_type": group["type"], **group} if "type" in group else group
    fraction = read_number(rope, "partial_rotary_factor", 1)
    if fraction > 1 or (fraction < 1 and not is_hybrid):
        raise StartError(f"config.json: partial_rotary_factor = {fraction} is not supported")
    sections = (rope.get("mrope_section") or [11, 11, 10]) if is_hybrid else []
    if is_hybrid and not (isinstance(sections, list) and [*map(type, sections)] == [int] * 3):
        raise StartError(f"config.json: mrope_section must be three counts, not {sections!r}")
    scaling = _read_scaling(rope, max_positions)
    return Rope(read_number(rope, "rope_theta", 10_000), scaling, fraction, tuple(sections))


def _read_scaling(rope: Config, max_positions: int) -> Scaling | None:
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return None
    if kind == "divided":
        return DividedScaling(tuple(rope["divisors"]))
    original = read_count(rope, "original_max_position_embeddings", max_positions)
    if kind == "llama3":
        low, high = read_number(rope, "low_freq_factor"), read_number(rope, "high_freq_factor")
        return Llama3Scaling(read_number(rope, "factor"), original, low, high)
    if kind == "yarn":
        return _read_yarn(rope, original, max_positions)
    raise StartError(f"config.json: rope_type {kind} is not supported; use default, llama3 or yarn")


def _read_yarn(rope: Config, original: int, max_positions: int) -> YarnScaling:
    factor = read_number(rope, "factor", max_positions / original)
    growth = 0.1 * math.log(max(factor, 1))
    attention_factor = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return YarnScaling(
        factor=factor,
        original_positions=original,
        beta_fast=read_number(rope, "beta_fast", 32),
        beta_slow=read_number(rope, "beta_slow", 1),
        attention_factor=read_number(rope, "attention_factor", attention_factor),
        truncate=bool(rope.get("truncate", True)),
    )
