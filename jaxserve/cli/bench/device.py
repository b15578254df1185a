"""What the device can do at best, and how device work is timed."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxserve.cli.bench.shapes import QWEN3_1_7B, QWEN3_4B
from jaxserve.core.engine.generation import GenerationEngine
from jaxserve.core.loading.capacity import GIB, free_bytes
from jaxserve.ops.cpu import library
from jaxserve.ops.matrices import Dense, Matrix, Panels, Transposed
from jaxserve.ops.quantised_matrix import QuantisedPanels
from pallas_kernels.matmul.quantised import BITS, Quantised

RUN_SECONDS, NUM_RUNS, MAX_CALLS = 0.05, 5, 200
QWEN3_4B_BYTES = 18 * GIB  # 7.5 of weights, 2.5 to work in, and KV for over a hundred clients


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def dense_shape(on_a_cpu: dict[str, Any]) -> dict[str, Any]:
    """Qwen3-4B's config.json, or Qwen3-1.7B's on a card that cannot hold that and its KV."""
    if not on_gpu():
        return on_a_cpu
    return QWEN3_4B if free_bytes(jax.devices()[0]) >= QWEN3_4B_BYTES else QWEN3_1_7B


def seconds_a_call(call: Callable[[], Any]) -> float:
    """Time a call, as the median of several runs. Calls are queued to hide their launches."""

    def run(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - started) / count

    run(1)
    count = min(int(RUN_SECONDS / run(1)) + 1, MAX_CALLS)
    return statistics.median(run(count) for _ in range(NUM_RUNS))


class Roofline(NamedTuple):
    """The device's best memory bandwidth and arithmetic rate."""

    bytes_a_second: float
    flops_a_second: float

    @classmethod
    def measure(cls) -> "Roofline":
        """Time one matmul that is bound by memory, and one that is bound by arithmetic."""
        depth, rows = (8192, 8192) if on_gpu() else (512, 768)
        large, small = _ones(2**17 if on_gpu() else 2**18, depth), _ones(8192, depth)
        few, many, product = jnp.ones((2, depth)), jnp.ones((rows, depth)), jax.jit(_product)
        num_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(large))
        return cls(
            num_bytes / seconds_a_call(lambda: product(few, large)),
            2 * rows * depth * 8192 / seconds_a_call(lambda: product(many, small)),
        )

    def seconds(self, num_bytes: float, flops: float) -> float:
        return max(num_bytes / self.bytes_a_second, flops / self.flops_a_second)

    def __str__(self) -> str:
        kind, rates = jax.devices()[0].device_kind, [rate / 1e9 for rate in self]
        return f"{kind}: reads {rates[0]:,.0f} GB/s and computes {rates[1]:,.0f} GFLOP/s"


def ideal_step_seconds(
    roofline: Roofline,
    engine: GenerationEngine,
    num_tokens: int,
    context: float,
    idle_weights: int = 0,
) -> float:
    """The roofline's time for a step that reads the weights once, and `context` tokens of KV.

    Each token is multiplied by every weight but the `idle_weights`.
    """
    weights, pools = jax.tree.leaves(engine.runner.params), engine.runner.state.pools
    arrays = jax.tree.leaves(
        engine.runner.params, lambda x: isinstance(x, Quantised | QuantisedPanels)
    )
    kv_bytes = sum(pool.nbytes for pool in pools if isinstance(pool, jax.Array))
    num_bytes = (
        sum(x.nbytes for x in weights) + context * kv_bytes / engine.card.limits.kv_cache_tokens
    )
    return roofline.seconds(
        num_bytes, 2 * num_tokens * (sum(map(_num_values, arrays)) - idle_weights)
    )


def _num_values(array: Any) -> int:
    if isinstance(array, QuantisedPanels):
        codes = array.fields[-1]
        return (
            array.words.size
            // array.words.shape[-2]
            * codes.num_entries
            * (1 + (BITS[array.kind] < 8))
        )
    return math.prod(array.shape)


def _product(x: jax.Array, matrix: Matrix) -> jax.Array:
    return matrix.product(x)


def _ones(*shape: int) -> Matrix:
    ones = jnp.ones(shape, jnp.bfloat16)
    if on_gpu():
        return Dense(ones)
    return (Panels if library.load() else Transposed).of(ones, jnp.float32, is_compact=True)
