"""Gemma 4: <|tool_call>call:add{a:1,note:<|"|>text<|"|>}<tool_call|>. Keys and strings are bare.

Its template sorts keys, whatever order a schema has them in, so any order is allowed.
"""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.chat.tools.bare_strings import string_limits
from jaxserve.text.chat.tools.call_format import (
    CallFormat,
    Message,
    Reader,
    Reading,
    Tool,
    any_of,
    read_until,
)
from jaxserve.text.grammar.lark_writer import ANY_TEXT, json_rule, literal
from jaxserve.text.grammar.schemas.json_grammar import Member, any_order
from jaxserve.text.grammar.schemas.unions import (
    ALSO,
    Schema,
    TooManyAlternatives,
    admits,
    alternatives,
    as_schema,
    listed,
    member,
    rooted,
)

QUOTE = '<|"|>'
_KEY_END = r"[^\s\x22:,<{}\[\]]"  # or a space or a quote would become part of the name
_BARE_KEY = rf"{_KEY_END}([^:,<{{}}\[\]]*{_KEY_END})?"
_TYPES = ("string", "number", "boolean", "null", "array", "object")
# What llguidance enforces in JSON, and these rules do not.
_UNENFORCED = {
    "array": {ALSO},
    "object": {ALSO, "patternProperties", "minProperties", "maxProperties"},
}


class GemmaFormat(CallFormat):
    tags = ("<|tool_call>",)
    close_tag = "<tool_call|>"
    before_name = "call:"
    after_name = "{"
    ending = ""
    words = (QUOTE,)
    stop_words = ("<|tool_response>",)

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{literal(self.before_name + name)} {arguments}"

    def read_name(self) -> Reading:
        yield from read_until(self.before_name)
        return (yield from read_until(self.after_name))

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        """Turn text beside the current turn's calls into reasoning, or it would end the turn."""
        turns = [*messages]
        for index, turn in reversed([*enumerate(messages)]):
            if turn["role"] == "user":
                break
            if turn.get("tool_calls") and turn["content"]:
                text = "\n\n".join(filter(None, [turn.get("reasoning_content"), turn["content"]]))
                turns[index] = {**turn, "content": "", "reasoning": text, "reasoning_content": text}
        return turns, tools

    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        return GemmaRules(rule, tool, self.spell).lines

    def reader(self, tool: Tool) -> Reader:
        return _read_arguments


def _read_arguments(emit: Callable[[str], None]) -> Reading:
    """Read a call's arguments after their opening brace, and emit them as JSON."""
    emit("{")
    open_brackets, is_key = ["{"], True
    while open_brackets:
        character = yield
        if character == QUOTE[0]:
            yield from read_until(QUOTE[1:])
            emit('"')
            yield from read_until(QUOTE, lambda text: emit(literal(text)[1:-1]))
            emit('"')
        elif character in ",:":
            emit(f"{character} ")
        elif character in "{}[]":
            emit(character)
            open_brackets[-1:] = [open_brackets[-1], character] if character in "{[" else []
        elif is_key:
            emit(f"{literal(character + (yield from read_until(':')))}: ")
        elif character == "N":  # the template writes Python's None
            yield from read_until("one")
            emit("null")
        else:
            emit(character)
        is_key = character in "{," and open_brackets[-1] == "{"


class GemmaRules:
    """Writes into `lines` the Lark rules for one tool's arguments, starting from `rule`."""

    def __init__(self, rule: str, tool: Tool, spell: Callable[[str], str]) -> None:
        self.lines: list[str] = []
        self._tool, self._spell = tool, spell
        self._names = (f"{rule}_{index}" for index in itertools.count())
        self._rules: dict[str, str | None] = {}  # by the text of their schema
        if not (value := self._value("*", {**tool.parameters, "type": "object"})):
            raise RequestError("tools", "no object fits the parameters")
        self.lines.append(f"{rule}: {value}")

    def _value(self, name: str, schema: Schema | bool) -> str | None:
        """The name of a rule for a value of property `name`, or None if no value fits."""
        if (text := json.dumps(schema)) not in self._rules:
            self._rules[text] = rule = next(self._names)
            bodies = [*filter(None, (self._body(name, each) for each in self._options(schema)))]
            if bodies:
                self.lines.append(f"{rule}: {' | '.join(bodies)}")
            self._rules[text] = rule if bodies else None
        return self._rules[text]

    def _options(self, schema: Schema | bool) -> list[Schema]:
        """The schema's alternatives. One without a type is repeated for every type."""
        try:
            options = alternatives(schema, self._tool.parameters)
        except TooManyAlternatives:
            if self._tool.is_strict:
                raise
            options = [{}]
        kinds = (([option["type"]] if "type" in option else _TYPES, option) for option in options)
        return [{**option, "type": kind} for types, option in kinds for kind in types]

    def _body(self, name: str, schema: Schema) -> str | None:
        kind, quote = schema["type"], self._spell(QUOTE)
        if kind == "string":
            limits = string_limits(name, schema, self._tool.is_strict)
            limits += [ANY_TEXT, f"~({ANY_TEXT} {any_of([QUOTE])} {ANY_TEXT})"]
            self.lines.append(f"{(text := next(self._names).upper())}: {' & '.join(limits)}")
            return f"{quote} {text} {quote}"
        if kind == "null":
            return '"null" | "None"' if admits(schema, None) else None
        if kind not in _UNENFORCED:
            body = json_rule(rooted(as_schema(schema), self._tool.parameters), None)
            self.lines.append(f"{(rule := next(self._names))}: {body}")
            return rule
        unenforced = schema.keys() & _UNENFORCED[kind]
        if (values := listed(schema)) and len(schema) > 2:
            unenforced.add("enum")
        if self._tool.is_strict and unenforced:
            keyword = min(unenforced).replace(ALSO, "allOf")
            reason = f"{keyword} cannot be enforced in this call format"
            raise RequestError("tools", f"at the property {name[:200]!r}: {reason}")
        if values:
            return " | ".join(self._spell(_as_gemma(v)) for v in values if admits(schema, v))
        return self._array(name, schema) if kind == "array" else self._object(schema)

    def _array(self, name: str, schema: Schema) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        prefix_rules = (self._value(name, each) for each in schema.get("prefixItems", [])[:most])
        first = [*itertools.takewhile(bool, prefix_rules)]
        is_open = len(first) == len(schema.get("prefixItems", [])) and most != len(first)
        item = self._value(name, schema.get("items", True)) if is_open else None
        if not item and len(first) < least:
            return None
        first += [item] if item else []
        bounds = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
        items = f'("," {item}){{{bounds}}}' if item and most != len(first) else ""
        for index, rule in reversed([*enumerate(first)]):
            items = f"""({'"," ' if index else ""}{rule} {items}){"" if index < least else "?"}"""
        return f'"[" {items} "]"'

    def _object(self, schema: Schema) -> str | None:
        required, members = schema.get("required", ()), []
        names = sorted({*schema.get("properties", ()), *required})
        for name in names:
            if QUOTE not in name and (value := self._value(name, member(schema, name))):
                members.append(Member(f"{self._spell(_key(name))} {value}", name in required))
            elif name in required:
                return None
        rule, other = next(self._names), None
        if value := self._value("*", schema.get("additionalProperties", True)):
            key = " & ".join([f"/{_BARE_KEY}/", *(f"~{literal(name)}" for name in names)])
            self.lines.append(f'{rule.upper()}_KEY: ({key}) ":"')
            other = f"{rule.upper()}_KEY {value}"
        self.lines += any_order(rule, members, other, '","')
        return f'"{{" {rule} "}}"'


def _key(name: str) -> str:
    return f"{name}:" if re.fullmatch(_BARE_KEY, name) else f"{QUOTE}{name}{QUOTE}:"


def _as_gemma(value: Any) -> str:
    """Write a JSON value in Gemma's notation."""
    if isinstance(value, dict):
        return f"{{{','.join(_key(name) + _as_gemma(value[name]) for name in sorted(value))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_gemma, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)
