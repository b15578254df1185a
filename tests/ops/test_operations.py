"""The native kernels and the sums of --batch-invariant answer to their jax.numpy references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.config import EngineConfig
from jaxserve.ops.cpu.rowwise import FUNCTIONS
from jaxserve.ops.lora import LowRank
from jaxserve.ops.operations import choose_operations
from pallas_kernels.rope.reference import HeadNorms, Rotation
from tests.helpers.serving import need_native_kernels
from tests.helpers.slots import PLAIN

ROWS = 5


def random(*shape, size=1):
    return size * np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def table(kind):
    options = {"batch_invariant": True, "attention_backend": "pallas"}
    if kind == "native":
        need_native_kernels()
    config = EngineConfig(**options if kind == "invariant" else {})
    return choose_operations(config, PLAIN.mesh, PLAIN.dtype, {32}, 512, kind == "native")


def check(ops, name, *inputs, **settings):
    got, wanted = (
        jax.jit(functools.partial(getattr(each, name), **settings))(*inputs)
        for each in (ops, PLAIN)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=2e-6), got, wanted)


@pytest.mark.parametrize("kind", ["native", "invariant"])
@pytest.mark.parametrize("width", [3, 70, 3000])  # under a vector, ragged, and in several runs
def test_norms_softmaxes_and_sums(kind, width):
    ops, x, (scale, bias) = table(kind), random(ROWS, width, size=3), random(2, width)
    check(ops, "rms_norm", x, scale, eps=0.1)
    check(ops, "layer_norm", x + 2, scale, bias, eps=0.1)
    check(ops, "weighted_sum", random(ROWS, 3, width), random(ROWS, 3))
    check(ops, "segment_sum", x, np.int32([0, 1, 4, 4]), np.int32([1, 3, 0, 0]))
    x[0, 1:] = -np.inf
    for is_log in (False, True):
        check(ops, "softmax", x, log=is_log)


@pytest.mark.parametrize("kind", ["native", "invariant"])
@pytest.mark.parametrize("has_norms", [False, True])
def test_heads_are_normed_and_turned(kind, has_norms):
    ops, qkv, angles = table(kind), random(ROWS, 2, 6, 40), random(ROWS, 18)
    norms = HeadNorms(*random(3, 40)) if has_norms else HeadNorms()
    rotation = Rotation(np.cos(angles), np.sin(angles), random(ROWS))
    check(ops, "split_heads", qkv, norms, rotation, group=3, eps=0.1)
    check(ops, "rotate_queries", qkv, norms, rotation, eps=0.1)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_native_activations(function):
    ops, x = table("native"), np.float32([[*np.linspace(-12, 12, 333), -100, 0, 1e-4, 80]])
    x = np.abs(x) if function == "log1p" else x
    check(ops, "gated", np.stack([x, x[:, ::-1] / 50], 1), function=function, alpha=1.7, limit=1.2)
    if function != "clamped_swiglu":
        check(ops, "activate", x, function=function)


def test_the_native_add_norm_and_convolution():
    ops = table("native")
    check(ops, "add_norm", *random(2, ROWS, 70), random(70), eps=0.1, dtype=jnp.float32)
    check(ops, "convolve", [*random(4, ROWS, 2, 35)], random(4, 2, 35))


def test_the_native_draws_have_jaxs_own_noise_and_ties_go_to_the_lower_id():
    ops, logits = table("native"), -np.abs(random(400, 1001, size=3))
    logits[::2] = np.round(logits[::2])
    logits[::3, ::2] = -np.inf
    keys = np.random.default_rng(0).integers(2**32, size=(400, 2), dtype=np.uint32)
    check(ops, "draw_token", logits, keys, np.arange(400) % 5 > 0)
    check(ops, "best_token", logits)
    logits[0, -1] = np.nan
    assert np.isnan(ops.best_token(logits)[1]).tolist() == [True] + [False] * 399


def test_lora_on_the_invariant_matmul():
    down, up = random(2, 2, 4, 64, size=0.1), random(2, 4, 64)
    factors = LowRank(down, up, np.full((2, 2), 4, np.int32), ((24, 1), (64, 0)))
    inputs = *random(2, ROWS, 64), np.int32([1, -1, 0, 1, 1]), factors
    check(table("invariant"), "add_low_rank", *inputs)
