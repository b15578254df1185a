"""/v1/responses, through OpenAI's own clients."""

import asyncio
import json
from unittest import mock

import agents
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from jaxserve.frontend.tasks.chat import ChatTask
from tests.frontend.protocols.test_tools import ADD
from tests.helpers.serving import COUNT, assert_idle, gist, metric, wait_until

QUESTION, SUM = COUNT["messages"][0]["content"], "Add 19 and 23."
FLAT = {"type": "function", **ADD["function"]}


def responses(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0).responses


def both_ways(server, **fields):
    """-> the whole response, once a stream has ended with the same and all fit OpenAI's types."""
    body = {"temperature": 0} | fields
    whole = server.json("/v1/responses", body)
    text = server.send("/v1/responses", body | {"stream": True})[1]
    frames = [frame.split("\n") for frame in text.split("\n\n") if frame.startswith("event")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    done = [event["item"] for event in events if event["type"].endswith("output_item.done")]
    assert (done, events[-1]["type"]) == (
        events[-1]["response"]["output"],
        f"response.{whole['status']}",
    )
    for item, other in zip(done, whole["output"], strict=True):
        assert item | {"id": 0, "call_id": 0} == other | {"id": 0, "call_id": 0}
        deltas = "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"])
        assert deltas == (
            item["content"][0]["text"]
            if "content" in item
            else item.get("arguments", item.get("input"))
        )
    return Response.model_validate(whole)


def test_it_says_what_chat_says(tiny):
    chat, response = tiny.chat(QUESTION), both_ways(tiny, input=QUESTION)
    reasoning, content, _ = gist(chat["choices"][0]["message"])
    assert (response.output[0].content[0].text, response.output_text) == (reasoning, content)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        chat["usage"]["prompt_tokens"],
        chat["usage"]["completion_tokens"],
    )
    cut = both_ways(tiny, input=QUESTION, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert both_ways(tiny, input=QUESTION, stop=["29"]).output_text == "I reached "
    assert len(both_ways(tiny, input=QUESTION, reasoning={"effort": "none"}).output) == 1
    compressed = {"chunk_tokens": 20, "note_tokens": 4}
    long = both_ways(tiny, input=QUESTION, reasoning_compression=compressed, max_output_tokens=50)
    assert long.reasoning_compression["n_chunks"] > 1


def test_the_stream_helper_goes_through_a_tool_loop(tiny):
    history, options = (
        [{"role": "user", "content": SUM}],
        {"model": "tiny", "tools": [FLAT], "temperature": 0},
    )
    with responses(tiny).stream(input=history, **options) as stream:
        first = stream.get_final_response()
    call = first.output[-1]
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 19, "b": 23})
    history += [
        *first.output,
        {"type": "function_call_output", "call_id": call.call_id, "output": "42"},
    ]
    with responses(tiny).stream(input=history, **options) as stream:
        assert "42" in stream.get_final_response().output_text


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_agent_calls_its_tool_and_answers(tiny, monkeypatch, is_streamed):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{tiny.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "-")
    agents.set_tracing_disabled(True)  # or it would upload to OpenAI
    seen = []

    async def invoke(context, arguments):
        seen.append(tuple(json.loads(arguments).values()))
        return sum(seen[-1])

    # The tiny model knows the tool only by the very words that it was trained on.
    function = ADD["function"]
    add = agents.FunctionTool(
        "add", function.get("description", ""), function["parameters"], invoke, False
    )

    async def run():
        model = agents.OpenAIResponsesModel("tiny", openai.AsyncOpenAI())
        agent = agents.Agent(
            "adder", model=model, tools=[add], model_settings=agents.ModelSettings(temperature=0)
        )
        if not is_streamed:
            return await agents.Runner.run(agent, SUM)
        async for _ in (result := agents.Runner.run_streamed(agent, SUM)).stream_events():
            pass
        return result

    assert ("42" in asyncio.run(run()).final_output, seen) == (True, [(19, 23)])


def test_custom_and_namespaced_tools_and_structured_text(tiny):
    custom = {
        "type": "custom",
        "name": "code",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"},
    }
    tools = [
        {"type": "web_search"},
        custom,
        {"type": "namespace", "name": "maths", "description": "", "tools": [FLAT]},
    ]
    call = both_ways(
        tiny, input=SUM, tools=tools, tool_choice={"type": "custom", "name": "code"}
    ).output[-1]
    assert (call.type, len(call.input), call.input.isdigit()) == ("custom_tool_call", 3, True)
    named = {"type": "function", "name": "add", "namespace": "maths"}
    call = both_ways(tiny, input=SUM, tools=tools, tool_choice=named).output[-1]
    assert (call.name, call.namespace) == ("add", "maths")
    form = {"type": "json_schema", "name": "n", "schema": {"enum": [7]}, "strict": True}
    assert both_ways(tiny, input=SUM, text={"format": form}).output_text == "7"


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"previous_response_id": 1}, "previous_response_id", "invalid_prompt"),
        ({"input": [{"type": "item_reference"}]}, "input", "invalid_prompt"),
        ({"input": []}, "input", "invalid_prompt"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "invalid_prompt"),
        ({"tools": [{"type": "function", "name": 'a"'}]}, "tools", "invalid_prompt"),
        ({"tool_choice": "some"}, "tool_choice", "invalid_prompt"),
        ({"max_output_tokens": 0}, "max_output_tokens", "invalid_prompt"),
        ({"background": True}, "background", "invalid_prompt"),
        ({"n": 2}, "n", "invalid_prompt"),
        ({"input": "a b " * 999}, "input", "context_length_exceeded"),
        ({"max_output_tokens": 999}, "max_output_tokens", "context_length_exceeded"),
    ],
)
def test_refusals_name_the_field(tiny, fields, param, code):
    status, text = tiny.send("/v1/responses", {"input": "a"} | fields)
    assert (status, *map(json.loads(text)["error"].get, ["param", "code"])) == (400, param, code)


def test_a_failure_ends_the_stream_and_a_client_that_leaves_ends_the_request(tiny):
    with mock.patch.object(ChatTask, "events", side_effect=KeyError):
        *_, last = responses(tiny).create(model="tiny", input="a", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert_idle(tiny.engine)
    before = metric(tiny.engine, "request_success_total", finished_reason="abort")
    with tiny.stepping() as gate:
        connection = tiny.open("/v1/responses", {"input": QUESTION, "stream": True})
        gate.step(2)
        connection.close()
        wait_until(lambda: not tiny.server.backpressure.num_choices)
    assert_idle(tiny.engine)
    assert metric(tiny.engine, "request_success_total", finished_reason="abort") == before + 1
