"""Structured output through the real engine, with and without drafts."""

import enum
import json
import re
import threading
from typing import Annotated, Literal
from unittest import mock

import llguidance
import pydantic
import pytest

from jaxserve.core.engine.structured_output import Masking
from jaxserve.text.grammar.reply_state import GrammarState
from tests.checks import grammar_crowd
from tests.helpers.serving import COUNT, EOS, chat_body, gist, speculation_counts
from tests.helpers.speculating import DRAFTERS, SMALL_POOL, served

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
QUOTE, BRACE, LETTER_N = 1, 92, 77
EXPLOSIVE = r"[0-9]{6}(\w{1,50} ?){1,500}"
CHAT = "/v1/chat/completions"


def json_format(schema, strict=False):
    named = {"name": "s", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Strict(pydantic.BaseModel, extra="forbid"):
    pass


class Cat(Strict):
    kind: Literal["cat"]
    colour: Colour | None


class Dog(Strict):
    kind: Literal["dog"]
    age: Annotated[int, pydantic.Field(ge=0, le=20)]


class Home(Strict):
    name: Annotated[str, pydantic.Field(max_length=4)]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    next_door: "Home | None"


@pytest.mark.parametrize("seed", range(6))
def test_a_pydantic_schema_holds_at_any_temperature(tiny, seed):
    fields = {
        "temperature": 1 + seed,
        "seed": seed,
        "max_tokens": 490,
        "logit_bias": {LETTER_N: 12},
    }
    choice = tiny.chat_both_ways(
        "Say hello.", **json_format(Home.model_json_schema()), **fields, **NO_THINKING
    )
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("stop", None)
    Home.model_validate_json(choice["message"]["content"])


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\n[a-c]{3}/\d"}, r"\n[a-c]{3}/[0-9]"),
        ({"choice": ["né", "né\n日本", 'a"b']}, 'né|né\n日本|a"b'),
        ({"grammar": 'start: "(" start ")" | "7"'}, r"\(*7\)*"),
        ({"grammar": 'root ::= [x-z] "=" digit\ndigit ::= [0-9]'}, r"[x-z]=\d"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
        ({"json": {"const": {"a": [1]}}, "disable_any_whitespace": True}, r'\{"a":\[1\]\}'),
    ],
)
def test_each_kind_of_constraint_on_both_endpoints(tiny, constraint, pattern):
    fields = {"structured_outputs": constraint, "max_tokens": 200}
    choice = tiny.complete("a", **fields)["choices"][0]
    assert re.fullmatch(pattern, choice["text"])
    assert choice["finish_reason"] == "stop"
    reasoning, content, _ = gist(tiny.chat_both_ways(COUNT["messages"], **fields)["message"])
    assert re.fullmatch(pattern, content)
    assert reasoning.endswith("28, 29.")


def test_an_object_closes_however_much_the_model_likes_whitespace(tiny):
    ids = [tiny.json("/tokenize", {"prompt": text})["tokens"][0] for text in " \n\t"]
    fields = json_format({"const": {"a": 1}}) | {"logit_bias": dict.fromkeys(ids, 100)}
    choice = tiny.complete("a", **fields, max_tokens=200)["choices"][0]
    assert (json.loads(choice["text"]), choice["finish_reason"]) == ({"a": 1}, "stop")
    assert len(choice["text"]) > len('{"a": 1}')


def test_json_object_is_any_object(tiny):
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {QUOTE: 9, BRACE: 9}}
    content = tiny.chat("Add 19 and 23.", **fields, **NO_THINKING)["choices"][0]["message"][
        "content"
    ]
    assert isinstance(json.loads(content), dict)


def test_a_grammar_composes_with_min_tokens_ignore_eos_n_and_logprobs(tiny):
    def choices(regex, **fields):
        fields |= {"structured_outputs": {"regex": regex}, "return_token_ids": True}
        return tiny.complete("a", **fields)["choices"]

    assert choices("x", min_tokens=5)[0]["finish_reason"] == "stop"  # only EOS is left
    assert len(choices("x+", min_tokens=5, logit_bias={EOS: 100})[0]["token_ids"]) == 6
    (ignoring,) = choices("x", ignore_eos=True, max_tokens=4)
    assert (ignoring["text"], ignoring["finish_reason"]) == ("x", "length")
    several = choices("[xyz]{4}", n=4, temperature=9, seed=0)
    assert len({choice["text"] for choice in several if len(choice["text"]) == 4}) > 1
    assert choices("x", logprobs=0)[0]["logprobs"]["token_logprobs"][0] == pytest.approx(0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (json_format({"type": "array", "uniqueItems": True}, True), "uniqueItems"),
        (json_format({"not": {"const": 1}, "x-guidance": {"lenient": True}}, True), "not"),
        (json_format({"type": "string", "format": "colour"}, True), "colour"),
        (json_format({"type": "thing"}), "thing"),
        (json_format({"$ref": "#/$defs/absent"}), "absent"),
        (json_format({"type": "integer", "minimum": 3, "maximum": 2}), "no value fits"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "structural_tag"}}, "type"),
        ({"structured_outputs": {"regex": "(a"}}, "unclosed group"),
        ({"structured_outputs": {"grammar": "start: absent"}}, "absent"),
        ({"structured_outputs": {"regex": "\ud800"}}, "regex"),
        ({"structured_outputs": {"regex": "a\\"}}, "regex"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"choice": []}}, "choice"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "structural_tag": "{}"}}, "structural_tag"),
        ({"structured_outputs": {"regex": "a"}} | json_format({}), "cannot be combined"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_gets_a_400(tiny, fields, cause):
    status, text = tiny.send(CHAT, chat_body("a", **fields))
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, next(iter(fields)))
    assert cause in error["message"].partition(":")[2]


def test_a_grammar_is_checked_once_and_compiled_for_each_request_off_the_engines_thread(tiny):
    threads = []

    def compile_matcher(*args, build=llguidance.LLMatcher, **options):
        threads.append(threading.current_thread().name)
        return build(*args, **options)

    sandbox = tiny.engine.text.grammars._sandbox
    with (
        mock.patch.object(llguidance, "LLMatcher", compile_matcher),
        mock.patch.object(sandbox, "run", wraps=sandbox.run) as checks,
    ):
        for _ in range(2):
            tiny.complete("a", structured_outputs={"regex": "once"}, n=2)
    assert (checks.call_count, len(threads), "engine" in threads) == (1, 2, False)


def test_masks_are_filled_after_the_model_is_launched(tiny):
    runner, events = tiny.engine.core.engine.runner, mock.Mock()
    events.launch.side_effect, events.fill.side_effect = runner.launch, GrammarState.finish_mask
    with (
        mock.patch.object(runner, "launch", events.launch),
        mock.patch.object(GrammarState, "finish_mask", lambda *args: events.fill(*args)),
    ):
        tiny.complete("a", structured_outputs={"regex": "x+"}, max_tokens=3, min_tokens=3)
    assert [call[0] for call in events.mock_calls] == ["fill", "launch"] + ["launch", "fill"] * 2


def test_a_matcher_that_fails_ends_its_request_with_a_400(tiny):
    """After a few tokens this grammar takes more steps of the lexer than it allows."""
    body = {
        "prompt": "a",
        "structured_outputs": {"regex": EXPLOSIVE},
        "max_tokens": 400,
        "min_tokens": 400,
    }
    *tokens, last = tiny.frames("/v1/completions", body)
    assert "its grammar passed a limit of the parser" in last["error"]["message"]
    assert tokens
    assert not any(frame["choices"][0]["finish_reason"] for frame in tokens)
    assert tiny.send("/v1/completions", body)[0] == last["error"]["code"] == 400


@pytest.fixture(scope="module")
def unspeculated(shared_tiny):
    return grammar_crowd.replies(shared_tiny, 32, 1)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_crowd_of_grammars_under_hedged_drafts(unspeculated, name):
    with served(name, 3, **SMALL_POOL) as server:
        before = speculation_counts(server.engine)
        got = grammar_crowd.replies(
            server, 32 if name == "ngram" else 16, 8
        )  # its hedges rarely win
        counts = speculation_counts(server.engine) - before
    assert grammar_crowd.count_failures(got, unspeculated) == 0
    assert counts["num_draft_tokens"] > counts["num_accepted_tokens"] > 100
    assert counts["hedge_wins"] > 0


def test_that_crowd_fails_if_masks_are_located_by_trimmed_lengths(unspeculated):
    def fill(masking, plan, fill=Masking.fill):
        """Nodes lie by the scheduled spans, but are found by the lengths of their legal parts."""
        masks, failures = fill(masking, plan)
        first, moved, shift = plan.first_nodes(len(plan.sampling)), {}, 0
        for start, end in zip(first, [*first[1:], plan.num_nodes], strict=True):
            row_masks = {node - shift: bits for node, bits in masks.items() if start <= node < end}
            moved |= row_masks
            shift += (end - start - len(row_masks)) * bool(row_masks)
        return moved, failures

    with (
        served("ngram", 3, **SMALL_POOL) as server,
        mock.patch.object(Masking, "fill", fill),
    ):
        alone, crowded = (grammar_crowd.replies(server, 16, count) for count in (1, 8))
    assert grammar_crowd.count_failures(alone, unspeculated) == 0
    assert grammar_crowd.count_failures(crowded, unspeculated) > 0
