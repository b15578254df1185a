"""Other families' markup through the real engine. The weights are random, so biases steer."""

import json

import pytest

from tests.helpers.markups import write_marked
from tests.helpers.serving import EOS, Served, gist, speculation_counts, start_engine

CHOICE = {"type": "object", "properties": {"a": {"enum": ["x", 2]}}, "required": ["a"]}
TOOL = {"name": "f", "parameters": CHOICE | {"additionalProperties": False}, "strict": True}


@pytest.fixture(scope="module", params=["harmony", "gemma", "mistral"])
def marked(request, tmp_path_factory):
    """-> a server that drafts, and biases that make its model reason for as long as it may."""
    folder = write_marked(request.param, tmp_path_factory.mktemp("marked"))
    with Served(start_engine(folder, draft="ngram", adaptive_speculation=False)) as server:
        thinking = server.engine.text.chat.thoughts.closed
        bias = dict.fromkeys([EOS, *range(544, 550)], -100)
        if thinking.lead_ids:
            bias |= dict.fromkeys(thinking.opening, 30)
        yield server, bias | {thinking.open_id: 30}


def test_a_forced_call_follows_its_reasoning_streamed_or_not(marked):
    server, bias = marked
    fields = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    choice = server.chat_both_ways("Hi", logit_bias=bias, thinking_token_budget=9, **fields)
    _, content, ((name, arguments),) = gist(choice["message"])
    assert (content, name, choice["finish_reason"]) == ("", "f", "tool_calls")
    assert json.loads(arguments) in ({"a": "x"}, {"a": 2})
    assert choice["usage"]["completion_tokens_details"]["reasoning_tokens"] == 9
    assert speculation_counts(server.engine)["num_drafts"]


def test_no_markup_shows_in_a_plain_reply(marked):
    server, _ = marked
    first = server.engine.text.chat.thoughts.closed.opening[0]
    choice = server.chat_both_ways(
        "Hi", logit_bias={first: 100}, skip_special_tokens=False, max_tokens=2
    )
    assert not choice["message"]["content"]


def test_compressed_reasoning_ends_in_an_answer_that_fits_its_grammar(marked):
    server, bias = marked
    reply = server.chat(
        "Hi",
        logit_bias=bias,
        thinking_token_budget=50,
        reasoning_compression={"chunk_tokens": 20, "note_tokens": 4},
        structured_outputs={"regex": "[0-9]{3}"},
    )
    content, report = reply["choices"][0]["message"]["content"], reply["reasoning_compression"]
    assert (len(content), content.isdigit()) == (3, True)
    assert (report["n_chunks"], report["think_closed"]) == (3, True)
