"""Tool calls through the real engine and the official client."""

import json

import openai
import pytest

from tests.helpers.serving import EXPECTED, Served, chat_body, gist, start_engine
from tests.helpers.speculating import DRAFTERS, SMALL_POOL, served

(ADD,) = EXPECTED[4]["tools"]
NOW = {"type": "function", "function": {"name": "now"}}
TOOL_CALL = 544
ONCE, TWICE = "Add 19 and 23.", "Add 1 and 2, then 30 and 40."
BOTH_CALLS = [("add", '{"a": 1, "b": 2}'), ("add", '{"a": 30, "b": 40}')]
PLAIN = {"tools": [ADD], "chat_template_kwargs": {"enable_thinking": False}}
XML_TEMPLATE = "{{ tools }} <tool_call><function=f>{{ messages[-1].content }}"


def named(name):
    return {"type": "function", "function": {"name": name}}


def function(parameters, **fields):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}


def outcome(server, question, **fields):
    choice = server.chat_both_ways(question, **PLAIN | fields)
    return *gist(choice["message"])[1:], choice["finish_reason"]


def test_a_round_trip_with_the_openai_client(tiny):
    completions = openai.OpenAI(base_url=f"{tiny.url}/v1", api_key="none").chat.completions
    request = {"model": "tiny", "tools": [ADD], "temperature": 0}
    messages = [{"role": "user", "content": ONCE}]
    reply = completions.create(messages=messages, **request, extra_body={"return_token_ids": True})
    choice = reply.choices[0]
    assert reply.prompt_token_ids == EXPECTED[4]["prompt_ids"]
    assert choice.token_ids == EXPECTED[4]["output_ids"]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.reasoning_content == "I need the tool."
    (call,) = choice.message.tool_calls
    total = sum(json.loads(call.function.arguments).values())
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": str(total)}]
    final = completions.create(messages=messages, **request).choices[0]
    assert (final.finish_reason, "42" in final.message.content) == ("stop", True)


def test_the_stream_helper_keeps_parallel_calls_apart(tiny):
    completions = openai.OpenAI(base_url=f"{tiny.url}/v1", api_key="none").chat.completions
    with completions.stream(model="tiny", **chat_body(TWICE), extra_body=PLAIN) as stream:
        kinds = [event.type for event in stream]
        message = stream.get_final_completion().choices[0].message
    assert gist(message.model_dump() | {"reasoning_content": ""})[1:] == ("", BOTH_CALLS)
    assert kinds.count("tool_calls.function.arguments.delta") > 8


@pytest.mark.parametrize("name", DRAFTERS)
def test_calls_are_the_same_under_drafts(name):
    with served(name, 3, **SMALL_POOL) as server:
        assert outcome(server, TWICE) == ("", BOTH_CALLS, "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_without_parallel_calls_generation_ends_after_the_first(tiny, choice):
    fields = {"tool_choice": choice, "parallel_tool_calls": False}
    assert outcome(tiny, TWICE, **fields) == ("", BOTH_CALLS[:1], "tool_calls")
    assert tiny.chat(TWICE, **PLAIN, **fields)["usage"]["completion_tokens"] == 24


def test_tool_choice_is_honoured(tiny):
    content, calls, finish = outcome(tiny, "Say hello.")
    assert (bool(content), calls, finish) == (True, [], "stop")
    content, ((name, arguments), *_), finish = outcome(tiny, "Say hello.", tool_choice="required")
    assert (content, name, {*json.loads(arguments)}, finish) == (
        "",
        "add",
        {"a", "b"},
        "tool_calls",
    )
    fields = {"tools": [ADD, NOW], "tool_choice": named("now")}
    assert outcome(tiny, TWICE, **fields) == ("", [("now", "{}")], "tool_calls")
    content, calls, _ = outcome(
        tiny, ONCE, tool_choice="none", max_tokens=60, logit_bias={TOOL_CALL: 100}
    )
    assert ("tool_call>" in content, calls) == (False, [])


def test_strict_holds_a_call_to_its_schema_under_auto(tiny):
    parameters = {
        "properties": {"z": {"enum": [7]}},
        "required": ["z"],
        "additionalProperties": False,
    }
    fields = {"parallel_tool_calls": False, "logit_bias": {TOOL_CALL: 100}, "max_tokens": 80}
    _, ((_, loose),), _ = outcome(tiny, ONCE, tools=[function(parameters)], **fields)
    _, ((_, strict),), _ = outcome(tiny, ONCE, tools=[function(parameters, strict=True)], **fields)
    assert json.loads(strict) == {"z": 7}
    assert '"z"' not in loose


def test_a_forced_call_survives_a_schema_that_cannot_be_enforced(tiny):
    tools = [function({"properties": {"a": {"not": {}}}, "if": {}})]
    assert outcome(tiny, ONCE, tools=tools, tool_choice="required", max_tokens=60)[1][0][0] == "f"


def test_with_a_response_format_the_answer_is_calls_or_that_format(tiny):
    fields = {"structured_outputs": {"json": {"const": "<tool_call>"}}}
    assert outcome(tiny, TWICE, **fields) == ("", BOTH_CALLS, "tool_calls")
    wanted = ('"<tool_call>"', [], "stop")
    assert outcome(tiny, TWICE, **fields, logit_bias={TOOL_CALL: -100}) == wanted


def test_a_bare_object_takes_any_arguments_and_an_empty_list_takes_none(tiny):
    def arguments(parameters):
        return outcome(tiny, ONCE, tools=[function(parameters)], max_tokens=60)[1][0][1]

    assert arguments({"type": "object"}).startswith('{"')
    assert arguments({"type": "object", "properties": {}}) == "{}"


def test_a_call_that_is_cut_short_finishes_with_length(tiny):
    for max_tokens in range(1, len(EXPECTED[5]["output_ids"])):
        content, calls, finish = outcome(tiny, TWICE, max_tokens=max_tokens)
        assert (content, finish) == ("", "length")
        assert all(
            whole[1].startswith(call[1]) for call, whole in zip(calls, BOTH_CALLS, strict=False)
        )
    comma = tiny.json("/tokenize", {"prompt": ","})["tokens"]
    assert outcome(tiny, TWICE, stop_token_ids=comma)[2] == "length"


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("stop", ["\n", '"b"', "<tool_call>", "<", "}\n</"])
def test_stop_strings_do_not_match_a_call(tiny, stop, choice):
    assert outcome(tiny, TWICE, stop=stop, tool_choice=choice) == ("", BOTH_CALLS, "tool_calls")


def test_stop_strings_still_match_content_beside_tools(tiny):
    content = outcome(tiny, "Say hello.")[0]
    assert outcome(tiny, "Say hello.", stop=content[2:4]) == (content[:2], [], "stop")


def allowed(mode, *names):
    tools = [named(name) for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(tiny):
    def reply(choice):
        fields = {"tools": [ADD, NOW], "tool_choice": choice, "parallel_tool_calls": False}
        choice = tiny.chat_both_ways(ONCE, **PLAIN | fields, max_tokens=60)
        return [name for name, _ in gist(choice["message"])[2]], choice["usage"]["prompt_tokens"]

    _, count = reply("auto")
    assert (
        reply(allowed("required", "now"))
        == reply({"type": "function", "name": "now"})
        == (["now"], count)
    )
    assert reply(allowed("required", "add")) == reply("any") == (["add"], count)
    assert reply(allowed("auto")) == reply({"type": "none"}) == ([], count)


def history(arguments, **message):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": arguments}}
    turn = {"role": "assistant", "tool_calls": [call], **message}
    return [{"role": "user", "content": "a"}, turn, {"role": "tool", "content": "3"}]


def prompt_of(server, messages, **fields):
    tokens = server.json("/tokenize", {"messages": messages, **fields})["tokens"]
    return server.json("/detokenize", {"tokens": tokens})["prompt"]


@pytest.mark.parametrize("message", [{}, {"content": None}])
@pytest.mark.parametrize(("arguments", "shown"), [('{"a":1}', '{"a": 1}'), ("", "{}")])
def test_past_arguments_are_decoded_once(tiny, arguments, shown, message):
    wanted = f'assistant\n<tool_call>\n{{"name": "add", "arguments": {shown}}}\n</tool_call>'
    assert wanted in prompt_of(tiny, history(arguments, **message))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [ADD, ADD]}, "same name"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "type"),
        ({"tools": [named('a"b')]}, "name"),
        ({"tools": [function({"items": {"uniqueItems": True}}, strict=True)]}, "uniqueItems"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tool_choice": allowed("auto", "sub"), "tools": [ADD]}, "sub is not among"),
        ({"structured_outputs": {"regex": ".*"}, "tools": [ADD]}, "must be JSON"),
        ({"tool_choice": "some"}, "must be none"),
        ({"tool_choice": named("sub"), "tools": [ADD]}, "sub is not among"),
        ({"thinking_token_budget": -2}, "-1"),
    ],
)
def test_bad_tools_get_a_400(tiny, fields, cause):
    status, text = tiny.send("/v1/chat/completions", chat_body("a") | fields)
    error = json.loads(text)["error"]
    assert (status, error["param"], cause in error["message"]) == (400, next(iter(fields)), True)


def test_a_template_with_no_place_for_tools_gets_them_as_text():
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    with Served(start_engine(chat_template=template)) as server:
        messages = [{"role": "system", "content": "Be brief."}, *history('{"a":1}')]
        prompt = prompt_of(server, messages, tools=[ADD])
        assert outcome(server, "a", tools=[NOW], tool_choice=named("now"))[1] == [("now", "{}")]
    assert prompt.startswith("[system]Be brief.\n\nYou can call")
    assert json.dumps(ADD["function"]) in prompt
    assert '[assistant]<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>' in prompt
    assert prompt.endswith("[user]<tool_response>\n3\n</tool_response>")


def test_the_template_chooses_the_xml_format():
    properties = {"n": {"type": "integer", "minimum": 5, "maximum": 5}, "s": {"enum": ["12"]}}
    tools = [
        function({"type": "object", "properties": properties, "required": ["n", "s"]}, strict=True)
    ]
    with Served(start_engine(chat_template=XML_TEMPLATE)) as server:
        fields = {"tools": tools, "tool_choice": named("f"), "return_token_ids": True}
        choice = server.chat_both_ways("a", **fields, logit_bias={548: -100})
        written = server.json("/detokenize", {"tokens": choice["token_ids"]})["prompt"]
    assert (
        "<function=f>\n<parameter=n>\n5\n</parameter>\n<parameter=s>\n12\n</parameter>" in written
    )
    assert gist(choice["message"]) == ("", "", [("f", '{"n": 5, "s": "12"}')])
