"""Many small arrays as one int32 upload or download, since each transfer costs the host time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

NO_TOKEN = 2**30  # padding, as an id or an index. It reads as zeros, which a native matmul skips.


def split(packed: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    views, start = [], 0
    for shape in shapes:
        views.append(packed[start : (start := start + math.prod(shape))].reshape(shape))
    return views


def zeros_for(shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    return np.zeros(sum(map(math.prod, shapes)), np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Download:
    """A tree of int32 and float32 arrays that crosses to the host in one transfer."""

    words: Array
    structure: Any = field(metadata={"static": True})
    leaves: tuple[Any, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Download":
        leaves, structure = jax.tree.flatten(tree)
        words = [lax.bitcast_convert_type(leaf, jnp.int32).ravel() for leaf in leaves]
        bounds = itertools.pairwise(itertools.accumulate((x.size for x in leaves), initial=0))
        kinds = tuple((*at, x.dtype, x.shape) for at, x in zip(bounds, leaves, strict=True))
        return cls(jnp.concatenate(words), structure, kinds)

    def start(self) -> "Download":
        """Have it cross as soon as it is computed. While compiling ahead there is only a shape."""
        if isinstance(self.words, Array):
            self.words.copy_to_host_async()
        return self

    def wait(self) -> Any:
        """The same tree, as numpy arrays."""
        words = np.asarray(self.words)
        views = (words[a:b].view(dtype).reshape(shape) for a, b, dtype, shape in self.leaves)
        return self.structure.unflatten(views)


def in_blocks(entries: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """i32[fields, count] -> arrays i32[fields, length], the last one padded with NO_TOKEN."""
    for start in range(0, entries.shape[1], length):
        block = np.full((len(entries), length), NO_TOKEN, np.int32)
        own = entries[:, start : start + length]
        block[:, : own.shape[1]] = own
        yield block
