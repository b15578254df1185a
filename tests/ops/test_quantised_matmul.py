"""The native product with quantised matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.cpu import library
from jaxserve.ops.quantised_matrix import QuantisedPanels
from tests.helpers.quantised import FORMS, random_matrix, values_of
from tests.helpers.serving import need_native_kernels

to_panels = jax.jit(QuantisedPanels.of, static_argnames="is_exact")
product = jax.jit(QuantisedPanels.product)


@pytest.fixture(autouse=True)
def native():
    need_native_kernels()
    assert library.load_quantised()


def rounded(x, span, largest):
    runs = x.reshape(len(x), -1, span)
    scale = np.abs(runs).max(axis=2, keepdims=True) / np.float32(largest)
    return (np.rint(runs * (1 / scale).astype(float)) * scale).reshape(x.shape)


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_the_matmul_rounds_only_its_inputs_and_each_row_by_itself(form, is_exact):
    matrix, rng = random_matrix(form, 70, 768), np.random.default_rng(0)
    panels = to_panels(matrix, is_exact=is_exact)
    x = (rng.normal(size=(101, 768)) * 10.0 ** rng.integers(-9, 9, (101, 1))).astype("f4")
    x[0] = np.sign(x[0])  # the largest inputs, which must not overflow a sum
    inputs = x.astype(float)
    if not is_exact and matrix.kind != "fp8":
        meets_shorts = matrix.kind in ("int8", "iq4")
        span = 16 if form.endswith("by 16") or form.startswith(("Q2", "Q3", "Q6", "nvfp4")) else 32
        inputs = rounded(x, span, 32767 if meets_shorts else 127)
    whole, wanted = np.asarray(product(panels, x)), inputs @ values_of(matrix).T
    errors = np.linalg.norm(whole - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert np.quantile(errors, 0.9) < 5e-6  # a tie may go either way
    assert errors.max() < 2e-3
    for count in (0, 1, 2, 9):
        some = np.where(np.arange(101)[:, None] < count, x, 0)
        some[count : count + 1, 3] = np.nan
        got = np.asarray(product(panels, some))
        assert (got[:count] == whole[:count]).all()
        assert (np.isnan(got[count]).all(), got[count + 1 :].any()) == (True, False)
    rows = jax.jit(QuantisedPanels.rows)(panels, jnp.array([*range(70), 96]))
    np.testing.assert_array_equal(rows, np.vstack([values_of(matrix), np.zeros(768)]))


@pytest.mark.parametrize("form", ["Q4_0", "Q5_0", "Q6_K", "Q8_0", "IQ4_NL"])
def test_the_largest_codes_do_not_saturate_the_matmul(form):
    ones = lambda x: np.full_like(x, 255 if x.dtype == np.uint8 else 1)  # noqa: E731
    matrix = jax.tree.map(ones, random_matrix(form, 1, 256))
    x = np.float32([[1] * 256, [-1] * 256])
    got = np.asarray(product(to_panels(matrix, is_exact=False), x))
    np.testing.assert_allclose(got[:, 0], np.array([1, -1]) * values_of(matrix).sum(), rtol=1e-6)
