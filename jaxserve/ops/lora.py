"""LoRA: a matrix to whose product each token's adapter adds a low-rank product.

L counts the LoRA slots on the device, P the checkpoint's matrices that are fused into one, and K is
the highest rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jax.typing import DTypeLike

from jaxserve.config import NO_ADAPTER
from jaxserve.ops.cpu import calls
from jaxserve.ops.matrices import Dense, Matrix
from pallas_kernels.matmul.quantised import RUN


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """All adapters' factors for one matrix. For a single adapter, the arrays lack the axis L."""

    down: Any  # [L, P, K, in], PEFT's A
    up: Any  # [L, K, out], its B times the scale, with the outputs in the matrix's own order
    ranks: Any  # i32[L, P], beyond which both are zero
    # (end, part) for each run of consecutive outputs that come from one of the P matrices.
    runs: tuple[tuple[int, int], ...] = field(metadata={"static": True})


AddLowRank = Callable[[Array, Array, Array, LowRank], Array]


def add_low_rank_xla(out: Array, x: Array, adapter: Array, factors: LowRank) -> Array:
    """Add each token's LoRA product to `out`.

    out: f32[T, out]; x: [T, in]; adapter: i32[T] -> f32[T, out]. Every token is multiplied by every
    adapter, in two plain matmuls, and a mask keeps the product with its own.
    """
    up, count = _up_by_part(factors), len(factors.up)
    narrow = Dense(factors.down).product(x, jnp.float32)
    narrow = jnp.where((adapter[:, None] == jnp.arange(count))[:, :, None, None], narrow, 0)
    wide = Dense(up.reshape(-1, up.shape[-1]).T).product(narrow.reshape(len(x), -1), jnp.float32)
    return out + wide


def add_low_rank_in_order(
    multiply: Callable[[Array, Array], Array],
    out: Array,
    x: Array,
    adapter: Array,
    factors: LowRank,
) -> Array:
    """`add_low_rank_xla` on a batch-invariant matmul.

    Each LoRA slot has its own two products, so an adapter has the same bits in any slot.
    """
    x = x.astype(factors.down.dtype)
    for lora_slot, (down, up) in enumerate(zip(factors.down, _up_by_part(factors), strict=True)):
        narrow = multiply(x, down.reshape(-1, x.shape[1])).astype(x.dtype)
        padding = [(0, 0), (0, -narrow.shape[1] % RUN)]
        wide = multiply(jnp.pad(narrow, padding), jnp.pad(up.reshape(-1, up.shape[-1]).T, padding))
        out += jnp.where((adapter == lora_slot)[:, None], wide, 0)
    return out


def _up_by_part(factors: LowRank) -> Array:
    """`up` as [L, P, K, out], with zeros at the outputs that come from the other parts."""
    (ends, parts), num_parts = np.array(factors.runs).T, factors.ranks.shape[1]
    part_of = np.repeat(parts, np.diff(ends, prepend=0)) if num_parts > 1 else 0
    return jnp.where(part_of == jnp.arange(num_parts)[:, None, None], factors.up[:, None], 0)


def add_low_rank_native(out: Array, x: Array, adapter: Array, factors: LowRank) -> Array:
    """`add_low_rank_xla` as a native kernel, which multiplies a token by its adapter alone."""
    runs = np.array(factors.runs, np.int32)
    return calls.add_low_rank(
        out, x.astype(jnp.float32), adapter, factors.down, factors.up, factors.ranks, runs
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted(Matrix):
    """A matrix of any type with LoRA applied, for one step.

    A tied table has separate factors for its two uses, as the head and as the embedding.
    """

    base: Matrix
    adapter: Array  # i32[T]
    for_product: LowRank
    for_rows: LowRank | None
    add: AddLowRank = field(metadata={"static": True})
    weighted_sum: Callable[[Array, Array], Array] = field(metadata={"static": True})

    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        out = self.base.product(x, dtype)
        flat = out.reshape(len(x), -1).astype(jnp.float32)
        return (
            self.add(flat, x, self.adapter, self.for_product).reshape(out.shape).astype(out.dtype)
        )

    def rows(self, indices: Array) -> Array:
        assert self.for_rows
        factors, rows = self.for_rows, self.base.rows(indices)
        adapter = jnp.where(self.adapter == NO_ADAPTER, len(factors.up), self.adapter)
        narrow = factors.up.at[adapter, :, indices].get(mode="fill", fill_value=0)
        down = factors.down.at[adapter, 0].get(mode="clip")
        return rows + self.weighted_sum(down, narrow.astype(jnp.float32))


def with_adapters(params: Any, bank: dict[str, LowRank], adapter: Array, ops: Any) -> Any:
    """Wrap each parameter whose path is in `bank` as Adapted.

    `ops` is the model's table of operations.
    """
    flat = traverse_util.flatten_dict(params, sep="/")
    for path in flat.keys() & bank.keys():
        base = flat[path] if isinstance(flat[path], Matrix) else Dense(flat[path])
        for_rows = (
            bank.get("embedding")
            if path == "head"
            else bank[path]
            if path.endswith("embedding")
            else None
        )
        flat[path] = Adapted(
            base, adapter, bank[path], for_rows, ops.add_low_rank, ops.weighted_sum
        )
    return traverse_util.unflatten_dict(flat, sep="/")
