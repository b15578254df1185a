"""The scales that a checkpoint was calibrated with for an 8-bit KV cache, under one name."""

import functools
import re
from collections.abc import Callable

import numpy as np

from jaxserve.checkpoint.tensors import AmendedTensors, ShapedTensors
from jaxserve.errors import StartError

KV_SCALE = re.compile(r"\.self_attn\.[kv]_scale$")
# What compressed-tensors, ModelOpt and AutoFP8 call them, and what each is a scale of.
_SPELLINGS = {
    **{f"{part}_scale": part for part in ("k", "v", "kv")},
    **{f"{p}_proj.{name}_scale": p for p in "kv" for name in (p, "output")},
}
_IN_ATTENTION = re.compile(r"(.*\.self_attn\.)(.*)")
# Tensors for quantising activations, which we do not use.
_FOR_ACTIVATIONS = re.compile(
    r"\.(input|output|q|k|v|prob)_(scale|scale_ub|zero_point)$|_proj\.[kv]_bias$|_quantizer\._amax$"
)


def is_for_activations(name: str) -> bool:
    return bool(_FOR_ACTIVATIONS.search(name))


def with_kv_scales(tensors: ShapedTensors) -> ShapedTensors:
    """Offer the scales as `self_attn.k_scale` and `self_attn.v_scale`, f32[1] each."""
    left_out = set(filter(is_for_activations, tensors.names()))
    added: dict[str, Callable[[], np.ndarray]] = {}
    for name in sorted(tensors.names()):
        if (match := _IN_ATTENTION.fullmatch(name)) and match[2] in _SPELLINGS:
            left_out.add(name)
            read = functools.partial(_read_scale, tensors, name)
            added |= {f"{match[1]}{part}_scale": read for part in _SPELLINGS[match[2]]}
    return AmendedTensors(tensors, added, (1,), left_out) if left_out else tensors


def _read_scale(tensors: ShapedTensors, name: str) -> np.ndarray:
    """One scale for all heads: the largest, or 1 for the 0 or -1 that means uncalibrated."""
    largest = tensors.read(name, tensors.shape(name)).astype(np.float32).max(initial=0)
    if not np.isfinite(largest):
        raise StartError(f"tensor {name} holds a NaN or an infinity")
    return np.full(1, largest or 1, np.float32)
