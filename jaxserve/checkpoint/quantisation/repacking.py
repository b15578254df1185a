"""Convert any format's codes to `Quantised`, on the host, a few rows at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.checkpoint import own_rows
from pallas_kernels.matmul.quantised import BITS, MIN_GROUP, RUN, Quantised

VALUES_AT_ONCE = 2**20
ROW_STEP = 8  # the most outputs that any format packs into a word
E4M3 = np.dtype(jax.numpy.float8_e4m3fn)

MakeRows = Callable[[slice], Any]


class Reordered(NamedTuple):
    """A matrix whose column j stands for input `order[j]`."""

    matrix: Any
    order: Any  # i32[in]


def pack(kind: str, codes: np.ndarray, **factors: Any) -> Quantised:
    """Pack codes, u8[n, in] with one for each value, into the bit layout of `Quantised`."""
    bits, runs = BITS[kind], codes.reshape(len(codes), -1, 2, RUN // 2)
    if bits == 8:
        return Quantised(kind, codes, **factors)
    low, high = (runs[:, :, 0] & 15) | (runs[:, :, 1] << 4), None
    if extra := bits - 4:
        quads = (codes >> 4).reshape(len(codes), -1, 8 // extra, 4)
        high = sum(quads[:, :, i] << i * extra for i in range(8 // extra))
        high = np.reshape(high, (len(codes), -1))
    return Quantised(kind, low.reshape(len(codes), -1), high=high, **factors)


def pack_groups(
    kind: str, codes: np.ndarray, group: int, scale: np.ndarray, zero: np.ndarray | None = None
) -> Quantised | np.ndarray:
    """`pack` for groups of any size, the last of which may be short.

    A matrix that no kernel takes is widened to floats.
    """
    depth = codes.shape[1]
    span = math.gcd(group, depth)
    fits_kernels = depth % RUN == 0 and span % MIN_GROUP == 0
    span = 1 if not fits_kernels else MIN_GROUP if span % RUN else span

    def spread(factor: Any) -> Any:
        return None if factor is None else factor[:, np.arange(0, depth, span) // group]

    if fits_kernels:
        return pack(kind, codes, scale=spread(scale), zero=spread(zero))
    if kind == "fp8":
        return codes.view(E4M3).astype(np.float32) * spread(scale).astype(np.float32)
    steps = codes.astype(np.float32) - (1 << BITS[kind] - 1 if zero is None else spread(zero))
    return steps * spread(scale).astype(np.float32)


def describe_rows(make: MakeRows, shape: tuple[int, ...]) -> Any:
    """What `gather_rows` would give, as shapes. Only the first few rows are made."""
    first = make(slice(0, min(ROW_STEP, math.prod(shape[:-1]))))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*shape[:-1], x.shape[1]), x.dtype), first)


def gather_rows(make: MakeRows, shape: tuple[int, ...]) -> Any:
    """Build a tensor [*out, in] a few rows at a time, so its codes are never all unpacked."""
    whole = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), describe_rows(make, shape))
    arrays, num_rows = jax.tree.leaves(in_rows(whole, shape)), math.prod(shape[:-1])
    step = max(VALUES_AT_ONCE // shape[-1] // ROW_STEP, 1) * ROW_STEP
    wanted = own_rows.among(num_rows)
    end = min(wanted.stop + -wanted.stop % ROW_STEP, num_rows)
    for start in range(wanted.start // ROW_STEP * ROW_STEP, end, step):
        rows = slice(start, min(start + step, end))
        for array, part in zip(arrays, jax.tree.leaves(make(rows)), strict=True):
            array[rows] = part
    return whole


def in_rows(arrays: Any, shape: tuple[int, ...]) -> Any:
    """Views of a tensor's arrays, with the output axes of `shape` flattened into one."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) - 1 :]), arrays)


def zero_arrays(shapes: Any) -> Any:
    """Zeros that take no memory, to describe a matrix without reading it."""
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
