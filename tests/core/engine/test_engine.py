"""Batching, preemption, the prefix cache and faults never change an answer or leak a page."""

import contextlib
import json
import random
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.errors import EngineError
from jaxserve.request import Request, SamplingParams, StopPolicy
from jaxserve.text.output_processor import OutputProcessor
from tests.helpers.serving import (
    COUNT,
    EXPECTED,
    TINY,
    Served,
    assert_idle,
    assert_same_reply,
    edited_copy,
    generate,
    generate_together,
    metric,
    mixed_jobs,
    optimised_sampler,
    running,
    start_engine,
    wait_until,
)


def fresh_prompt(length, seed):
    return random.Random(seed).choices(range(540), k=length)


@pytest.fixture(scope="module")
def alone(shared_tiny):
    with shared_tiny.audited():
        jobs = mixed_jobs(32)
        return [reply for job in jobs for reply in generate_together(shared_tiny.engine, [job])]


@pytest.mark.parametrize("caching", [True, False])
def test_a_crowd_on_a_small_pool_gets_what_each_gets_alone(alone, caching):
    options = {"kv_cache_tokens": 256, "max_model_len": 256, "enable_prefix_caching": caching}
    with optimised_sampler(), running(warm=True, **options) as engine:
        before = num_compilations()
        crowd = generate_together(engine, mixed_jobs(32))
        assert num_compilations() == before
        assert metric(engine, "num_preemptions_total") >= 3
        assert (metric(engine, "prefix_cache_hits_total") > 0) == caching
    for got, wanted in zip(crowd, alone, strict=True):
        assert_same_reply(got, wanted)


def test_the_compilations_of_warm_up_are_counted(tiny):
    assert generate(tiny.engine, [5], max_tokens=2).token_ids
    assert metric(tiny.engine, "compilations_total") > 0


def test_a_long_prefill_shares_its_steps_with_a_running_reply(tiny):
    runner = tiny.engine.core.engine.runner
    jobs = [(COUNT["prompt_ids"], {}), (fresh_prompt(300, 1), {"max_tokens": 1})]
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        counted, _ = generate_together(tiny.engine, jobs)
    plans = [call.args[0] for call in launch.call_args_list]
    assert [(len(plan.decodes), plan.num_tokens) for plan in plans].count((1, 32)) >= 8
    assert counted.token_ids == COUNT["output_ids"]


def test_cached_tokens_count_whole_pages_before_the_last_token(tiny):
    def cached(prompt):
        return tiny.complete(prompt)["usage"]["prompt_tokens_details"]["cached_tokens"]

    prompt = fresh_prompt(64, 2)
    assert [cached(prompt), cached(prompt), cached([*prompt, 1])] == [0, 48, 64]
    assert cached([*prompt[:40], 541, *prompt[41:]]) == 32
    assert cached([*prompt[16:], *prompt[:16]]) == 0  # the same pages in another place


def test_a_reply_is_cached_for_the_next_turn(tiny):
    prompt = fresh_prompt(10, 3)
    first = generate(tiny.engine, prompt, max_tokens=60, ignore_eos=True, logprobs=0)
    rest = generate(tiny.engine, prompt + first.token_ids[:45], max_tokens=15, ignore_eos=True)
    assert (rest.num_cached_tokens, rest.token_ids) == (48, first.token_ids[45:])


def test_a_cached_prefix_does_not_limit_the_reply():
    with running(kv_cache_tokens=128, max_model_len=128) as engine:
        cold, warm = (generate(engine, fresh_prompt(70, 4), ignore_eos=True) for _ in range(2))
    assert (warm.num_cached_tokens, len(warm.token_ids)) == (64, 58)
    assert_same_reply(warm, cold)


def test_choices_prefill_their_prompt_once_and_differ(tiny):
    before = metric(tiny.engine, "iteration_tokens_total_sum")
    job = (fresh_prompt(97, 5), {"n": 4, "temperature": 5, "max_tokens": 6, "ignore_eos": True})
    replies = generate_together(tiny.engine, [job])
    assert metric(tiny.engine, "iteration_tokens_total_sum") - before == 97 + 3 + 4 * 5
    assert len({tuple(reply.token_ids) for reply in replies}) == 4


def test_a_seed_fixes_the_reply_and_no_seed_does_not(tiny):
    def ids(**params):
        reply = generate(tiny.engine, [5], temperature=5, max_tokens=12, ignore_eos=True, **params)
        return tuple(reply.token_ids)

    assert ids(seed=1) == ids(seed=1)
    assert len({ids(seed=1), ids(seed=2), ids(seed=-1), ids(seed=2**70), ids(), ids()}) == 6


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_is_dropped_within_a_few_steps(tiny, phase, stream):
    engine = tiny.engine
    aborted = metric(engine, "request_success_total", finished_reason="abort")
    prompt = fresh_prompt(400 if phase == "prefill" else 4, f"{phase}{stream}")
    body = {"prompt": prompt, "max_tokens": 100, "ignore_eos": True, "stream": stream}
    with contextlib.ExitStack() as stack:
        gate = stack.enter_context(tiny.stepping())
        if phase == "queued":
            for _ in range(engine.limits.max_num_seqs):
                stack.callback(tiny.open("/v1/completions", body).close)
            gate.step_until(lambda: not engine.core.engine.scheduler.slots.free)
        client = tiny.open("/v1/completions", body)
        gate.step_until(lambda: engine.core.engine.scheduler.waiting or phase != "queued")
        gate.step(3)
        sequence = [
            *engine.core.engine.scheduler.slots.sequences.values(),
            *engine.core.engine.scheduler.waiting,
        ][-1]
        num_tokens = engine.core.engine.scheduler.slots.num_tokens[sequence.slot]
        assert (sequence.slot < 0, sequence.slot >= 0 and num_tokens > len(prompt)) == (
            phase == "queued",
            phase == "decode",
        )
        with mock.patch.object(engine, "abort", wraps=engine.abort) as abort:
            client.close()
            wait_until(lambda: abort.called)
        gate.step(3, or_until=lambda: not engine.core.engine.scheduler.slots.sequences)
        wait_until(lambda: sequence.is_finished and not sequence.pages)
        wait_until(
            lambda: metric(engine, "request_success_total", finished_reason="abort") == aborted + 1
        )


def test_logits_that_are_not_numbers_fail_one_request_only(tmp_path):
    tensors = load_file(TINY / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["model.embed_tokens.weight"][9] = float("nan")
    folder = edited_copy(TINY, tmp_path, tie_word_embeddings=False)
    save_file(tensors, folder / "model.safetensors")
    with Served(start_engine(folder, kv_cache_tokens=128, max_model_len=128)) as served:
        status, text = served.send("/v1/completions", {"prompt": [9] * 100})
        assert (status, "not numbers" in text) == (500, True)
        assert (
            "not numbers"
            in served.frames("/v1/completions", {"prompt": [9]})[-1]["error"]["message"]
        )
        # Its pages hold NaN now, and the next request reuses them.
        assert generate(served.engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]
        # A fault in a later token leaves the pages before it fit for others.
        prefix = list(range(20, 40))
        assert served.send("/v1/completions", {"prompt": [*prefix, 9, 5]})[0] == 500
        assert generate(served.engine, [*prefix, 11], max_tokens=2).num_cached_tokens == 16
        assert_idle(served.engine)


@pytest.mark.parametrize("kind", [RuntimeError, BaseException])
def test_a_failed_step_answers_everyone_and_turns_health_red(kind):
    with Served(start_engine()) as served:
        with (
            mock.patch.object(
                served.engine.core.engine.runner, "launch", side_effect=kind("no card")
            ),
            pytest.raises(EngineError, match="no card"),
        ):
            generate_together(served.engine, [(case["prompt_ids"], {}) for case in EXPECTED])
        assert served.send("/health")[0] == 503


def test_a_hung_step_answers_everyone_and_turns_health_red():
    with Served(start_engine()) as served, served.stepping() as gate:
        client = served.open("/v1/completions", {"prompt": [1], "ignore_eos": True})
        gate.step(1)
        assert served.send("/health")[0] == 200
        served.engine.core.engine.STALL_SECONDS = 0
        assert (client.getresponse().status, served.send("/health")[0]) == (500, 503)


def test_a_bug_in_one_reply_ends_only_that_one_and_keeps_its_text_out_of_the_log(tiny, caplog):
    def read(processor, *arguments, read=OutputProcessor.read):
        if processor._request.prompt_ids == [7]:
            raise ValueError("secret".upper())
        return read(processor, *arguments)

    with mock.patch.object(OutputProcessor, "read", read):
        good = tiny.open("/v1/completions", {"prompt": COUNT["prompt_ids"], "temperature": 0})
        assert (tiny.send("/v1/completions", {"prompt": [7]})[0], good.getresponse().status) == (
            500,
            200,
        )
    assert ("ValueError" in caplog.text, "SECRET" in caplog.text) == (True, False)


def test_a_reply_that_fails_when_the_core_has_finished_it_is_forgotten(tiny):
    client = tiny.engine
    with mock.patch.object(client.core.engine, "listener", (outputs := []).append):
        client.submit(
            [Request([7], SamplingParams(), StopPolicy(), 3, (0, 0))], (updates := []).append
        )
        wait_until(lambda: sum(sum(out.tokens.counts) for out in outputs if out.tokens) == 3)
    with mock.patch.object(OutputProcessor, "read", side_effect=ValueError):
        for output in outputs:
            client.receive(output)
    assert [type(each) for each in updates] == [EngineError]
    wait_until(lambda: not client._entries, seconds=5)


def test_options_come_and_go_beside_a_stream_without_compiling(tiny):
    options = [{"presence_penalty": 1}, {"logit_bias": {5: 1}}, {"logprobs": 2}, {"seed": 1}]
    options += [{"structured_outputs": {"regex": "a+"}}, {"temperature": 1, "top_p": 0.5}]
    body = {"prompt": COUNT["prompt_ids"], "temperature": 0, "max_tokens": 200}
    with tiny.stepping() as gate:
        stream = tiny.open("/v1/completions", body)
        gate.step(3)
        others = []
        for fields in options:
            others.append(tiny.open("/v1/completions", body | {"max_tokens": 2} | fields))
            gate.step(1)
            gate.step_until(lambda: len(tiny.engine.core.engine.scheduler.slots.sequences) == 1)
    assert {other.getresponse().status for other in others} == {200}
    assert json.load(stream.getresponse())["choices"][0]["text"] + "<|im_end|>" == COUNT["text"]
