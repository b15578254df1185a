"""The kernels of --batch-invariant give a token the same bits in any step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import PagedRows, paged_attention_xla
from pallas_kernels.sums import sum_rows
from tests.helpers.kernels import ATTENTION_TOLERANCE, WAYS, grids_of, kernel
from tests.helpers.quantised import random_matrix, values_of


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", [None, "Q4_K"])
def test_the_matmul(way, form):
    rng, multiply = np.random.default_rng(0), kernel("invariant_matmul", way)
    x = jnp.asarray(rng.normal(size=(130, 512)), "bfloat16")
    matrix = random_matrix(form, 64, 512) if form else x[:64] / 3
    whole = np.asarray(multiply(x, matrix))
    wanted = np.asarray(x, float) @ (values_of(matrix) if form else np.asarray(matrix, float)).T
    assert np.linalg.norm(whole - wanted) < 4e-3 * np.linalg.norm(wanted)
    for rows in (slice(77, 78), slice(100, 120)):
        np.testing.assert_array_equal(multiply(x[rows], matrix), whole[rows])
    # A lone token's four splits have a program each, and a prompt's share one.
    num_programs = [np.prod(grids_of(multiply, x[:count], matrix)[0]) for count in (1, 130)]
    assert num_programs[0] == 4 > num_programs[1]


@pytest.mark.parametrize("way", WAYS)
def test_the_grouped_matmul(way):
    rng, multiply = np.random.default_rng(0), kernel("grouped_matmul", way, is_invariant=True)
    x, matrices = (jnp.asarray(rng.normal(size=s), "bfloat16") for s in [(70, 256), (2, 64, 256)])
    whole = np.asarray(multiply(x, matrices, jnp.array([30, 40])))
    np.testing.assert_array_equal(multiply(x[29:31], matrices, jnp.array([1, 1])), whole[29:31])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("window", "dtype"), [(None, "bfloat16"), (150, "float32")])
def test_attention_decodes_as_it_prefills(way, window, dtype):
    """Prompts have other tiles only in bfloat16, and only float32 shows every change of order."""
    rng, context = np.random.default_rng(0), 300
    dtype = "bfloat16" if "card" in way else dtype  # Mosaic's cards take no float32
    pool = jnp.asarray(rng.normal(size=(2, 1, 19, 16, 32)), dtype)
    queries = jnp.asarray(2 * rng.normal(size=(context, 2, 32)), dtype)

    def attend(function, *spans):
        """Each span of positions is a row of the step -> each position's result."""
        positions, (start, end) = np.r_[*(range(*x) for x in spans)], np.int32(spans).T
        table = np.tile(np.arange(19, dtype=np.int32), (len(spans), 1))
        rows = PagedRows(
            np.cumsum(end - start, dtype="i4") - (end - start), end - start, end, table
        )
        extras = {
            "first_seen": np.int32(positions + 1 - (window or 0)),
            "sinks": np.float32([1, 2]),
        }
        out = function(queries[positions], pool, rows, **extras if window else {})
        return dict(zip(positions.tolist(), np.asarray(out, np.float32), strict=True))

    invariant = kernel("paged_attention", way, split_keys=128)
    # Within this prompt's tiles, the last key passes into a new split, and so does the first.
    prefilled = attend(invariant, (230, context))
    reference = attend(paged_attention_xla, (230, context))
    np.testing.assert_allclose(
        [*prefilled.values()], [*reference.values()], atol=ATTENTION_TOLERANCE[dtype]
    )
    for spans in ([(255, 256)], [(256, 257), (275, 281), (240, 241)]):
        for position, got in attend(invariant, *spans).items():
            np.testing.assert_array_equal(got, prefilled[position])
    with pytest.raises(ValueError, match="split_keys must be a power of two from 128"):
        attend(kernel("paged_attention", way, split_keys=192), (0, 1))


@pytest.mark.parametrize("length", [1, 16, 17, 5000])
def test_a_rows_sum_is_right_and_has_no_reduction_for_xla_to_order(length):
    x = np.random.default_rng(0).normal(size=(3, length)).astype(np.float32)
    np.testing.assert_allclose(jax.jit(sum_rows)(x), x.sum(axis=1, dtype=float), atol=1e-4)
    assert "reduce(" not in jax.jit(sum_rows).lower(x).compile().as_text()
