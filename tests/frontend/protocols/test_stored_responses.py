"""Stored responses: later requests refer to them, and they go when the store is full or old."""

import json
from unittest import mock

import openai
import pytest

from jaxserve.frontend.protocols.responses import store
from tests.frontend.protocols.test_responses import FLAT, QUESTION, SUM, responses
from tests.frontend.server.test_access import door

ASKED = {"model": "tiny", "temperature": 0}
# The fields that the Open Responses schema requires.
REQUIRED = """id object created_at completed_at status incomplete_details model previous_response_id
    instructions output error tools tool_choice truncation parallel_tool_calls text top_p
    presence_penalty frequency_penalty top_logprobs temperature reasoning usage max_output_tokens
    max_tool_calls store background service_tier metadata safety_identifier prompt_cache_key"""


def client(server, key):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0).responses


def gist(response):
    return response.output_text, response.usage.input_tokens


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_by_id_or_by_reference_is_the_one_with_its_whole_history(tiny, is_streamed):
    api, asked = responses(tiny), ASKED | {"tools": [FLAT]}
    first = api.create(input=SUM, stream=is_streamed, **asked)
    first = [*first][-1].response if is_streamed else first
    question = {"role": "user", "content": SUM}
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "42"}
    wanted = api.create(input=[question, *first.output, result], store=False, **asked)
    by_id = api.create(input=[result], previous_response_id=first.id, **asked)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    by_reference = api.create(input=[question, *references, result], **asked)
    assert ("42" in wanted.output_text, by_id.previous_response_id) == (True, first.id)
    assert gist(by_id) == gist(by_reference) == gist(wanted)
    assert api.retrieve(first.id).output == first.output


def test_instructions_are_not_inherited_and_a_turn_outlives_the_one_before(tiny):
    api, asked = responses(tiny), ASKED | {"max_output_tokens": 3}
    first = api.create(input=QUESTION, instructions="Be brief. " * 9, **asked)
    second = api.create(input="Again.", previous_response_id=first.id, **asked)
    assert second.usage.input_tokens < first.usage.input_tokens
    api.delete(first.id)
    third = api.create(input="More.", previous_response_id=second.id, **asked)
    listed = [*api.input_items.list(third.id, limit=2, order="asc")]
    said = [item.content[0].text for item in listed if getattr(item, "role", "") == "user"]
    assert said == [QUESTION, "Again.", "More."]
    assert [*api.input_items.list(third.id)] == listed[::-1]
    again = api.create(input=[{"id": item.id} for item in listed[-1:]], **asked)
    assert gist(again) == gist(api.create(input="More.", **asked))


def assert_gone(api, response):
    reference = [{"type": "item_reference", "id": response.output[0].id}]
    for use in (
        lambda: api.retrieve(response.id),
        lambda: api.delete(response.id),
        lambda: api.input_items.list(response.id),
        lambda: api.create(input=reference, **ASKED),
        lambda: api.create(input="a", previous_response_id=response.id, **ASKED),
    ):
        with pytest.raises(
            openai.NotFoundError, match=r"with id .* not found\. Responses are kept"
        ):
            use()


def test_one_that_is_unstored_deleted_old_or_another_keys_is_a_clear_404(tiny):
    with door(tiny, api_keys=["a", "b"]) as server:
        api, asked = client(server, "a"), ASKED | {"input": "a", "max_output_tokens": 3}
        assert_gone(api, unstored := api.create(store=False, **asked))
        deleted, kept = api.create(**asked), api.create(**asked)
        api.delete(deleted.id)
        assert_gone(api, deleted)
        assert_gone(client(server, "b"), kept)
        assert (unstored.store, api.retrieve(kept.id).store) == (False, True)
        with mock.patch.object(store, "MAX_AGE_SECONDS", 0):
            assert_gone(api, kept)
        assert server.server.responses._shelves == {}


def test_a_full_store_takes_from_the_key_that_holds_most_and_counts_a_history_once(tiny):
    with door(tiny, api_keys=["a", "b"]) as server, mock.patch.object(store, "MAX_BYTES", 40_000):
        modest, greedy = client(server, "a"), client(server, "b")
        asked = ASKED | {"input": "a", "max_output_tokens": 4}
        padded = [{"role": "user", "content": "a", "padding": "x" * 15_000}]
        turns = [modest.create(**asked | {"input": padded})]
        turns += [modest.create(previous_response_id=turns[0].id, **asked) for _ in range(2)]
        flood = [greedy.create(metadata={"a": "x" * 21_000}, **asked) for _ in range(3)]
        assert_gone(greedy, flood[0])
        assert [modest.retrieve(each.id).id for each in turns] == [each.id for each in turns]


def test_references_cannot_make_a_body_larger_than_the_limit(tiny):
    api = responses(tiny)
    padded = [{"role": "user", "content": "a", "padding": "x" * 2**20}]
    (item,) = api.input_items.list(api.create(input=padded, max_output_tokens=1, **ASKED).id)
    status, text = tiny.send("/v1/responses", {"input": [{"id": item.id}] * 65})
    assert (status, "64 MiB" in text) == (413, True)


def test_every_response_object_has_the_fields_that_open_responses_requires(tiny):
    tool = {"type": "function", "name": "add"}
    body = {"input": SUM, "tools": [tool], "max_output_tokens": 2, "stream": True}
    lines = tiny.send("/v1/responses", body)[1].splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data")]
    objects = [event["response"] for event in events if "response" in event]
    assert [{*each} for each in objects] == [{*REQUIRED.split()}] * 3
    assert objects[0]["tools"] == [
        tool | {"description": None, "parameters": None, "strict": False}
    ]
