"""Write the Lark grammar of JSON that fits a schema: a whole answer, or a tool's arguments.

llguidance's JSON has keys in the schema's order, so a model that starts with a later key loses the
optional ones before it. `JsonRules` therefore writes out objects, and what holds them, so that keys
may come in any order. `JsonAnswer` uses llguidance's JSON as it is.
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


class JsonAnswer(NamedTuple):
    """A request for a JSON answer. It is pickled to the sandbox, and writes its grammar there."""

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


class Member(NamedTuple):
    """The Lark for one key of an object and its value."""

    lark: str
    is_required: bool


def any_order(rule: str, members: Sequence[Member], other: str | None, between: str) -> list[str]:
    """Lark lines that define `rule` as the members in any order, each at most once.

    Unlisted members, which match `other`, follow the required ones. Past the first MAX_TRACKED,
    required members come last and in order, and optional ones may repeat.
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
        """The name of a rule for the values that fit `schema`, which is written if it is new."""
        mapping = {"allOf": [schema]} if isinstance(schema, bool) else schema
        if (text := json.dumps(mapping)) not in self._rules:
            self._rules[text] = rule = f"{self._prefix}_json_{len(self._rules)}"
            self.lines.append(f"{rule}: {self._body(rule, mapping)}")
        return self._rules[text]

    def _body(self, rule: str, schema: Schema) -> str:
        options = self._options(schema) if len(self._rules) < MAX_RULES else []
        written = [option for option in options if self._is_written(option)]
        if self._is_ordered or not written:
            return json_rule(rooted(schema, self._root))
        bodies = [
            self._array(option)
            if _kind(option) == "array"
            else self._object(f"{rule}_{index}", option)
            for index, option in enumerate(written)
        ]
        bodies += [self.value(as_schema(option)) for option in options if option not in written]
        return " | ".join(bodies)

    def _options(self, schema: Schema | bool) -> list[Schema]:
        try:
            return alternatives(schema, self._root)
        except TooManyAlternatives:
            return []

    def _is_written(self, schema: Schema) -> bool:
        """Whether we write this alternative's rule ourselves, or leave it to llguidance."""
        if not schema.keys() <= _WRITTEN:
            return False
        if _kind(schema) == "object" and schema.get("properties"):
            return all(member(schema, name) is not False for name in schema.get("required", ()))
        inner = {"array": "items", "object": "additionalProperties"}.get(_kind(schema))
        options = self._options(schema.get(inner, True)) if inner else []
        return any(
            option.keys() & {"properties", "items", "additionalProperties"} for option in options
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
        min_items, max_items = schema.get("minItems", 0), schema.get("maxItems")
        more = f"{{{max(min_items - 1, 0)},{'' if max_items is None else max_items - 1}}}"
        items = item if max_items == 1 else f"{item} ({_COMMA} {item}){more}"
        items = items if min_items else f"({items})?"
        return f'"[" {_SPACE} {items if max_items != 0 else ""} "]"'


def _kind(schema: Schema) -> str:
    """A schema's type. One that only lists properties is taken to mean an object."""
    return schema.get("type", "object" if "properties" in schema else "")
