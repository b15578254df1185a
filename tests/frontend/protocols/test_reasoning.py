"""Think blocks: where their text goes, what waits for their end, and their budget."""

import json
import random
import re

import pytest

from jaxserve.frontend.client.streaming import merge
from jaxserve.request import Request, SamplingParams, StopCause, Structure, Thinking
from jaxserve.text.output_processor import OutputProcessor
from tests.frontend.protocols.test_tools import ADD, TOOL_CALL
from tests.helpers.serving import COUNT, EOS, TINY, Served, gist, speculation_counts, start_engine
from tests.helpers.speculating import DRAFTERS, SMALL_POOL, recorded_rounds, served

QUESTION, IDS = COUNT["messages"], COUNT["output_ids"]
THINK, END_THINK = 548, 549
REASONING = "I count " + ", ".join(map(str, range(3, 30))) + "."
NUM_REASONING = IDS.index(END_THINK) - 1
DIGITS = {"structured_outputs": {"regex": "[0-9]{3}"}}


def parts(server, question=QUESTION, **fields):
    choice = server.chat_both_ways(question, **fields)
    count = choice["usage"]["completion_tokens_details"]["reasoning_tokens"]
    return *gist(choice["message"])[:2], count, choice["finish_reason"]


@pytest.fixture(scope="module")
def opened():
    """With a template that opens the block itself."""
    template = (TINY / "chat_template.jinja").read_text() + "{{- '<think>\\n' }}"
    with Served(start_engine(chat_template=template)) as server:
        yield server


def test_reasoning_is_set_apart_when_the_model_opens_the_block(tiny):
    assert parts(tiny) == (REASONING, "I reached 29.", NUM_REASONING, "stop")
    assert parts(tiny, max_tokens=5) == ("I count 3", "", 4, "length")
    assert parts(tiny, chat_template_kwargs={"enable_thinking": False})[::2] == ("", 0)


def test_reasoning_is_set_apart_when_the_template_opens_it(opened):
    assert parts(opened) == (REASONING, "I reached 29.", NUM_REASONING - 1, "stop")
    assert parts(opened, thinking_token_budget=0)[::2] == ("", 0)


def test_a_call_inside_the_block_ends_it(opened):
    fields = {"tools": [ADD], "tool_choice": "required", "parallel_tool_calls": False}
    choice = opened.chat_both_ways("Add 19 and 23.", logit_bias={TOOL_CALL: 100}, **fields)
    reasoning, content, ((name, arguments),) = gist(choice["message"])
    assert (reasoning, content, name, [*json.loads(arguments)]) == ("", "", "add", ["a", "b"])
    choice = opened.chat_both_ways(
        "Add 19 and 23.", logit_bias={END_THINK: -100, TOOL_CALL: 9}, **fields
    )
    reasoning, _, calls = gist(choice["message"])
    assert (reasoning.startswith("I need the tool"), len(calls)) == (True, 1)


def test_completions_keep_the_tags(tiny):
    reply = tiny.complete(COUNT["prompt_ids"], max_tokens=3)
    assert reply["choices"][0]["text"] == "<think>\nI"


def test_a_tag_that_the_user_quotes_opens_nothing(tiny):
    assert parts(tiny, "<think>", logit_bias={THINK: -100}, max_tokens=4)[::2] == ("", 0)


def test_stop_strings_apply_to_the_answer_only(tiny):
    assert parts(tiny, stop=["29", "\n"]) == (REASONING, "I reached ", NUM_REASONING, "stop")


def test_a_reply_that_owes_an_answer_cannot_end_in_its_reasoning(tiny):
    eager = {"logit_bias": {EOS: 100}, "min_tokens": 2}
    assert parts(tiny, **eager) == ("", "", 1, "stop")
    reasoning, content, *_ = parts(tiny, **eager, **DIGITS)
    assert (reasoning, len(content)) == (REASONING, 3)


@pytest.mark.parametrize("name", DRAFTERS)
def test_the_budget_closes_the_block_at_the_same_token_with_drafts(tiny, name):
    def ids(server, budget):
        fields = {"thinking_token_budget": budget, "return_token_ids": True, "max_tokens": 40}
        reply = server.chat(QUESTION, **fields, **DIGITS if budget % 2 else {})
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == budget
        return reply["choices"][0]["token_ids"]

    wanted = [ids(tiny, budget) for budget in range(18)]
    assert all(got[: n + 2] == [*IDS[: n + 1], END_THINK] for n, got in enumerate(wanted))
    with tiny.unaudited(), served(name, 3, **SMALL_POOL) as server:
        before = speculation_counts(server.engine)
        assert [ids(server, budget) for budget in range(18)] == wanted
        assert speculation_counts(server.engine) != before


def test_a_grammar_starts_right_after_a_tag_in_the_middle_of_a_draft(tiny):
    places = set()
    for last in range(20, 28):  # which moves the tag through the span
        question = f"Count from 19 to {last}."
        wanted = parts(tiny, question, **DIGITS)
        with (
            tiny.unaudited(),
            served("self", 0) as server,
            recorded_rounds(server.engine) as rounds,
        ):
            assert parts(server, question, **DIGITS) == wanted
        assert len(wanted[1]) == 3
        assert wanted[1].isdigit()
        places |= {r.token_ids.index(END_THINK) for _, r in rounds if END_THINK in r.token_ids[:-1]}
    assert len(places) > 2


def test_any_tokens_in_any_steps_read_the_same_and_keep_their_text(tiny):
    rng, tokenizer = random.Random(0), tiny.engine.tokenizer
    pieces = [THINK, END_THINK, TOOL_CALL, 198, 198, 64, 65, 127, 102, 541]
    for _ in range(500):
        ids = rng.choices(pieces, k=rng.randint(1, 14))
        thinking = Thinking(
            THINK, END_THINK, rng.random() < 0.5, call_id=rng.choice([None, TOOL_CALL])
        )
        request = Request([0], SamplingParams(), None, 99, (0, 0), structure=Structure(thinking))
        whole = OutputProcessor(tokenizer, request).read(ids, StopCause.LENGTH)
        processor, cut = OutputProcessor(tokenizer, request), rng.randrange(len(ids))
        steps = [processor.read([token_id], StopCause.NONE) for token_id in ids[:cut]]
        assert merge([*steps, processor.read(ids[cut:], StopCause.LENGTH)]) == merge([whole])
        assert re.findall("[ab]", whole.reasoning + whole.text) == re.findall(
            "[ab]",
            "".join(tokenizer.token_text(i) for i in ids if i not in (541, THINK, END_THINK)),
        )
        assert "</think>" not in whole.reasoning
