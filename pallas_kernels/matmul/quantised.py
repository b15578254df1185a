"""The one form that every quantised matrix takes."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import fp8

RUN = 32  # inputs whose codes are packed together
HALF = RUN // 2
MIN_GROUP = 16  # inputs that share their factors
BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp8": 8, "fp4": 4, "iq4": 4}
NVFP4 = "nvfp4", "nvfp4_divided"
BITS |= dict.fromkeys(NVFP4, 4)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FACTORS = ("scale", "step", "zero", "minimum", "minimum_step")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantised:
    """A matrix [*out, in] whose values are scale * step * (code - zero) - minimum * minimum_step.

    Each array is [*out, n]. A factor's n entries share the inputs equally, in groups of 16 or of a
    multiple of 32. A factor that is `None` is left out, but for `zero`: see `usual_zero`.

    Codes are unsigned. Those of 8 bits are bytes in order. Of narrower ones, byte j of a run holds
    the low four bits of inputs j (low half) and j + 16. Their other E bits lie in `high`, at 4 * E
    bytes a run: with q = i // 4, input i has byte 4 * (q * E // 8) + i % 4, from bit q * E % 8.

    The codes of fp8 are e4m3, and those of fp4 stand for twice their value in e2m1. Those of iq4
    are indices into `IQ4_LEVELS`. NVFP4 has the codes of fp4, and steps that are positive e4m3. In
    nvfp4_divided the step is divided by the scale.
    """

    kind: str = field(metadata={"static": True})
    codes: Any  # u8
    scale: Any  # float16, bfloat16 or float32
    high: Any = None  # u8
    step: Any = None  # i8, or u8 in NVFP4
    zero: Any = None  # u8
    minimum: Any = None  # float16
    minimum_step: Any = None  # u8

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    @property
    def shape(self) -> tuple[int, ...]:
        *out, width = self.codes.shape
        return (*out, width if self.bits == 8 else 2 * width)

    @property
    def usual_zero(self) -> int:
        """The middle code, unless a minimum, a sign bit or a table does that job."""
        is_linear = self.kind.startswith("int")
        return 1 << (self.bits - 1) if is_linear and self.minimum is None else 0

    @property
    def factors(self) -> dict[str, Any]:
        return {name: array for name in FACTORS if (array := getattr(self, name)) is not None}

    def scaled(self, x: Any, scale: Any) -> Any:
        return x / scale if self.kind == "nvfp4_divided" else x * scale

    def values(self, codes: Array, factors: dict[str, Array]) -> Array:
        """Dequantise unpacked codes, given a float32 factor of each name for each -> float32."""
        if self.kind == "fp8":
            return fp8.widen(codes, keeps_nan=False) * factors.get("scale", 1)
        if self.kind in ("fp4", *NVFP4):
            size = _as_float(codes & 7)
            size += jnp.maximum(size - 4, 0) + 2 * jnp.maximum(size - 6, 0)  # 0 to 4, 6, 8 and 12
            step = _from_e4m3(factors["step"]) if self.kind in NVFP4 else 1
            return jnp.where(codes < 8, size, -size) * self.scaled(step, factors.get("scale", 1))
        if self.kind == "iq4":
            steps = _iq4_levels(codes)
        else:
            steps = _as_float(codes) - factors.get("zero", self.usual_zero)
        values = steps * (factors.get("scale", 1) * factors.get("step", 1))
        if self.minimum is None:
            return values
        return values - factors["minimum"] * factors.get("minimum_step", 1)


def _as_float(codes: Array) -> Array:
    """Convert codes to float32 through the low bits of 2**23.

    A card's own conversion cannot keep up with its memory.
    """
    return lax.bitcast_convert_type(codes.astype(jnp.int32) | 0x4B000000, jnp.float32) - 2.0**23


def _from_e4m3(codes: Array) -> Array:
    """Decode positive e4m3 numbers whose codes are given as floats."""
    normal = lax.bitcast_convert_type((codes.astype(jnp.int32) + (120 << 3)) << 20, jnp.float32)
    return jnp.where(codes < 8, codes * 2.0**-9, normal)


def _iq4_levels(codes: Array) -> Array:
    """Look codes up in IQ4_LEVELS, held as bytes in four words, since a kernel cannot gather."""
    table, codes = bytes(level + 128 for level in IQ4_LEVELS), codes.astype(jnp.int32)
    words = [int.from_bytes(table[at : at + 4], "little", signed=True) for at in range(0, 16, 4)]
    word = (codes & 0) | words[0]
    for index in (1, 2, 3):
        word = jnp.where(codes < 4 * index, word, words[index])
    return _as_float((word >> ((codes & 3) << 3)) & 255) - 128


def high_place(inputs: Array, bits: int) -> tuple[Array, Array]:
    """For inputs of a run, the byte of its `high` and the bit there that hold their high bits."""
    place = (inputs >> 2) * (bits - 4)
    return (place >> 3) * 4 + (inputs & 3), place & 7


def dequantise(matrix: Quantised) -> Array:
    """The matrix's values, f32[*out, in]."""
    *out, depth = matrix.shape
    codes = jnp.asarray(matrix.codes).reshape(*out, depth // RUN, -1)
    if matrix.bits < 8:
        codes = jnp.concatenate([codes & 15, codes >> 4], axis=-1)
    if matrix.high is not None:
        byte, bit = high_place(jnp.arange(RUN), matrix.bits)
        high = jnp.asarray(matrix.high).reshape(*out, depth // RUN, -1)[..., byte]
        codes |= (high >> bit.astype(jnp.uint8) & ((1 << matrix.bits - 4) - 1)) << 4
    factors = {
        name: jnp.repeat(array.astype(jnp.float32), depth // array.shape[-1], axis=-1)
        for name, array in matrix.factors.items()
    }
    if matrix.kind == "nvfp4_divided":  # or XLA would multiply by a reciprocal
        factors["scale"] = lax.optimization_barrier(factors["scale"])
    return matrix.values(codes.reshape(matrix.shape), factors)
