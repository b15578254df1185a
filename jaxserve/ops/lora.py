"""LoRA: a matrix to which each token's own adapter adds a product of low rank.

L counts the adapters on the device, P the checkpoint's matrices that are joined in one, and K is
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """What adapters add to one matrix. A single adapter's lacks the first axis."""

    down: Any  # [L, P, K, in], PEFT's A
    up: Any  # [L, K, out], its B times the scale, with the outputs in the matrix's own order
    ranks: Any  # i32[L, P], beyond which both are zero
    # The outputs in runs that come from one of the P: where each run ends, and from which.
    runs: tuple[tuple[int, int], ...] = field(metadata={"static": True})


AddLowRank = Callable[[Array, Array, Array, LowRank], Array]


def add_low_rank_xla(out: Array, x: Array, adapter: Array, own: LowRank) -> Array:
    """out: f32[T, out]; x: [T, in]; adapter: i32[T] -> f32[T, out].

    Every token meets every adapter, in two plain matmuls, and a mask keeps its own.
    """
    (ends, parts), (count, num_parts) = np.array(own.runs).T, own.ranks.shape
    part_of = np.repeat(parts, np.diff(ends, prepend=0)) if num_parts > 1 else 0
    up = jnp.where(part_of == jnp.arange(num_parts)[:, None, None], own.up[:, None], 0)
    narrow = Dense(own.down).product(x, jnp.float32)
    narrow = jnp.where((adapter[:, None] == jnp.arange(count))[:, :, None, None], narrow, 0)
    wide = Dense(up.reshape(-1, up.shape[-1]).T).product(narrow.reshape(len(x), -1), jnp.float32)
    return out + wide


def add_low_rank_native(out: Array, x: Array, adapter: Array, own: LowRank) -> Array:
    """The same on the CPU, where a token meets its own adapter alone."""
    runs = np.array(own.runs, np.int32)
    return calls.add_low_rank(
        out, x.astype(jnp.float32), adapter, own.down, own.up, own.ranks, runs
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted(Matrix):
    """A matrix of any kind, for one step. A tied table has one addition for each of its uses."""

    base: Matrix
    adapter: Array  # i32[T]
    for_product: LowRank
    for_rows: LowRank | None
    add: AddLowRank = field(metadata={"static": True})

    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        out = self.base.product(x, dtype)
        flat = out.reshape(len(x), -1).astype(jnp.float32)
        return (
            self.add(flat, x, self.adapter, self.for_product).reshape(out.shape).astype(out.dtype)
        )

    def rows(self, indices: Array) -> Array:
        assert self.for_rows
        own, rows = self.for_rows, self.base.rows(indices)
        adapter = jnp.where(self.adapter == NO_ADAPTER, len(own.up), self.adapter)
        narrow = own.up.at[adapter, :, indices].get(mode="fill", fill_value=0)
        down = own.down.at[adapter, 0].get(mode="clip")
        return rows + (narrow.astype(jnp.float32)[:, :, None] * down).sum(axis=1)


def with_adapters(params: Any, bank: dict[str, LowRank], adapter: Array, add: AddLowRank) -> Any:
    """`bank` is by the parameters' paths. Those of a block drafter stay as they are."""
    if "target" in params:
        return params | {"target": with_adapters(params["target"], bank, adapter, add)}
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
        flat[path] = Adapted(base, adapter, bank[path], for_rows, add)
    return traverse_util.unflatten_dict(flat, sep="/")
