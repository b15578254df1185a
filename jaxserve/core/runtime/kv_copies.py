"""Copy pages and snapshots out of the pools and back into them, on the device.

A page's *record* is its part of every pool of its kind, flattened, in one row for each dtype.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.core.runtime.compiling.compiler import Program
from jaxserve.core.runtime.compiling.warmup import WarmupShape
from jaxserve.core.runtime.model_runner import ModelRunner
from jaxserve.core.runtime.model_state import ModelState, table_of
from jaxserve.core.scheduling.offloading import Kind
from jaxserve.models.recurrent import RecurrentCache
from jaxserve.ops.sharding import shape_on

BLOCK_PAGES = 8  # in one launch, unless there are fewer
MAX_COPIED_BYTES = 2**29  # on the device, on their way out or in
_PAGE_AXIS = 2  # of a layer's pool


class Part(NamedTuple):
    """An array with a slice for each page: its place among the state's leaves, and the axis."""

    leaf: int
    axis: int


Layout = tuple[tuple[Part, ...], ...]  # the parts of each dtype


def read_pages(variant: tuple[Layout, int], state: ModelState, pages: Array) -> list[Array]:
    """The records of `pages`, i32[n], as one array [n, values] for each dtype."""
    leaves = jax.tree.leaves(state)

    def record(page: Array) -> list[Array]:
        return [
            jnp.concatenate(
                [
                    lax.dynamic_slice_in_dim(leaves[leaf], page, 1, axis).ravel()
                    for leaf, axis in parts
                ]
            )
            for parts in variant[0]
        ]

    return lax.map(record, pages)


def write_pages(
    variant: tuple[Layout, int], state: ModelState, pages: Array, records: list[Array]
) -> ModelState:
    """The reverse of `read_pages`."""
    leaves, structure = jax.tree.flatten(state)

    def write(pools: dict[int, Array], page_and_rows: Any) -> tuple[dict[int, Array], None]:
        page, rows = page_and_rows
        for parts, row in zip(variant[0], rows, strict=True):
            start = 0
            for leaf, axis in parts:
                shape = _slice_shape(pools[leaf], axis)
                values = row[start : (start := start + math.prod(shape))].reshape(shape)
                pools[leaf] = lax.dynamic_update_slice_in_dim(pools[leaf], values, page, axis)
        return pools, None

    written = {leaf: leaves[leaf] for parts in variant[0] for leaf, _ in parts}
    written = lax.scan(write, written, (pages, records))[0]
    return jax.tree.unflatten(structure, [written.get(at, leaf) for at, leaf in enumerate(leaves)])


class KvCopies:
    """Launches those two programs on a model's pools."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, compiler, leaves = runner, runner.compiler, jax.tree.leaves(runner.state)
        self._layouts = _layouts(runner)
        # The dtype and the length of each row of a record.
        self.rows: dict[Kind, list[tuple[np.dtype, int]]] = {
            kind: [
                (
                    leaves[parts[0].leaf].dtype,
                    sum(math.prod(_slice_shape(leaves[leaf], axis)) for leaf, axis in parts),
                )
                for parts in layout
            ]
            for kind, layout in self._layouts.items()
        }
        self._read = Program(compiler, read_pages, is_graph=False)
        self._write = Program(
            compiler, write_pages, donate=(0,), outputs=runner.state_shardings, is_graph=False
        )

    def record_bytes(self, kind: Kind) -> int:
        return sum(dtype.itemsize * length for dtype, length in self.rows[kind])

    def blocks(self, kind: Kind, count: int) -> Iterator[slice]:
        """Cut so many pages into runs whose lengths have a program."""
        whole = 0 if kind is Kind.SNAPSHOT else count - count % BLOCK_PAGES
        yield from (slice(at, at + BLOCK_PAGES) for at in range(0, whole, BLOCK_PAGES))
        yield from (slice(at, at + 1) for at in range(whole, count))

    def read(self, kind: Kind, pages: Sequence[int]) -> list[Array]:
        return self._read((self._layouts[kind], len(pages)), *self._arguments(kind, pages))

    def write(self, kind: Kind, pages: Sequence[int], records: list[Any]) -> Any:
        variant = self._layouts[kind], len(pages)
        self._runner.state = self._write(variant, *self._arguments(kind, pages), records)
        return self._runner.state.hidden

    def warmup_shapes(self) -> Iterator[WarmupShape]:
        for kind in filter(self._layouts.get, self._layouts):  # all layers may have windows
            for count in {1} if kind is Kind.SNAPSHOT else {1, BLOCK_PAGES}:
                yield WarmupShape(functools.partial(self._warm_up, kind, [0] * count))

    def _warm_up(self, kind: Kind, pages: list[int]) -> Any:
        records, mesh = self.read(kind, pages), self._runner.ops.mesh
        if self._runner.compiler.is_ahead:
            records = [shape_on(mesh, each.shape, each.dtype) for each in records]
        return self.write(kind, pages, records)

    def _arguments(self, kind: Kind, pages: Sequence[int]) -> tuple[ModelState, np.ndarray]:
        first = self._runner.limits.max_num_seqs if kind is Kind.SNAPSHOT else 0
        return self._runner.state, first + np.array(pages, np.int32)


def _layouts(runner: ModelRunner) -> dict[Kind, Layout]:
    """The parts of each kind of record. A drafter's KV and states go with the whole pages."""
    state, layers = runner.state, runner.model.arch.layers
    leaves, structure = jax.tree.flatten(state)
    places = jax.tree.unflatten(structure, range(len(leaves)))
    parts: dict[Kind, list[Part]] = {Kind.WHOLE: []}
    for at, pool in enumerate(places.pools):
        if isinstance(pool, RecurrentCache):
            parts.setdefault(Kind.SNAPSHOT, []).extend(
                Part(int(leaf), 0) for leaf in jax.tree.leaves(pool[:2])
            )
        elif pool is not None:
            is_window = at < len(layers) and table_of(layers[at], runner.limits)
            kind = Kind.WINDOW if is_window else Kind.WHOLE
            parts.setdefault(kind, []).append(Part(pool, _PAGE_AXIS))
    if places.target_states:
        parts[Kind.WHOLE].append(Part(places.target_states.by_page, 0))

    def by_dtype(parts: list[Part]) -> Layout:
        dtypes = dict.fromkeys(leaves[part.leaf].dtype for part in parts)
        return tuple(tuple(p for p in parts if leaves[p.leaf].dtype == dtype) for dtype in dtypes)

    return {kind: by_dtype(each) for kind, each in parts.items()}


def _slice_shape(array: Any, axis: int) -> tuple[int, ...]:
    return *array.shape[:axis], 1, *array.shape[axis + 1 :]
