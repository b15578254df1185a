"""Prompt lookup, the choice of drafts by cost, and drafters that do not fit."""

import json
import random
from unittest import mock

import numpy as np
import pytest

from jaxserve.config import Limits
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.core.scheduling.drafts import NO_DRAFT, Proposal, draft_codes, lay_out
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.core.scheduling.slots import Slots
from jaxserve.core.speculation.draft_policy import HOPE, Acceptance, DraftPolicy, Load
from jaxserve.core.speculation.ngram import NgramDrafter, NgramIndex
from jaxserve.core.speculation.step_costs import StepCosts
from jaxserve.errors import StartError
from jaxserve.request import Request, SamplingParams, StopPolicy
from tests.helpers.serving import (
    COUNT,
    EXPECTED,
    TINY,
    edited_copy,
    generate,
    running,
    speculation_counts,
    start_engine,
)
from tests.helpers.speculating import draft_flag, recorded_rounds, speculating


def looked_up(token_ids, depth=3):
    limits = Limits(99, 1, 99, 9, max_drafts=depth, num_chains=3)
    slots = Slots(limits)
    slot = slots.take(Sequence(Request(token_ids, SamplingParams(), StopPolicy(), 1, (0, 0))))
    return NgramDrafter(limits, slots).propose(np.array([slot]), depth).token_ids[0].tolist()


def test_the_longest_match_leads_and_other_matches_hedge():
    text = [9, 1, 2, 3, 4, 5, 0, 1, 2, 3, 7, 7, 0, 1, 2, 3, 7, 8, 0, 1, 2, 6, 6, 6, 9, 1, 2]
    assert looked_up(text) == [[3, 4, 5], [6, 6, 6], [3, 7, 8]]
    assert looked_up([5, 1, 2, 1, 2], depth=5)[0] == [1, 2, 1, 2, 1]
    assert looked_up([1, 2, 3]) == [[-1] * 3] * 3


def test_a_lookup_reads_no_more_of_a_long_context_than_of_a_short_one():
    class Counted(list):
        reads = 0

        def __getitem__(self, at):
            found = super().__getitem__(at)
            self.reads += len(found) if isinstance(at, slice) else 1
            return found

    def reads(length):
        index = NgramIndex()
        index.token_ids = token_ids = Counted([1, 2, 3] * length)
        for _ in range(length // 300 + 1):
            index.matches()
        token_ids.reads = 0
        token_ids.append(1)
        assert index.matches()
        return token_ids.reads

    assert reads(10_000) == reads(100)


def test_a_lookup_that_carries_on_finds_what_a_fresh_one_does():
    rng, growing = random.Random(0), NgramIndex()
    for _ in range(300):
        ids = growing.token_ids
        copied = ids[-40:][: rng.randint(1, 9)] if rng.random() < 0.8 else []
        ids += copied or rng.choices(range(3), k=rng.randint(1, 3))
        fresh = NgramIndex()
        fresh.token_ids = ids.copy()
        fresh.matches()
        assert growing.matches() == fresh.matches()


def device_buckets(free_tokens):
    """A device on which a step costs the same up to `free_tokens`, and in proportion from there."""
    tokens, nodes = Buckets(256), Buckets(256)
    tokens.seconds = np.maximum(np.array(tokens.lengths) / free_tokens, 1)
    nodes.seconds *= 0
    return tokens, nodes


def policy(free_tokens, **options):
    costs = StepCosts(*device_buckets(free_tokens))
    return DraftPolicy(costs, **{"adaptive": True, "fixed_hedge": False} | options)


def decoding(num_rows):
    return Load(num_rows, num_rows, num_rows, 256 - num_rows)


def gains(num_rows, chance):
    return np.tile(chance ** np.arange(1, 8), (num_rows, 1))


def test_drafting_stops_when_the_device_is_busy_or_the_drafter_is_dear_or_wrong():
    device = policy(free_tokens=32)
    assert device.depth(decoding(1), gains(1, 0.7), {7: 0.2}) == 7
    assert device.depth(decoding(32), gains(32, 0.7), {7: 0.2}) == 0
    assert device.depth(decoding(1), gains(1, 0.7), {7: 3.0}) == 0
    assert device.depth(decoding(1), gains(1, 0.1), {7: 0.2}) == 0
    assert device.depth(decoding(1), gains(1, 0.7), {d: 0.25 * d for d in range(1, 8)}) == 2


def simulate(num_rows, chance, planted, num_steps, seed=0):
    """Run the policy on a noisy CPU whose warm-up gave `planted` factors of the true times.

    -> the tokens and seconds of each step, and the tokens a second of plain steps.
    """
    rng, true, tokens, nodes = (
        np.random.default_rng(seed),
        *(Buckets(256, elastic=True) for _ in "123"),
    )
    true.seconds = np.array([1, 1.1, 2, 6.5, 25])
    tokens.seconds = true.seconds * [planted.get(n, 1) for n in true.lengths]
    nodes.seconds *= 0
    drafting, load, steps = 0.15 * num_rows**0.5, decoding(num_rows), []
    expected, lead = drafting * planted.get("drafter", 1), gains(num_rows, chance)
    device = DraftPolicy(StepCosts(tokens, nodes), adaptive=True, fixed_hedge=False)
    for _ in range(num_steps):
        device.count_step()
        taken = np.zeros(num_rows, int)
        if depth := device.depth(load, lead, {7: expected}):
            taken = device.select(load, lead[:, None], lead[:, None] > 0, expected)[:, 0]
        seconds = true.cost(num_rows + taken.sum()) + drafting * bool(depth)
        seen = seconds * rng.lognormal(0, 0.1) * (5 if rng.random() < 0.02 else 1)
        device.observe(seen, num_rows, num_rows + taken.sum(), expected if depth else None)
        steps.append((num_rows + lead[np.arange(7) < taken[:, None]].sum(), seconds))
    return np.array(steps), num_rows / true.cost(num_rows)


def speed_up(steps, plain):
    return steps[:, 0].sum() / steps[:, 1].sum() / plain


WRONG_TABLES = [
    {4: 10, 16: 10},
    {"drafter": 30},
    {1: 10},
    {4: 8},
    {1: 0.2},
    {"drafter": 0.02, 16: 0.3},
]


@pytest.mark.parametrize("planted", WRONG_TABLES, ids=str)
@pytest.mark.parametrize(("num_rows", "chance"), [(1, 0.6), (1, 0.1), (4, 0.8), (16, 0.3)])
def test_a_wrong_table_of_costs_heals_within_a_few_hundred_steps(num_rows, chance, planted):
    right, plain = simulate(num_rows, chance, {}, 700)
    healed = [simulate(num_rows, chance, planted, 700, seed)[0][300:] for seed in range(3)]
    assert speed_up(np.concatenate(healed), plain) > 0.95 * speed_up(right[300:], plain)
    assert (speed_up(right, plain) > 1.3) == (chance > 0.5)


@pytest.mark.parametrize("num_rows", [1, 2, 8, 32])
@pytest.mark.parametrize("chance", [0.03, 0.2, 0.4])
def test_trials_and_mistakes_cost_under_two_percent(num_rows, chance):
    assert speed_up(*simulate(num_rows, chance, {}, 1500)) > 0.98


def test_a_slow_moment_in_plain_steps_does_not_make_drafting_look_good():
    device = policy(free_tokens=32)
    for seconds, expected in [(1.0, None), (2.1, 1.0)] * 20 + [(2.0, None)] * 5:
        device.observe(seconds, 1, 8 if expected else 1, expected)
    assert device.depth(decoding(1), gains(1, 0.45), {7: 1.0}) == 0


@pytest.mark.parametrize(
    ("free_tokens", "options", "taken"),
    [
        (4, {}, [3, 0]),
        (8, {}, [5, 2]),
        (4, {"fixed_hedge": True}, [2, 1]),
        (4, {"adaptive": False}, [7, 0]),
        (4, {"adaptive": False, "fixed_hedge": True}, [7, 7]),
    ],
)
def test_the_best_drafts_fill_the_bucket_that_pays(free_tokens, options, taken):
    lead = gains(1, 0.6)
    both = np.stack([lead, 0.3 * lead], axis=1)
    assert policy(free_tokens, **options).select(decoding(1), both, both > 0, 0).tolist() == [taken]


def test_any_selection_lays_out_as_a_tree():
    rng = np.random.default_rng(0)
    for _ in range(200):
        token_ids = rng.integers(0, 2, (3, 4, 5), np.int32)
        proposal = Proposal(token_ids, rng.random(token_ids.shape, np.float32))
        device = policy(16, adaptive=rng.random() < 0.7, fixed_hedge=rng.random() < 0.5)
        load = Load(3, 3, 3, rng.integers(1, 40))
        taken = device.select(load, Acceptance().gains(proposal), proposal.is_placed, 0)
        assert taken.sum() <= load.room
        room = rng.integers(0, 20, 3)
        drafts = lay_out(proposal, taken, room)
        assert (drafts.num_tokens <= 1 + room).all()
        for ids, is_placed, offsets in zip(
            drafts.token_ids, drafts.is_placed, drafts.offsets, strict=True
        ):
            assert np.array([-1, *ids[is_placed]])[offsets].tolist() == ids.tolist()
            lengths = (ids >= 0).sum(axis=1)
            assert ((ids >= 0) == (np.arange(5) < lengths[:, None])).all()
            assert lengths.max() == lengths[0]


def test_acceptance_is_learnt_for_each_confidence_and_then_fades():
    acceptance, rng = Acceptance(), random.Random(0)
    proposal = Proposal(np.array([[[1, 2], [3, 4]]]), np.array([[[0.9, 0.5], [0.5, 0.5]]]))
    for _ in range(1000):
        committed = np.array(rng.choices([[1, 2], [3, 9], [8, -1]], [0.2, 0.4, 0.4]))
        acceptance.learn(proposal, committed)
    np.testing.assert_allclose(acceptance.gains(proposal), [[[0.2, 0.2], [0.4, 0]]], atol=0.04)
    assert acceptance.overall < 0.4
    for _ in range(3000):
        acceptance.fade()
    assert acceptance.overall == pytest.approx(HOPE, abs=0.01)


def test_a_row_that_took_no_code_does_not_count_as_a_miss():
    acceptance, proposal = Acceptance(), Proposal.empty(2, 1, 2)
    proposal.token_ids[:], proposal.confidence[:] = draft_codes(1, 2), 0.9
    assert proposal.is_placed.all()  # which is worked out before the codes become ids
    proposal.token_ids[:, 0] = [[1, 2], [NO_DRAFT] * 2]
    for _ in range(100):
        acceptance.learn(proposal, np.array([[1, 2], [3, NO_DRAFT]]))
    assert acceptance.overall > 0.99


def test_drafts_that_are_planned_past_the_budget_are_not_counted():
    prompt, pairs = EXPECTED[5]["prompt_ids"], []
    with speculating("tiny-dspark", 0) as engine:
        before = speculation_counts(engine)
        for max_tokens in range(8, 20):
            with recorded_rounds(engine) as rounds:
                generate(engine, prompt, max_tokens=max_tokens, ignore_eos=True)
            last = len(prompt) + max_tokens - 2
            pairs += [(len(row.chains[0]), last - row.start) for row, _ in rounds]
        counts = speculation_counts(engine) - before
    assert any(num_drafts > budget for num_drafts, budget in pairs)
    assert counts["num_draft_tokens"] == sum(map(min, pairs))


def set_costs(engine, free_tokens, drafter_seconds):
    """Timings of a tiny model are noise, so these tests bring their own."""
    speculator = engine.core.engine.speculator
    speculator.policy, speculator.acceptance = policy(free_tokens), Acceptance()
    speculator.policy.observe = speculator.policy.count_step = mock.Mock()
    speculator._num_resting = 0
    return mock.patch.object(speculator.drafter, "seconds", return_value={7: drafter_seconds})


def test_a_block_drafters_chains_are_trimmed_to_what_pays():
    case = EXPECTED[5]
    with speculating("tiny-dspark", "auto", adaptive_speculation=True) as engine:
        with set_costs(engine, 4, 0.1), recorded_rounds(engine) as rounds:
            assert generate(engine, case["prompt_ids"]).token_ids == case["output_ids"]
        with set_costs(engine, 64, 0.1), recorded_rounds(engine) as wide:
            for case in EXPECTED:
                assert generate(engine, case["prompt_ids"]).token_ids == case["output_ids"]
    leads = [len(row.chains[0]) for row, _ in rounds]
    assert min(leads) < 7
    assert max(row.num_tokens for row, _ in rounds) < np.mean([row.num_tokens for row, _ in wide])
    assert any(result.winner for _, result in wide)


def test_a_draft_model_rests_while_it_does_not_pay_and_then_catches_up():
    with speculating("self", 0, adaptive_speculation=True) as engine:
        model = engine.core.engine.speculator.drafter.model
        with set_costs(engine, 8, 9.0), mock.patch.object(model, "forward") as forward:
            assert (
                generate(engine, EXPECTED[4]["prompt_ids"]).token_ids == EXPECTED[4]["output_ids"]
            )
        assert not forward.called
        with set_costs(engine, 8, 0.1), recorded_rounds(engine) as rounds:
            reply = generate(engine, EXPECTED[4]["prompt_ids"])
    assert (reply.num_cached_tokens, reply.token_ids) == (80, EXPECTED[4]["output_ids"])
    assert [len(result.token_ids) for _, result in rounds[:3]] == [8, 8, 8]


def test_an_engine_drafts_again_after_a_warm_up_that_made_drafts_seem_dear():
    """Its clock counts a step's tokens, since the timings of a tiny model are noise."""
    with speculating("tiny-dspark", 0, adaptive_speculation=True) as engine:
        speculator, (tokens, nodes) = engine.core.engine.speculator, device_buckets(16)
        tokens.seconds[1:] *= 20
        costs = StepCosts(tokens, nodes)
        speculator.policy = DraftPolicy(costs, adaptive=True, fixed_hedge=False)
        costs.observe = lambda _, *step, observe=costs.observe: observe(1 + 0.02 * step[1], *step)
        with mock.patch.object(speculator.drafter, "seconds", return_value={7: 5.0}):
            num_drafted = []
            for _ in range(4):
                with recorded_rounds(engine) as rounds:
                    assert generate(engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]
                num_drafted.append(sum(len(result.token_ids) for _, result in rounds))
    assert num_drafted[0] < len(COUNT["output_ids"]) - 10 < num_drafted[-1]


def test_default_flags_measure_costs_and_give_the_plain_reply():
    with running(draft="ngram", warm=True, max_num_seqs=1, max_num_batched_tokens=16) as engine:
        assert generate(engine, EXPECTED[2]["prompt_ids"]).token_ids == EXPECTED[2]["output_ids"]
        assert (engine.core.engine.runner.token_buckets.seconds != 1).all()


def test_an_anchor_first_block_needs_no_markov_head(tmp_path):
    folder = edited_copy(
        TINY.parent / "tiny-dspark", tmp_path, markov_rank=0, enable_confidence_head=False
    )
    options = {"hedge": 0, "adaptive_speculation": False, "max_num_batched_tokens": 8}
    with running(draft=str(folder), **options) as engine, recorded_rounds(engine) as rounds:
        assert generate(engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]
    assert np.mean([len(result.token_ids) for _, result in rounds]) > 2  # the wrong layout gives 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 32}, "hidden_size is 32, but the target's is 64"),
        ({"vocab_size": 600}, "vocab_size is 600"),
        ({"num_target_layers": 36}, "num_target_layers is 36"),
        ({"head_dim": 64}, "q_proj.weight has shape"),
        ({"shift_label": False}, "shift_label"),
        ({"attention_value_scale": 0.5}, "attention_value_scale"),
        ({"projector_type": "conv"}, "projector_type"),
        ({"dflash_config": {"conv_kernel_size": 3}}, "conv_group_size is missing"),
        ({"selector_rank": 8, "selector_top_k": 4}, "both selector_rank and markov_rank"),
        ({"architectures": ["XPressDraftModel"]}, "XPress is not supported"),
        ({"dflash_config": {"projector_type": "lilicorr"}}, "LiLiCorr is not supported"),
        ({"speculators_model_type": "peagle"}, "P-EAGLE is not supported"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "EAGLE-1 or EAGLE-2 is not supported"),
        ({"target_layer_ids": [0, 4]}, "target_layer_ids"),
        ({"target_layer_ids": [2, 0]}, "target_layer_ids"),
        ({"target_layer_ids": [0, 1, 2]}, "fc.weight has shape"),
        ({"mask_token_id": 576}, "mask_token_id 576"),
        ({"block_size": 1}, "block_size"),
        ({"markov_head_type": "rnn"}, "markov_head_type rnn"),
    ],
)
def test_a_block_drafter_that_does_not_fit_is_refused(tmp_path, changes, cause):
    with pytest.raises(StartError, match=f"^--draft .*{cause}"):
        start_engine(draft=str(edited_copy(TINY.parent / "tiny-dspark", tmp_path, **changes)))


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    model = json.loads((TINY / "tokenizer.json").read_bytes())["model"]
    vocab = model["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    with pytest.raises(StartError, match=f"vocabulary differs: token {vocab['b']} is b'b'"):
        start_engine(draft=str(edited_copy(TINY, tmp_path, "tokenizer.json", model=model)))


def test_a_draft_model_may_pad_its_vocabulary_differently(tmp_path):
    options = {"hedge": 1, "adaptive_speculation": False, "load_format": "dummy"}
    options |= {"max_num_seqs": 1, "max_num_batched_tokens": 4}
    folder = edited_copy(TINY, tmp_path, vocab_size=560)
    with running(draft=str(folder), **options) as engine, recorded_rounds(engine) as rounds:
        assert generate(engine, [570], logit_bias={575: 100}, max_tokens=6).token_ids == [575] * 6
    assert rounds


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hedge": 2}, "--hedge needs --draft"),
        ({"draft": "ngram", "hedge": "-1"}, "--hedge must be auto or"),
        ({"draft": "ngram", "num_speculative_tokens": 0}, "--num-speculative-tokens must be"),
        ({"draft": draft_flag("tiny-dflash"), "num_speculative_tokens": 8}, "8 is over the 7"),
        ({"draft": "./absent"}, "--draft ./absent: there is no such folder"),
        ({"model": draft_flag("tiny-dflash")}, "DFlashDraftModel is not supported"),
    ],
)
def test_speculation_flags_that_cannot_work(options, cause):
    with pytest.raises(StartError, match=cause):
        start_engine(**options)
