"""The e4m3 format, held as bytes. Cards before Ada have no cast for it, so it is done in bits."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

LARGEST = 448.0
NAN_CODE = 0x7F


def widen(codes: Array, *, keeps_nan: bool = True) -> Array:
    """Decode e4m3: u8 -> f32.

    Moved to float16's places, the bits mean a 256th of the value, subnormals included.
    """
    signed = lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int16)
    halves = lax.bitcast_convert_type((signed << 7) & ~0x4000, jnp.float16)
    values = halves.astype(jnp.float32) * 256
    return jnp.where(jnp.abs(values) > LARGEST, jnp.nan, values) if keeps_nan else values


def narrow(values: Array) -> Array:
    """Round to the nearest e4m3, as u8. Large values saturate, and non-finite ones become NaN."""

    def bits(x: Array) -> Array:
        return lax.bitcast_convert_type(x, jnp.int32)

    values = values.astype(jnp.float32)
    size = jnp.minimum(jnp.abs(values), LARGEST)
    normal = ((bits(size) + 0x7FFFF + ((bits(size) >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = bits(size + 2.0**14) & 0xF  # the sum's last place is worth the smallest step
    code = jnp.where(size < 2.0**-6, subnormal, normal) | ((bits(values) >> 24) & 0x80)
    return jnp.where(jnp.abs(values) < jnp.inf, code, NAN_CODE).astype(jnp.uint8)


def to_pool(values: Array, pool_dtype: DTypeLike) -> Array:
    """Convert values to a KV pool's dtype, where uint8 means e4m3."""
    return narrow(values) if pool_dtype == jnp.uint8 else values.astype(pool_dtype)


def from_pool(items: Array, dtype: DTypeLike, *, keeps_nan: bool = True) -> Array:
    return (widen(items, keeps_nan=keeps_nan) if items.dtype == jnp.uint8 else items).astype(dtype)
