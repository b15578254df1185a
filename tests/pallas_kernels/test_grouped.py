"""The grouped matmul, its reference and the native one, each against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.core.loading.params import Storage
from jaxserve.ops.matrices import Dense, Panels
from jaxserve.ops.sharding import make_mesh
from pallas_kernels.matmul.reference import grouped_matmul_xla
from tests.helpers.kernels import WAYS, kernel
from tests.helpers.quantised import random_matrix, values_of
from tests.helpers.serving import need_native_kernels

COUNT, WIDTH, DEPTH = 5, 70, 256


@pytest.mark.parametrize("form", [None, "MXFP4", "Q4_K", "fp8 by 128"])
@pytest.mark.parametrize("name", ["xla", "native", *WAYS])
def test_each_group_meets_its_own_matrix_and_no_other_is_read(name, form):
    if name == "native":
        need_native_kernels()
    rng = np.random.default_rng(0)
    flat = (
        random_matrix(form, COUNT * WIDTH, DEPTH)
        if form
        else rng.normal(size=(COUNT * WIDTH, DEPTH)).astype("f4")
    )
    (flat.scale if form else flat)[WIDTH : 2 * WIDTH] = np.nan  # its group is empty
    values = values_of(flat).reshape(COUNT, WIDTH, DEPTH)
    matrices = jax.tree.map(lambda array: np.reshape(array, (COUNT, WIDTH, -1)), flat)
    is_kernel = name not in ("xla", "native")
    storage = Storage(
        make_mesh(jax.devices()[:1]),
        np.dtype("f4"),
        Panels if name == "native" else Dense,
        multiply_groups=kernel("grouped_matmul", name) if is_kernel else grouped_matmul_xla,
    )
    product = jax.jit(
        lambda experts, *inputs: storage.as_experts((experts,), jnp.asarray, 0).product(*inputs)
    )
    x = rng.normal(size=(110, DEPTH)).astype("f4")
    for sizes in ([3, 0, 101, 1, 2], [0, 0, 0, 0, 1]):
        groups = np.repeat(range(COUNT), sizes)
        wanted = np.einsum("md,mwd->mw", x[: len(groups)].astype(float), values[groups])
        got = product(matrices, x, np.int32(sizes))[: len(groups)]
        assert np.linalg.norm(got - wanted) < 2e-6 * np.linalg.norm(wanted)
