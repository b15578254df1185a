"""GGUF's block types, converted to `Quantised` without losing a bit.

The types that are built on lattices do not fit `Quantised`, and are widened to floats.
"""

from collections.abc import Callable

import gguf
import numpy as np

from jaxserve.checkpoint.quantisation.fp4 import halved_powers
from jaxserve.checkpoint.quantisation.repacking import pack
from pallas_kernels.matmul.quantised import Quantised


def _cut(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Split u8[rows, blocks, bytes] into fields of these sizes, and one more for the rest."""
    return np.split(blocks, np.cumsum(sizes), axis=2)


def _flat(field: np.ndarray, dtype: type = np.uint8) -> np.ndarray:
    return np.ascontiguousarray(field).reshape(len(field), -1).view(dtype)


def _planes(field: np.ndarray, bits: int, length: int) -> np.ndarray:
    """Unpack values of `bits` bits -> u8[rows, values].

    Each run of `length` bytes gives all its lowest `bits` first, then all its next, and so on.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return _flat((_flat(field).reshape(len(field), -1, 1, length) >> shifts) & ((1 << bits) - 1))


def _q8_0(blocks: np.ndarray) -> Quantised:
    scale, codes = _cut(blocks, 2)
    return Quantised("int8", _flat(codes) ^ 128, _flat(scale, np.float16))


def _small_blocks(bits: int, has_minimum: bool) -> Callable[[np.ndarray], Quantised]:
    """The unpacker for Q4_0, Q4_1, Q5_0 or Q5_1."""

    def unpack(blocks: np.ndarray) -> Quantised:
        scale, base, high, low = _cut(blocks, 2, 2 * has_minimum, 4 * (bits - 4))
        factors = {"scale": _flat(scale, np.float16)}
        if has_minimum:
            factors["minimum"] = -_flat(base, np.float16)
        if bits == 4:
            return Quantised("int4", _flat(low), **factors)
        return pack("int5", _planes(low, 4, 16) | _planes(high, 1, 1) << 4, **factors)

    return unpack


def _large_blocks(bits: int) -> Callable[[np.ndarray], Quantised]:
    """The unpacker for Q4_K or Q5_K, whose eight steps and eight minimums have six bits each."""

    def unpack(blocks: np.ndarray) -> Quantised:
        scale, minimum, first, second, rest, high, low = _cut(
            blocks, 2, 2, 4, 4, 4, 32 * (bits - 4)
        )
        codes = _planes(low, 4, 32)
        return pack(
            f"int{bits}",
            codes if bits == 4 else codes | _planes(high, 1, 32) << 4,
            scale=_flat(scale, np.float16),
            step=_flat(np.dstack([first & 63, rest & 15 | first >> 6 << 4]), np.int8),
            minimum=_flat(minimum, np.float16),
            minimum_step=_flat(np.dstack([second & 63, rest >> 4 | second >> 6 << 4])),
        )

    return unpack


def _q6_k(blocks: np.ndarray) -> Quantised:
    low, high, step, scale = _cut(blocks, 128, 64, 16)
    codes = _planes(low, 4, 64) | _planes(high, 2, 32) << 4
    return pack("int6", codes, scale=_flat(scale, np.float16), step=_flat(step, np.int8))


def _q2_k(blocks: np.ndarray) -> Quantised:
    """Q2_K. Its two-bit codes, like Q3_K's three-bit ones, are held in four bits."""
    steps, codes, scale, minimum = _cut(blocks, 16, 64, 2)
    return pack(
        "int4",
        _planes(codes, 2, 32),
        scale=_flat(scale, np.float16),
        step=_flat(steps & 15, np.int8),
        minimum=_flat(minimum, np.float16),
        minimum_step=_flat(steps >> 4),
    )


def _q3_k(blocks: np.ndarray) -> Quantised:
    high, low, low_steps, high_steps, scale = _cut(blocks, 32, 64, 8, 4)
    codes = _planes(low, 2, 32) | _planes(high, 1, 32) << 2  # whose zero is 4, and ours 8
    step = _steps(_planes(low_steps, 4, 8), _planes(high_steps, 2, 4))
    return pack("int4", codes + 4, scale=_flat(scale, np.float16), step=step)


def _iq4_nl(blocks: np.ndarray) -> Quantised:
    scale, codes = _cut(blocks, 2)
    return Quantised("iq4", _flat(codes), _flat(scale, np.float16))


def _iq4_xs(blocks: np.ndarray) -> Quantised:
    scale, high_steps, low_steps, codes = _cut(blocks, 2, 2, 4)
    step = _steps(_planes(low_steps, 4, 1), _planes(high_steps, 2, 1))
    return Quantised("iq4", _flat(codes), _flat(scale, np.float16), step=step)


def _steps(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Six-bit steps that count from -32, from their low four bits and their high two."""
    return (low | high << 4).view(np.int8) - np.int8(32)


def _mxfp4(blocks: np.ndarray) -> Quantised:
    exponent, codes = _cut(blocks, 1)
    return Quantised("fp4", _flat(codes), halved_powers(_flat(exponent)))


# Each takes u8[rows, blocks, bytes].
UNPACKERS: dict[str, Callable[[np.ndarray], Quantised]] = {
    "Q8_0": _q8_0,
    "Q4_0": _small_blocks(4, has_minimum=False),
    "Q4_1": _small_blocks(4, has_minimum=True),
    "Q5_0": _small_blocks(5, has_minimum=False),
    "Q5_1": _small_blocks(5, has_minimum=True),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _large_blocks(4),
    "Q5_K": _large_blocks(5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}


def unpack_blocks(name: str, blocks: np.ndarray) -> Quantised | np.ndarray:
    """Convert u8[rows, blocks, bytes] of the GGUF type `name` to a matrix."""
    if name in UNPACKERS:
        return UNPACKERS[name](blocks)
    return gguf.quants.dequantize(_flat(blocks), gguf.GGMLQuantizationType[name])
