"""What coding agents send: it is honoured, and nothing in a history ends the session."""

import dataclasses
import json
from unittest import mock

import pytest

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.anthropic.schemas import CountBody
from jaxserve.frontend.protocols.responses.schemas import ResponsesBody
from jaxserve.frontend.protocols.schemas import parse
from jaxserve.frontend.server import wire
from tests.frontend.protocols import test_anthropic, test_responses
from tests.helpers.serving import COUNT, chat_body

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HI, OK = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "OK"}
URL = "data:image/png;base64,AAAA"
PDF = {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}
ATTACHED = [
    (CHAT, {"type": "image_url", "image_url": {"url": URL}}),
    (CHAT, {"type": "file", "file": {"file_data": URL}}),
    (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA"}}),
    (MESSAGES, {"type": "image", "source": PDF | {"media_type": "image/png"}}),
    (MESSAGES, {"type": "document", "source": PDF}),
    (MESSAGES, {"type": "document", "source": {"type": "file", "file_id": "a"}}),
    (RESPONSES, {"type": "input_image", "image_url": URL}),
    (RESPONSES, {"type": "input_file", "file_data": URL}),
]


def send(tiny, path, history, **fields):
    """-> the status, and the prompt or else the error's message."""
    body = {"input" if path == RESPONSES else "messages": history, "max_tokens": 1} | fields
    with mock.patch.object(tiny.engine, "submit", wraps=tiny.engine.submit) as submit:
        status, text = tiny.send(path, body)
    if status != 200:
        return status, json.loads(text)["error"]["message"]
    return status, tiny.engine.tokenizer.decode(submit.call_args.args[0][0].prompt_ids)


def with_result(path, content, **more):
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
        return [HI, call, {"type": "function_call_output", "call_id": "1", "output": content}]
    if path == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
        return [HI, call, {"role": "tool", "tool_call_id": "1", "content": content}]
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": content} | more
    return [HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize(("path", "part"), ATTACHED)
def test_only_an_attachment_in_the_newest_user_message_is_refused(tiny, path, part):
    attached = {"role": "user", "content": [part]}
    for history in (with_result(path, [part]), [attached, OK, HI], [attached, HI]):
        status, prompt = send(tiny, path, history)
        assert (status, prompt.count("was left out")) == (200, 1), prompt
    status, message = send(tiny, path, [HI, OK, attached])
    starts = {CHAT: "messages: ", MESSAGES: "Could not process image:", RESPONSES: "input: "}
    assert (status, message.startswith(starts[path]), "text only" in message) == (400, True, True)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_a_results_part_of_an_unknown_type_is_shown_as_json(tiny, path):
    part = {"type": "resource", "resource": {"text": "A page"}}
    assert json.dumps(part) in send(tiny, path, with_result(path, [part]))[1]


def test_half_a_character_in_a_type_is_refused(tiny):
    assert send(tiny, RESPONSES, [{"type": "\ud800"}])[0] == 400
    assert send(tiny, MESSAGES, [HI], tools=[{"type": "\ud800", "name": "a"}])[0] == 400


def test_a_tool_may_be_found_twice():
    tools = [{"type": "function", "name": name} for name in "ab"]
    spaces = [
        {"type": "namespace", "name": "n", "description": "N", "tools": tools[at:]} for at in (0, 1)
    ]
    found = [{"type": "tool_search_output", "call_id": "1", "tools": [each]} for each in spaces]
    assert [*parse(ResponsesBody, {"input": [HI, *found]}).offered] == ["n__a", "n__b"]


def test_a_file_beside_a_result_is_the_tools(tiny):
    history = with_result(MESSAGES, "Read")
    history[-1]["content"].append({"type": "document", "source": PDF})
    assert "was left out" in send(tiny, MESSAGES, history)[1]


def test_reasoning_that_is_not_shown_comes_back_in_its_signature(tiny):
    thinking = {"type": "adaptive", "display": "omitted"}
    shown = test_anthropic.both_ways(tiny).content[0].thinking
    block, _ = test_anthropic.both_ways(tiny, thinking=thinking).content
    assert (block.type, block.thinking) == ("thinking", "")

    def reasoning(signature):
        turn = {"role": "assistant", "content": [block.to_dict() | {"signature": signature}]}
        return parse(CountBody, {"messages": [HI, turn, HI]}).chat.messages

    assert reasoning(block.signature)[1]["reasoning_content"] == shown
    assert reasoning("another server's") == reasoning(block.signature + "?") == [HI, HI]


def test_reasoning_comes_back_in_encrypted_content(tiny):
    fields = {"input": COUNT["messages"], "include": ["reasoning.encrypted_content"]}
    item = test_responses.both_ways(tiny, **fields).output[0]
    back = {"type": "reasoning", "summary": [], "encrypted_content": item.encrypted_content}
    turn = parse(ResponsesBody, {"input": [HI, back]}).chat.messages[1]
    assert turn["reasoning_content"] == item.content[0].text != ""


def test_a_reply_has_the_name_that_was_asked_for(tiny):
    config = dataclasses.replace(tiny.engine.config, other_model_names=("small",))
    with mock.patch.object(tiny.engine, "config", config):
        assert [card["id"] for card in tiny.json("/v1/models")["data"]] == ["tiny", "small"]
        for path, name in [(MESSAGES, "claude-sonnet-4-5"), (CHAT, "small"), (CHAT, "tiny")]:
            assert tiny.json(path, chat_body("Hi", model=name, max_tokens=1))["model"] == name


def test_a_format_in_messages_is_strict(tiny):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    config = {"format": {"type": "json_schema", "schema": schema}}
    status, message = send(tiny, MESSAGES, [HI], output_config=config)
    assert (status, "uniqueItems" in message) == (400, True)


def test_a_failed_result_is_marked(tiny):
    assert "Error:\nno" in send(tiny, MESSAGES, with_result(MESSAGES, "no", status="failed"))[1]


def test_the_last_effort_in_a_conversation_holds():
    change = {"role": "system", "output_config": {"effort": "low"}}
    chat = parse(CountBody, {"messages": [HI, change], "output_config": {"effort": "max"}}).chat
    assert (chat.variables["reasoning_effort"], chat.messages) == ("low", [HI])
    change = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    chat = parse(ResponsesBody, {"input": [change, HI], "reasoning": {"effort": "max"}}).chat
    assert (chat.variables["reasoning_effort"], chat.messages) == ("low", [HI])


def test_a_system_message_may_last_for_one_turn():
    note = {"role": "system", "content": "Be brief", "clear_at": "next_user_message"}
    chats = [
        parse(CountBody, {"messages": history}).chat for history in ([HI, note], [HI, note, OK, HI])
    ]
    assert [len(chat.messages) for chat in chats] == [2, 3]


@pytest.mark.parametrize("kind", ["local_shell", "tool_search", "apply_patch", "web_search", "mcp"])
def test_a_built_in_tool_is_passed_over_unless_it_is_demanded(tiny, kind):
    tools = [{"type": kind}, test_responses.FLAT]
    assert send(tiny, RESPONSES, [HI], tools=tools) == send(tiny, RESPONSES, [HI], tools=tools[1:])
    status, message = send(tiny, RESPONSES, [HI], tools=tools, tool_choice={"type": kind})
    assert (status, message.startswith("tool_choice")) == (400, True)


def test_past_calls_of_built_in_tools_are_shown_as_calls(tiny):
    history = [
        HI,
        {"type": "web_search_call", "id": "0", "action": {"query": "a"}},
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a.txt"}]},
    ]
    _, prompt = send(tiny, RESPONSES, history)
    assert all(text in prompt for text in ('"shell"', '["ls"]', "a.txt"))


def test_a_tool_of_anthropics_servers_is_passed_over_beside_others(tiny):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, test_anthropic.TOOL]
    assert send(tiny, MESSAGES, [HI], tools=tools) == send(tiny, MESSAGES, [HI], tools=tools[1:])
    assert send(tiny, MESSAGES, [HI], tools=tools[:1])[0] == 400


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"thinking": {"type": "between_tools"}}),
        (MESSAGES, {"thinking": {"type": "adaptive", "block_binding": {"a": "b"}}}),
        (RESPONSES, {"reasoning": {"mode": "standard"}}),
        (CHAT, {"verbosity": "low"}),
    ],
)
def test_hints_are_accepted(tiny, path, fields):
    assert send(tiny, path, [HI], **fields) == send(tiny, path, [HI])


def test_a_document_may_be_made_of_blocks(tiny):
    source = {"type": "content", "content": [{"type": "text", "text": "A page"}]}
    history = [{"role": "user", "content": [{"type": "document", "source": source}]}]
    assert "A page" in send(tiny, MESSAGES, history)[1]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_a_stream_is_kept_alive_through_its_prefill(tiny, path):
    body = {"stream": True, "max_tokens": 1} | (
        {"messages": [HI]} if path == CHAT else {"prompt": "a"}
    )
    with mock.patch.object(wire, "KEEP_ALIVE_SECONDS", 0.01), tiny.stepping():
        response = (connection := tiny.open(path, body)).getresponse()
        assert b": keep-alive\n" in [response.readline() for _ in range(4)]
    assert response.read().endswith(b"data: [DONE]\n\n")
    connection.close()


def tool(name, **more):
    return {"name": name, "description": f"About {name}", "input_schema": {}} | more


def test_a_deferred_tool_joins_where_it_is_found():
    history = with_result(MESSAGES, [{"type": "tool_reference", "tool_name": "b"}])
    before = parse(CountBody, {"messages": history[:1], "tools": [tool("a"), tool("c")]})
    tools = [tool("a"), tool("b", defer_loading=True), tool("c")]
    after = parse(CountBody, {"messages": history, "tools": tools})
    assert after.chat.tools == before.chat.tools
    assert "About b" in after.chat.messages[-1]["content"]
    assert [each.name for each in after.tool_use().tools] == ["a", "b", "c"]


def test_a_tool_that_a_later_item_brings_joins_there():
    tools = [{"type": "function", "name": name, "description": f"About {name}"} for name in "ab"]
    found = {"type": "tool_search_output", "call_id": "1", "tools": tools[1:]}
    for item in (found, {"type": "additional_tools", "tools": tools[1:]}):
        body = parse(ResponsesBody, {"input": [HI, item], "tools": tools[:1]})
        assert (len(body.chat.tools), len(body.tool_use().tools)) == (1, 2)
        assert "About b" in body.chat.messages[-1]["content"]


@pytest.mark.parametrize(
    "field",
    [
        {"enable_return_routed_experts": True},
        {"return_logprob": True},
        {"max_tool_calls": 1},
        {"enable_thinking": "false"},
    ],
)
def test_another_engines_field_is_refused_by_name(field):
    with pytest.raises(RequestError, match=next(iter(field))):
        parse(ResponsesBody, {"input": "Hi"} | field)


def test_a_switch_of_the_template_that_comes_as_text(tiny):
    sent = [
        send(tiny, CHAT, [HI], chat_template_kwargs={"enable_thinking": v})
        for v in ("false", False, True)
    ]
    assert sent[0] == sent[1] != sent[2]


def test_max_logprobs_is_a_limit(tiny):
    with mock.patch.object(
        tiny.engine, "config", dataclasses.replace(tiny.engine.config, max_logprobs=0)
    ):
        assert send(tiny, CHAT, [HI], logprobs=True)[0] == 200
        assert "--max-logprobs" in send(tiny, CHAT, [HI], logprobs=True, top_logprobs=1)[1]
        assert "--max-logprobs" in send(tiny, CHAT, [HI], prompt_logprobs=1)[1]


@pytest.mark.parametrize("ids", [False, True])
def test_echoed_logprobs_are_those_of_the_text(tiny, ids):
    fields = {"echo": True, "logprobs": 0, "return_token_ids": ids, "max_tokens": 4}
    (choice,) = tiny.complete("I count 3, 4", **fields)["choices"]
    found = choice["logprobs"]
    assert "".join(found["tokens"]) == choice["text"]
    assert all(map(choice["text"].startswith, found["tokens"], found["text_offset"]))
