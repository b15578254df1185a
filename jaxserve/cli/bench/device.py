"""What the device can do at best, and how device work is timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.cpu_kernels import library
from jaxserve.cpu_kernels.calls import Panels
from jaxserve.models.layers import linear

RUN_SECONDS, NUM_RUNS, MAX_CALLS = 0.05, 5, 200


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def seconds_a_call(call: Callable[[], Any]) -> float:
    """The median of several runs. Calls are queued, so that launching hides behind the device."""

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
    bytes_a_second: float
    flops_a_second: float

    @classmethod
    def measure(cls) -> "Roofline":
        """From a product that only reads memory, and one that only computes."""
        depth, rows = (8192, 8192) if on_gpu() else (512, 768)
        large, small = _ones(depth, 2**17 if on_gpu() else 2**18), _ones(depth, 8192)
        few, many, product = jnp.ones((2, depth)), jnp.ones((rows, depth)), jax.jit(linear)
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


def _ones(*shape: int) -> Any:
    if on_gpu() or not library.load():
        return jnp.ones(shape, jnp.bfloat16 if on_gpu() else jnp.float32)
    return jax.device_put(Panels.of(np.ones(shape, jnp.bfloat16), np.dtype("f4")))
