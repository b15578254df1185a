"""Selection by chunks is exact, ties included, and a seed keeps its tokens."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from jaxserve.config import MAX_LOGPROBS
from jaxserve.core.sampling.sampler import LOGPROB_FLOOR, apply_top_k_top_p, sample, score
from jaxserve.ops.cpu.sampling import draw_token_native, find_cutoff_native
from tests.helpers.kernels import WAYS, kernel
from tests.helpers.sampling import cutoffs
from tests.helpers.seeded_draws import VOCAB, awkward_logits, engine_draws, sampler_cases
from tests.helpers.serving import DATA, need_native_kernels, running
from tests.helpers.slots import PLAIN

RELEASED = json.loads((DATA / "seeded_draws.json").read_bytes())


@pytest.fixture(params=["xla", "unchunked", "native", *WAYS])
def ops(request):
    if request.param == "native":
        need_native_kernels()
        return dataclasses.replace(
            PLAIN, find_cutoff=find_cutoff_native, draw_token=draw_token_native
        )
    if request.param in ("xla", "unchunked"):
        return PLAIN if request.param == "xla" else dataclasses.replace(PLAIN, chunk_tokens=1)
    return dataclasses.replace(PLAIN, find_cutoff=kernel("find_cutoff", request.param))


def test_cuts_and_draws_are_those_of_the_released_sampler(ops):
    @jax.jit
    def run(logits, state):
        cutoff = cutoffs(logits, state, ops)
        is_kept = apply_top_k_top_p(logits, state, cutoff) > -np.inf
        return {"kept": is_kept.sum(axis=1), "drawn": sample(ops, logits, state, cutoff)}

    assert (
        jax.tree.map(np.ndarray.tolist, jax.device_get(run(*sampler_cases())))
        == RELEASED["sampler"]
    )


def test_top_logprobs_are_those_of_a_stable_sort(ops):
    logits = awkward_logits()
    scored = jax.jit(score, static_argnums=(0, 3))(
        ops, logits, np.full(len(logits), VOCAB - 1), "raw_logprobs"
    )
    logprobs = np.maximum(jax.jit(jax.nn.log_softmax)(logits), LOGPROB_FLOOR)
    wanted = np.argsort(-logprobs, axis=1, kind="stable")[:, :MAX_LOGPROBS]
    assert scored.top_ids.tolist() == wanted.tolist()
    np.testing.assert_allclose(scored.top_logprobs, np.take_along_axis(logprobs, wanted, 1), 1e-6)


def test_seeds_keep_their_text(tiny):
    assert engine_draws(tiny.engine) == RELEASED["engine"]


@pytest.mark.triton
def test_seeds_keep_their_text_when_nodes_are_taken_together_as_on_a_card():
    with running(attention_backend="pallas") as engine:
        assert engine_draws(engine) == RELEASED["engine"]
