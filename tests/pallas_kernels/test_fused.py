"""The kernels between the matmuls answer to their references, and those to float64."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.cpu.calls import rope_store_native
from jaxserve.ops.cpu.sampling import find_cutoff_native
from pallas_kernels.cutoff.reference import NO_CUTOFF, distance, find_cutoff_xla
from pallas_kernels.norm.reference import add_norm_xla
from pallas_kernels.rope.reference import HeadNorms, Rotation, rope_store_xla
from tests.helpers.kernels import EACH_BACKEND, WAYS, grids_of, kernel
from tests.helpers.serving import need_native_kernels

# Sums in another order differ in their last bits, which can move a bfloat16 by one step.
TOLERANCE = {"float32": 1e-5, "bfloat16": 2**-7}


def random(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_close(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        tolerance = TOLERANCE[ours.dtype.name]
        ours, theirs = (np.asarray(x, np.float32) for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("width", "dtype"), [(8, "float32"), (576, "float32"), (2560, "bfloat16")])
def test_add_norm(way, width, dtype):
    inputs = random(5, width), random(6, width, dtype=dtype)[:5], random(width, dtype=dtype)
    wanted = jax.jit(functools.partial(add_norm_xla, eps=0.1, dtype=dtype))(*inputs)
    assert_close(kernel("add_norm", way)(*inputs, eps=0.1, dtype=dtype), wanted)
    residual, update, scale = (np.asarray(x, np.float64) for x in inputs)
    total = residual + update
    exact = total / np.sqrt((total**2).mean(axis=1, keepdims=True) + 0.1) * scale
    assert_close(wanted, [jnp.asarray(total, "float32"), jnp.asarray(exact, dtype)])


@pytest.mark.parametrize("way", [*WAYS, "native"])
@pytest.mark.parametrize(
    ("group", "extra", "head_dim", "pairs", "has_norms", "dtype"),
    [
        (4, 0, 128, 64, True, "bfloat16"),  # Qwen3
        (3, 0, 80, 40, False, "float32"),  # no size is a power of two
        (2, 2, 64, 8, True, "float32"),  # Qwen3.5: gates, and most of a head does not turn
        (0, 0, 32, 16, True, "float32"),  # a block drafter's context
    ],
)
def test_rope_store(way, group, extra, head_dim, pairs, has_norms, dtype):
    if way == "native":
        need_native_kernels()
    store = rope_store_native if way == "native" else kernel("rope_store", way)
    qkv = random(5, 2, group + 2 + extra, head_dim, dtype=dtype)
    qkv[1, 0, group + 1, 3], qkv[2, 1, group + 1, -1] = np.nan, -np.inf
    norms = HeadNorms(*random(2, head_dim, dtype=dtype)) if has_norms else HeadNorms()
    angles, pool = random(5, pairs), random(2, 2, 3, 16, head_dim, dtype=dtype)
    write_at = np.int32([47, 0, 17, 48, 2**30])  # the last two are padding
    inputs = qkv, norms, Rotation(np.cos(angles), np.sin(angles)), write_at, pool
    wanted, (queries, filled) = (
        jax.device_get(jax.jit(functools.partial(function, group=group, eps=0.1))(*inputs))
        for function in (rope_store_xla, store)
    )
    assert_close((queries, filled), wanted)
    assert np.flatnonzero((filled != pool).any(axis=(0, 1, 4))).tolist() == [0, 17, 47]
    assert (np.isnan(filled[0]).sum(), np.isfinite(filled[1]).all()) == (2, True)


@pytest.mark.parametrize("way", [*WAYS, "xla", "native"])
@pytest.mark.parametrize("by_mass", [False, True])
@pytest.mark.parametrize(
    ("length", "is_invariant"), [(5, False), (1000, False), (16_461, False), (16_461, True)]
)
def test_find_cutoff(way, by_mass, length, is_invariant):
    if way == "native":
        need_native_kernels()
    find = {"xla": find_cutoff_xla, "native": find_cutoff_native}.get(way)
    find = find or kernel("find_cutoff", way, is_invariant=is_invariant)
    values = -np.abs(np.round(8 * random(4, length)) / 2)  # many tie
    values[3, 2:] = -np.inf
    ranked = -np.sort(-values)
    reached = np.cumsum(np.exp(ranked) if by_mass else np.ones_like(ranked), axis=1)
    last = np.array([0, length // 2, 0, 1])
    # A mass is asked for with some slack, since its sum depends on the order.
    target = reached[np.arange(4), last] - by_mass * np.exp(ranked[np.arange(4), last]) / 2
    is_wanted = np.array([True, True, False, True])
    got = find(
        jnp.asarray(values), jnp.asarray(target, "float32"), jnp.asarray(is_wanted), by_mass=by_mass
    )
    wanted = np.where(is_wanted, distance(ranked[np.arange(4), last]), NO_CUTOFF)
    assert got.tolist() == wanted.tolist()


@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_a_vocabulary_is_read_8_times_and_by_many_programs_at_once(backend):
    find = functools.partial(kernel("find_cutoff", backend), by_mass=True)
    grids = grids_of(find, jnp.zeros((1, 151_936)), jnp.ones(1), jnp.ones(1, bool))
    assert [math.prod(grid) for grid in grids] == [75] * 8
