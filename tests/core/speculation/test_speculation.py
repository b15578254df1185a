"""Through the real engine, speculation changes how far a step gets and nothing else."""

import logging
from unittest import mock

import numpy as np
import pytest

from jaxserve.errors import EngineError
from jaxserve.request import StopCause
from tests.helpers.kernels import PALLAS
from tests.helpers.serving import (
    COUNT,
    EXPECTED,
    OWN_TOLERANCE,
    assert_same_reply,
    generate,
    generate_together,
    metric,
    mixed_jobs,
    speculation_counts,
)
from tests.helpers.speculating import (
    DRAFTERS,
    SMALL_POOL,
    cached_kv,
    recorded_picks,
    recorded_rounds,
    served,
    speculating,
)
from tests.stop_probe import Probe

HEDGED = EXPECTED[1]  # the block drafters' first draft is wrong here, and their runner-up is right
ADD_TWICE = EXPECTED[5]  # its second call repeats the first, which prompt lookup finds


def sweep():
    """Every budget up to two spans, and a stop id and a stop string at every place of a span."""
    jobs = []
    for case, params in (HEDGED, {}), (EXPECTED[3], {"temperature": 0.8, "seed": 3}):
        jobs += [(case["prompt_ids"], params | {"max_tokens": count}) for count in range(1, 19)]
    prompt, ids = ADD_TWICE["prompt_ids"], ADD_TWICE["output_ids"]
    for index in range(24, 41):  # min_tokens would mask earlier uses of the id, so start late
        jobs.append((prompt + ids[:23], {"stop_token_ids": [ids[index]]}))
    jobs += [(HEDGED["prompt_ids"], {"stop_token_ids": [i]}) for i in HEDGED["output_ids"][:20]]
    jobs += [(HEDGED["prompt_ids"], {"stop": [f"{n}, 2"]}) for n in range(20, 29)]
    jobs += [(HEDGED["prompt_ids"], {"stop_token_ids": [11], "min_tokens": n}) for n in range(9)]
    return [(prompt, {"logprobs": 2, "max_tokens": 60} | params) for prompt, params in jobs]


@pytest.fixture(scope="module")
def plain(shared_tiny):
    def alone(jobs):
        return jobs, [
            reply for job in jobs for reply in generate_together(shared_tiny.engine, [job])
        ]

    return {"sweep": alone(sweep()), "mixed": alone(mixed_jobs(32))}


@pytest.mark.parametrize(
    ("name", "hedge"), [*((name, 3) for name in DRAFTERS), ("ngram", 0), ("tiny-dspark", 0)]
)
def test_every_budget_and_stop_gives_the_plain_reply(plain, name, hedge):
    with speculating(name, hedge, **SMALL_POOL if hedge else {}) as engine:
        before = speculation_counts(engine)
        for job, wanted in zip(*plain["sweep"], strict=True):
            assert_same_reply(generate_together(engine, [job])[0], wanted)
        counts = speculation_counts(engine) - before
    assert counts["num_draft_tokens"] > counts["num_accepted_tokens"] > 50
    assert (counts["hedge_rounds"] > 0) == (hedge > 0)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_crowd_with_every_option_on_a_small_pool_gives_the_plain_replies(plain, name):
    jobs, wanted = plain["mixed"]
    with speculating(name, 3, **SMALL_POOL) as engine:
        before, preemptions = speculation_counts(engine), metric(engine, "num_preemptions_total")
        replies = generate_together(engine, jobs)
        counts = speculation_counts(engine) - before
        assert metric(engine, "num_preemptions_total") > preemptions
    for got, reply in zip(replies, wanted, strict=True):
        assert_same_reply(got, reply)
    assert any(reply.num_cached_tokens for reply in replies)
    assert counts["hedge_rounds"] > counts["hedge_wins"] > 0


@pytest.mark.parametrize("backend", [PALLAS, pytest.param("auto", marks=pytest.mark.gpu)])
def test_hedges_and_blocks_run_through_the_kernel(backend):
    with speculating("tiny-dspark", 3, attention_backend=backend, max_num_seqs=1) as engine:
        with recorded_rounds(engine) as rounds:
            assert generate(engine, HEDGED["prompt_ids"]).token_ids == HEDGED["output_ids"]
        first_row, first_result = rounds[0]
    assert first_row.chains[0] == HEDGED["drafters"]["tiny-dspark"][0]["drafts"]
    assert first_result.winner == 1


@pytest.mark.parametrize("name", ["tiny-dflash", "tiny-dspark"])
def test_every_round_of_a_block_drafter_matches_the_reference(name):
    """With a hedge at every place, for the runners-up, and each anchor made the newest token."""
    with speculating(name, 7, max_num_seqs=1) as engine:
        for case in EXPECTED:
            for wanted in case["drafters"][name]:
                prompt = (case["prompt_ids"] + case["output_ids"])[: wanted["anchor_position"]]
                with recorded_picks(engine) as rounds:
                    generate(engine, prompt, max_tokens=3, ignore_eos=True)
                _, picks = rounds[0]
                assert picks.token_id[0].tolist() == wanted["drafts"]
                assert picks.token_id[1:].diagonal().tolist() == wanted["runners_up"]
                np.testing.assert_allclose(picks.logit[0], wanted["draft_logits"], atol=1e-3)
                if "confidence" in wanted:
                    np.testing.assert_allclose(picks.confidence[0], wanted["confidence"], atol=1e-3)


@pytest.mark.parametrize("name", ["tiny-dflash", "tiny-dspark"])
def test_unhedged_rounds_follow_the_references(name):
    with speculating(name, 0) as engine:
        for case in EXPECTED:
            with recorded_rounds(engine) as rounds:
                generate(engine, case["prompt_ids"])
            got = [(row.start, row.chains[0]) for row, _ in rounds]
            assert got == [(r["anchor_position"], r["drafts"]) for r in case["drafters"][name]]


def test_a_model_that_drafts_for_itself_is_right_under_every_option():
    """So drafts get the same transforms and noise, and KV that is complete after a prefix hit."""
    with speculating("self", 0) as engine, recorded_rounds(engine) as rounds:
        for job in mixed_jobs(12, seed=1):
            generate_together(engine, [job])
    assert len(rounds) > 30
    for row, result in rounds:
        assert len(result.token_ids) == row.num_tokens or result.cause is not StopCause.NONE


@pytest.mark.parametrize("name", ["tiny-dflash", "tiny-dspark"])
def test_a_stop_in_mid_span_takes_the_win_from_a_longer_hedge(name):
    trigger = HEDGED["output_ids"][1]
    with speculating(name, 3, **SMALL_POOL) as engine:

        def first_round(**params):
            before = speculation_counts(engine)
            with recorded_rounds(engine) as rounds:
                reply = generate(engine, HEDGED["prompt_ids"], max_tokens=9, **params)
            return *rounds[0], reply, speculation_counts(engine) - before

        row, free, _, counts = first_round()
        assert (free.winner, free.num_lead_tokens, counts["hedge_wins"]) == (1, 1, 1)
        assert len(free.token_ids) > 2

        same_row, stopped, reply, counts = first_round(stop_token_ids=[trigger], logprobs=0)
        assert same_row.chains == row.chains
        assert (stopped.winner, stopped.token_ids) == (0, [trigger])
        assert (reply.finish.stop_reason, reply.logprobs[-1].token_id) == (trigger, trigger)
        assert (counts["hedge_rounds"], counts["hedge_wins"], counts["num_accepted_tokens"]) == (
            1,
            0,
            0,
        )

        *_, counts = first_round(stop=["20"])  # the host cuts this one, and so do the counters
        assert (counts["hedge_wins"], counts["num_accepted_tokens"]) == (0, 0)


@pytest.mark.parametrize("name", DRAFTERS)
def test_after_hedge_wins_the_kv_is_what_a_prefill_writes(name):
    def kv(engine):
        models = [
            engine.core.engine.runner,
            *([engine.core.engine.speculator.drafter.model] if name == "model" else []),
        ]
        return np.concatenate([cached_kv(engine, model, token_ids[:96]) for model in models])

    prompt = EXPECTED[3]["prompt_ids"]
    with speculating(name, 3, **SMALL_POOL) as engine:
        for seed in range(100, 140):
            options = {"temperature": 1, "seed": seed, "max_tokens": 110, "ignore_eos": True}
            with recorded_rounds(engine) as rounds:
                token_ids = prompt + generate(engine, prompt, **options).token_ids
            if any(result.winner and 32 <= row.start < 90 for row, result in rounds):
                break
        else:
            pytest.fail("no hedge won")
        hedged = kv(engine)
    with speculating(name, 0) as engine:
        generate(engine, token_ids, max_tokens=1)
        np.testing.assert_allclose(hedged, kv(engine), atol=OWN_TOLERANCE, rtol=0)


def test_a_draft_model_keeps_the_prompt_of_a_request_that_ends_at_once():
    prompt = EXPECTED[3]["prompt_ids"] + EXPECTED[3]["output_ids"][:12]
    with speculating("self", 0) as engine:
        generate(engine, [7, *prompt], max_tokens=1)
        models = engine.core.engine.runner, engine.core.engine.speculator.drafter.model
        np.testing.assert_allclose(
            *(cached_kv(engine, m, [7, *prompt]) for m in models), atol=OWN_TOLERANCE, rtol=0
        )


def test_commit_refuses_tokens_after_a_terminal(caplog):
    with speculating("tiny-dspark", 0) as engine:
        runner = engine.core.engine.runner

        def wait(step, wait=runner.wait):
            outcome, prompts = wait(step)
            if step.plan.drafts:
                outcome = outcome._replace(counts=outcome.counts + (outcome.causes > 0))
            return outcome, prompts

        with mock.patch.object(runner, "wait", wait), caplog.at_level(logging.ERROR):
            for params in ({"stop_token_ids": [11]}, {"max_tokens": 5}):
                with pytest.raises(EngineError, match="after a stop"):
                    generate(engine, COUNT["prompt_ids"], **params)
    assert len(caplog.records) == 2


def test_a_reply_may_fill_the_window_and_the_pool(shared_tiny):
    prompt = COUNT["prompt_ids"] * 16
    wanted = generate(shared_tiny.engine, prompt, max_tokens=256 - len(prompt), ignore_eos=True)
    for name in DRAFTERS:
        with speculating(name, 3, **SMALL_POOL) as engine:
            assert_same_reply(generate(engine, prompt, ignore_eos=True), wanted)


def test_streams_keep_the_stop_contract_and_metrics_are_exported():
    with served("tiny-dspark", 3, **SMALL_POOL) as server:
        assert Probe(server.url).run() > 20
        frames = server.frames("/v1/completions", {"prompt": COUNT["prompt_ids"], "temperature": 0})
        assert frames[1]["choices"][0]["text"] == "\nI count 3, 4, 5"
        counts = speculation_counts(server.engine)
        name = "spec_decode_num_accepted_tokens_per_pos_total"
        by_position = [metric(server.engine, name, position=str(at)) for at in range(7)]
        assert "jaxserve:spec_decode_hedge_wins_total" in server.send("/metrics")[1]
    assert sum(by_position) == counts["num_accepted_tokens"] > 0
    assert by_position == sorted(by_position, reverse=True)
    assert counts["num_verified_tokens"] > counts["num_draft_tokens"]
