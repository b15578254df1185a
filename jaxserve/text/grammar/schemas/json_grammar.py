"""Write the Lark grammar of a JSON value whose objects' keys may come in any order.

llguidance's JSON has them in the schema's order, so a model that starts with a later key loses the
optional ones before it. Objects, and what holds them, are therefore written out here.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.errors import RequestError
from jaxserve.request import Grammar
from jaxserve.text.grammar.compiler import GrammarCompiler
from jaxserve.text.grammar.lark_writer import (
    BOUNDED_WHITESPACE,
    check_size,
    check_width,
    json_rule,
    literal,
)
from jaxserve.text.grammar.schemas.rewriting import Policy, enforced
from jaxserve.text.grammar.schemas.unions import (
    Schema,
    TooManyAlternatives,
    alternatives,
    as_schema,
    member,
    rooted,
)

# Lark rules for objects whose keys may come in any order.


MAX_TRACKED = 64  # a rule's parameter has one bit for each member that has come
MAX_RULES = 2000
_SPACE = f"/{BOUNDED_WHITESPACE}/?"
_COMMA = f'"," {_SPACE}'
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # with one spelling for each name
# With any other keyword, a value is left to llguidance.
_WRITTEN = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "minItems",
    "maxItems",
}


class Member(NamedTuple):
    lark: str
    is_required: bool


def any_order(rule: str, members: Sequence[Member], other: str | None, between: str) -> list[str]:
    """Each member at most once. Unlisted ones, which match `other`, follow the required ones.

    Past those that are tracked, required members come last and in order, and others may repeat.
    """
    required = [each.lark for each in members if each.is_required]
    required, late = required[:MAX_TRACKED], required[MAX_TRACKED:]
    listed = required + [each.lark for each in members if not each.is_required]
    if not listed:
        return [f"{rule}: ({other} ({between} {other})*)?" if other else f'{rule}: ""']
    if_whole = f" %if is_ones([0:{len(required)}])" if required else ""
    options = [
        f"{lark} {rule}_rest::set_bit({bit}) %if bit_clear({bit})"
        for bit, lark in enumerate(listed[:MAX_TRACKED])
    ]
    options += [f"{lark} {rule}_rest::_" for lark in listed[MAX_TRACKED:]]
    options += [f"{other} {rule}_rest::_{if_whole}"] if other else []
    is_finite = not other and len(listed) <= MAX_TRACKED
    if_any_left = f" %if not(is_ones([0:{len(listed)}]))" if is_finite else ""
    ending = "".join(f" {between} {lark}" for lark in late)
    return [
        f"{rule}: {rule}_next::0x0{ending}" + ("" if required else ' | ""'),
        f"{rule}_next::_ : " + "\n| ".join(options),
        f'{rule}_rest::_ : {between} {rule}_next::_{if_any_left}\n| ""{if_whole}',
    ]


class JsonRules:
    """Rules for the JSON values that fit parts of one rewritten schema. `lines` gathers them."""

    def __init__(self, prefix: str, root: Schema, *, is_ordered: bool) -> None:
        self.lines: list[str] = []
        self._prefix, self._root, self._is_ordered = prefix, root, is_ordered
        self._rules: dict[str, str] = {}  # by the text of their schema

    def value(self, schema: Schema | bool) -> str:
        """-> the name of a rule."""
        own = {"allOf": [schema]} if isinstance(schema, bool) else schema
        if (text := json.dumps(own)) not in self._rules:
            self._rules[text] = rule = f"{self._prefix}_json_{len(self._rules)}"
            self.lines.append(f"{rule}: {self._body(rule, own)}")
        return self._rules[text]

    def _body(self, rule: str, schema: Schema) -> str:
        options = self._options(schema) if len(self._rules) < MAX_RULES else []
        written = [each for each in options if self._is_written(each)]
        if self._is_ordered or not written:
            return json_rule(rooted(schema, self._root))
        bodies = [
            self._array(each) if _kind(each) == "array" else self._object(f"{rule}_{index}", each)
            for index, each in enumerate(written)
        ]
        bodies += [self.value(as_schema(each)) for each in options if each not in written]
        return " | ".join(bodies)

    def _options(self, schema: Schema | bool) -> list[Schema]:
        try:
            return alternatives(schema, self._root)
        except TooManyAlternatives:
            return []

    def _is_written(self, schema: Schema) -> bool:
        if not schema.keys() <= _WRITTEN:
            return False
        if _kind(schema) == "object" and schema.get("properties"):
            return all(member(schema, name) is not False for name in schema.get("required", ()))
        inner = {"array": "items", "object": "additionalProperties"}.get(_kind(schema))
        options = self._options(schema.get(inner, True)) if inner else []
        return any(
            each.keys() & {"properties", "items", "additionalProperties"} for each in options
        )

    def _object(self, rule: str, schema: Schema) -> str:
        required = schema.get("required", ())
        keys = {name: literal(literal(name)) for name in [*schema.get("properties", ()), *required]}

        def pair(key: str, value: Schema | bool) -> str:
            return f'{key} {_SPACE} ":" {_SPACE} {self.value(value)} {_SPACE}'

        members = [
            Member(pair(key, value), name in required)
            for name, key in keys.items()
            if (value := member(schema, name)) is not False
        ]
        other = None
        if (others := schema.get("additionalProperties", True)) is not False:
            unlisted = f" & ~({' | '.join(keys.values())})" if keys else ""
            self.lines.append(f"{rule.upper()}_KEY: {_KEY}{unlisted}")
            other = pair(f"{rule.upper()}_KEY", others)
        self.lines += any_order(rule, members, other, _COMMA)
        return f'"{{" {_SPACE} {rule} "}}"'

    def _array(self, schema: Schema) -> str:
        item = f"{self.value(schema['items'])} {_SPACE}"
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({_COMMA} {item}){more}"
        items = items if least else f"({items})?"
        return f'"[" {_SPACE} {items if most != 0 else ""} "]"'


def _kind(schema: Schema) -> str:
    """A schema that lists properties is taken to mean an object."""
    return schema.get("type", "object" if "properties" in schema else "")


# The grammar of an answer that is JSON.


class JsonAnswer(NamedTuple):
    """It is sent to the sandbox, and writes its grammar there."""

    param: str
    schema: Schema
    policy: Policy
    whitespace: str | None = BOUNDED_WHITESPACE

    def checked(self, compiler: GrammarCompiler) -> Grammar:
        def compiled(schema: Schema) -> Grammar:
            # Models that think were trained to leave a blank line before they answer.
            lark = f"start: /\\n\\n?/? value\nvalue: {json_rule(schema, self.whitespace)}"
            check_size(self.param, len(lark))
            is_tight = self.whitespace != BOUNDED_WHITESPACE
            return compiler.checked(Grammar(self.param, lark, may_force_far=is_tight))

        check_width(self.param, self.schema)
        try:
            return enforced(self.schema, self.policy, compiled)
        except RequestError as error:
            raise RequestError(self.param, error.reason) from None
