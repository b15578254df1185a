"""/v1/messages, through Anthropic's own client."""

import json

import anthropic
import pytest

from jaxserve.frontend.protocols.anthropic.schemas import CountBody
from jaxserve.frontend.protocols.responses.schemas import ResponsesBody
from jaxserve.frontend.protocols.schemas import Conversation, parse
from tests.frontend.protocols.test_tools import ADD
from tests.helpers.serving import COUNT, gist

TOOL = {"name": "add", "input_schema": ADD["function"]["parameters"]}


def messages(server):
    return anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0).messages


def both_ways(server, history=COUNT["messages"], extra=(), **fields):
    fields = {
        "model": "tiny",
        "messages": history,
        "max_tokens": 9000,
        "extra_body": {"temperature": 0, **dict(extra)},
    } | fields
    whole = messages(server).create(**fields)
    with messages(server).stream(**fields) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [getattr(b, {"tool_use": "input"}.get(b.type, b.type)) for b in message.content]
        usage = message.usage
        return (
            blocks,
            message.stop_reason,
            message.stop_sequence,
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
        )

    assert essence(streamed) == essence(whole)
    return streamed


def test_it_says_what_chat_says(tiny):
    chat, message = tiny.chat(COUNT["messages"]), both_ways(tiny)
    thinking, text = message.content
    assert (thinking.thinking, text.text, []) == gist(chat["choices"][0]["message"])
    assert (bool(thinking.signature), message.stop_reason) == (True, "end_turn")
    usage, counted = (
        message.usage,
        messages(tiny).count_tokens(model="claude-x", messages=COUNT["messages"]),
    )
    assert (
        usage.input_tokens + usage.cache_read_input_tokens
        == counted.input_tokens
        == chat["usage"]["prompt_tokens"]
    )
    assert usage.output_tokens == chat["usage"]["completion_tokens"]


def test_each_way_to_stop(tiny):
    stopped = both_ways(tiny, stop_sequences=["29"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "29")
    assert both_ways(tiny, max_tokens=5).stop_reason == "max_tokens"
    assert (
        both_ways(tiny, extra={"ignore_eos": True}).stop_reason == "model_context_window_exceeded"
    )


def test_thinking_formats_and_prefills(tiny):
    assert [block.type for block in both_ways(tiny, thinking={"type": "disabled"}).content] == [
        "text"
    ]
    assert (
        both_ways(tiny, thinking={"type": "enabled", "budget_tokens": 4}).content[0].thinking
        == "I count 3"
    )
    form = {"format": {"type": "json_schema", "schema": {"enum": [7]}}}
    assert both_ways(tiny, output_config=form).content[-1].text == "7"
    begun = {"role": "assistant", "content": "<think>\nI count 3, 4,"}
    assert both_ways(tiny, [*COUNT["messages"], begun]).content[0].thinking.startswith(" 5, 6")


def test_a_tool_loop(tiny):
    history = [{"role": "user", "content": "Add 19 and 23."}]
    first = both_ways(tiny, history, tools=[TOOL])
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "add", {"a": 19, "b": 23})
    cut = both_ways(tiny, history, tools=[TOOL], max_tokens=first.usage.output_tokens - 3)
    assert cut.stop_reason == "max_tokens"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "42"}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    assert "42" in both_ways(tiny, history, tools=[TOOL]).content[-1].text


def test_all_dialects_give_the_template_the_same_conversation():
    url = "data:image/png;base64,AAAA"
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": ["Look.", {"type": "image_url", "image_url": url}]},
        {"role": "assistant", "content": "Well.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
        {"role": "user", "content": "And?"},
    ]
    items = [
        {
            "role": "user",
            "content": [
                {"type": "input_text", "text": "Look."},
                {"type": "input_image", "image_url": url},
            ],
        },
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": "Well."},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_text", "text": "1"}],
        },
        {"role": "user", "content": "And?"},
    ]

    def text(words):
        return {"type": "text", "text": words}

    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
    }
    used = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    blocks = [
        {"role": "user", "content": [text("Look."), image]},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm."}, text("Well."), used],
        },
        {
            "role": "user",
            "content": [text("And?"), {"type": "tool_result", "tool_use_id": "c", "content": "1"}],
        },
    ]
    wanted = parse(Conversation, {"messages": chat}).chat
    assert parse(ResponsesBody, {"input": items, "instructions": "Be brief."}).chat == wanted
    system = [text("x-anthropic-billing-header: 1"), text("Be brief.")]
    assert parse(CountBody, {"messages": blocks, "system": system}).chat == wanted


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"model": "other"}, 404, "is not served here"),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, 400, "tools"),
        ({"system": "a b " * 999}, 400, "prompt is too long"),
    ],
)
def test_errors_have_anthropics_shape(tiny, fields, status, cause):
    got, text = tiny.send("/v1/messages", {"messages": COUNT["messages"], "max_tokens": 1} | fields)
    body, kind = json.loads(text), "not_found_error" if status == 404 else "invalid_request_error"
    assert (got, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert cause in body["error"]["message"]


def test_the_tool_runner_falls_back_from_threads_to_the_whole_history(tiny):
    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return str(a + b)

    runner = anthropic.Anthropic(base_url=tiny.url, api_key="-").beta.messages.tool_runner(
        model="tiny",
        max_tokens=200,
        tools=[add],
        messages=[{"role": "user", "content": "Add 19 and 23."}],
        extra_body={"temperature": 0},
    )
    first, second = (m.usage.input_tokens + m.usage.cache_read_input_tokens for m in runner)
    assert second > first


def test_no_text_that_is_meant_for_the_model_is_dropped():
    source = {"type": "text", "data": "c"}
    blocks = [
        {"type": "document", "title": "a", "context": "b", "source": source},
        {"type": "search_result", "title": "d", "source": "e", "content": "f"},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "add"}},
    ]
    body = {"system": "x-anthropic-billing-header: 1\nBe brief."}
    chat = parse(CountBody, body | {"messages": [{"role": "user", "content": blocks}]}).chat
    assert [each["content"].split() for each in chat.messages] == [["Be", "brief."], [*"abcdef"]]
    group = {"type": "namespace", "name": "n", "description": "Sums."}
    group["tools"] = [{"type": "function", "name": "add", "description": "Adds."}]
    (tool,) = parse(ResponsesBody, {"input": "a", "tools": [group]}).chat.tools
    assert tool["function"]["description"] == "n: Sums.\n\nAdds."


def test_a_chat_with_a_thinking_budget_can_be_tokenized(tiny):
    body = {"messages": COUNT["messages"], "thinking": {"type": "enabled", "budget_tokens": 9}}
    assert tiny.json("/tokenize", body)["tokens"] == COUNT["prompt_ids"]
