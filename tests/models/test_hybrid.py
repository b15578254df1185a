"""Qwen3.5 as a generation model: transformers' answers, whatever else the engine is doing."""

import dataclasses
import functools
import json
import random
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image

from jaxserve.core.engine import vision_scheduler
from jaxserve.core.scheduling.drafts import Proposal
from tests.helpers import media_cases
from tests.helpers.kernels import PALLAS
from tests.helpers.random_qwen3_5 import write_qwen3_5
from tests.helpers.references import HYBRID_ORACLE, check_float32
from tests.helpers.serving import (
    TINY,
    Served,
    assert_idle,
    assert_same_reply,
    chat_body,
    edited_copy,
    exactly,
    generate,
    generate_together,
    metric,
    mixed_jobs,
    running,
    speculation_counts,
    start_engine,
    wait_until,
)
from tests.helpers.speculating import FOLDERS

SMALL = {"max_model_len": 256, "kv_cache_tokens": 320, "max_num_batched_tokens": 80}
FORCED = SMALL | {"adaptive_speculation": False, "num_speculative_tokens": 5, "hedge": 3}
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 22]}}, "required": ["n"]}
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "n", "schema": SCHEMA | {"additionalProperties": False}},
}


@functools.cache
def checkpoint(blur=0.0):
    return write_qwen3_5(Path(FOLDERS.name) / f"qwen3.5-{blur}", blur)


@pytest.fixture(scope="module")
def shared():
    with Served(start_engine(checkpoint(), warm=True, **SMALL)) as served:
        yield served


@pytest.fixture
def hybrid(shared):
    with shared.audited():
        yield shared


@pytest.fixture(scope="module")
def drafting():
    with Served(
        start_engine(checkpoint(), warm=True, draft=str(checkpoint(0.1)), **FORCED)
    ) as served:
        yield served


@pytest.fixture(scope="module")
def alone():
    """Replies that met no neighbour, no cache and no preemption."""
    jobs = mixed_jobs(24)
    jobs += [(jobs[3][0][:cut] + fresh(20, cut), {"max_tokens": 9}) for cut in (16, 17, 33)]
    with running(checkpoint(), enable_prefix_caching=False, **SMALL) as engine:
        return jobs, [reply for job in jobs for reply in generate_together(engine, [job])]


def fresh(length, seed):
    return random.Random(seed).choices(range(540), k=length)


def image_part(array, **options):
    return {"type": "image_url", "image_url": {"url": media_cases.image_url(array, **options)}}


def check_images(served):
    reference = HYBRID_ORACLE["generated from images"]
    options = {"max_tokens": 24, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    reply = served.chat(media_cases.image_chat(image_part), **options)
    assert reply["prompt_token_ids"] == reference["prompt_ids"]
    assert reply["choices"][0]["token_ids"] == reference["output_ids"]
    logprobs = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    np.testing.assert_allclose(logprobs, reference["logprobs"][-24:], atol=1e-3, rtol=0)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_text_matches_transformers(hybrid):
    check_float32(hybrid.engine, HYBRID_ORACLE["generated"])


def test_images_match_transformers_and_are_encoded_once_or_not_at_all(hybrid):
    encoder = hybrid.engine.core.engine.runner.encoder
    with mock.patch.object(encoder, "_run", wraps=encoder._run) as run:
        assert check_images(hybrid) == 0
        assert sum(len(call.args[1]) for call in run.call_args_list) == 2
        run.reset_mock()
        assert check_images(hybrid) == 64
        assert sum(len(call.args[1]) for call in run.call_args_list) <= 1


def test_another_image_of_the_same_size_misses_the_cache(hybrid):
    def ask(seed):
        content = [
            image_part(media_cases.pixels(160, 160, seed=seed)),
            {"type": "text", "text": "a" * 20},
        ]
        reply = hybrid.chat([{"role": "user", "content": content}], max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [ask(1), ask(2), ask(2), ask(1)] == [0, 0, 48, 48]


def test_a_photo_is_scaled_down_to_the_flag_and_to_low_detail(tmp_path):
    def num_tokens(detail, **options):
        part = image_part(np.zeros((3024, 4032), np.uint8))
        part["image_url"]["detail"] = detail
        with Served(start_engine(folder, **options)) as served:
            body = {"messages": [{"role": "user", "content": [part]}]}
            return served.json("/tokenize", body)["tokens"].count(served.engine.vision.image_id)

    size = {"shortest_edge": 2**12, "longest_edge": 2**24}
    folder = edited_copy(checkpoint(), tmp_path, "preprocessor_config.json", size=size)
    roomy = {"max_model_len": 1024}
    assert num_tokens("low", **roomy) == 13 * 18
    assert num_tokens("high", max_image_pixels=2**14) == 3 * 4
    if jax.default_backend() == "cpu":
        assert num_tokens("auto", **roomy) == 27 * 36


def test_a_stream_takes_steps_between_the_blocks_of_the_tower(hybrid):
    runner, events = hybrid.engine.core.engine.runner, []

    def run(*args, run=runner.encoder._run):
        for output in run(*args):
            events.append("block")
            yield output

    def launch(plan):
        events.append("step")
        return gate.launch(plan)

    messages = [{"role": "user", "content": [image_part(media_cases.pixels(160, 160, seed=9))]}]
    with (
        hybrid.stepping() as gate,
        mock.patch.object(runner, "launch", launch),
        mock.patch.object(runner.encoder, "_run", run),
        mock.patch.object(vision_scheduler, "TURN_SECONDS", 0),
    ):
        stream = hybrid.open(
            "/v1/completions", {"prompt": [1], "max_tokens": 200, "min_tokens": 200}
        )
        gate.step(1)
        asking = hybrid.open("/v1/chat/completions", chat_body(messages, max_tokens=1))
        wait_until(hybrid.engine.core.engine._inbox.qsize)
        gate.permits.release(10**6)
        assert asking.getresponse().status == stream.getresponse().status == 200
    assert "block step" in " ".join(events).rpartition("block")[0]


def test_a_photo_is_turned_upright(hybrid):
    def ask(array, **options):
        messages = [{"role": "user", "content": [image_part(array, **options)]}]
        return hybrid.chat(messages, max_tokens=4, logprobs=True)["choices"][0]["logprobs"][
            "content"
        ][0]

    array, exif = media_cases.pixels(64, 96), Image.Exif()
    exif[0x0112] = 6
    assert ask(np.rot90(array), exif=exif)["logprob"] == exactly(ask(array)["logprob"])


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}], "data URL"),
        (
            [{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}],
            "image 0: is not a PNG",
        ),
        ([{"type": "image_url"}], "needs image_url"),
        ([{"type": "video_url", "video_url": {"url": ""}}], "video 0: is not supported"),
        ([image_part(np.zeros((200, 200, 3), np.uint8))] * 12, "maximum context length is 256"),
    ],
)
def test_images_that_cannot_work(hybrid, parts, cause):
    status, text = hybrid.send(
        "/v1/chat/completions", chat_body([{"role": "user", "content": parts}])
    )
    assert (status, cause in text) == (400, True), text


def test_an_image_that_cannot_be_read_in_the_history_gives_way_to_a_note(hybrid):
    good = image_part(media_cases.pixels(64, 64))
    cut = {"type": "image_url", "image_url": good["image_url"]["url"][:402]}
    said = [
        {"role": "user", "content": [cut, good, {"type": "file", "file": {}}]},
        {"role": "assistant", "content": "a"},
        {"role": "user", "content": [good]},
    ]

    def seen(max_images, messages=said):
        config = dataclasses.replace(hybrid.engine.config, max_images=max_images)
        with mock.patch.object(hybrid.engine, "config", config):
            status, text = hybrid.send("/tokenize", {"messages": messages})
        if status != 200:
            return text
        ids, tokenizer = json.loads(text)["tokens"], hybrid.engine.tokenizer
        return ids.count(hybrid.engine.vision.image_id), tokenizer.decode(ids).count("left out")

    size, _ = seen(None, said[2:])
    assert (seen(None), seen(1)) == ((2 * size, 2), (size, 3))
    assert "--limit-mm-per-prompt" in seen(0)


def test_a_placeholder_in_the_users_text_stays_text(hybrid):
    def num_tokens(text):
        parts = [image_part(media_cases.pixels(9, 9)), {"type": "text", "text": text}]
        reply = hybrid.chat([{"role": "user", "content": parts}], max_tokens=1)
        return reply["usage"]["prompt_tokens"]

    assert num_tokens("<|image_pad|>") > num_tokens("a") + 3


def test_a_text_model_refuses_images_and_decisions(tiny):
    messages = media_cases.image_chat(image_part)
    status, text = tiny.send("/v1/chat/completions", chat_body(messages))
    assert (status, "reads text only" in text) == (400, True)
    status, text = tiny.send("/v1/systemone", media_cases.decision_body("text"))
    assert (status, "not a decision model" in json.loads(text)["detail"]) == (400, True)


def test_a_crowd_on_a_small_pool_gets_what_each_gets_alone(alone, hybrid):
    jobs, wanted = alone
    replies = generate_together(hybrid.engine, jobs)
    for got, reply in zip(replies, wanted, strict=True):
        assert_same_reply(got, reply)
    assert any(reply.num_cached_tokens for reply in replies)
    assert metric(hybrid.engine, "num_preemptions_total") >= 3


def test_a_hit_needs_a_snapshot_and_a_shared_start_gets_one(hybrid):
    def ask(prompt, **params):
        return generate(hybrid.engine, prompt, max_tokens=5, logprobs=0, **params)

    start = fresh(40, "start")
    prompts = [start + fresh(30, seed) for seed in (1, 2, 3, 3)]
    replies = list(map(ask, prompts))
    assert [reply.num_cached_tokens for reply in replies] == [0, 0, 32, 64]
    for prompt, reply in zip(prompts, replies, strict=True):
        cold = ask(prompt, prompt_logprobs=0)  # which reads no cache
        assert reply.logprobs.values == exactly(cold.logprobs.values)


def test_choices_prefill_their_prompt_once(hybrid):
    before = metric(hybrid.engine, "iteration_tokens_total_sum")
    job = fresh(33, "choices"), {"n": 3, "max_tokens": 4, "ignore_eos": True, "logprobs": 0}
    first, *others = generate_together(hybrid.engine, [job])
    assert metric(hybrid.engine, "iteration_tokens_total_sum") - before == 33 + 2 + 3 * 3
    for reply in others:
        assert_same_reply(reply, first)


@pytest.mark.parametrize("server", ["shared", "drafting"])
def test_a_reply_is_cached_for_the_next_turn(request, server):
    engine, prompt = request.getfixturevalue(server).engine, fresh(10, "turn")
    first = generate(engine, prompt, max_tokens=50, ignore_eos=True, logprobs=0)
    rest = generate(
        engine, prompt + first.token_ids[:41], max_tokens=9, ignore_eos=True, logprobs=0
    )
    assert (rest.num_cached_tokens, rest.token_ids) == (48, first.token_ids[41:])
    assert rest.logprobs[0].logprob == exactly(first.logprobs[41].logprob)
    assert_idle(engine)


def test_hedged_speculation_gives_the_plain_replies(alone, shared, drafting):
    with drafting.audited():
        for got, wanted in zip(generate_together(drafting.engine, alone[0]), alone[1], strict=True):
            assert_same_reply(got, wanted)
        check_images(drafting)
        options = {
            "response_format": SCHEMA,
            "thinking_token_budget": 20,
            "seed": 1,
            "temperature": 1,
        }
        plain, drafted = (server.chat_both_ways("Hi", **options) for server in (shared, drafting))
    assert drafted["message"] == plain["message"]
    assert json.loads(plain["message"]["content"])["n"] in (1, 22)
    counts = speculation_counts(drafting.engine)
    assert counts["hedge_wins"] > 10
    assert counts["num_accepted_tokens"] > counts["num_drafts"]  # so the drafter's state is right
    assert metric(drafting.engine, "num_preemptions_total") > 0


def test_compressed_reasoning_about_an_image_is_the_same_cold_cached_and_drafted(shared, drafting):
    messages = [{"role": "user", "content": [image_part(media_cases.pixels(64, 64, seed=9))]}]
    fields = {"reasoning_compression": {"chunk_tokens": 18, "note_tokens": 2}, "max_tokens": 25}
    fields |= {
        "logit_bias": {548: 100, 549: -100},
        "frequency_penalty": 2,
        "return_token_ids": True,
    }
    replies = [server.chat(messages, **fields) for server in (shared, shared, drafting)]
    assert [reply["reasoning_compression"]["n_chunks"] for reply in replies] == [2, 2, 2]
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]


def test_a_long_hedge_that_wins_leaves_its_own_state(shared, drafting):
    """A random model has no drafter that is right for long only in a hedge, so this is scripted."""
    job = fresh(21, "hedge"), {"max_tokens": 60, "ignore_eos": True, "logprobs": 0}
    (wanted,) = generate_together(shared.engine, [job])
    truth = np.array([*job[0], *wanted.token_ids, *[0] * 9])

    def propose(rows, depth):
        (end,), proposal = (
            drafting.engine.core.engine.scheduler.slots.num_tokens[rows],
            Proposal.empty(1, 4, depth),
        )
        fork, chains = (end - 1) % 4, proposal.token_ids[0]
        chains[:] = truth[end:][:depth]
        chains[[0, 1, 3], fork] = (chains[2, fork] + np.array([1, 2, 3])) % 540
        return proposal

    before = speculation_counts(drafting.engine)
    with mock.patch.object(drafting.engine.core.engine.speculator.drafter, "propose", propose):
        assert_same_reply(generate_together(drafting.engine, [job])[0], wanted)
    assert (speculation_counts(drafting.engine) - before)["hedge_wins"] == 10


@pytest.mark.parametrize("backend", [PALLAS, pytest.param("auto", marks=pytest.mark.gpu)])
def test_the_kernels_and_a_block_drafter_change_nothing(alone, backend):
    options = FORCED | {"draft": str(TINY.parent / "tiny-dspark"), "max_num_seqs": 3}
    with Served(start_engine(checkpoint(), attention_backend=backend, **options)) as served:
        check_images(served)
        for got, wanted in zip(
            generate_together(served.engine, alone[0][:4]), alone[1], strict=False
        ):
            assert_same_reply(got, wanted, atol=1e-3)  # `alone` ran on other kernels
        assert speculation_counts(served.engine)["hedge_rounds"] > 0
