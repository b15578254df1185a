"""The experts that the engine reports for each token, and their replay in `Model`."""

import base64
import io

import jax
import numpy as np
import pytest

from jaxserve import Model, SamplingParams
from jaxserve.errors import StartError
from tests.helpers.families import PROMPTS
from tests.helpers.llms import ONE_BUCKET, client_of, start
from tests.helpers.serving import (
    TINY,
    Served,
    assert_idle,
    exactly,
    metric,
    speculation_counts,
    start_engine,
)
from tests.helpers.training import write_blurred, write_trained

OPTIONS = {"max_tokens": 30, "seed": 0, "ignore_eos": True, "logprobs": 0, "flat_logprobs": True}
PARAMS = SamplingParams(**OPTIONS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_trained("qwen3_moe-mixed", tmp_path_factory.mktemp("mixed"))


@pytest.fixture(scope="module")
def plain(folder):
    """A choice for each prompt, decoded alone."""
    with start(folder, enable_prefix_caching=False, **ONE_BUCKET) as llm:
        options = {"use_tqdm": False, "return_routed_experts": True}
        return [llm.generate(prompt, PARAMS, **options)[0].outputs[0] for prompt in PROMPTS]


def test_replay_gives_the_engines_logprobs_and_other_experts_give_others(folder, plain):
    (model, params), choice = Model.load(folder), plain[2]
    token_ids, routed = [PROMPTS[2] + choice.token_ids], choice.routed_experts[None]
    assert routed.shape == (1, len(token_ids[0]) - 1, *model._arch.routing_shape)
    assert routed.shape[2] < model._arch.num_layers

    @jax.jit
    def reply(params, routed):
        return model.logprobs(params, token_ids, routed_experts=routed)[0, len(PROMPTS[2]) - 1 :]

    assert np.asarray(reply(params, routed)) == exactly(choice.logprobs.logprobs)
    assert np.asarray(reply(params, routed * 0 - 1)) == exactly(choice.logprobs.logprobs)
    assert np.abs(reply(params, routed[:, ::-1]) - choice.logprobs.logprobs).max() > 0.01
    assert np.isnan(reply(params, routed + 100)).all()
    gradients = jax.grad(lambda at: reply(at, routed[:, ::-1]).sum())(params)
    assert all(x.any() for name, x in gradients.items() if name.endswith("mlp.gate.weight"))
    for bad, cause in ((routed + 100, "must be below"), (routed[:, 3:], "has shape")):
        with pytest.raises(ValueError, match=cause):
            model.logprobs(params, token_ids, routed_experts=bad)


def test_drafts_hedges_cache_hits_and_preemption_change_no_token_s_experts(folder, plain, tmp_path):
    options = {"draft": write_blurred("qwen3_moe-mixed", tmp_path), "hedge": 2}
    options |= {"adaptive_speculation": False, "kv_cache_tokens": 144, "max_model_len": 144}
    with start(folder, enable_return_routed_experts=True, **options) as llm:
        # These pages are cached first, and nobody has recorded their experts.
        unasked = llm.generate(PROMPTS[2], PARAMS, use_tqdm=False, return_routed_experts=False)
        assert unasked[0].outputs[0].routed_experts is None
        results = llm.generate(PROMPTS[::-1] * 3, PARAMS, use_tqdm=False)
        engine = client_of(llm)
        assert speculation_counts(engine)["hedge_wins"]
        assert metric(engine, "num_preemptions_total")
        assert any(result.num_cached_tokens for result in results)
        assert_idle(engine)
        assert not engine.core.engine._routing._records
    for result, wanted in zip(results, plain[::-1] * 3, strict=True):
        assert result.outputs[0].token_ids == wanted.token_ids
        np.testing.assert_array_equal(result.outputs[0].routed_experts, wanted.routed_experts)


def test_over_http_they_are_an_npy_file_in_base64(folder, plain):
    body = {"prompt": PROMPTS[1], "return_routed_experts": True, "n": 2} | OPTIONS
    with Served(start_engine(folder, **ONE_BUCKET)) as served:
        first, second = served.json("/v1/completions", body)["choices"]
    routed = [np.load(io.BytesIO(base64.b64decode(x["routed_experts"]))) for x in (first, second)]
    np.testing.assert_array_equal(routed[0], plain[1].routed_experts)
    np.testing.assert_array_equal(*(each[: len(PROMPTS[1])] for each in routed))


def test_a_model_without_experts_refuses():
    with start() as llm, pytest.raises(ValueError, match="this model has no experts"):
        llm.generate("a", return_routed_experts=True)
    with pytest.raises(StartError, match="needs a model that generates with experts"):
        start(return_routed_experts=True)
    model, params = Model.load(TINY)
    with pytest.raises(ValueError, match="this model has no experts"):
        model.forward(params, [[1]], routed_experts=[[[[0]]]])
