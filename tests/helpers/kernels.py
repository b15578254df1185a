"""The ways in which a Pallas kernel can run here: each backend, interpreted or on a card."""

import functools

import jax
import jax.extend
import pytest

from pallas_kernels.backends import BACKENDS, load_kernel


def of_backend(backend, *values, on_card=False):
    """A test's parameters, marked so that they run only where that backend can."""
    marks = [getattr(pytest.mark, backend), *[pytest.mark.gpu] * on_card]
    return pytest.param(*values or [backend], marks=marks)


EACH_BACKEND = [of_backend(backend) for backend in BACKENDS]
WAYS = EACH_BACKEND + [of_backend(name, f"{name}-card", on_card=True) for name in BACKENDS]
# For --attention-backend. Mosaic's interpreter is too slow for whole replies; see test_backends.py.
PALLAS = of_backend("triton", "pallas")
# float32: sums of a few hundred terms of size 1. bfloat16: the softmax weights and the result are
# each rounded once, by at most 2**-8 of a value that stays under 4.
ATTENTION_TOLERANCE = {"float32": 2e-5, "bfloat16": 2**-5}


def kernel(name, way, **options):
    """`way` is one of WAYS."""
    backend, _, card = way.partition("-")
    return functools.partial(load_kernel(name, backend), interpret=not card, **options)


def grids_of(function, *inputs):
    """The grid of each kernel that a call launches, in order."""

    def search(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "pallas_call":
                yield equation.params["grid_mapping"].grid
            elif equation.primitive.name == "mpmd_map":
                yield equation.params["meshes"][0].grid
            else:
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from search(inner)

    return [*search(jax.make_jaxpr(function)(*inputs).jaxpr)]
