"""The jitted sampler against a plain float64 one, written from the documented order."""

import jax
import numpy as np
from scipy import stats

from jaxserve.core.sampling.sampler import apply_penalties, apply_top_k_top_p, sample
from jaxserve.core.sampling.state import after_drafts
from jaxserve.core.sampling.verifier import Chains
from jaxserve.core.speculation.picking import best_two
from jaxserve.models.drafters.head import DraftLogits
from jaxserve.request import SamplingParams, StopCause
from tests.helpers.sampling import EVERYTHING, VOCAB, cutoffs, distribution, slots_for, step
from tests.helpers.serving import COUNT, exactly, generate
from tests.helpers.slots import PLAIN


def decode(logits, slots, slot):
    """Plain decoding: one node for each row, and no drafts."""
    index = np.arange(len(slot))
    chains = Chains(slot, np.zeros((len(slot), 1, 0), int), index[:, None, None], index, 0 * index)
    return step(logits, slots, chains)


def test_each_row_gets_its_own_transforms_in_order():
    rng = np.random.default_rng(0)
    all_params = [
        SamplingParams(
            temperature=rng.uniform(0.3, 2),
            top_k=rng.choice([0, 1, 5, 20, 1000]),
            top_p=rng.choice([0, 0.3, 0.8, 0.95, 1]),
            min_p=rng.choice([0, 0.01, 0.2]),
            repetition_penalty=rng.choice([1, 0.7, 1.5]),
            frequency_penalty=rng.uniform(-1, 1),
            presence_penalty=rng.uniform(-1, 1),
            logit_bias={int(rng.integers(VOCAB)): rng.uniform(-5, 5), 4: 2.0},
            min_tokens=rng.choice([0, 4, 5]),
        )
        for _ in range(300)
    ]
    logits = 2 * rng.standard_normal((300, VOCAB), np.float32)
    state = slots_for(all_params)

    @jax.jit
    def probabilities(logits, state):
        penalised = apply_penalties(logits, state)
        return jax.nn.softmax(apply_top_k_top_p(penalised, state, cutoffs(penalised, state)))

    wanted = list(map(distribution, logits, all_params))
    np.testing.assert_allclose(probabilities(logits, state), wanted, atol=1e-5)


def test_draws_follow_the_distribution():
    count = 4000
    logits = np.random.default_rng(1).standard_normal(VOCAB, np.float32)
    slots = slots_for([EVERYTHING] * count)
    _, sampled = decode(np.tile(logits, (count, 1)), slots, np.arange(count))
    seen = np.bincount(np.ravel(sampled.token_ids), minlength=VOCAB)
    wanted = count * distribution(logits, EVERYTHING)
    assert not seen[wanted == 0].any()
    assert stats.chisquare(seen[wanted > 0], wanted[wanted > 0]).pvalue > 1e-3


def test_logprobs_are_raw_and_greedy_ignores_the_cuts(tiny):
    prompt, options = COUNT["prompt_ids"], {"max_tokens": 1, "logprobs": 20}
    (plain,) = generate(tiny.engine, prompt, **options).logprobs
    third_id, third_logprob = plain.top[2]
    (biased,) = generate(
        tiny.engine, prompt, top_k=1, logit_bias={third_id: 99}, **options
    ).logprobs
    assert (biased.token_id, biased.rank) == (third_id, 3)
    assert biased.logprob == exactly(third_logprob)
    assert [token_id for token_id, _ in biased.top] == [token_id for token_id, _ in plain.top]


def test_padding_and_finished_rows_change_no_slot():
    slots = slots_for([SamplingParams(temperature=0)] * 2)
    logits = np.zeros((2, VOCAB), np.float32)
    logits[:, 33] = 1
    after_stop, sampled = decode(logits, slots, np.array([0, 2]))
    assert (sampled.kept[:, 0].tolist(), sampled.cause[0]) == ([1, 0], StopCause.STOP_TOKEN)
    assert after_stop.num_output.tolist() == [5, 4]
    again, sampled = decode(logits, after_stop, np.array([0, 2]))
    assert sampled.kept[:, 0].tolist() == [0, 0]
    assert jax.tree.all(jax.tree.map(np.array_equal, again, after_stop))


def test_a_drafter_with_few_candidates_draws_what_the_sampler_would_among_them():
    rng, params = np.random.default_rng(0), {"temperature": 0.9, "top_k": 9, "top_p": 0.95}
    params |= {"repetition_penalty": 1.5, "presence_penalty": 0.7, "logit_bias": {3: 2.0, 8: -1.0}}
    slots = slots_for([SamplingParams(**params, seed=seed, min_tokens=9) for seed in range(40)])
    token_ids = np.stack([rng.permutation(VOCAB)[:35] for _ in range(40)])
    logits, whole = rng.normal(size=(40, 35)).astype("f4"), np.full((40, VOCAB), -np.inf, "f4")
    np.put_along_axis(whole, token_ids, logits, axis=1)
    earlier, depth = token_ids[:, None, :3], 2
    picks, _ = best_two(
        PLAIN, DraftLogits(logits[:, None], token_ids), slots, earlier, depth, is_plain=False
    )
    state = after_drafts(slots, earlier[:, 0], np.full(40, depth))
    penalised = apply_penalties(whole, state)
    wanted = sample(PLAIN, penalised, state, cutoffs(penalised, state))
    np.testing.assert_array_equal(picks.token_id[:, 0], wanted)
