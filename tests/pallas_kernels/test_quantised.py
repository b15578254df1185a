"""The quantised matmul and the fp8 pool, each against NumPy."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxserve.ops.cpu.calls import paged_attention_native, rope_store_native
from pallas_kernels import PagedRows, fp8, paged_attention_xla
from pallas_kernels.matmul.reference import quantised_matmul_xla
from pallas_kernels.rope.reference import HeadNorms, Rotation, move_tokens, rope_store_xla
from tests.helpers.kernels import WAYS, kernel
from tests.helpers.quantised import FORMS, random_matrix, values_of
from tests.helpers.serving import need_native_kernels

E4M3, CODES = ml_dtypes.float8_e4m3fn, np.arange(256, dtype=np.uint8)
VALUES = CODES.view(E4M3).astype(np.float32)


# Between them these have minimums, high bits, zeros, bytes, and scales for a whole step.
TILED_FORMS = ["Q4_K", "Q6_K", "int4 by 128", "fp8 by 128"]
SMALL_TILES = [(3, 70, "bfloat16"), (17, 70, "float32")]  # tokens, outputs and dtype
OTHER_TILES = [(1, 128, "bfloat16"), (130, 72, "bfloat16")]


def check_matmul(multiply, form, shapes):
    for count, width, dtype in shapes:
        matrix = random_matrix(form, width, 768)
        x = jnp.asarray(np.random.default_rng(0).normal(size=(count, 768)), dtype)
        wanted = np.asarray(x, float) @ values_of(matrix).T
        error = np.linalg.norm(np.asarray(multiply(x, matrix)) - wanted)
        assert error < {"bfloat16": 4e-3, "float32": 2e-6}[dtype] * np.linalg.norm(wanted)


@pytest.mark.parametrize("way", ["xla", *WAYS])
@pytest.mark.parametrize("form", FORMS)
def test_the_matmul_is_that_of_the_widened_matrix(way, form):
    multiply = jax.jit(quantised_matmul_xla) if way == "xla" else kernel("quantised_matmul", way)
    check_matmul(multiply, form, SMALL_TILES + OTHER_TILES * (form in TILED_FORMS))


@pytest.mark.parametrize("way", WAYS)
def test_a_depth_that_the_step_does_not_divide(way):
    matrix, x = random_matrix("Q4_1", 5, 96), jnp.ones((2, 96), jnp.bfloat16)
    got = kernel("quantised_matmul", way)(x, matrix)
    np.testing.assert_allclose(got[1], values_of(matrix).sum(axis=1), atol=0.02)


def test_every_code_widens_exactly():
    np.testing.assert_array_equal(jax.jit(fp8.widen)(CODES), VALUES)


def hard_values():
    """Every value, every tie and its two neighbours, and some past the largest."""
    finite = np.sort(VALUES[np.isfinite(VALUES)])
    ties = (finite[1:] + finite[:-1]) / 2
    around = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([finite, ties, *around, np.float32([449, 470, -1e9, 3e38])])


@pytest.mark.parametrize("name", ["xla", "native", *WAYS])
def test_a_pool_gets_the_nearest_value_and_a_bad_value_spoils_only_its_key(name):
    stores = {"xla": rope_store_xla, "native": rope_store_native}
    store = stores.get(name) or kernel("rope_store", name)
    if name == "native":
        need_native_kernels()
    values = np.resize(hard_values(), (32, 1, 32))
    qkv = np.stack([values] * 3, axis=2)
    qkv[5, 0, 2, 7] = np.inf
    still = Rotation(jnp.ones((32, 16)), jnp.zeros((32, 16)))
    run = jax.jit(functools.partial(store, group=1, eps=1e-6))
    _, pool = run(qkv, HeadNorms(), still, jnp.arange(32), jnp.zeros((2, 1, 3, 16, 32), jnp.uint8))
    wanted = np.stack([values.clip(-448, 448).astype(E4M3).astype(np.float32)[:, 0]] * 2)
    wanted[:, 5, 7] = np.nan, 0
    np.testing.assert_array_equal(VALUES[np.asarray(pool)].reshape(2, 48, 32)[:, :32], wanted)
    moved = np.asarray(move_tokens(pool, jnp.arange(16), jnp.arange(32, 48)))
    np.testing.assert_array_equal(moved[:, :, 2], moved[:, :, 0])


@pytest.mark.parametrize(
    ("name", "tile"),
    [("xla", None), ("native", None)]
    + [
        pytest.param(*way.values, tile, marks=way.marks)
        for way in WAYS
        for tile in (None, (128, 32, 4, 2))
    ],
)
def test_attention_reads_an_fp8_pool_as_its_values(name, tile):
    attend = {"xla": paged_attention_xla, "native": paged_attention_native}.get(name)
    attend = attend or kernel("paged_attention", name, prefill_tile=tile)
    if name == "native":
        need_native_kernels()
    rng = np.random.default_rng(0)
    pool = (rng.normal(size=(2, 2, 24, 16, 32)) ** 3).astype(E4M3).view(np.uint8)
    pool[0, 0, 16, 0, 0] = fp8.NAN_CODE  # in the last row alone
    queries = jnp.asarray(rng.normal(size=(72, 4, 32)) / 4, jnp.float32)
    fields = [0, 1, 71], [1, 70, 1], [100, 117, 9], np.arange(24).reshape(3, 8)
    rows = PagedRows(*(jnp.asarray(field, jnp.int32) for field in fields))
    wanted = paged_attention_xla(queries, jnp.asarray(VALUES[pool]), rows)
    got = np.asarray(attend(queries, jnp.asarray(pool), rows))
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert np.isnan(got).any(axis=(1, 2)).tolist() == [False] * 71 + [True]
