"""The packed kernel and its reference answer to a dense float64 softmax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import PackedRows, packed_attention, packed_attention_xla
from tests.helpers.kernels import ATTENTION_TOLERANCE, WAYS

ROWS = PackedRows(np.array([0, 1, 0, 135, 200], np.int32), np.array([1, 131, 0, 64, 17], np.int32))


@pytest.fixture(params=["xla", *WAYS])
def attend(request):
    if request.param == "xla":
        return packed_attention_xla
    backend, _, card = request.param.partition("-")
    return functools.partial(packed_attention, backend=backend, interpret=not card)


def make_case(heads=4, kv_heads=2, head_dim=32, dtype="float32"):
    """NaN in every token that belongs to no row."""
    rng = np.random.default_rng(0)
    arrays = [np.full((220, count, head_dim), np.nan) for count in (heads, kv_heads, kv_heads)]
    for array in arrays:
        for start, length in zip(*ROWS, strict=True):
            array[start : start + length] = rng.normal(size=(length, *array.shape[1:]))
    return [jnp.asarray(array, dtype) for array in arrays]


def dense(queries, keys, values, causal, window=None, bias=None):
    queries, keys, values = (np.asarray(x).astype(float) for x in (queries, keys, values))
    keys, values = (x.repeat(queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    out = np.zeros_like(queries)
    for start, length in zip(*ROWS, strict=True):
        row = slice(start, start + length)
        weights = np.exp(np.einsum("thd,khd->htk", queries[row], keys[row]) / keys.shape[2] ** 0.5)
        after = np.arange(length) - np.arange(length)[:, None]
        if bias is not None:
            weights *= np.exp(bias.take(after + bias.shape[1] // 2, axis=1, mode="clip"))
        weights *= abs(after) < (window or np.inf)
        weights = np.tril(weights) if causal else weights
        out[row] = np.einsum("htk,khd->thd", weights / weights.sum(2, keepdims=True), values[row])
    return out


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "causal"),
    [
        (4, 2, 32, "float32", False),
        (4, 2, 32, "float32", True),
        (2, 2, 72, "bfloat16", False),
        (2, 2, 64, "bfloat16", False),
        (4, 1, 256, "bfloat16", True),
    ],
)
def test_matches_dense_attention(attend, heads, kv_heads, head_dim, dtype, causal):
    case = make_case(heads, kv_heads, head_dim, dtype)
    out = attend(*case, ROWS, causal=causal)
    assert out.dtype == dtype
    assert (
        np.abs(np.asarray(out).astype(float) - dense(*case, causal)).max()
        < ATTENTION_TOLERANCE[dtype]
    )


@pytest.mark.parametrize(
    "extras",
    [{"window": 9}, {"window": 70}, {"bias": np.random.RandomState(0).randn(4, 41).astype("f4")}],
    ids=["short window", "long window", "bias"],
)
def test_a_window_and_a_bias_by_distance(attend, extras):
    case = make_case()
    error = np.abs(attend(*case, ROWS, **extras) - dense(*case, False, **extras)).max()
    assert error < ATTENTION_TOLERANCE["float32"]


def test_a_row_gives_the_same_bits_wherever_it_lies(attend):
    case = make_case()
    moved = [jnp.roll(array, 50, axis=0) for array in case]
    alone = PackedRows(np.full(5, 51, np.int32), np.array([131, 0, 0, 0, 0], np.int32))
    np.testing.assert_array_equal(attend(*case, ROWS)[1:132], attend(*moved, alone)[51:182])


def test_the_reference_needs_memory_in_proportion_to_the_length():
    array = jax.ShapeDtypeStruct((65_536, 2, 32), "float32")
    memory = packed_attention_xla.lower(array, array, array, ROWS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * memory.output_size_in_bytes


def test_mismatched_inputs_are_named(attend):
    queries, keys, values = make_case()
    with pytest.raises(ValueError, match="3 heads do not divide among 2"):
        attend(queries[:, :3], keys, values, ROWS)
    with pytest.raises(ValueError, match="values bfloat16"):
        attend(queries, keys, values.astype("bfloat16"), ROWS)
