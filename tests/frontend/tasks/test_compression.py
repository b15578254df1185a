"""Reasoning compression: its context, its three endings, and what it composes with."""

import contextlib
import dataclasses
import json
from unittest import mock

import pytest

from jaxserve.errors import StartError
from jaxserve.frontend.tasks import compression
from tests.frontend.protocols.test_reasoning import (
    DIGITS,
    END_THINK,
    IDS,
    QUESTION,
    REASONING,
    THINK,
)
from tests.frontend.protocols.test_tools import ADD, TOOL_CALL
from tests.helpers.serving import (
    COUNT,
    EOS,
    SECOND_EOS,
    TINY,
    Served,
    assert_idle,
    chat_body,
    edited_copy,
    gist,
    metric,
    speculation_counts,
    start_engine,
    wait_until,
)
from tests.helpers.speculating import served

CHAT = "/v1/chat/completions"
SMALL = {"chunk_tokens": 24, "note_tokens": 6}
ENDLESS = dict.fromkeys([END_THINK, EOS, SECOND_EOS], -100)


def ask(server, settings=SMALL, question=QUESTION, **fields):
    """-> reasoning, content, finish_reason, the report and all ids."""
    fields = {"seed": 0, "reasoning_compression": settings, "return_token_ids": True} | fields
    reply = server.chat(question, **fields)
    choice, report = reply["choices"][0], reply["reasoning_compression"]
    counts = [report[f"{part}_tokens"] for part in ("thinking", "summary", "answer")]
    assert sum(counts) == reply["usage"]["completion_tokens"] == len(choice["token_ids"])
    return *gist(choice["message"])[:2], choice["finish_reason"], report, choice["token_ids"]


@contextlib.contextmanager
def steered(server, *biases):
    """The engine's n-th request gets the n-th logit_bias. -> the requests, as they come."""
    requests, submit = [], server.engine.submit

    def steer(batch, listener):
        (request,) = batch
        if len(requests) < len(biases) and (bias := biases[len(requests)]):
            params = dataclasses.replace(request.params, logit_bias=bias)
            object.__setattr__(request, "params", params)
        requests.append(request)
        return submit(batch, listener)

    with mock.patch.object(server.engine, "submit", steer):
        yield requests


def encode(server, *pieces):
    tokenizer = server.engine.tokenizer
    return [i for piece in pieces for i in tokenizer.encode(piece, add_special_tokens=False)]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1.1, "seed": 3, "frequency_penalty": 0.1, "stop": ["9."]},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"max_tokens": 9},
        {"logit_bias": {THINK: -100}, "max_tokens": 9},
        DIGITS,
    ],
)
def test_without_a_full_chunk_the_reply_is_the_plain_one(tiny, fields):
    fields = fields | {"return_token_ids": True}
    plain = tiny.chat(QUESTION, **fields)["choices"][0]
    settings = {"chunk_tokens": 200, "note_tokens": 8}
    got = tiny.chat_both_ways(QUESTION, reasoning_compression=settings, **fields)
    assert got == plain | {"usage": got["usage"]}


def test_notes_pile_up_inside_the_block_and_each_request_reuses_kv(tiny):
    before = metric(tiny.engine, "prefix_cache_hits_total")
    only_text = dict.fromkeys(range(540, 576), -100)
    with steered(tiny, None, only_text, None, only_text) as requests:
        reasoning, content, finish, report, ids = ask(tiny, logit_bias=ENDLESS, max_tokens=73)
    first, second, last = ids[:25], ids[31:55], ids[61:]
    opening = [
        *COUNT["prompt_ids"],
        THINK,
        *encode(tiny, "\n", compression.HEADER, "[1] "),
        *ids[25:31],
    ]
    heads = [opening, [*opening, *encode(tiny, compression.GAP, "[2] "), *ids[55:61]]]
    cue, resume = encode(tiny, compression.CUE), encode(tiny, compression.RESUME)
    assert [request.prompt_ids for request in requests] == [
        COUNT["prompt_ids"],
        COUNT["prompt_ids"] + first + cue,
        heads[0] + resume,
        heads[0] + resume + second + cue,
        heads[1] + resume,
    ]
    assert [request.params.temperature for request in requests] == [0, 0.3, 0, 0.3, 0]
    assert [request.goes_first for request in requests] == [False, True, True, True, True]
    assert len({request.noise_key for request in requests}) == 3
    reusable = [len(COUNT["prompt_ids"]) + 24, len(heads[0] + resume) + 23, len(heads[0])]
    hits = metric(tiny.engine, "prefix_cache_hits_total") - before
    assert hits >= sum(count // 16 * 16 for count in reusable)

    texts = [
        tiny.engine.tokenizer.decode(part).strip("\n") for part in (ids[25:31], ids[55:61], last)
    ]
    assert (
        reasoning
        == f"{compression.HEADER}[1] {texts[0].strip()}\n\n[2] {texts[1].strip()}\n\n{texts[2]}"
    )
    assert (content, finish, len(last)) == ("", "length", 24)  # the pool ended a full chunk
    assert report == report | {
        "think_closed": False,
        "n_chunks": 3,
        "thinking_tokens": 73,
        "state_tokens": 12,
        "summary_truncated": 2,
        "peak_context": len(requests[3].prompt_ids) + 6,
    }


def test_noise_and_penalties_carry_on_across_chunks():
    """With every logit but five out of reach, the context hardly matters and they decide."""
    bias = dict.fromkeys(range(576), -100) | dict.fromkeys(range(20, 25), 100)
    fields = {"logit_bias": bias, "temperature": 100, "seed": 1, "max_tokens": 41}
    with Served(start_engine(chat_template="{{ '<think>' }}")) as server:
        *_, ids = ask(server, {"chunk_tokens": 20, "note_tokens": 1}, **fields, top_k=5)
        plain = server.chat("", **fields, top_k=5, return_token_ids=True)["choices"][0]["token_ids"]
        assert sum(a == b for a, b in zip(ids[21:41], plain[20:40], strict=True)) > 15
        fields |= {"temperature": 0, "frequency_penalty": 2, "max_tokens": 200}
        *_, ids = ask(server, {"chunk_tokens": 50, "note_tokens": 1}, **fields)
        last = ids[-50:]
        assert {last.count(token_id) for token_id in range(20, 25)} <= {8, 9, 10, 11, 12}


def test_the_model_closes_the_block_and_answers(tiny):
    with steered(tiny, ENDLESS, None, {END_THINK: 100}):
        reasoning, content, finish, report, _ = ask(tiny, **DIGITS)
    assert (reasoning.count("["), len(content), finish) == (1, 3, "stop")
    assert (report["think_closed"], report["eos_in_think"], report["n_chunks"]) == (True, False, 2)


@pytest.mark.parametrize("eos", [EOS, SECOND_EOS])
def test_eos_inside_the_block_closes_it(tiny, eos):
    before = metric(tiny.engine, "reasoning_compression_eos_in_think_total")
    with steered(tiny, ENDLESS, None, {eos: 100}) as requests:
        _, content, _, report, ids = ask(tiny, max_tokens=40)
    assert requests[3].prompt_ids == requests[2].prompt_ids
    assert (ids[-1 - report["answer_tokens"] :][0], eos in ids, content != "") == (
        END_THINK,
        True,
        True,
    )
    assert (report["think_closed"], report["eos_in_think"]) == (True, True)
    assert metric(tiny.engine, "reasoning_compression_eos_in_think_total") == before + 1


def test_a_resumed_model_that_owes_a_grammar_may_emit_eos_and_still_answers(tiny):
    with steered(tiny, ENDLESS, None, {EOS: 100}):
        _, content, finish, report, _ = ask(tiny, **DIGITS)
    assert (content.isdigit(), finish, report["eos_in_think"]) == (True, "stop", True)


def test_a_stream_is_kept_alive_while_it_waits(tiny):
    body = chat_body(QUESTION, reasoning_compression=SMALL, logit_bias=ENDLESS, stream=True)
    with (
        mock.patch("jaxserve.frontend.server.wire.KEEP_ALIVE_SECONDS", 0.01),
        tiny.stepping() as gate,
    ):
        client = tiny.open(CHAT, body)
        gate.step(1)
        assert b": keep-alive\n" in iter(client.getresponse().readline, b"")
    client.close()


def test_eos_that_spends_the_pool_forces_no_answer(tiny):
    _, content, finish, report, ids = ask(tiny, logit_bias={EOS: 100}, min_tokens=4, max_tokens=5)
    assert (content, finish, report["think_closed"], ids) == ("", "length", False, [*IDS[:4], EOS])


def test_a_stop_id_of_the_users_ends_the_reply(tiny):
    assert ask(tiny, stop_token_ids=[IDS[4]])[1:3] == ("", "stop")


def test_when_the_window_runs_out_the_last_chunk_is_shown_once(tiny):
    settings = {"chunk_tokens": 4096, "note_tokens": 60}
    with steered(tiny) as requests:
        reasoning, content, finish, report, _ = ask(tiny, settings, logit_bias=ENDLESS)
    assert (content, finish, report["peak_context"]) == ("", "length", 512)
    assert len(requests) == 2 * report["n_chunks"] - 1 > 1
    assert f"[{report['n_chunks']}] " not in reasoning


@pytest.mark.parametrize("token_id", [END_THINK, EOS, THINK, 541, 198])
def test_an_empty_note_is_replaced_by_the_end_of_its_chunk(tiny, token_id):
    with steered(tiny, None, {token_id: 100}) as requests:
        *_, report, _ = ask(tiny, max_tokens=26)
    tail = [*IDS[19:25], *encode(tiny, compression.RESUME)]
    assert requests[2].prompt_ids[-len(tail) :] == tail
    assert (report["summary_empty"], report["summary_fallbacks"]) == (1, 1)
    assert report["summary_tokens"] == (1 if token_id in (END_THINK, EOS) else 6)


def test_a_stream_sends_notes_then_the_last_chunk_and_keeps_alive(tiny):
    fields = {"reasoning_compression": SMALL, "thinking_token_budget": 60, "logit_bias": ENDLESS}
    fields |= {"seed": 5, "temperature": 0.8, "max_tokens": 90, **DIGITS}
    choice = tiny.chat_both_ways(QUESTION, **fields)
    assert choice["usage"]["completion_tokens_details"]["reasoning_tokens"] == 60 + 12
    frames = tiny.frames(CHAT, chat_body(QUESTION, **fields))
    thoughts = [text for f in frames if (text := f["choices"][0]["delta"].get("reasoning_content"))]
    assert [text[:5] for text in thoughts[:2]] == [compression.HEADER[:5], "\n\n[2]"]
    assert (len(thoughts), frames[-1]["reasoning_compression"]["n_chunks"]) == (3, 3)
    assert tiny.send(CHAT, chat_body(QUESTION, stream=True, **fields))[1].count("\n: keep") >= 2


def test_tools_and_stop_strings_apply_to_the_answer(tiny):
    fields = {"tools": [ADD], "tool_choice": "required", "parallel_tool_calls": False}
    fields |= {"reasoning_compression": {"chunk_tokens": 3, "note_tokens": 2}, "seed": 0}
    fields |= {"thinking_token_budget": 7, "logit_bias": {END_THINK: -100, TOOL_CALL: -100}}
    choice = tiny.chat_both_ways("Add 19 and 23.", stop=["need"], **fields)
    reasoning, _, ((name, arguments),) = gist(choice["message"])
    assert ("[2]" in reasoning, name, [*json.loads(arguments)]) == (True, "add", ["a", "b"])


def test_drafts_that_cross_a_chunks_end_change_nothing(tiny):
    fields = {"seed": 2, "temperature": 0.7, "presence_penalty": 0.3, "max_tokens": 40}
    wanted = ask(tiny, {"chunk_tokens": 13, "note_tokens": 4}, **fields, logit_bias=ENDLESS)
    with tiny.unaudited(), served("self", 0, max_model_len=512) as server:
        before = speculation_counts(server.engine)
        got = ask(server, {"chunk_tokens": 13, "note_tokens": 4}, **fields, logit_bias=ENDLESS)
        assert (speculation_counts(server.engine) - before)["num_accepted_tokens"] > 20
    assert (got[:3], got[4]) == (wanted[:3], wanted[4])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("num_requests", [2, 3], ids=["in a note", "in a chunk"])
def test_a_client_that_leaves_ends_the_loop(tiny, stream, num_requests):
    body = chat_body(QUESTION, reasoning_compression=SMALL, logit_bias=ENDLESS, stream=stream)
    with steered(tiny) as requests, tiny.stepping() as gate:
        client = tiny.open(CHAT, body)
        gate.step_until(lambda: len(requests) == num_requests)
        with mock.patch.object(tiny.engine, "abort", wraps=tiny.engine.abort) as abort:
            client.close()
            wait_until(lambda: abort.called)
    assert len(requests) == num_requests


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"min_tokens": 901, "max_tokens": 900}, "min_tokens"),
        *(
            ({"reasoning_compression": settings}, "reasoning_compression")
            for settings in (1, "yes", {"chunk_tokens": 0}, {"chunk": 9}, {"note_temperature": -1})
        ),
    ],
)
def test_what_cannot_be_compressed_gets_a_400(tiny, fields, param):
    status, text = tiny.send(CHAT, chat_body(QUESTION, reasoning_compression=True) | fields)
    assert (status, json.loads(text)["error"]["param"]) == (400, param)


def test_a_model_without_think_tokens_is_refused(tmp_path):
    path = edited_copy(TINY, tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace("think>", "ponder>"))
    with pytest.raises(StartError, match="--compress-reasoning needs"):
        start_engine(tmp_path, compress_reasoning=True)
    with Served(start_engine(tmp_path)) as server:
        status, text = server.send(CHAT, chat_body("a", reasoning_compression=True))
    assert (status, "no tokens like <think>" in text) == (400, True)


def test_the_flag_sets_the_default_and_a_request_thinks_for_four_windows():
    with Served(start_engine(compress_reasoning=True)) as server:
        assert server.chat(QUESTION)["reasoning_compression"]["think_closed"]
        plain = server.chat(QUESTION, reasoning_compression=False, n=2)
        assert plain["choices"][1]["message"]["reasoning_content"] == REASONING
        assert "reasoning_compression" not in plain
        settings = {"chunk_tokens": 128, "note_tokens": 2}
        *_, report, _ = ask(server, settings, logit_bias=ENDLESS, max_tokens=4 * 512)
        assert (report["thinking_tokens"], report["n_chunks"]) == (4 * 512, 16)
        assert_idle(server.engine)
