"""Scripted replies, for what no tiny model will write: grammars and parsers of both formats."""

import functools
import itertools
import json
import random
import tempfile
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from jaxserve.errors import RequestError
from jaxserve.request import CallStart, Request, SamplingParams, StopCause, StopPolicy
from jaxserve.text.chat.chat_format import ChatFormat
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.chat.tools.call_format import Tool, ToolUse
from jaxserve.text.grammar.checker import GrammarChecker
from jaxserve.text.grammar.compiler import GrammarCompiler, Vocabulary
from jaxserve.text.grammar.matcher import GrammarMatcher
from jaxserve.text.output_processor import OutputProcessor
from jaxserve.text.tokenizer.tokenizer import Tokenizer
from tests.helpers.awkward import Awkward
from tests.helpers.serving import EOS, TINY, VOCAB_SIZE

SCHEMA = {
    "type": "object",
    "$defs": {
        "Point": {
            "type": "object",
            "properties": {"x": {"type": "number"}},
            "additionalProperties": False,
        }
    },
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "point": {"$ref": "#/$defs/Point"},
        "note": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "level": {"enum": ["low", 3]},
    },
    "required": ["text"],
    "additionalProperties": False,
}
VALUES = {
    "text": ["", "12", 'a "}" \\ {', "\n日本\n</param", "x </tool_call> <tool_call>", "null"],
    "count": [-7, 0],
    "flag": [True, False],
    "point": [{}, {"x": 1.5}],
    "note": [None, "7", "é"],
    "code": ["ab"],
    "level": ["low", 3],
}


@functools.cache
def chat_format(is_xml, tags):
    """`tags` says what the tool tags are to the tokenizer: added, special, or plain text."""
    source = json.loads((TINY / "tokenizer.json").read_bytes())
    for token in source["added_tokens"]:
        if "tool_call" in token["content"]:
            token["special"] = tags == "special"
            token["content"] += "_" * (tags == "text")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tokenizer.json"
        path.write_text(json.dumps(source))
        tokenizer = Tokenizer(path)
    checker = GrammarChecker(Vocabulary(tokenizer.source, VOCAB_SIZE, [EOS]))
    template = ChatTemplate("{{ tools }}<tool_call>" + "<function=" * is_xml, {})
    return ChatFormat(template, tokenizer, checker), tokenizer


def written(arguments, is_xml):
    if not is_xml:
        return f'\n{{"name": "f", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n'
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    lines = (f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"\n<function=f>\n{''.join(lines)}</function>\n"


def spelt(tokenizer, text):
    return [i for character in text for i in tokenizer.encode(character, add_special_tokens=False)]


def parser_for(chat, use):
    start = CallStart(sorted(chat.call_format.starts(use.tools)), excludes_content=False)
    return chat.call_parsers(use, start, 1)[0]


def read(is_xml, tags, use, spans, may_be_cut=False):
    """-> reasoning, content and calls, from tokens that arrive in these spans."""
    chat, tokenizer = chat_format(is_xml, tags)
    structure = chat.with_thinking(chat.answer(None, use), [7], None)
    request = Request([0], SamplingParams(), StopPolicy(), 1, (0, 0), structure=structure)
    processor, parser = OutputProcessor(tokenizer, request), parser_for(chat, use)
    reasoning, content, calls = "", "", {}
    for span in spans:
        update = processor.read(span, StopCause.EOS if span[-1] == EOS else StopCause.NONE)
        parsed = parser.feed(update.text, is_last=bool(update.finish))
        reasoning, content = reasoning + update.reasoning, content + parsed.content
        for fragment in parsed.calls:
            assert (fragment.name is None) == (fragment.index in calls)
            calls[fragment.index] = calls.get(fragment.index, "") + fragment.arguments
    assert may_be_cut or not parser.is_in_call
    return reasoning, content, list(calls.values())


@pytest.mark.parametrize("tags", ["added", "special", "text"])
@pytest.mark.parametrize("is_xml", [False, True])
def test_a_reply_split_at_any_offset_reads_the_same(is_xml, tags):
    _, tokenizer = chat_format(is_xml, tags)
    encode, rng = functools.partial(tokenizer.encode, add_special_tokens=False), random.Random(0)
    for text, is_strict in zip(VALUES["text"], itertools.cycle([False, True])):
        content = rng.choice(["", "So <tool 1 < 2,\n\né."])
        calls = [{k: rng.choice(v) for k, v in VALUES.items() if rng.random() < 0.6} for _ in "ab"]
        calls = [{"text": text} | call | {"text": text} for call in calls]
        ids = encode(f"<think>\nHm,\n\n日本.\n</think>\n\n{content}")
        for call in calls:
            ids += encode("\n<tool_call>") + spelt(tokenizer, written(call, is_xml))
            ids += encode("</tool_call>")
        ids.append(EOS)
        use = ToolUse([Tool("f", SCHEMA, is_strict)], "auto", is_parallel=True)

        whole = read(is_xml, tags, use, [ids])
        assert (*whole[:2], list(map(json.loads, whole[2]))) == ("Hm,\n\n日本.", content, calls)
        assert read(is_xml, tags, use, [[i] for i in ids]) == whole
        for offset in range(1, len(ids)):
            assert read(is_xml, tags, use, [ids[:offset], ids[offset:]]) == whole
        cursor = cursor_for(chat_format(is_xml, tags)[0], [7], use)
        for token_id in ids:
            cursor.state.advance(token_id)
        assert mask_of(cursor)[EOS // 32] >> EOS % 32 & 1  # so the grammar took every token


@functools.cache
def compiler_of(chat):
    return GrammarCompiler(chat._checker.vocabulary)


def cursor_for(chat, prompt_ids, use):
    structure = chat.with_thinking(chat.answer(None, use), prompt_ids, None)
    return GrammarMatcher(structure, compiler_of(chat)).cursor()


def mask_of(cursor):
    cursor.mask = None
    cursor.matcher.catch_up([cursor])
    assert cursor.mask.failure is None
    return cursor.mask.bits


def babble(cursor, rng, favourites):
    """Random tokens that the grammar allows, with a taste for those that close things."""
    ids = []
    while EOS not in ids[-1:]:
        allowed = np.unpackbits(mask_of(cursor).view(np.uint8), bitorder="little").astype(float)
        allowed[favourites] *= 300
        ids.append(int(rng.choice(VOCAB_SIZE, p=allowed / allowed.sum())))
        cursor.state.advance(ids[-1])
    return ids


@pytest.mark.parametrize("tags", ["added", "text"])
@pytest.mark.parametrize("is_xml", [False, True])
def test_whatever_a_strict_grammar_allows_parses_and_fits_the_schema(is_xml, tags):
    chat, tokenizer = chat_format(is_xml, tags)
    schema = SCHEMA | {
        "properties": SCHEMA["properties"] | {"text": {"type": "string", "maxLength": 3}}
    }
    use = ToolUse([Tool("f", schema, is_strict=True)], "required", is_parallel=True)
    rng, seen = np.random.default_rng(0), set()
    for _ in range(40):
        cursor = cursor_for(chat, [549], use)
        ids = babble(cursor, rng, [EOS, *spelt(tokenizer, '"}\n,')])
        _, content, calls = read(is_xml, tags, use, [ids])
        assert calls
        assert not content
        for arguments in map(json.loads, calls):
            jsonschema.validate(arguments, schema)
            seen |= arguments.keys()
    assert len(seen) > 4


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({}, "[1]", [1]),
        ({}, "NaN", "NaN"),
        ({"$ref": "#/absent"}, "1", 1),
    ],
)
def test_a_bare_value_takes_the_type_that_its_schema_gives(schema, text, value):
    use = ToolUse([Tool("f", {"properties": {"a": schema}})], "auto", is_parallel=True)
    reply = f"<tool_call>{written({'a': text}, True)}</tool_call>"
    (arguments,) = parser_for(chat_format(True, "added")[0], use).feed(reply).calls
    assert json.loads(arguments.arguments) == {"a": value}


def taking(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def strict_xml_reading(parameters, text):
    """The value of `a` that the text gives, or "blocked" if the grammar would not allow it."""
    chat, tokenizer = chat_format(True, "added")
    use = ToolUse([Tool("f", parameters, is_strict=True)], "required", is_parallel=False)
    reply = f"<tool_call>{written({'a': text}, True)}</tool_call>"
    matcher = compiler_of(chat).compile(chat.answer(None, use).grammar)
    if not matcher.consume_tokens(tokenizer.encode(reply, add_special_tokens=False)):
        return "blocked"
    arguments = json.loads(parser_for(chat, use).feed(reply).calls[0].arguments)
    if "nullable" not in str(parameters):
        jsonschema.validate(arguments, parameters)
    return arguments["a"]


STRING = {"type": "string"}
TREE = taking({"type": "array", "items": {"$ref": "#"}})


@pytest.mark.parametrize(
    ("parameters", "text", "value"),
    [
        (TREE, '[{"a": []}]', [{"a": []}]),
        (TREE, "[[]]", "blocked"),
        ({"$ref": "#/$defs/A", "$defs": {"A": taking(STRING)}}, "12", "12"),
        ({"type": "object", "additionalProperties": STRING}, "1", "1"),
        ({"properties": {"b": STRING}, "additionalProperties": False}, "1", "blocked"),
        (taking({"type": "string", "format": "date"}), "2024-02-29", "2024-02-29"),
        (taking({"type": "string", "format": "date"}), "2023-02-29", "blocked"),
        (taking({"type": "string", "nullable": True}), "null", None),
        (taking({"type": ["boolean", "null"]}), "True", True),
        (taking({"type": ["boolean", "null"]}), "None", None),
        (taking({"type": "boolean"}), "None", "blocked"),
        (taking({"type": "object", "default": {"$ref": "#/absent"}}), "{}", {}),
        (taking({"allOf": [{"enum": ["1"]}]}), "1", "1"),
        (taking({"anyOf": [STRING, {"type": "integer", "minimum": 5}]}), "1", "1"),
        (taking({"anyOf": [STRING, {"type": "integer", "minimum": 5}]}), "6", 6),
        (taking({"anyOf": [STRING, {"type": "array", "items": STRING}]}), "[1]", "blocked"),
        (taking({"type": ["string", "array"], "maxLength": 3}), "[1, 2, 3]", [1, 2, 3]),
        (taking({"anyOf": [{"enum": ["None"]}, {"type": "null"}]}), "None", "None"),
        (taking({"type": "string", "pattern": r"^a\$|b$"}), "a$x", "a$x"),
        (taking({"type": "string", "pattern": r"^a\$|b$"}), "bx", "blocked"),
    ],
)
def test_strict_schemas_hold_for_bare_values(parameters, text, value):
    assert strict_xml_reading(parameters, text) == value


def test_an_empty_value_needs_no_line_of_its_own():
    use = ToolUse([Tool("f", taking(STRING))], "auto", is_parallel=True)
    reply = "<tool_call>\n<function=f>\n<parameter=a>\n</parameter>\n</function>\n</tool_call>"
    (call,) = parser_for(chat_format(True, "added")[0], use).feed(reply).calls
    assert call.arguments == '{"a": ""}'


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "format": "path"}, "'a': the format 'path' cannot be enforced"),
        ({"type": "string", "pattern": 5}, "pattern cannot be 5"),
        ({"enum": []}, "no value fits"),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 9}, "nested too deeply"),
    ],
)
def test_a_strict_schema_that_bare_values_cannot_keep_is_refused(schema, cause):
    with pytest.raises(RequestError, match=f"parameters of f: .*{cause}"):
        strict_xml_reading(taking(schema), "")


MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</parameter>", "<parameter=", ">"]
MARKUP += ["</function>", "\n", " ", '"', "\\", "{", "}", "[", "]", ":", ",", "é", "a", "1"]


@pytest.mark.parametrize("tags", ["added", "text"])
@pytest.mark.parametrize("is_xml", [False, True])
def test_whatever_markup_an_awkward_tool_allows_reads_the_same_however_it_is_split(is_xml, tags):
    (chat, tokenizer), num_calls = chat_format(is_xml, tags), 0
    pieces = [tokenizer.encode(piece, add_special_tokens=False) for piece in MARKUP] + [[EOS]]
    for seed in range(40):
        rng = (draw := Awkward(seed, 20)).rng
        tool = Tool("f", {"properties": {"a": draw.schema(1), draw.text(): draw.schema(1)}})
        use = ToolUse([tool], rng.choice(["auto", "required"]), is_parallel=True)
        cursor, ids, wishes = cursor_for(chat, [7], use), [], []
        while EOS not in ids[-1:] and len(ids) < 200:
            allowed = np.unpackbits(mask_of(cursor).view(np.uint8), bitorder="little")
            wishes = wishes or next(
                ([*each] for each in rng.sample(pieces, len(pieces)) if allowed[each[0]]), [0]
            )
            wish = wishes.pop(0)
            ids.append(wish if allowed[wish] else int(rng.choice(allowed.nonzero()[0])))
            cursor.state.advance(ids[-1])
        ids += [EOS] * (EOS not in ids)
        whole = read(is_xml, tags, use, [ids], may_be_cut=len(ids) > 200)
        assert read(is_xml, tags, use, [[i] for i in ids], may_be_cut=True) == whole
        for arguments in whole[2][: -1 if len(ids) > 200 else None]:
            assert isinstance(json.loads(arguments), dict)
            num_calls += 1
    assert num_calls > 10


@pytest.mark.parametrize("tags", ["added", "special", "text"])
@pytest.mark.parametrize("content", ["", "I will look.\n\n"])
@pytest.mark.parametrize("end", ["", "\n", "\n</tool_call>"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_call_may_start_at_its_function_tag(tags, content, end, count):
    chat, tokenizer = chat_format(True, tags)
    use = ToolUse([Tool("f", SCHEMA)], "auto", is_parallel=count > 1)
    text = content + "\n".join([written({"text": "a"}, True).strip() + end] * count)
    ids = [*tokenizer.encode(text, add_special_tokens=False), EOS]
    for spans in ([ids], [[each] for each in ids]):
        assert read(True, tags, use, spans) == ("", content.strip(), ['{"text": "a"}'] * count)
    cursor = cursor_for(chat, [7], use)
    for token_id in ids:
        assert mask_of(cursor)[token_id // 32] >> token_id % 32 & 1
        cursor.state.advance(token_id)
