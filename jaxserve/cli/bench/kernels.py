"""Time each kernel beside its reference, `jax.nn.dot_product_attention` and the roofline."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as kernels
from jaxserve.checkpoint.gguf.blocks import UNPACKERS
from jaxserve.checkpoint.quantisation.rounding import quantise
from jaxserve.cli.bench.device import Roofline, on_gpu, seconds_a_call
from jaxserve.config import PAGE_TOKENS
from jaxserve.ops.cpu import library
from jaxserve.ops.cpu.calls import paged_attention_native
from jaxserve.ops.quantised_matrix import QuantisedPanels
from pallas_kernels import fp8
from pallas_kernels.backends import load_kernel
from pallas_kernels.cutoff.reference import find_cutoff_xla
from pallas_kernels.delta.reference import Spans, delta_spans_xla
from pallas_kernels.matmul.quantised import Quantised
from pallas_kernels.matmul.reference import grouped_matmul_xla, quantised_matmul_xla
from pallas_kernels.norm.reference import add_norm_xla
from pallas_kernels.rope.reference import HeadNorms, Rotation, rope_store_xla

HEADING = f"{'case':34}{'kernel':30}{'µs':>10}  of roofline  off reference"
BLOCKS = (16, 32, 64, 128)
# Lines, keys, warps and stages. Mosaic always has four warps.
PREFILL_TILES = [
    (64, 64, 4, 3),
    (128, 32, 8, 3),
    (128, 64, 8, 3),
    (128, 64, 8, 4),
    (128, 128, 8, 2),
]
# Outputs, inputs, warps and stages. Only Triton's can be chosen.
MATMUL_TILES = [(64, 256, 4, 3), (64, 128, 4, 5), (128, 128, 8, 4)]
TUNING_LABEL = ", trying "
KINDS = ("fp8", "int8", "int4", "Q6_K")
TOLERANCE = 2**-6  # a few steps of bfloat16
Calls = dict[str, Callable[[], Any]]


class Case(NamedTuple):
    """One problem, its cost for the roofline, and the calls that solve it, by label."""

    name: str
    num_bytes: int
    flops: float
    calls: Calls  # one is the "reference"; those of "jax.nn" have other inputs


class Sweep(NamedTuple):
    """Which forms of the Pallas kernels to run."""

    length: int
    backends: Sequence[str]
    tunes: bool  # other tiles are tried beside each kernel's own

    @property
    def kv_heads(self) -> int:
        """The KV heads of the cases: Qwen3-4B's 8, or 1 for the interpreter, which is slow."""
        return 1 if self.backends and not on_gpu() else 8

    def of(self, name: str, *inputs: Any, label: str = "", **options: Any) -> Calls:
        """One call of the named kernel for each backend."""
        calls: Calls = {}
        for backend in self.backends:
            kernel = functools.partial(
                load_kernel(name, backend), interpret=not on_gpu(), **options
            )
            calls[backend + label] = functools.partial(jax.jit(kernel), *inputs)
        return calls

    def tuned(self, name: str, *inputs: Any, **choices: Sequence[Any]) -> Calls:
        """A call for each backend and each value of an option, if tiles are being tuned."""
        calls: Calls = {}
        for option, values in choices.items():
            for value in values if self.tunes else ():
                calls |= self.of(name, *inputs, label=f"{TUNING_LABEL}{value}", **{option: value})
        return calls

    def pair(self, name: str, reference: Any, *inputs: Any, **options: Any) -> Calls:
        """A call of the reference, and one of the named kernel for each backend."""
        plain = functools.partial(jax.jit(functools.partial(reference, **options)), *inputs)
        return {"reference": plain} | self.of(name, *inputs, **options)

    def paged(self, *inputs: Any, **extras: Any) -> Calls:
        """Calls of paged attention and its reference, with the engine's choice of prefill tile."""
        calls = self._replace(backends=()).pair("", kernels.paged_attention_xla, *inputs, **extras)
        capability = getattr(jax.devices()[0], "compute_capability", "9.0")
        for backend in self.backends:
            tile = load_kernel("prefill_tile", backend)(capability, inputs[0].shape[2])
            alone = self._replace(backends=[backend])
            calls |= alone.of("paged_attention", *inputs, prefill_tile=tile, **extras)
        return calls


def results(
    roofline: Roofline, length: int, backends: Sequence[str], *, is_check: bool = False
) -> Iterator[tuple[dict[str, Any], str]]:
    """Time every case, and compare each kernel's output with the reference's.

    On a CPU the Pallas kernels are interpreted, so only a check runs them there, and once.
    """
    sweep = Sweep(length, backends if is_check or on_gpu() else (), tunes=not is_check)
    paged = [(1, 1, 8 * length), (16, 1, length), (1, length, length), (1, 100, 16 * length)]
    cases: list[Callable[[Sweep], Case]] = [functools.partial(_paged, *shape) for shape in paged]
    cases += [functools.partial(_packed, *heads) for heads in [(4, 256), (1, 64)]]
    cases += [_ragged, functools.partial(_ragged, is_fp8=True), _add_norm, _rope_store]
    cases += [functools.partial(_delta, is_prompt=is_prompt) for is_prompt in (False, True)]
    cases += [functools.partial(_rope_store, is_fp8=True), functools.partial(_ragged, window=100)]
    cases += [functools.partial(_grouped, kind, count) for kind, count in [(None, 4), ("int4", 64)]]
    cases += [functools.partial(_quantised, kind, count) for kind in KINDS for count in (1, 64)]
    cases += [functools.partial(_cutoff, *kind) for kind in [(4, False), (4, True), (64, True)]]
    for make in cases:
        case, wanted = make(sweep), None
        for kernel, call in ({"reference": case.calls["reference"]} | case.calls).items():
            row: dict[str, Any] = {"case": case.name, "kernel": kernel}
            try:
                started = time.perf_counter()
                got = jax.tree.map(lambda x: np.asarray(x, np.float64), call())
                wanted = got if kernel == "reference" else wanted
                is_interpreted = is_check and not on_gpu()
                seconds = time.perf_counter() - started if is_interpreted else seconds_a_call(call)
            except (jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:
                row["error"] = outcome = f"{' '.join(str(error).split()):.200}"
                row["failed"] = (
                    TUNING_LABEL not in kernel and "jax.nn" not in kernel
                )  # it may not fit
            else:
                share = roofline.seconds(case.num_bytes, case.flops) / seconds
                row |= {"microseconds": seconds * 1e6, "roofline_share": share}
                outcome = f"{seconds * 1e6:10,.0f}  {share:11.0%}"
                if wanted is not None and not kernel.startswith(("reference", "jax.nn")):
                    row["off_reference"] = off = _difference(got, wanted)
                    row["failed"] = not off <= TOLERANCE
                    outcome += f"  {off:13.0e}"
            yield row, f"{case.name:<34}{kernel:<30}{outcome}"


def _difference(got: Any, wanted: Any) -> float:
    """The largest relative error of any vector, such as one head of one token."""
    errors = []
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        if ours.ndim == 1:  # cutoffs, which are the bits of a logit
            ours, theirs = (x.astype(np.int32).view(np.float32)[:, None] for x in (ours, theirs))
        error, size = (np.linalg.norm(x, axis=-1) for x in (ours - theirs, theirs))
        errors.append(np.max(error / np.maximum(size, 1e-6)))
    return float(np.max(errors))


def _random(*shape: int, dtype: Any = None) -> jax.Array:
    values = np.resize(np.random.default_rng(0).standard_normal(100_003, np.float32), shape)
    return jnp.asarray(values, dtype or (jnp.bfloat16 if on_gpu() else jnp.float32))


def _dense(queries: jax.Array, keys: jax.Array, *, causal: bool) -> Calls:
    name: Any = "cudnn" if on_gpu() else "xla"
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=causal, implementation=name)
    return {f"jax.nn, {name}": functools.partial(jax.jit(attend), queries, keys, keys + 1)}


def _paged(num_rows: int, num_queries: int, length: int, sweep: Sweep) -> Case:
    heads, kv_heads, size = 4 * sweep.kv_heads, sweep.kv_heads, 128
    length = max(length, num_queries)
    num_pages, ones = num_rows * -(-length // PAGE_TOKENS), np.ones(num_rows, np.int32)
    table = np.random.default_rng(0).permutation(num_pages).reshape(num_rows, -1)
    fields = np.arange(num_rows) * num_queries, ones * num_queries, ones * length, table
    rows = kernels.PagedRows(*(jnp.asarray(field, jnp.int32) for field in fields))
    queries = _random(num_rows * num_queries, heads, size)
    inputs = queries, _random(2, kv_heads, num_pages, PAGE_TOKENS, size), rows
    tiles = {"prefill_tile": PREFILL_TILES} if num_queries > 1 else {"block_keys": BLOCKS}
    calls = sweep.paged(*inputs) | sweep.tuned("paged_attention", *inputs, **tiles)
    if not on_gpu() and library.load():
        calls["native"] = functools.partial(jax.jit(paged_attention_native), *inputs)
    if num_queries in (1, length):
        keys = _random(num_rows, length, kv_heads, size)
        calls |= _dense(queries.reshape(num_rows, -1, heads, size), keys, causal=num_queries > 1)
    flops = 4 * queries.size * (length - (num_queries - 1) / 2)
    name = f"paged, {num_rows} x {num_queries} over {length}"
    return Case(name, inputs[1].nbytes + 2 * queries.nbytes, flops, calls)


def _ragged(sweep: Sweep, is_fp8: bool = False, window: int = 0) -> Case:
    """A mixed step: a decode, drafts under a tail mask, a prompt after a cached prefix, padding."""
    rng, length = np.random.default_rng(0), sweep.length
    query_len, context_len = np.array(
        [[1, 13, 0, length + 70], [length + 3, 141, 0, 2 * length + 99]]
    )
    num_pages = context_len.max() // PAGE_TOKENS + 1
    table = rng.permutation(4 * num_pages).reshape(4, -1)
    queries = _random(query_len.sum() + 5, 4 * sweep.kv_heads, 128)
    fields = query_len.cumsum() - query_len, query_len, context_len, table
    mask = rng.random((len(queries), 29)) < 0.7
    rows = kernels.PagedRows._make([*(jnp.asarray(field, jnp.int32) for field in fields), mask])
    pool = _random(2, sweep.kv_heads, 4 * num_pages, PAGE_TOKENS, 128)
    inputs = queries, fp8.narrow(pool) if is_fp8 else pool, rows
    extras: dict[str, Any] = {}
    if window:
        positions = np.concatenate([*map(np.arange, context_len - query_len, context_len), [0] * 5])
        sinks = _random(queries.shape[1], dtype="f4")
        extras = {"first_seen": jnp.asarray(positions - window), "sinks": sinks}
    name = "paged, window and sinks" if window else "paged, ragged and masked" + ", fp8" * is_fp8
    return Case(name, inputs[1].nbytes, 0, sweep.paged(*inputs, **extras))


def _packed(group: int, size: int, sweep: Sweep) -> Case:
    length, heads = sweep.length, max(2 * sweep.kv_heads, group)
    kv_heads = heads // group
    queries, keys = _random(2 * length, heads, size), _random(2 * length, kv_heads, size)
    rows = kernels.PackedRows(jnp.array([0, length]), jnp.array([length, length]))
    inputs = queries, keys, keys + 1, rows
    calls = sweep.pair("packed_attention", kernels.packed_attention_xla, *inputs)
    calls |= sweep.tuned("packed_attention", *inputs, block_keys=BLOCKS)
    calls |= _dense(*(x.reshape(2, length, -1, size) for x in (queries, keys)), causal=False)
    name = f"packed, 2 x {length}, head {size}"
    return Case(name, 2 * (queries.nbytes + keys.nbytes), 4 * queries.size * length, calls)


def _delta(sweep: Sweep, is_prompt: bool) -> Case:
    heads = num_rows = 2 * sweep.kv_heads
    count, row_indices = sweep.length if is_prompt else num_rows, jnp.arange(num_rows)
    shapes = [(heads, 128), (heads, 128), (heads, 2, 128), (heads, 2), (heads, 2)]
    tokens = kernels.DeltaTokens(*(-abs(_random(count, *s, dtype="f4")) / 16 for s in shapes))
    tokens = tokens._replace(strength=-tokens.strength)
    first = _random(1 if is_prompt else num_rows, heads, 2, 128, 128, dtype="f4")
    rows: Any = kernels.StateRows(row_indices, row_indices, jnp.full(num_rows, num_rows))
    name, reference = "delta_step", kernels.delta_step_xla
    if is_prompt:
        name, reference, rows = (
            "delta_spans",
            delta_spans_xla,
            Spans(*jnp.array([[0], [count], [0], [0]])),
        )

    def advance(step: Any, states: list[jax.Array]) -> Any:
        out, states[0] = step(tokens, states[0], rows)
        return out, states[0]

    steps: dict[str, Any] = {"reference": reference}
    for backend in sweep.backends:
        steps[backend] = functools.partial(load_kernel(name, backend), interpret=not on_gpu())
    calls: Calls = {
        label: functools.partial(advance, jax.jit(step, donate_argnums=1), [first.copy()])
        for label, step in steps.items()
    }
    num_bytes = 2 * first.nbytes + sum(field.nbytes for field in tokens)
    label = f"delta, a prompt of {count}" if is_prompt else f"delta step, {count} rows"
    return Case(label, num_bytes, 7 * count * first[0].size, calls)


def _add_norm(sweep: Sweep) -> Case:
    update = _random(sweep.length, 2560)
    inputs = _random(sweep.length, 2560, dtype="f4")[::-1], update, _random(2560)
    calls = sweep.pair("add_norm", add_norm_xla, *inputs, eps=1e-6, dtype=update.dtype)
    return Case(
        f"add and norm, {sweep.length} tokens", 8 * update.size + 2 * update.nbytes, 0, calls
    )


def _rope_store(sweep: Sweep, is_fp8: bool = False) -> Case:
    """RoPE and the KV write. The pool is not donated, so the time includes a copy of it."""
    length = sweep.length
    qkv, pool = (
        _random(length, sweep.kv_heads, 6, 128),
        _random(2, sweep.kv_heads, length // PAGE_TOKENS + 1, PAGE_TOKENS, 128),
    )
    angles, write_at = _random(length, 64, dtype="f4"), np.random.default_rng(0).permutation(length)
    write_at[::7] = pool.shape[2] * PAGE_TOKENS  # padding
    rotation = Rotation(jnp.cos(angles), jnp.sin(angles))
    norms = HeadNorms(*_random(2, 128))
    if is_fp8:  # keys stay as they are, or the last bit of a rotation would decide a whole code
        pool, norms = fp8.narrow(pool), norms._replace(keys=None)
        rotation = Rotation(jnp.ones_like(angles), jnp.zeros_like(angles))
    inputs = qkv, norms, rotation, jnp.asarray(write_at), pool
    calls = sweep.pair("rope_store", rope_store_xla, *inputs, group=4, eps=1e-6)
    name = f"rope and store, {length} {'in fp8' if is_fp8 else 'tokens'}"
    return Case(name, 2 * (qkv.nbytes + pool.nbytes), 0, calls)


def _quantised(kind: str, num_tokens: int, sweep: Sweep) -> Case:
    """A quantised matmul, which at the default length is Qwen3-4B's gate and up projection."""
    width, depth = 19 * sweep.length // 2, 2560
    matrix = jax.device_put(_random_matrix(kind, width, depth))
    x = _random(num_tokens, depth)
    calls = sweep.pair("quantised_matmul", quantised_matmul_xla, x, matrix)
    tiles = [(outputs, max(num_tokens, 16), *rest) for outputs, *rest in MATMUL_TILES]
    triton = sweep._replace(backends=[each for each in sweep.backends if each == "triton"])
    calls |= triton.tuned("quantised_matmul", x, matrix, tile=tiles)
    if not on_gpu() and library.load_quantised():
        panels = QuantisedPanels.of(matrix, is_exact=False)
        calls["native"] = functools.partial(jax.jit(QuantisedPanels.product), panels, x)
    num_bytes = sum(array.nbytes for array in jax.tree.leaves(matrix))
    return Case(f"{kind} matmul, {num_tokens} x {width}", num_bytes, 2 * x.size * width, calls)


def _grouped(kind: str | None, num_rows: int, sweep: Sweep, count: int = 16) -> Case:
    """A grouped matmul, which at the default length is over some of Qwen3-30B-A3B's experts."""
    width, depth = 3 * sweep.length // 4, 2048
    flat = _random_matrix(kind, count * width, depth) if kind else _random(count * width, depth)
    matrices = jax.tree.map(lambda array: jnp.reshape(array, (count, width, -1)), flat)
    sizes = np.random.default_rng(0).multinomial(num_rows, [1 / count] * count).astype(np.int32)
    x = _random(num_rows, depth)
    calls = sweep.pair("grouped_matmul", grouped_matmul_xla, x, matrices, jnp.asarray(sizes))
    num_bytes = sum(a.nbytes for a in jax.tree.leaves(flat)) * int(np.count_nonzero(sizes)) // count
    return Case(
        f"{kind or 'float'} experts, {num_rows} x {width}", num_bytes, 2 * x.size * width, calls
    )


def _random_matrix(kind: str, width: int, depth: int) -> Quantised:
    rng = np.random.default_rng(0)
    if kind in UNPACKERS:  # bytes below 0x3C are modest as float16, whichever of them are scales
        some = UNPACKERS[kind](rng.integers(0, 0x3C, (127, depth // 256, 210), np.uint8))
    else:
        some = quantise(kind, rng.standard_normal((127, depth)))
    return jax.tree.map(lambda array: np.resize(array, (width, array.shape[1])), some)


def _cutoff(factor: int, by_mass: bool, sweep: Sweep, num_rows: int = 16) -> Case:
    """A sampling cutoff. At the default length, rows are top_k's candidates or a vocabulary."""
    values = -abs(4 * _random(num_rows, factor * sweep.length, dtype="f4"))
    target = 0.8 * jnp.exp(values).sum(axis=1) if by_mass else jnp.arange(1.0, num_rows + 1)
    inputs = values, target, jnp.ones(num_rows, bool)

    calls = sweep.pair("find_cutoff", find_cutoff_xla, *inputs, by_mass=by_mass)
    return Case(
        f"cutoff by {'mass' if by_mass else 'count'}, {num_rows} x {values.shape[1]}",
        values.nbytes,
        0,
        calls,
    )
