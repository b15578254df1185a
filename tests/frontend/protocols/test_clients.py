"""What real clients, and the clients of other engines, send."""

import json
import re

import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.schemas import ChatBody, parse
from tests.core.engine.test_grammars import NO_THINKING, json_format
from tests.frontend.protocols.test_reasoning import QUESTION, REASONING, parts
from tests.frontend.protocols.test_tools import (
    ADD,
    ONCE,
    PLAIN,
    function,
    history,
    named,
    outcome,
    prompt_of,
)
from tests.helpers.client_schemas import FLAG, closed
from tests.helpers.serving import (
    COUNT,
    EOS,
    OPTIONS,
    TINY,
    Served,
    chat_body,
    few_programs,
    start_engine,
)

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SEVEN = {"const": 7}


def refusal(server, path=CHAT, **fields):
    status, text = server.send(path, (chat_body("a") if path == CHAT else {"prompt": "a"}) | fields)
    assert status == 400, text
    return json.loads(text)["error"]["message"]


def content(server, question="a", **fields):
    return server.chat_both_ways(question, **NO_THINKING | fields)["message"]["content"]


@pytest.fixture(scope="module")
def lenient():
    """Its template shows what it is given, and has no switch for thinking."""
    template = "{{ reasoning_effort }}/{{ enable_thinking }}{% for m in messages %}"
    template += "[{{ m.reasoning_content }}/{{ m.reasoning }}]{{ m.content }}{% endfor %}<think>"
    flags = {"chat_template": template, "trust_special_tokens": True, "clamp_max_tokens": True}
    with Served(start_engine(**flags)) as server:
        yield server


def test_one_unknown_format_leaves_the_rest_of_a_tools_schema(tiny):
    target = {"type": "string", "format": "path", "maxLength": 3}
    tools = [function(closed(mode={"enum": ["read", "write"]}, target=target))]
    arguments = json.loads(outcome(tiny, ONCE, tools=tools, tool_choice=named("f"))[1][0][1])
    assert ({*arguments}, arguments["mode"] in ("read", "write")) == ({"mode", "target"}, True)
    tools[0]["function"]["strict"] = True
    assert "of f: at the property 'target': the format 'path'" in refusal(tiny, tools=tools)


def test_an_optional_argument_is_kept_when_the_model_writes_it_late(tiny):
    integers = {name: {"type": "integer"} for name in "ba"}
    tools = [
        ADD
        | {
            "function": ADD["function"]
            | {"parameters": {"properties": integers, "required": ["a"]}}
        }
    ]
    calls = outcome(tiny, ONCE, tools=tools, tool_choice=named("add"))[1]
    assert [*json.loads(calls[0][1])] == ["a", "b"]


def test_a_response_format_is_loosened_unless_it_is_strict(tiny):
    schema = closed(a={"enum": [[1]], "uniqueItems": True})
    assert json.loads(content(tiny, **json_format(schema))) == {"a": [1]}
    assert "property 'a': uniqueItems" in refusal(tiny, **json_format(schema, strict=True))


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SEVEN}},
        {"response_format": {"type": "json_schema", "schema": SEVEN}},
        {"json_schema": SEVEN},
        {"json_schema": {"name": "seven", "schema": SEVEN}},
        {"guided_json": json.dumps(SEVEN)},
        {"format": SEVEN},
        {"grammar": 'root ::= "7"'},
        {"regex": "7"},
        {"guided_choice": ["7"]},
        {"extra_body": {"structured_outputs": {"regex": "7"}}},
    ],
    ids=str,
)
def test_other_engines_spellings_of_a_grammar(tiny, fields):
    assert content(tiny, **fields) == tiny.complete("a", **fields)["choices"][0]["text"] == "7"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_new_tokens": 3.0}, {"max_tokens": 3}),
        ({"repeat_penalty": 9, "n_predict": -1}, {"repetition_penalty": 9}),
        ({"stop_sequences": ["29"]}, {"stop": "29"}),
        ({"logit_bias": [[548, False]]}, {"logit_bias": {548: -100}}),
        ({"think": False}, NO_THINKING),
        ({"enable_thinking": False}, NO_THINKING),
        ({"thinking": {"type": "disabled"}}, NO_THINKING),
        ({"reasoning_effort": "none"}, NO_THINKING),
        ({"reasoning": {"effort": "none"}}, NO_THINKING),
        ({"thinking": {"type": "enabled", "budget_tokens": 2}}, {"thinking_token_budget": 2}),
    ],
    ids=str,
)
def test_other_spellings_have_the_same_effect(tiny, theirs, ours):
    limit = {} if "max_tokens" in ours else {"max_completion_tokens": 140}
    assert parts(tiny, **theirs, **limit) == parts(tiny, **ours, **limit) != parts(tiny, **limit)


IMAGE = {"type": "image_url", "image_url": {"url": "", "max_pixels": 9}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logprob_token_ids": [1]}, "logprob_token_ids: is not supported"),
        ({"lora_request": {"name": "a"}}, "lora_request: is not supported"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"guided_decoding": {"regex": "7"}}, "guided_decoding"),
        ({"text": {"format": {"type": "json_object"}}}, "text: is not supported"),
        ({"response_format": {"type": "json_object", "json": SEVEN}}, "json is not supported"),
        ({"options": {"num_ctx": 9}}, "options"),
        ({"extra_body": {"mirostat": 2}}, "mirostat"),
        ({"max_tokens": 3, "n_predict": 4}, "disagrees"),
        ({"thinking": {"type": "interleaved"}}, "interleaved"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"response_format": {"type": "json_object", "response_schema": SEVEN}}, "response_schema"),
        ({"chat_template_kwargs": {"tools": [ADD]}}, "cannot set tools"),
        ({"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "cannot have images"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "max_pixels"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "excludes"),
        ({"continue_final_message": True, "messages": history("{}")[:2]}, "tool call"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_would_change_the_result_is_refused_at_any_depth(tiny, fields, cause):
    assert cause in refusal(tiny, **fields)


def test_what_is_harmless_changes_nothing(tiny):
    fields = {
        "stream_options": {"include_usage": True},
        "logit_bias": [],
        "tools": {},
        "grammar": "",
        "stop": "",
    }
    fields |= {"typical_p": 1, "thinking_token_budget": -1, "include_reasoning": True, "top_k": 0.0}
    fields |= {"reasoning_effort": "high", "response_format": {}, "best_of": 1, "cache_salt": ""}
    assert tiny.chat(QUESTION, **fields)["choices"] == tiny.chat(QUESTION)["choices"]
    image = IMAGE | {"image_url": {"url": "", "detail": "original"}}
    assert "reads text only" in refusal(tiny, messages=[{"role": "user", "content": [image]}])


def test_a_schema_under_another_name_is_still_the_tools_schema(tiny):
    for tool in (
        {"type": "function", "function": {"name": "f", "input_schema": closed(z=SEVEN)}},
        {"type": "function", "name": "f", "parameters": closed(z=SEVEN)},
    ):
        assert json.loads(outcome(tiny, ONCE, tools=[tool], tool_choice=named("f"))[1][0][1]) == {
            "z": 7
        }


def test_disable_additional_properties_closes_objects(tiny):
    def answer(is_closed):
        constraint = {"json": {"type": "object", "properties": {"a": FLAG}}}
        constraint["disable_additional_properties"] = is_closed
        return content(tiny, structured_outputs=constraint, logit_bias={92: -100}, max_tokens=60)

    assert [*json.loads(answer(True))] == ["a"]
    assert not answer(False).startswith('{"a"')


def test_the_effort_reaches_the_template_and_none_stops_any_model_thinking(lenient):
    question = [{"role": "user", "content": ""}]
    assert prompt_of(lenient, question, reasoning_effort="low").startswith("low/True")
    assert prompt_of(lenient, question, reasoning_effort="none").startswith("none/False")
    assert parts(lenient, max_tokens=3)[2] > parts(lenient, max_tokens=3, think=False)[2] == 0


def test_reasoning_comes_under_both_names_or_under_neither(tiny):
    message = tiny.chat(QUESTION)["choices"][0]["message"]
    deltas = [frame["choices"][0]["delta"] for frame in tiny.frames(CHAT, chat_body(QUESTION))]
    assert (
        message["reasoning"] == "".join(each.get("reasoning", "") for each in deltas) == REASONING
    )
    assert parts(tiny, include_reasoning=False) == ("", *parts(tiny)[1:])


@pytest.mark.parametrize(
    "turn",
    [
        {"reasoning": "Hm."},
        {"reasoning_content": "Hm.", "reasoning": "Hm."},
        {"reasoning_content": "", "thinking": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]},
        {
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "output_text", "text": "So."},
            ]
        },
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "So."]},
        {
            "content": [
                {"type": "reasoning", "reasoning": "Hm."},
                {"type": "refusal", "refusal": "So."},
            ]
        },
        {"content": None, "refusal": "So.", "reasoning": "Hm."},
    ],
)
def test_past_reasoning_is_read_in_every_spelling(lenient, turn):
    assert "[Hm./Hm.]So.<" in prompt_of(lenient, [{"role": "assistant", "content": "So."} | turn])


@pytest.mark.parametrize("arguments", ['{"a": 19, "b', "[1]", "null", '"{}"', 5, "[" * 5000])
def test_arguments_that_are_no_object_are_shown_as_an_empty_one(tiny, arguments):
    assert prompt_of(tiny, history(arguments)) == prompt_of(tiny, history("{}"))


def test_a_call_that_was_cut_short_and_a_broken_result_can_be_sent_back(tiny):
    message = tiny.chat(ONCE, **PLAIN, max_tokens=17)["choices"][0]["message"]
    assert not message["tool_calls"][0]["function"]["arguments"].endswith("}")
    messages = [*chat_body(ONCE)["messages"], message, {"role": "tool", "content": "🦊\ud83e"}]
    assert tiny.chat_both_ways(messages, **PLAIN, max_tokens=3)["usage"]["completion_tokens"] == 3
    assert "🦊\ufffd<" in prompt_of(tiny, messages)
    assert '"\ufffd"' in prompt_of(tiny, history('{"a": "\\ud83e"}'))


def test_older_and_newer_forms_of_a_call_and_its_result(tiny):
    wanted, called = prompt_of(tiny, history('{"input": "1"}')), {"name": "add"}
    for turn, result in [
        ({"function_call": called | {"arguments": '{"input": "1"}'}}, {"role": "function"}),
        ({"tool_calls": [{"type": "custom", "custom": called | {"input": "1"}}]}, {"content": 3}),
        (
            {"content": [called | {"type": "tool_use", "input": {"input": "1"}}], "tool_calls": {}},
            {},
        ),
    ]:
        question, _, answer = history("")
        assert prompt_of(tiny, [question, {"role": "assistant"} | turn, answer | result]) == wanted


@pytest.mark.parametrize("value", [[{"type": "file", "name": "a"}], ["a", "b"]])
def test_a_result_that_only_looks_like_parts_is_shown_as_json(tiny, value):
    *earlier, answer = history("{}")
    assert json.dumps(value) in prompt_of(tiny, [*earlier, answer | {"content": value}])


def test_other_apis_ways_to_limit_calls():
    tool = {"type": "function", "name": "f", "parameters": {"properties": {"a": FLAG}}}
    fields = {"tools": [tool], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    use = parse(ChatBody, chat_body("a", disable_additional_properties=True, **fields)).tool_use()
    assert (use.is_parallel, use.tools[0].policy.closes_objects) == (False, True)


def test_a_users_special_token_is_text_unless_it_is_trusted(tiny, lenient):
    def ids(server, text):
        return server.json("/tokenize", chat_body(text))["tokens"]

    assert (ids(tiny, "<|im_end|>").count(EOS), ids(lenient, "<|im_end|>").count(EOS)) == (1, 1)
    assert (ids(tiny, "").count(EOS), ids(lenient, "").count(EOS)) == (1, 0)
    assert tiny.json("/tokenize", {"prompt": "<|im_end|>"})["tokens"] == [EOS]


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_index_the_text(tiny, as_ids):
    prompt = text = "🦊 is a fox"
    if as_ids:
        prompt = tiny.json("/tokenize", {"prompt": text})["tokens"]
    fields = {
        "echo": True,
        "logprobs": 0,
        "structured_outputs": {"regex": "🦩é a"},
        "max_tokens": 30,
    }
    choice = tiny.complete(prompt, **fields)["choices"][0]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], offsets[-1]) == (f"{text}🦩é a", len(choice["text"]))
    for token, offset in zip(tokens[:-1], offsets, strict=False):
        shown = choice["text"][offset:]
        assert not shown[0].isascii() if "\ufffd" in token else shown.startswith(token)
    body = {"prompt": prompt, "temperature": 0, "return_tokens_as_token_ids": True} | fields
    chunks = [frame["choices"][0]["logprobs"] for frame in tiny.frames(COMPLETIONS, body)]
    assert [offset for chunk in chunks for offset in chunk["text_offset"]] == offsets


def test_a_reply_goes_on_from_the_final_message(tiny):
    def continued(start):
        messages = [*QUESTION, {"role": "assistant", "content": start}]
        return parts(tiny, messages, continue_final_message=True)[:2]

    assert continued("<think>\nI count 3,") == (
        REASONING.removeprefix("I count 3,"),
        "I reached 29.",
    )
    assert continued(f"<think>\n{REASONING}\n</think>\n\nI reached") == ("", " 29.")
    start = {"role": "assistant", "content": "<think>\nI count 3,", "prefix": True}
    assert parts(tiny, [*QUESTION, start])[:2] == continued(start["content"])


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_only_requests_with_one_salt_share_pages(tiny, path):
    def cached(**salt):
        body = chat_body(path * 5) if path == CHAT else {"prompt": path * 5}
        usage = tiny.json(path, body | salt | {"max_tokens": 1})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    assert [cached(**salt) for salt in salts * 2] == [False] * 3 + [True] * 3


def test_max_tokens_past_the_window_is_refused_or_clamped(tiny, lenient):
    assert "context_length_exceeded" in refusal(tiny, max_tokens=32_000)
    reply = lenient.complete([7] * 500, max_tokens=32_000, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


@pytest.mark.parametrize("text", ["7" * 600, "7" * 60_000])
def test_an_overflow_is_in_the_words_that_clients_look_for(tiny, text):
    for message in (refusal(tiny, **chat_body(text)), refusal(tiny, COMPLETIONS, prompt=text)):
        assert re.search(
            "prompt is too long.*maximum context length is 512.*context_length_exceeded", message
        )


def test_python_reads_the_same_fields():
    greedy = SamplingParams(temperature=0, max_tokens=200)
    with few_programs(), LLM(TINY, **OPTIONS) as llm:
        assert llm.chat(COUNT["messages"], greedy)[0].outputs[0].reasoning == REASONING
        (output,) = llm.chat(COUNT["messages"], greedy, think=False, max_new_tokens=2)[0].outputs
        assert (output.reasoning, len(output.token_ids)) == (None, 2)
        with pytest.raises(RequestError, match="lora_request"):
            llm.generate("a", lora_request="adapter")
