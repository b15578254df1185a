"""Each kernel beside `jax.nn.dot_product_attention` and the roofline, at Qwen's head shapes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as kernels
from jaxserve.cli.bench.device import Roofline, on_gpu, seconds_a_call
from jaxserve.config import PAGE_TOKENS
from jaxserve.cpu_kernels import library
from jaxserve.cpu_kernels.calls import paged_attention_native

HEADING = "case                            kernel                      µs  of roofline"
BLOCKS = (None, 16, 32, 64, 128)  # None is the kernel's own choice


class Case(NamedTuple):
    name: str
    num_bytes: int
    flops: float
    calls: dict[str, Callable[[], Any]]


def results(roofline: Roofline, length: int) -> Iterator[tuple[dict[str, Any], str]]:
    """On a CPU the Pallas kernels would be interpreted, so only their twins run."""
    cases: list[Callable[[], Case]]
    cases = [functools.partial(_paged, *shape) for shape in [(1, 1, 8 * length), (16, 1, length)]]
    cases += [functools.partial(_paged, 1, length, length), _delta]
    cases += [functools.partial(_packed, length, *heads) for heads in [(16, 4, 256), (16, 16, 64)]]
    for make in cases:
        case = make()
        for kernel, call in case.calls.items():
            row: dict[str, Any] = {"case": case.name, "kernel": kernel}
            try:
                seconds = seconds_a_call(call)
            except (jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:
                row["error"] = outcome = f"{' '.join(str(error).split()):.80}"  # a tile may not fit
            else:
                share = roofline.seconds(case.num_bytes, case.flops) / seconds
                row |= {"microseconds": seconds * 1e6, "roofline_share": share}
                outcome = f"{seconds * 1e6:10,.0f}  {share:11.0%}"
            yield row, f"{case.name:<32}{kernel:<20}{outcome}"


def _random(*shape: int, dtype: Any = None) -> jax.Array:
    values = np.resize(np.random.default_rng(0).standard_normal(100_003, np.float32), shape)
    return jnp.asarray(values, dtype or (jnp.bfloat16 if on_gpu() else jnp.float32))


def _tiled(kernel: Any, *inputs: Any) -> dict[str, Callable[[], Any]]:
    return {
        f"pallas, {block or 'own'} keys": functools.partial(kernel, *inputs, block_keys=block)
        for block in (BLOCKS if on_gpu() else ())
    }


def _dense(queries: jax.Array, keys: jax.Array, *, causal: bool) -> dict[str, Callable[[], Any]]:
    name: Any = "cudnn" if on_gpu() else "xla"
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=causal, implementation=name)
    return {f"jax.nn, {name}": functools.partial(jax.jit(attend), queries, keys, keys + 1)}


def _paged(num_rows: int, num_queries: int, length: int) -> Case:
    heads, kv_heads, size = 32, 8, 128
    num_pages, each = num_rows * -(-length // PAGE_TOKENS), np.ones(num_rows, np.int32)
    table = np.random.default_rng(0).permutation(num_pages).reshape(num_rows, -1)
    fields = np.arange(num_rows) * num_queries, each * num_queries, each * length, table
    rows = kernels.PagedRows(*(jnp.asarray(field, jnp.int32) for field in fields))
    queries = _random(num_rows * num_queries, heads, size)
    inputs = queries, _random(2, kv_heads, num_pages, PAGE_TOKENS, size), rows
    calls = _tiled(kernels.paged_attention, *inputs)
    if not on_gpu() and library.load():
        calls["native"] = functools.partial(jax.jit(paged_attention_native), *inputs)
    calls["twin"] = functools.partial(kernels.paged_attention_xla, *inputs)
    keys = _random(num_rows, length, kv_heads, size)
    calls |= _dense(queries.reshape(num_rows, -1, heads, size), keys, causal=num_queries > 1)
    flops = 4 * queries.size * (length - (num_queries - 1) / 2)
    name = f"paged, {num_rows} x {num_queries} over {length}"
    return Case(name, inputs[1].nbytes + 2 * queries.nbytes, flops, calls)


def _packed(length: int, heads: int, kv_heads: int, size: int) -> Case:
    queries, keys = _random(2 * length, heads, size), _random(2 * length, kv_heads, size)
    rows = kernels.PackedRows(jnp.array([0, length]), jnp.array([length, length]))
    inputs = queries, keys, keys + 1, rows
    calls = _tiled(kernels.packed_attention, *inputs)
    calls["twin"] = functools.partial(kernels.packed_attention_xla, *inputs)
    calls |= _dense(*(x.reshape(2, length, -1, size) for x in (queries, keys)), causal=False)
    name = f"packed, 2 x {length}, head {size}"
    return Case(name, 2 * (queries.nbytes + keys.nbytes), 4 * queries.size * length, calls)


def _delta(num_rows: int = 16) -> Case:
    shapes = [(16, 128), (16, 128), (16, 2, 128), (16, 2), (16, 2)]
    tokens = kernels.DeltaTokens(*(-abs(_random(num_rows, *s, dtype="f4")) / 16 for s in shapes))
    rows = kernels.StateRows(
        jnp.arange(num_rows), jnp.arange(num_rows), jnp.full(num_rows, num_rows)
    )
    states = [_random(num_rows, 16, 2, 128, 128, dtype="f4")]

    def advance(step: Any) -> Any:
        out, states[0] = step(tokens, states[0], rows)
        return out

    steps = {"pallas": kernels.delta_step} if on_gpu() else {}
    steps["twin"] = kernels.delta_step_xla
    calls: dict[str, Callable[[], Any]] = {
        name: functools.partial(advance, jax.jit(step, donate_argnums=1))
        for name, step in steps.items()
    }
    return Case(f"delta step, {num_rows} rows", 2 * states[0].nbytes, 7 * states[0].size, calls)
