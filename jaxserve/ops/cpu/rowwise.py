"""The native kernels that work on each token alone: norms, activations, RoPE and softmax.

Each function has the contract of its reference, whose name ends in `_xla` where it has `_native`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxserve.ops.cpu.library import as_floats, call_kernel
from pallas_kernels.rope.reference import HeadNorms, Rotation

# In the order of `Function` in rowwise.h.
FUNCTIONS = ["silu", "gelu", "erf_gelu", "sigmoid", "tanh", "softplus", "exp", "log1p"]
FUNCTIONS += ["cos", "sin", "clamped_swiglu"]


def rms_norm_native(x: Array, scale: Array, *, eps: float) -> Array:
    return layer_norm_native(x, scale, None, eps=eps)


def layer_norm_native(x: Array, scale: Array, bias: Array | None, *, eps: float) -> Array:
    rows = _as_rows(x)
    (out,) = call_kernel("norm", [rows.shape], rows, as_floats(scale), as_floats(bias), eps=eps)
    return out.reshape(x.shape)


def add_norm_native(
    residual: Array, update: Array, scale: Array, *, eps: float, dtype: DTypeLike
) -> tuple[Array, Array]:
    inputs = map(as_floats, (residual, update, scale))
    total, normed = call_kernel("add_norm", [residual.shape] * 2, *inputs, eps=eps)
    return total, normed.astype(dtype)


def activate_native(x: Array, times: ArrayLike | None = None, *, function: str) -> Array:
    if times is not None:
        x, times = jnp.broadcast_arrays(x, times)
    return _activate(_as_rows(x)[:, None], times, function, 0, 0).reshape(x.shape)


def gated_native(gate_up: Array, *, function: str, alpha: float = 0, limit: float = 0) -> Array:
    return _activate(as_floats(gate_up), None, function, alpha, limit)


def _activate(
    parts: Array, times: ArrayLike | None, function: str, alpha: float, limit: float
) -> Array:
    settings: Any = {"function": FUNCTIONS.index(function), "alpha": alpha, "limit": limit}
    return call_kernel("activate", [parts.shape[::2]], parts, as_floats(times), **settings)[0]


def softmax_native(x: Array, *, log: bool = False) -> Array:
    rows = _as_rows(x)
    return call_kernel("softmax", [rows.shape], rows, log=log)[0].reshape(x.shape)


def weighted_sum_native(items: Array, weights: Array) -> Array:
    inputs = as_floats(items), as_floats(weights)
    return call_kernel("weighted_sum", [items.shape[::2]], *inputs, shared=False)[0]


def convolve_native(taps: Sequence[Array], weights: Array) -> Array:
    shape = taps[0].shape
    items = jnp.stack([as_floats(tap).reshape(shape[0], -1) for tap in taps], axis=1)
    (out,) = call_kernel("weighted_sum", [items.shape[::2]], items, as_floats(weights), shared=True)
    return out.reshape(shape)


def split_heads_native(
    qkv: Array, norms: HeadNorms, rotation: Rotation, *, group: int, eps: float
) -> tuple[Array, Array, Array]:
    """With no room in `qkv` for keys and values beside the queries, those two come back empty."""
    num_tokens, num_kv_heads, num_parts, head_dim = qkv.shape
    queries_shape = num_tokens, num_kv_heads * group, head_dim
    kv_shape = num_tokens, num_kv_heads * (num_parts > group), head_dim
    inputs = map(as_floats, (qkv, *norms, *rotation))
    heads = call_kernel("split_heads", [queries_shape, kv_shape, kv_shape], *inputs, eps=eps)
    queries, keys, values = (part.astype(qkv.dtype) for part in heads)
    return queries, keys, values


def rotate_queries_native(
    heads: Array, norms: HeadNorms, rotation: Rotation, *, eps: float
) -> Array:
    return split_heads_native(heads, norms, rotation, group=heads.shape[2], eps=eps)[0]


def _as_rows(x: Array) -> Array:
    return as_floats(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
