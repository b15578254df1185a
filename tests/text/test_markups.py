"""Scripted replies in each family's own markup, which no tiny model has learnt to write."""

import functools
import json
import random
import tempfile
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from jaxserve.config import EngineConfig
from jaxserve.errors import RequestError
from jaxserve.request import Request, SamplingParams, StopCause, StopPolicy
from jaxserve.text.chat.prompt import Chat
from jaxserve.text.chat.tools.call_format import Tool, ToolUse
from jaxserve.text.grammar.lark_writer import from_regex
from jaxserve.text.grammar.matcher import GrammarMatcher
from jaxserve.text.output_processor import OutputProcessor
from jaxserve.text.settings import read_text_settings
from tests.helpers.awkward import Awkward
from tests.helpers.markups import MARKUPS, QUOTE, write_marked
from tests.helpers.serving import EOS, VOCAB_SIZE
from tests.text.test_call_formats import SCHEMA, VALUES, compiler_of, mask_of, taking

KINDS = [name for name in MARKUPS if "," not in name] + ["mistral, listed"]
AUTO = ToolUse([Tool("f", SCHEMA)], "auto", is_parallel=True)


@functools.cache
def text_of(markup):
    with tempfile.TemporaryDirectory() as folder:
        name = next(name for name in MARKUPS if MARKUPS[name][:2] == markup)
        return read_text_settings(write_marked(name, Path(folder)), EngineConfig(), VOCAB_SIZE)


class Reply:
    def __init__(self, name, use=None, content=None, *, begun=None, budget=None, **params):
        self.text = text = text_of(MARKUPS[name][:2])
        self.encode = functools.partial(text.tokenizer.encode, add_special_tokens=False)
        answer = text.chat.answer(content, use, begun is not None)
        self.structure = text.chat.with_thinking(answer, self.encode(begun or "."), budget)
        self.use, self.params = use, SamplingParams(**params)

    def cursor(self):
        return GrammarMatcher(self.structure, compiler_of(self.text.chat)).cursor()

    def allows(self, text):
        cursor = self.cursor()
        for token_id in [*self.encode(text), EOS]:
            if not mask_of(cursor)[token_id // 32] >> token_id % 32 & 1:
                return False
            cursor.state.advance(token_id)
        return True

    def read(self, text):
        """-> reasoning, content and calls, which are the same whole and a token at a time."""
        ids = [*self.encode(text), EOS] if isinstance(text, str) else text
        whole = self._read([ids])
        assert self._read([[token_id] for token_id in ids]) == whole
        return whole

    def _read(self, spans):
        request = Request([0], self.params, StopPolicy(), 1, (0, 0), structure=self.structure)
        processor, start = OutputProcessor(self.text.tokenizer, request), self.structure.call_start
        parser = start and self.text.chat.call_parsers(self.use, start, 1)[0]
        reasoning, content, calls = "", "", {}
        for span in spans:
            is_end = span[-1] in self.text.eos_ids
            update = processor.read(span, StopCause.EOS if is_end else StopCause.NONE)
            parsed = parser and parser.feed(update.text, is_last=bool(update.finish))
            reasoning += update.reasoning
            content += parsed.content if parsed else update.text
            for fragment in parsed.calls if parsed else ():
                assert fragment.name == (None if fragment.index in calls else "f")
                calls[fragment.index] = calls.get(fragment.index, "") + fragment.arguments
            if update.finish:
                break
        assert not (parser and parser.is_in_call)
        return reasoning, content, [*map(json.loads, calls.values())]

    def babble(self, rng):
        """Random tokens that the grammar allows, with a taste for markup and what closes things."""
        cursor, ids = self.cursor(), []
        favourites = [EOS, *range(544, 550), *(self.encode(each)[0] for each in '"}],:')]
        while not ids or ids[-1] not in self.text.eos_ids:
            allowed = np.unpackbits(mask_of(cursor).view(np.uint8), bitorder="little").astype(float)
            allowed[favourites] *= 300
            ids.append(int(rng.choice(VOCAB_SIZE, p=allowed / allowed.sum())))
            cursor.state.advance(ids[-1])
        return ids


@pytest.mark.parametrize("name", MARKUPS)
def test_reasoning_content_and_calls_are_allowed_and_read(name):
    markup, rng = MARKUPS[name], random.Random(0)
    for index, text in enumerate([*VALUES["text"], '<|"', "a:b,{c}"]):
        calls = [{k: rng.choice(v) for k, v in VALUES.items() if rng.random() < 0.6} for _ in "ab"]
        calls = [{"text": text} | call | {"text": text} for call in calls[: 1 + markup.is_parallel]]
        reasoning = "Hm,\n\n日本." if markup.thought and index % 3 else ""
        content = "So [1] < 2,\n\n{é}." if markup.before_calls and index % 2 else ""
        written = (reasoning and markup.thought.format(reasoning)) + (
            content and markup.before_calls.format(content)
        )
        written += markup.calls(calls)
        reply = Reply(name, AUTO._replace(tools=[Tool("f", SCHEMA, index < 4)]), stop=["text"])
        assert reply.read(written) == (reasoning, content, calls)
        # GLM's values are not quoted, and here the text of a tag would be written as its token.
        assert reply.allows(written) or (name.startswith("glm") and "</tool_call>" in text)


@pytest.mark.parametrize("name", KINDS)
def test_each_choice_allows_only_its_own_kind_of_answer(name):
    markup = MARKUPS[name]
    thought, call = markup.thought.format("Hm."), markup.calls([{"text": "a"}])
    answer = markup.content.format('{"name": "Ann"}')
    for choice, wanted in {"none": [1, 0], "auto": [1, 1], "required": [0, 1]}.items():
        reply = Reply(name, AUTO._replace(choice=choice))
        assert [reply.allows(thought + each) for each in (answer, call)] == wanted
    for reply in (Reply(name), Reply(name, AUTO)):
        assert reply.read(thought + answer) == ("Hm." * bool(thought), '{"name": "Ann"}', [])
    if markup.is_parallel:
        two = markup.calls([{"text": "a"}] * 2)
        assert not Reply(name, AUTO._replace(is_parallel=False)).allows(two)


@pytest.mark.parametrize("name", KINDS)
def test_whatever_a_grammar_allows_is_read_as_what_it_asks_for(name):
    text = {"type": "string", "maxLength": 3}
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"text": text}}
    forced = Reply(name, ToolUse([Tool("f", schema, True)], "required", is_parallel=True), budget=2)
    digits, rng = (
        Reply(name, None, from_regex("regex", "[0-9]{3}"), budget=2),
        np.random.default_rng(0),
    )
    for _ in range(25):
        _, content, calls = forced.read(forced.babble(rng))
        assert calls
        assert not content
        for arguments in calls:
            jsonschema.validate(arguments, schema)
        content = digits.read(digits.babble(rng))[1]
        assert (len(content), content.isdigit()) == (3, True)


def test_bare_values_keep_awkward_schemas_or_refuse_them():
    rng, num_calls = np.random.default_rng(0), 0
    for seed in range(60):
        draw = Awkward(seed, 3)
        schema = {
            "properties": {"a": draw.schema(2), draw.text(): draw.schema(1)},
            "required": ["a"],
        }
        try:
            reply = Reply("gemma", ToolUse([Tool("f", schema, True)], "required", False), budget=0)
        except RequestError:
            continue
        (arguments,) = reply.read(reply.babble(rng))[2]
        jsonschema.Draft202012Validator(schema).validate(arguments)
        num_calls += 1
    assert num_calls > 15


PAIR = {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}], "minItems": 1}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (PAIR, "[1,'a',[true]]", [1, "a", [True]]),
        (PAIR, "['a']", ...),
        (PAIR, "[]", ...),
        ({"type": "array", "maxItems": 2}, "[1,2,3]", ...),
        ({"type": "array", "minItems": 2}, "[1]", ...),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": [[1, "a"], {"b": None}]}, "{b:null}", {"b": None}),
        (
            {"properties": {"x:y": {}}, "required": ["x:y"]},
            "{'x:y':{z z:''}}",
            {"x:y": {"z z": ""}},
        ),
        ({"type": "integer", "minimum": 5}, "4", ...),
        ({}, "1, b:2", ...),
        ({}, '1,"b":2', ...),
    ],
)
def test_gemma_keeps_a_strict_schema(schema, text, value):
    reply = Reply("gemma", ToolUse([Tool("f", taking(schema), True)], "required", False))
    written = "<|tool_call>call:f{a:" + text.replace("'", QUOTE) + "}<tool_call|>"
    assert reply.allows(written) == (value is not ...)
    assert value is ... or reply.read(written)[2] == [{"a": value}]


def test_harmony_loses_no_text_that_comes_out_of_order():
    markup = MARKUPS["harmony"]
    twice = (
        markup.thought.format("a") + markup.thought.format("b") + markup.before_calls.format("c")
    )
    assert Reply("harmony").read(twice + markup.content.format("d")) == ("ab", "c\n\nd", [])
    assert Reply("harmony", AUTO).allows(
        markup.before_calls.format("c") + markup.content.format("d")
    )
    assert Reply("harmony").read("No header.") == ("", "No header.", [])
    continued = Reply("harmony", AUTO, begun="I want")
    assert continued.allows(" to go.")
    assert continued.read(" to go.") == ("", " to go.", [])


def test_a_prompt_may_open_or_close_gemmas_thought():
    opened = Reply("gemma", begun="<|channel>thought\n")
    assert opened.read("Hm.<channel|>Yes.") == ("Hm.", "Yes.", [])
    closed = Reply("gemma", begun="<|channel>thought\n<channel|>")
    assert closed.structure.thinking is None
    assert closed.read("A<|channel>thought\nHm.<channel|>B<channel|>") == ("Hm.", "AB", [])


def test_histories_and_tools_that_real_templates_stumble_on():
    turn = {"role": "assistant", "content": "Let me see.", "tool_calls": [{}]}
    (shown,), _ = text_of(MARKUPS["gemma"][:2]).chat.call_format.for_template([turn], [])
    assert (shown["content"], shown["reasoning"]) == ("", "Let me see.")
    tool = {"function": {"parameters": {"properties": {"a": {"enum": [1], "default": 1}}}}}
    _, (shown,) = text_of(MARKUPS["harmony"][:2]).chat.call_format.for_template([], [tool])
    assert shown["function"]["parameters"]["properties"]["a"]["default"] == "1"


@pytest.mark.parametrize("name", KINDS)
def test_past_calls_and_tools_reach_the_template_as_it_wants_them(name):
    calls = [{"id": f"call_{n}", "function": {"name": f"past_{n}", "arguments": {}}} for n in "ab"]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": calls},
    ]
    messages += [
        {"role": "tool", "content": f"result_{n}", "tool_call_id": f"call_{n}"} for n in "ba"
    ]
    text, tools = text_of(MARKUPS[name][:2]), [{"function": {"name": "offered"}}]
    prompt = text.tokenizer.decode(
        text.chat.encode(Chat(messages, tools, {}), None, trusts_special_tokens=False)
    )
    order = ["past_a", "past_b", "result_b", "result_a"]
    order = order if MARKUPS[name].is_parallel else ["past_a", "result_a", "past_b", "result_b"]
    assert sorted(order, key=prompt.index) == order
    assert "offered" in prompt
    assert ("You can call" in prompt) == name.startswith("deepseek")  # its template lists no tools
    assert ("call_a" in prompt) == name.startswith(("harmony", "gemma", "llama", "glm", "minimax"))


@pytest.mark.parametrize("thought", ["", "Hm."])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_gpt_oss_may_call_from_its_analysis_channel(thought, choice):
    markup, reply = MARKUPS["harmony"], Reply("harmony", AUTO._replace(choice=choice))
    call = markup.calls([{"text": "a"}]).replace("commentary", "analysis")
    written = (thought and markup.thought.format(thought)) + call
    assert reply.allows(written)
    assert reply.read(written) == (thought, "", [{"text": "a"}])


def prompt_after_a_call(name, said="", **variables):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {"a": "é"}}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": said, "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "call_1"},
    ]
    tool = {"type": "function", "function": {"name": "f", "description": "Adds."}}
    text = text_of(MARKUPS[name][:2])
    ids = text.chat.encode(Chat(messages, [tool], variables), None, trusts_special_tokens=False)
    return ids, b"".join(map(text.tokenizer.token_bytes, ids)).decode()


def test_deepseeks_template_is_given_the_tools_its_arguments_as_text_and_its_own_switch():
    ids, prompt = prompt_after_a_call("deepseek", enable_thinking=True)
    assert ("Adds." in prompt, 'f{"a": "é"}' in prompt, prompt.endswith("True")) == (True,) * 3
    assert ids.count(544) == 2  # in the example, and before the call


def test_r1s_template_keeps_a_call_that_came_with_text():
    prompt = prompt_after_a_call("deepseek-fenced", "Let me see.")[1]
    assert prompt.index("Let me see.") < prompt.index('f{"a": "é"}')


def test_kimis_template_is_given_the_ids_that_kimi_writes():
    assert prompt_after_a_call("kimi")[1].count("functions.f:0") == 2
