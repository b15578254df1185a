"""What a grammar written from a client's schema admits, judged by the client's own schema."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from jaxserve.errors import RequestError
from jaxserve.text.chat.tools.call_format import Tool, ToolUse
from jaxserve.text.chat.tools.call_grammar import CallGrammars
from jaxserve.text.grammar.schemas import formats
from jaxserve.text.grammar.schemas.json_grammar import JsonAnswer
from jaxserve.text.grammar.schemas.rewriting import Policy
from tests.helpers.client_schemas import FLAG, MODELS, SCHEMAS, closed, taking
from tests.helpers.serving import EOS
from tests.text.test_call_formats import chat_format, compiler_of, parser_for, written

FORMS = ["answer", "json", "xml"]
STRING = {"type": "string"}
CHARACTERS = [*range(94), 198, 220, 544, 545, EOS]  # ASCII and the call's tags
CLOSERS = [ord(character) - 33 for character in '"}],@.<']


class Form:
    """A schema's grammar, as an answer in JSON or as a forced call in one of the formats."""

    def __init__(self, form, schema, is_strict=False):
        self.form, (self.chat, self.tokenizer) = form, chat_format(form == "xml", "added")
        compiler = compiler_of(self.chat)
        self.use = ToolUse([Tool("f", schema, is_strict)], "required", is_parallel=False)
        if form == "answer":
            grammar = JsonAnswer("p", schema, Policy(is_strict)).checked(compiler)
        else:
            grammar = CallGrammars(self.chat.call_format).answer(self.use, None, compiler)
        self.start = compiler.compile(grammar)

    def admits(self, value):
        text = json.dumps(value, ensure_ascii=False)
        if self.form != "answer":
            text = f"<tool_call>{written(value, self.form == 'xml')}</tool_call>"
        matcher, ids = self.start.deep_copy(), self.tokenizer.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    def samples(self, count, rng):
        """Of random walks through the grammar, those that end soon enough."""
        for _ in range(count):
            matcher, ids = self.start.deep_copy(), []
            while EOS not in ids[-1:] and len(ids) < 400:
                mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                assert not matcher.is_error(), self.tokenizer.decode(ids)
                weights = np.unpackbits(mask, bitorder="little") * 1e-6
                weights[CHARACTERS] *= 1e6
                weights[CLOSERS] *= 8
                weights[198] *= 8 if self.form == "xml" else 1
                ids.append(rng.choices(range(len(weights)), weights.tolist())[0])
                matcher.consume_token(ids[-1])
                self._take_a_hint(matcher, ids, rng)
            if ids.pop() == EOS:
                text = self.tokenizer.decode(ids)
                if self.form != "answer":
                    text = parser_for(self.chat, self.use).feed(text).calls[0].arguments
                yield text

    def _take_a_hint(self, matcher, ids, rng):
        """Text that a walk needs, and would hardly find."""
        if rng.random() < 0.2:
            hint = rng.choice(["\n</parameter>\n", '&&{z}"', "&&{z}\n</parameter>\n"])
            hint_ids = self.tokenizer.encode(hint, add_special_tokens=False)
            if EOS not in ids[-1:] and matcher.validate_tokens(hint_ids) == len(hint_ids):
                matcher.consume_tokens(hint_ids)
                ids += hint_ids


def in_draft_2020(part):
    """OpenAPI's `nullable` and the older drafts' keywords, for the validator."""
    if not isinstance(part, dict):
        return [*map(in_draft_2020, part)] if isinstance(part, list) else part
    schema = {key: in_draft_2020(value) for key, value in part.items() if key != "$schema"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    if schema.get("exclusiveMinimum") is True:
        schema["exclusiveMinimum"] = schema.pop("minimum")
    if schema.get("nullable"):
        # References point into its properties.
        kept = {key: schema[key] for key in schema.keys() & {"properties"}}
        return {"anyOf": [schema | {"nullable": False}, {"type": "null"}], **kept}
    return schema


def shuffled(value, rng):
    if not isinstance(value, dict):
        return [shuffled(each, rng) for each in value] if isinstance(value, list) else value
    return {key: shuffled(value[key], rng) for key in rng.sample(sorted(value), len(value))}


@pytest.mark.parametrize("name", SCHEMAS)
def test_generated_schemas_are_enforced_whole_in_every_form(name):
    schema, rng = SCHEMAS[name], random.Random(0)
    checker = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    validator = jsonschema.Draft202012Validator(in_draft_2020(schema), format_checker=checker)
    for form, is_strict in [("answer", True), *((f, s) for f in FORMS[1:] for s in (True, False))]:
        texts = [*Form(form, schema, is_strict).samples(8, rng)]
        assert texts, form
        for text in texts:
            validator.validate(json.loads(text))
            if name in MODELS and name not in ("pydantic/decimal", "pydantic/duration"):
                MODELS[name].model_validate_json(text)  # those two check more than they declare


def test_what_the_client_means_is_admitted():
    values = {
        "pydantic/uuid4": "9b2cb5c0-8f5e-4c57-9d0e-1f2a3b4c5d6e",
        "pydantic/tagged": {"kind": "branch", "child": {"weight": True, "kind": "leaf"}},
        "pydantic/decimal": "-12.50",
        "pydantic/enum_keys": {"high": True},
        "pydantic/int64": 1_700_000_000_000_000_000,
        "zod4.1/email": "a.b+c@example.com",
        "zod4/record": {"any key": True},
        "zod4/affixes": "a[ && {z}",
        "zod3_openapi/nullable": None,
        "pydantic2.12/decimal": "-12.50",
        "openapi/nullable_node": {"on": True, "next": {"on": False, "next": None}},
        "mcp/titled": 299,
    }
    for form in FORMS:
        for name, value in values.items():
            assert Form(form, SCHEMAS[name], is_strict=True).admits({"value": value}), (form, name)
        assert Form(form, taking({"maximum": 1.7976931348623157e308})).admits({"value": 6.02e23})


UNENFORCEABLE = {
    "format": ({"type": "string", "format": "path"}, "a"),
    "uniqueItems": ({"type": "array", "items": FLAG, "uniqueItems": True}, [True, True]),
    "not": ({"type": "integer", "not": {"const": 1}}, 1),
    "if": ({"type": "integer", "if": {"minimum": 0}, "then": {"const": 2}}, 1),
    "contains": ({"type": "array", "contains": FLAG}, []),
    "dependentRequired": ({"type": "object", "dependentRequired": {"a": ["b"]}}, {"a": 1}),
    "oneOf": ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1),
    "assertion in pattern": ({"type": "string", "pattern": r"^a\b(?!b)"}, "ab"),
    "pattern": ({"type": "string", "pattern": r"(a)\1"}, "b"),
    "multipleOf": ({"type": "number", "multipleOf": 1e-15}, 1),
    "minProperties": ({"type": "object", "properties": {"a": FLAG}, "minProperties": 1}, {}),
    "patternProperties": (
        {
            "type": "object",
            "patternProperties": {"a": FLAG, "b": FLAG},
            "additionalProperties": False,
        },
        {"c": True},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_a_keyword_is_loosened_alone_and_under_strict_its_property_is_named(keyword, form):
    target, value = UNENFORCEABLE[keyword]
    schema = closed(
        mode={"enum": ["read", "write"]}, files={"type": "array", "items": closed(target=target)}
    )
    loose, good = Form(form, schema), {"mode": "read", "files": [{"target": value}]}
    assert loose.admits(good)
    for bad in [{"mode": "r"}, {"more": 1}, {"files": [{}]}, {"files": [{"target": None}]}]:
        assert not loose.admits(good | bad)
    with pytest.raises(
        RequestError, match=rf"'files\[\]\.target': .*{keyword}.* cannot be enforced"
    ):
        Form(form, schema, is_strict=True)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize(
    "broken",
    [
        {"type": "thing"},
        {"$ref": "#/absent"},
        "string",
        {"type": "integer", "minimum": 3, "maximum": 2},
    ],
)
def test_a_malformed_property_costs_a_tool_nothing_else(form, broken):
    loose = Form(form, closed(a=broken, b={"type": "Bool", "description": None}))
    assert (loose.admits({"a": 2, "b": True}), loose.admits({"a": 2, "b": 1})) == (True, False)
    with pytest.raises(RequestError, match="property 'a'"):
        Form("answer", closed(a=broken))


@pytest.mark.parametrize("form", FORMS[1:])
def test_arguments_come_in_any_order_at_any_depth_unless_the_tool_is_strict(form):
    filters = {"type": "object", "properties": {"year": {"type": "integer"}, "kind": STRING}}
    options = [closed(at=FLAG, by={"const": name}, n={"const": len(name)}) for name in ("a", "bb")]
    properties = {"page": {"type": "integer"}, "query": STRING, "sort": {"anyOf": options}}
    properties["filters"] = {"type": "array", "items": filters | {"required": ["kind"]}}
    schema = taking({}) | {"properties": properties, "required": ["query"]}
    value = {"page": 3, "query": "fjords", "sort": {"at": True, "by": "bb", "n": 2}}
    value["filters"] = [{"year": 1, "kind": "a"}, {"kind": "b"}]
    loose, strict, rng = Form(form, schema), Form(form, schema, is_strict=True), random.Random(0)
    assert strict.admits(value)
    assert not strict.admits({"query": "fjords", "page": 3})
    assert all(loose.admits(shuffled(value, rng)) for _ in range(30))
    for bad in [{"filters": [{"year": 1}]}, {"sort": {"n": 1, "at": True, "by": "bb"}}]:
        assert not loose.admits(value | bad)
    assert not loose.admits({"page": 3})
    for text in loose.samples(20, rng):
        pairs = json.loads(text, object_pairs_hook=list)
        assert len(pairs) == len(dict(pairs))
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("num_required", [1, 70])
def test_more_properties_than_can_be_tracked(form, num_required):
    names = [f"p{n}" for n in range(80)]
    schema = closed(**dict.fromkeys(names, FLAG)) | {"required": names[:num_required]}
    loose, value = Form(form, schema), dict.fromkeys(["p79", *names[:num_required]], True)
    assert loose.admits(value)
    del value[names[num_required - 1]]
    assert not loose.admits(value)


@pytest.mark.parametrize("form", FORMS[1:])
def test_parameters_may_be_a_union(form):
    schema = {"oneOf": [closed(a=STRING), closed(b={"type": "integer"})]}
    loose = Form(form, schema)
    assert [*map(loose.admits, [{"a": "1"}, {"b": 1}, {"a": "1", "b": 1}])] == [True, True, False]


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)[a.]+$",
        r"^(?!^[-.]*$)[-a.]*$",
        "^(?!a$|b\\.)",
        r"^(?=.*a)(?=b|\.).{,3}$",
        "^(?!.*[ab])",
        "[[a]{|^[^]$",
    ],
)
def test_a_translated_pattern_matches_what_the_original_does(pattern):
    form, rng = Form("answer", STRING | {"pattern": pattern}, is_strict=True), random.Random(0)
    original = re.compile(pattern.replace("[^]", ".").replace("[[", r"[\["))
    texts = {"".join(rng.choices("ab.-{", k=rng.randrange(5))) for _ in range(400)}
    matches = {text for text in texts if original.search(text)}
    assert {text for text in texts if form.admits(text)} == matches
    assert 0 < len(matches) < len(texts)


@pytest.mark.parametrize("pattern", ["(^a+$)|(^b$)", "(?:^a)b|(b$)", "(?i)^Ab$", r"(^|\.)a($|-)"])
def test_a_bare_string_keeps_a_pattern_whose_anchors_are_in_groups(pattern):
    form, rng = Form("xml", closed(a=STRING | {"pattern": pattern}), True), random.Random(0)
    texts = {"".join(rng.choices("ab.-", k=rng.randrange(4))) for _ in range(300)}
    assert {t for t in texts if form.admits({"a": t})} == {
        t for t in texts if re.search(pattern, t)
    }


def test_a_pattern_that_a_bare_string_cannot_keep_is_loosened_alone():
    schema = closed(a=STRING | {"pattern": "(^a$)?"}, b={"enum": ["x"]})
    loose = Form("xml", schema)
    assert [loose.admits({"a": "z", "b": b}) for b in "xy"] == [True, False]
    with pytest.raises(RequestError, match="property 'a'"):
        Form("xml", schema, is_strict=True)


def test_true_is_not_one():
    form = Form("answer", {"enum": [1, True, 2], "not": {"const": True}})
    assert [*map(form.admits, [1, True, 2])] == [True, False, True]


def test_tools_too_many_for_any_order_keep_their_schemas_in_order():
    form = Form("json", schema := closed(**{f"p{n}": {"const": n} for n in range(40)}))
    use = ToolUse([Tool(f"f{'' if n == 0 else n}", schema) for n in range(250)], "required", False)
    compiler, value = compiler_of(form.chat), {f"p{n}": n for n in range(40)}
    form.start = compiler.compile(CallGrammars(form.chat.call_format).answer(use, None, compiler))
    backwards = dict(reversed(value.items()))
    assert [*map(form.admits, [value, value | {"p3": 4}, backwards])] == [True, False, False]


@pytest.mark.parametrize("name", sorted(formats.BUILT_IN))
def test_our_formats_are_within_llguidances(name):
    ours = Form("answer", STRING | {"pattern": formats.PATTERNS[name]}, is_strict=True)
    theirs = Form("answer", STRING | {"format": name})
    values = [json.loads(text) for text in ours.samples(30, random.Random(0))]
    assert len(values) > 10
    assert [value for value in values if not theirs.admits(value)] == []
