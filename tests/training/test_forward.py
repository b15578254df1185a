"""`Model`'s hidden states, logits and entropy, its packed rows, and its memory on long ones."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr, log_softmax

from jaxserve import Model
from jaxserve.ops import differentiable
from jaxserve.training import model as model_module
from tests.helpers.families import PROMPTS
from tests.helpers.llms import assert_close
from tests.helpers.serving import OWN_TOLERANCE, TINY, edited_copy
from tests.helpers.training import padded, write_trained

# They start and end inside chunks, blocks and pages, and lie on both sides of LongRoPE's limit.
DOCUMENTS = [PROMPTS[1], PROMPTS[0][:70], PROMPTS[1][:1], PROMPTS[2], PROMPTS[0][60:]]


@pytest.fixture(scope="module")
def tiny_model():
    return Model.load(TINY)


def test_logits_logprobs_and_entropy_follow_from_the_hidden_states(tiny_model):
    (model, params), (ids, mask) = tiny_model, padded(PROMPTS[1:], "left", -100)
    hidden = np.asarray(model.forward(params, ids, attention_mask=mask))
    assert (hidden.shape, hidden.dtype) == ((*ids.shape, 64), np.float32)
    assert (hidden.any(axis=2) == mask).all()
    logits = np.asarray(model.logits(params, ids, attention_mask=mask))
    np.testing.assert_array_equal(model.logits(params, hidden), logits)
    assert_close(logits, hidden @ np.asarray(params["model.embed_tokens.weight"]).T)

    options = {"attention_mask": mask, "temperature": 0.7, "return_entropy": True}
    logprobs, entropy = model.logprobs(params, ids, **options)
    wanted, is_scored = log_softmax(logits[:, :-1] / 0.7, axis=2), mask[:, :-1]
    chosen = np.take_along_axis(wanted, ids[:, 1:, None].clip(0), axis=2)[..., 0]
    assert_close(logprobs, chosen * is_scored)
    assert_close(entropy, entr(np.exp(wanted)).sum(axis=2) * is_scored)


def test_the_entropy_has_its_gradient(tiny_model):
    (model, params), name = tiny_model, "model.norm.weight"

    @jax.jit
    @jax.value_and_grad
    def entropy(gain):
        scaled = params | {name: gain * params[name]}
        return model.logprobs(scaled, [PROMPTS[1]], return_entropy=True)[1].sum()

    (below, _), (_, slope), (above, _) = map(entropy, (0.29, 0.3, 0.31))
    assert float(slope) == pytest.approx(float(above - below) / 0.02, rel=0.01)


@pytest.mark.parametrize(
    ("name", "is_native"),
    [("gemma4", True), ("gpt_oss", False), ("phi3", True), ("qwen3_5", True), ("qwen3_5", False)],
)
def test_each_packed_document_gets_its_result_and_gradient_alone(
    tmp_path, monkeypatch, name, is_native
):
    monkeypatch.setattr(differentiable, "BLOCK_QUERIES", 40)
    model, params = Model.load(write_trained(name, tmp_path))
    ids = np.array([[*itertools.chain(*DOCUMENTS)]])
    segments = np.repeat([5, 1, 2, 1, 3], [*map(len, DOCUMENTS)])[None]
    ids, segments = (
        np.insert(x, [0, 20, ids.size], pad, 1) for x, pad in ((ids, -1), (segments, 0))
    )
    apart, mask = padded(DOCUMENTS)

    @jax.jit
    def run(params, ids, **options):
        def loss(params):
            logprobs = model.logprobs(params, ids, **options)
            return (logprobs * jnp.sin(ids[:, 1:])).sum(), jnp.pad(logprobs, [(0, 0), (1, 0)])

        return jax.grad(loss, has_aux=True)(params)

    with mock.patch.object(model_module, "_is_on_one_cpu", return_value=is_native):
        gradients, logprobs = run(params, ids, segment_ids=segments)
        wanted_gradients, wanted = run(params, apart, attention_mask=mask)
    assert not np.asarray(logprobs)[segments == 0].any()
    assert_close(logprobs[segments != 0], wanted[mask == 1], OWN_TOLERANCE if is_native else 1e-3)
    for key, gradient in wanted_gradients.items():
        assert np.linalg.norm(gradients[key] - gradient) <= 2e-3 * np.linalg.norm(gradient) + 1e-5


def test_a_packed_row_may_pass_the_window_but_no_document(tmp_path):
    model, params = Model.load(edited_copy(TINY, tmp_path, max_position_embeddings=8))
    ids, segments = np.ones((2, 12), int), np.array([[1] * 6 + [2] * 6, [1] * 9 + [2] * 3])
    with pytest.raises(ValueError, match="a document of 9 tokens; the limit is 8"):
        model.forward(params, ids, segment_ids=segments)
    traced = jax.jit(lambda segments: model.forward(params, ids, segment_ids=segments))(segments)
    assert np.isnan(traced).any(axis=(1, 2)).tolist() == [False, True]
    with pytest.raises(ValueError, match="segment_ids has shape"):
        model.forward(params, ids, segment_ids=segments[0])


@pytest.mark.parametrize("is_native", [True, False])
def test_a_gradients_memory_is_linear_in_the_length(tmp_path, is_native):
    model, params = Model.load(edited_copy(TINY, tmp_path, max_position_embeddings=8192))

    def num_bytes(length):
        def loss(params, ids):
            return model.logprobs(params, ids, segment_ids=ids).sum()

        lowered = jax.jit(jax.grad(loss)).lower(params, np.ones((1, length), np.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    with mock.patch.object(model_module, "_is_on_one_cpu", return_value=is_native):
        short, long = num_bytes(2048), num_bytes(8192)
    assert long < 4.5 * short
    assert long < 4 * 8192**2 * model._arch.attentions[0].num_heads / 2  # half of a layer's scores
