"""`logprobs_mode`, checked against NumPy on the logits of `Model`; forced tokens; flat logprobs."""

import functools

import numpy as np
import pytest
from scipy.special import log_softmax

from jaxserve import Model, SamplingParams
from jaxserve.errors import StartError
from tests.helpers.llms import PROMPT, assert_close, client_of, start
from tests.helpers.random_qwen3_5 import TINY_D3
from tests.helpers.serving import EOS, SECOND_EOS, TINY, exactly, speculation_counts
from tests.helpers.speculating import blurred_target

DRAFTING = {"hedge": 2, "adaptive_speculation": False, "num_speculative_tokens": 4}
FLAT = {"max_tokens": 24, "logprobs": 0, "flat_logprobs": True, "seed": 1, "ignore_eos": True}
CASES = [
    {"temperature": 0.7},
    {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {11: 2.0}},
    {"temperature": 2.5, "top_k": 4, "frequency_penalty": 0.6, "presence_penalty": 0.4},
    {"temperature": 3, "top_p": 0.7, "min_tokens": 9},
    {"temperature": 3, "min_p": 0.1, "top_k": 540, "repetition_penalty": 1.2},
]


@functools.cache
def reference():
    return Model.load(TINY)


def processed(logits, output, params):
    """The logits that the token after `output` is drawn from."""
    logits, counts = logits.astype(np.float64), np.bincount(output, minlength=len(logits))
    for token_id, bias in params.logit_bias.items():
        logits[token_id] += bias
    if len(output) < params.min_tokens:
        logits[[EOS, SECOND_EOS]] = -np.inf
    seen, penalty = [*{*PROMPT, *output}], params.repetition_penalty
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    if not params.temperature:
        return logits
    logits /= params.temperature
    logits[np.exp(logits - logits.max()) < params.min_p] = -np.inf
    order = np.argsort(-logits)
    logits[order[params.top_k or len(order) :]] = -np.inf
    chances = np.exp(log_softmax(logits))[order]
    logits[order[chances.cumsum() - chances >= params.top_p + 1e-9]] = -np.inf
    return logits


@pytest.mark.parametrize(
    ("mode", "drafts"),
    [
        ("processed_logprobs", False),
        ("processed_logprobs", True),
        ("processed_logits", True),
        ("raw_logits", False),
    ],
)
def test_values_are_those_of_the_mode(mode, drafts):
    (model, weights), options = reference(), DRAFTING | {"draft": blurred_target()}
    all_params = [SamplingParams(**FLAT | {"logprobs": 3, "prompt_logprobs": 0} | x) for x in CASES]
    with start(logprobs_mode=mode, **(options if drafts else {})) as llm:
        results = llm.generate([PROMPT] * len(CASES), all_params, use_tqdm=False)
        assert not drafts or speculation_counts(client_of(llm))["num_accepted_tokens"] > 10
    normalise = log_softmax if mode.endswith("logprobs") else np.asarray
    for params, result in zip(all_params, results, strict=True):
        (choice,) = result.outputs
        logits = np.asarray(model.logits(weights, [PROMPT + choice.token_ids])[0])
        flat = choice.logprobs
        pairs = zip(flat.token_ids.reshape(-1, 4), flat.logprobs.reshape(-1, 4), strict=True)
        for at, (token_ids, values) in enumerate(pairs):
            wanted = logits[len(PROMPT) - 1 + at]
            if mode.startswith("processed"):
                wanted = processed(wanted, choice.token_ids[:at], params)
            assert_close(values, normalise(wanted)[token_ids].clip(-9999), 1e-3)
        raw = [normalise(row)[i] for row, i in zip(logits, PROMPT[1:], strict=False)]
        assert_close(result.prompt_logprobs.logprobs, raw, 1e-3)


@pytest.fixture(scope="module")
def llm():
    with start(logprobs_mode="processed_logprobs", draft=blurred_target(), **DRAFTING) as llm:
        yield llm


@pytest.mark.parametrize("temperature", [0.7, 0.9, 1.5])
def test_a_trainer_has_the_same_bits_at_any_temperature(llm, temperature):
    model, weights = reference()
    params = SamplingParams(**FLAT, temperature=temperature)
    (choice,) = llm.generate(PROMPT, params, use_tqdm=False)[0].outputs
    trained = model.logprobs(weights, [PROMPT + choice.token_ids], temperature=temperature)
    assert choice.logprobs.logprobs == exactly(np.asarray(trained)[0, len(PROMPT) - 1 :])


def test_they_follow_a_grammar_and_what_it_forces_is_marked(llm):
    params = SamplingParams(temperature=2, logprobs=20, seed=0)
    (result,) = llm.generate(PROMPT, params, use_tqdm=False, regex="[0-9]Q[0-9]")
    (choice,) = result.outputs
    assert choice.forced[:3] == [False, True, False]
    allowed = [each for each in choice.logprobs[0].values() if each.logprob > -9999]
    assert all(each.decoded_token.isdigit() for each in allowed)
    assert sum(np.exp(each.logprob) for each in allowed) == pytest.approx(1, abs=1e-5)
    assert choice.logprobs[1][choice.token_ids[1]].logprob == 0


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_the_end_that_a_budget_forces_is_marked_and_a_narrow_top_k_is_not(mode):
    params = SamplingParams(top_k=1, logprobs=0, max_tokens=12)
    with start(logprobs_mode=mode) as llm:
        messages = [{"role": "user", "content": "Count from 3 to 29."}]
        (result,) = llm.chat(messages, params, use_tqdm=False, thinking_token_budget=4)
        end = llm.get_tokenizer().convert_tokens_to_ids("</think>")
    (choice,) = result.outputs
    assert choice.forced == [token_id == end for token_id in choice.token_ids]
    assert any(choice.forced)


def test_flat_logprobs_hold_what_the_dicts_do(llm):
    options = {"temperature": 2, "logprobs": 2, "prompt_logprobs": 1, "seed": 3}
    nested, flat = (
        llm.generate(PROMPT, SamplingParams(**options, flat_logprobs=is_flat), use_tqdm=False)[0]
        for is_flat in (False, True)
    )

    def as_dicts(arrays):
        spans = map(slice, arrays.start_indices, arrays.end_indices)
        columns = arrays.token_ids, arrays.logprobs, arrays.ranks
        entries = (zip(*(column[span] for column in columns), strict=True) for span in spans)
        return [{i: (value, rank) for i, value, rank in each} or None for each in entries]

    def plain(dicts):
        return [top and {i: (x.logprob, x.rank) for i, x in top.items()} for top in dicts]

    assert as_dicts(flat.outputs[0].logprobs) == plain(nested.outputs[0].logprobs)
    assert as_dicts(flat.prompt_logprobs) == plain(nested.prompt_logprobs)
    assert flat.outputs[0].logprobs.token_ids[::3].tolist() == nested.outputs[0].token_ids


def test_a_mode_that_cannot_hold_is_refused(llm):
    with pytest.raises(ValueError, match="logprobs_mode: is processed_logprobs here"):
        llm.generate(PROMPT, logprobs_mode="raw_logprobs")
    with pytest.raises(StartError, match="applies only to a model that generates"):
        start(TINY_D3, logprobs_mode="raw_logits")
