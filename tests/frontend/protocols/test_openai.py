"""The routes, their reply shapes and their refusals."""

import json
import logging
import math

import pytest

from tests.helpers.serving import COUNT, EXPECTED, VOCAB_SIZE, Served, chat_body, metric

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
QUESTION = COUNT["messages"][0]["content"]


@pytest.mark.parametrize("case", [case for case in EXPECTED if not case["tools"]])
def test_chat_uses_the_models_template(tiny, case):
    kwargs = {"enable_thinking": case["enable_thinking"]}
    reply = tiny.chat(case["messages"], chat_template_kwargs=kwargs, return_token_ids=True)
    assert reply["prompt_token_ids"] == case["prompt_ids"]
    assert reply["choices"][0]["token_ids"] == case["output_ids"]
    assert reply["usage"]["total_tokens"] == len(case["prompt_ids"] + case["output_ids"])


def test_developer_is_system_and_parts_are_text(tiny):
    def ids(role, content):
        messages = [{"role": role, "content": "Be brief."}, {"role": "user", "content": content}]
        return tiny.json("/tokenize", {"messages": messages})["tokens"]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert ids("developer", parts) == ids("system", "a\nb")
    assert "Be brief." in tiny.json("/detokenize", {"tokens": ids("developer", "a")})["prompt"]


def test_max_completion_tokens_wins(tiny):
    reply = tiny.chat(QUESTION, max_tokens=9, max_completion_tokens=3)
    assert reply["usage"]["completion_tokens"] == 3


def test_a_chat_stream_adds_up_for_every_choice(tiny):
    body = chat_body("Tell me about the fox.", n=3, temperature=1.2, seed=4, max_tokens=80)
    body |= {
        "logprobs": True,
        "top_logprobs": 2,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    whole = tiny.json(CHAT, body)
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *frames, last = tiny.frames(CHAT, body | options)
    assert last["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"]
    assert frames[-1]["usage"] == last["usage"]
    for choice in whole["choices"]:
        chunks = [f["choices"][0] for f in frames if f["choices"][0]["index"] == choice["index"]]
        assert chunks[0]["delta"] == {"role": "assistant", "content": ""}
        text = choice["message"]["content"]
        assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == text
        entries = choice["logprobs"]["content"]
        streamed = [entry for chunk in chunks[1:] for entry in chunk["logprobs"]["content"]]
        assert [entry["bytes"] for entry in streamed] == [entry["bytes"] for entry in entries]
        spelled = b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")
        assert spelled.removesuffix("<|im_end|>") == text
        for entry in entries:
            assert [top["token"] for top in entry["top_logprobs"]][::2] == [entry["token"]]


def test_every_form_of_prompt(tiny):
    texts = ["Count from 3", "the fox"]
    ids = [tiny.json("/tokenize", {"prompt": text})["tokens"] for text in texts]
    alone = [tiny.complete(text, ignore_eos=True)["choices"][0]["text"] for text in texts]
    assert tiny.complete(ids[1], ignore_eos=True)["choices"][0]["text"] == alone[1]
    for prompt in (texts, ids):
        reply = tiny.complete(prompt, n=2, ignore_eos=True)
        choices = [(choice["index"], choice["text"]) for choice in reply["choices"]]
        assert choices == list(enumerate([alone[0], alone[0], alone[1], alone[1]]))
        assert reply["usage"]["prompt_tokens"] == len(ids[0] + ids[1])
        assert reply["usage"]["completion_tokens"] == 4 * 16


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_even_when_it_is_cached(tiny, max_tokens):
    prompt = COUNT["prompt_ids"] + COUNT["output_ids"][:-1]
    tiny.complete(prompt)
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    for choice in tiny.complete([prompt, prompt], **fields)["choices"]:
        arrays = choice["logprobs"]
        assert {len(values) for values in arrays.values()} == {len(prompt) + max_tokens}
        assert arrays["token_logprobs"][0] is arrays["top_logprobs"][0] is None
        got = arrays["token_logprobs"][len(COUNT["prompt_ids"]) :]
        assert got == pytest.approx(COUNT["output_logprobs"][: len(got)], abs=1e-3)
        assert choice["text"] == "".join(arrays["tokens"][: len(prompt)])
        assert arrays["text_offset"][-1] == len("".join(arrays["tokens"][:-1]))
    frames = tiny.frames(COMPLETIONS, {"prompt": prompt, "temperature": 0} | fields)
    assert "".join(frame["choices"][0]["text"] for frame in frames) == choice["text"]


def test_prompt_logprobs_rank_the_actual_token(tiny):
    first, second = tiny.complete([541, 7], prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    assert first is None
    ranks = sorted((entry["rank"], -entry["logprob"]) for entry in second.values())
    assert [rank for rank, _ in ranks] == [1, 2, second["7"]["rank"]]
    assert sorted(ranks, key=lambda pair: pair[1]) == ranks


def test_top_logprobs_hold_the_chosen_token_and_the_best(tiny):
    fields = {"logprobs": 2, "logit_bias": {7: 100}, "return_tokens_as_token_ids": True}
    top = tiny.complete(COUNT["prompt_ids"], **fields)["choices"][0]["logprobs"]["top_logprobs"][0]
    assert list(top)[:2] == ["token_id:7", f"token_id:{COUNT['output_ids'][0]}"]
    assert len(top) == 3
    assert sum(map(math.exp, top.values())) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *(
            (COMPLETIONS, {name: value}, name)
            for name, values in {
                "prompt": [
                    None,
                    "",
                    [],
                    [[]],
                    [VOCAB_SIZE],
                    [-1],
                    3,
                    [1, "a"],
                    [7] * 512,
                    "\ud800",
                ],
                "max_tokens": [0, -1, 1.5, "3", True, 512],
                "temperature": [-1, "hot", math.nan, math.inf],
                "top_p": [1.1],
                "top_k": [-2],
                "n": [0, 10**6],
                "repetition_penalty": [0],
                "presence_penalty": [3],
                "logit_bias": [{"x": 1}, {str(VOCAB_SIZE): 1}, [1]],
                "logprobs": [21, -1],
                "stop": [[""], [1], ["a"] * 65],
                "max_completion_tokens": [2],
                "stop_token_ids": [[VOCAB_SIZE], [-1], [2**70]],
                "best_of": [2],
                "suffix": ["."],
                "allowed_token_ids": [[1]],
            }.items()
            for value in values
        ),
        (COMPLETIONS, {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        (COMPLETIONS, {"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        (COMPLETIONS, {"min_tokens": 1, "stop_token_ids": [*range(VOCAB_SIZE)]}, "min_tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "7" * 600}]}, "messages"),
        (CHAT, {"max_completion_tokens": 600}, "max_completion_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "tokens"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_gets_a_400_that_names_the_field(tiny, path, fields, param):
    valid = {COMPLETIONS: {"prompt": "a"}, CHAT: chat_body("a")}.get(path, {})
    status, text = tiny.send(path, valid | fields)
    error = json.loads(text)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error["message"].startswith(param)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b"{", 400),
        (CHAT, b"[]", 400),
        (CHAT, b'{"a": "\xff"}', 400),
        (CHAT, chat_body("a", model="another"), 404),
        (CHAT, None, 405),
        ("/v1/nothing", None, 404),
    ],
)
def test_other_errors_have_the_same_shape(tiny, path, body, status):
    got, text = tiny.send(path, body)
    assert got == json.loads(text)["error"]["code"] == status


def test_an_unknown_field_is_logged_once_and_bookkeeping_never(tiny, caplog):
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            tiny.complete("a", flavour="mint", user="u", metadata={}, best_of=1, seed=None)
    assert caplog.messages == ["Ignoring the unknown request field 'flavour'"]


def test_models_and_health(tiny):
    (card,) = tiny.json("/v1/models")["data"]
    assert (card["id"], card["max_model_len"]) == ("tiny", 512)
    assert tiny.json("/v1/models/tiny") == card
    assert tiny.json("/health")["status"] == "ok"


def test_nothing_is_ready_before_the_engine_is_warm():
    with Served(None) as served:
        assert served.send("/health")[0] == served.send(CHAT, chat_body("a"))[0] == 503


def test_metrics_count_what_was_served(tiny):
    names = ["prompt_tokens_total", "generation_tokens_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "request_generation_tokens_sum"]
    before = [metric(tiny.engine, name) for name in names]
    tiny.complete([1, 2, 3], max_tokens=5, ignore_eos=True)
    samples = [sample for family in tiny.metrics() for sample in family.samples]
    after = [sum(s.value for s in samples if s.name == f"jaxserve:{name}") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [3, 5, 1, 1, 5]
    engine_samples = [sample for sample in samples if "http_requests" not in sample.name]
    assert {sample.labels["model_name"] for sample in engine_samples} == {"tiny"}
