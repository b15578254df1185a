"""What the Mosaic GPU backend asks of every kernel, and all that differs between its targets.

A program is one warpgroup of 128 threads. It has no masked loads, so a register layout must cover
its array exactly. Cards before Hopper copy to shared memory with `cp.async`, and later ones with
TMA. The interpreter knows only TMA, and has no `mma`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike

plgpu: Any = mosaic_gpu  # the type checker may see a JAX that is too old for this file

NUM_WARPS, NUM_LANES = 4, 32
NUM_THREADS = NUM_WARPS * NUM_LANES
MMA_ROWS, MMA_DEPTH, MMA_COLUMNS = 16, 16, 8  # of one warp's product

Copies = Callable[[Array, Array], Sequence[tuple[Any, Any]]]


class Target(NamedTuple):
    """What a kernel is built for: a card with or without TMA, or the interpreter."""

    has_tma: bool
    interpret: bool

    @classmethod
    def current(cls, interpret: bool) -> "Target":
        """The target of the default device, which is the one that Mosaic compiles for."""
        capability = getattr(jax.extend.backend.get_default_device(), "compute_capability", "9.0")
        return cls(interpret or float(capability) >= 9, interpret)

    def can_multiply(self, dtype: DTypeLike) -> bool:
        """Whether `mma` takes this dtype. Tensor cores have no exact float32."""
        return self.interpret or jnp.dtype(dtype).itemsize == 2

    def launch(
        self,
        body: Callable[..., None],
        *,
        name: str,
        grid: tuple[int, ...],
        out_type: Any = (),
        scratch: Sequence[Any] = (),
        approx_math: bool = False,
    ) -> Callable[..., Any]:
        """Make `body` into a kernel that runs once for each point of `grid`.

        `body` gets its program's indices, and then references to inputs, outputs and scratch.

        Programs start in row-major order. The grid is flat, since CUDA's other axes end at 65,535.
        """

        def kernel(*refs: Any) -> None:
            if self.has_tma and not self.interpret:
                plgpu.griddepcontrol_wait()  # it may be launched before the last kernel has ended
            program, indices = lax.axis_index("program"), []
            for axis, length in enumerate(grid):
                indices.append(lax.rem(lax.div(program, math.prod(grid[axis + 1 :])), length))
            body(*indices, *refs)

        kernel.__name__ = name
        return plgpu.kernel(
            kernel,
            out_type=out_type,
            scratch_types=list(scratch),
            grid=(math.prod(grid),),
            grid_names=("program",),
            compiler_params=plgpu.CompilerParams(approx_math=approx_math),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if self.interpret else None,
        )

    def mma(self, sums: Array, left: Array, right: Array) -> Array:
        if self.interpret:
            return sums + jnp.dot(left, right, preferred_element_type=jnp.float32)
        return plgpu.mma(sums, left, right)

    def pipeline(
        self,
        copies: Copies,
        fold: Callable[[Array, Array, Any], Any],
        carry: Any,
        *,
        num_steps: Any,
        num_stages: int,
        num_copies: int,
    ) -> Any:
        """Fold over steps whose inputs are copied to shared memory ahead of their use.

        `copies(step, stage)` gives `num_copies` pairs of source and destination. `fold(step, stage,
        carry)` runs once they have arrived.
        """

        def run(barriers: Any) -> Any:
            def fetch(step: Array) -> None:
                pairs = copies(step, stage := lax.rem(step, num_stages))
                assert len(pairs) == num_copies
                for source, destination in pairs:
                    self._start_copy(source, destination, barriers.at[stage])

            def run_step(step: Array, carry: Any) -> Any:
                stage = lax.rem(step, num_stages)
                is_full = step + num_stages <= num_steps
                self._await_copies(barriers.at[stage], is_full, (num_stages - 1) * num_copies)
                carry = fold(step, stage, carry)

                @pl.when(step + num_stages < num_steps)
                def refill() -> None:
                    if self.has_tma:
                        plgpu.commit_smem()  # TMA does not wait for earlier reads by itself
                    fetch(step + num_stages)

                return carry

            pl.loop(0, jnp.minimum(num_steps, num_stages))(fetch)
            return lax.fori_loop(0, num_steps, run_step, carry)

        return pl.run_scoped(run, plgpu.Barrier(num_arrivals=num_copies, num_barriers=num_stages))

    def _start_copy(self, source: Any, destination: Any, barrier: Any) -> None:
        in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        if self.has_tma:
            plgpu.copy_gmem_to_smem(source, destination, barrier)
        else:
            plgpu.copy_gmem_to_smem(source, destination, oob_mode=in_bounds)

    def _await_copies(self, barrier: Any, is_full: Array, num_later: int) -> None:
        """Wait for a stage's copies. If `is_full`, `num_later` others have started since."""
        if self.has_tma:
            plgpu.barrier_wait(barrier)
        else:
            pl.when(is_full)(lambda: plgpu.wait_gmem_to_smem(num_later))
            pl.when(~is_full)(lambda: plgpu.wait_gmem_to_smem(0))


class MmaLayouts(NamedTuple):
    """The register layouts of a product's operands and sums. Other types can take them too."""

    left: Any
    right: Any
    sums: Any

    @classmethod
    def of(cls, row_warps: int) -> "MmaLayouts":
        """The layouts in which `row_warps` warps share the rows, and the rest the columns."""
        kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
        return cls(*(kind(jnp.bfloat16, m_warps=row_warps) for kind in kinds))


def spread(shape: Sequence[int], max_vector: int = 4, warp_axis: int | None = None) -> Any:
    """A register layout that deals any shape out to the threads. Spare threads hold copies.

    Each thread holds runs of up to `max_vector` values, and neighbouring lanes hold neighbouring
    runs. If the warps share `warp_axis`, a sum over any other axis stays within a warp.
    """
    rank, left = len(shape), list(shape)

    def deal(count: int, axes: Sequence[int]) -> list[int]:
        shares = [1] * rank
        for axis in axes:
            shares[axis] = math.gcd(left[axis], count // math.prod(shares))
            left[axis] //= shares[axis]
        return shares

    beyond_threads = math.prod(shape) // math.gcd(math.prod(shape), NUM_THREADS)
    vector, inner_first = deal(math.gcd(max_vector, beyond_threads), [-1]), range(rank)[::-1]
    if warp_axis is None:
        lanes, warps = deal(NUM_LANES, inner_first), deal(NUM_WARPS, inner_first)
    else:
        warps, lanes = deal(NUM_WARPS, [warp_axis]), deal(NUM_LANES, inner_first)
    warp_tile = tuple(map(math.prod, zip(lanes, vector, strict=True)))
    tile = tuple(map(math.prod, zip(warps, warp_tile, strict=True)))
    layout = mgpu.TiledLayout(
        plgpu.Tiling((tile, warp_tile, tuple(vector))),
        warp_dims=_thread_dims(warps, NUM_WARPS, -3 * rank),
        lane_dims=_thread_dims(lanes, NUM_LANES, -2 * rank),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _thread_dims(shares: Sequence[int], count: int, first_dim: int) -> tuple[Any, ...]:
    copies = count // math.prod(shares)
    dims = tuple(first_dim + axis for axis, share in enumerate(shares) if share > 1)
    return (plgpu.Replicated(copies), *dims) if copies > 1 else dims


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, copy_rows: int) -> Any:
    """Shared memory that copies fill `copy_rows` rows at a time, with few conflicts of banks.

    `cp.async` deals a copy's tiles of 8 rows to the four warps, so their count must allow that.
    """
    itemsize = jnp.dtype(dtype).itemsize
    for swizzle in (128, 64, 32, 16):  # tiles 16 bytes wide need none
        column_tiles, rest = divmod(shape[-1] * itemsize, swizzle)
        if not rest and copy_rows // 8 * column_tiles % NUM_WARPS == 0:
            transforms: list[Any] = [plgpu.TilingTransform((8, swizzle // itemsize))]
            transforms += [plgpu.SwizzleTransform(swizzle)] if swizzle > 16 else []
            return plgpu.SMEM(shape, dtype, transforms=tuple(transforms))
    raise ValueError(f"{copy_rows} rows of {shape[-1]} {dtype} make no four tiles")


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """Store to a reference. From jax 0.12.1, a plain assignment must fill whole 128-byte lines."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)


def filled(shape: tuple[int, ...], value: float, layout: Any) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def repeated(value: Array, shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    """Copies of `value` along a new `axis`, to make `shape`."""
    kept = [each for each in range(len(shape)) if each != axis]
    return plgpu.layout_cast(lax.broadcast_in_dim(value, shape, kept), layout)
