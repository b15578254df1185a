"""Qwen3.5: <function=add>, then <parameter=a>, a value and </parameter> for each, on own lines.

A string is written bare and any other value as JSON, so only the schema can tell "1" from 1.
"""

import contextlib
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxserve.errors import RequestError
from jaxserve.text.cancellation import check_wanted
from jaxserve.text.chat.tools.bare_strings import string_limits
from jaxserve.text.chat.tools.call_format import (
    OPEN_TAG,
    CallFormat,
    Reader,
    Reading,
    Tool,
    ToolUse,
    read_until,
)
from jaxserve.text.grammar.lark_writer import ANY_TEXT, literal, regex_rule
from jaxserve.text.grammar.schemas.json_grammar import JsonRules, Member, any_order
from jaxserve.text.grammar.schemas.rewriting import Policy, rewritten
from jaxserve.text.grammar.schemas.unions import (
    Schema,
    TooManyAlternatives,
    admits,
    alternatives,
    as_schema,
    listed,
)

_FUNCTION = "<function="
END_TAG = "</parameter>\n"
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them
_VALUE_END = literal("\n" + END_TAG)
_BRACKETS = {"array": "[", "object": "{"}
# What llguidance enforces on an object in JSON, and we cannot on a list of tags.
_UNENFORCED = {"enum", "const", "patternProperties", "minProperties", "maxProperties"}


class XmlFormat(CallFormat):
    """Qwen3.5's and Qwen3-Coder's format.

    Qwen3-Coder often leaves out the tag before a call, and then maybe the one after it.
    """

    before_name = ""  # the rules write it, since it may be what starts the calls
    after_name = ">\n"
    ending = "</function>"
    no_arguments = ""

    def starts(self, tools: Sequence[Tool]) -> Sequence[str]:
        return [*self.tags, _FUNCTION]

    def answer_rules(self, use: ToolUse, has_content: bool) -> list[str]:
        start, *lines = super().answer_rules(use, has_content)
        if use.choice != "auto":
            return [start, *lines]
        lines.append(f"untagged: {self._untagged} {self._more_calls(use.is_parallel)}")
        if has_content:
            return [f"{start} | SPACE? {literal(_FUNCTION)} untagged", *lines]
        lines.append(f"up_to_name[lazy]: {ANY_TEXT} {literal(_FUNCTION)}")
        return [f"{start} | up_to_name untagged", *lines]

    def calls_rule(self, is_parallel: bool) -> str:
        return f"{self._tagged} {self._more_calls(is_parallel)}"

    @property
    def _tagged(self) -> str:
        return f'{literal(chr(10) + _FUNCTION)} call "\\n" {self.spell(self.close_tag)}'

    @property
    def _untagged(self) -> str:
        return f'call ("\\n" ({self.spell(self.close_tag)})?)?'

    def _more_calls(self, is_parallel: bool) -> str:
        one = f"{self.spell(OPEN_TAG)} {self._tagged} | {literal(_FUNCTION)} {self._untagged}"
        return f"(SPACE? ({one}))* SPACE?" if is_parallel else ""

    def read_name(self) -> Reading:
        if (yield) == "/":  # the last call's closing tag
            yield from read_until(">")
            return None
        yield from read_until(_FUNCTION[2:])
        return (yield from read_until(self.after_name))

    def read_close(self) -> Reading:
        yield from ()

    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        return XmlRules(rule, tool).lines

    def reader(self, tool: Tool) -> Reader:
        tool = tool._replace(parameters=rewritten(tool.parameters, Policy(forgives=True)))
        schemas: dict[str | None, list[Any]] = defaultdict(list)  # None stands for other names
        with contextlib.suppress(TooManyAlternatives):
            for parameters in parameter_sets(tool):
                for name, schema in [
                    *parameters.get("properties", {}).items(),
                    (None, unlisted(parameters)),
                ]:
                    schemas[name].append(schema)
        types = {name: _Types.of(options, tool.parameters) for name, options in schemas.items()}
        return functools.partial(_read_arguments, types)


def parameter_sets(tool: Tool) -> list[Schema]:
    """The alternatives of a tool's rewritten parameters."""
    return alternatives({**tool.parameters, "type": "object"}, tool.parameters)


def unlisted(parameters: Schema) -> Schema | bool:
    """The schema of unlisted parameters. By default they are allowed only if none is listed."""
    others = parameters.get("additionalProperties", not parameters.get("properties"))
    patterned = parameters.get("patternProperties")
    return {"anyOf": [*patterned.values(), others]} if patterned else others


class XmlRules:
    """Writes into `lines` the Lark rules for one tool's arguments, starting from `rule`."""

    def __init__(self, rule: str, tool: Tool) -> None:
        self._tool = tool
        self._json = JsonRules(rule, tool.parameters, is_ordered=tool.is_ordered)
        self.lines = self._json.lines
        self._names = (f"{rule}_{index}" for index in itertools.count())
        options = [self._parameters(each) for each in parameter_sets(tool)]
        if not options:
            raise RequestError("tools", "no object fits the parameters")
        self.lines.append(f"{rule}: {' | '.join(options)}")

    def _parameters(self, schema: Schema) -> str:
        if self._tool.is_strict and (unenforced := schema.keys() & _UNENFORCED):
            reason = f"{min(unenforced)} over all parameters cannot be enforced in this call format"
            raise RequestError("tools", reason)
        required, others, members = schema.get("required", []), unlisted(schema), []
        properties = {**schema.get("properties", {})}
        properties |= {name: others or True for name in required if name not in properties}
        for name, property_schema in properties.items():
            if value := self._value(name, property_schema):
                opening = literal(f"<parameter={name}>\n")
                members.append(Member(f"{opening} {value}", name in required))
            elif name in required:
                raise RequestError("tools", f"no value fits the required parameter {name}")
        rule, other = next(self._names), None
        if value := self._value("*", others):
            name = " & ".join(["/[^<>\\n]+/", *(f"~{literal(name)}" for name in properties)])
            self.lines.append(f'{rule.upper()}_OTHER: "<parameter=" ({name}) ">\\n"')
            other = f"{rule.upper()}_OTHER {value}"
        if self._tool.is_ordered:
            parts = [lark if is_required else f"({lark})?" for lark, is_required in members]
            parts += [f"({other})*"] if other else []
            self.lines.append(f"{rule}: {' '.join(parts) or literal('')}")
        else:
            self.lines += any_order(rule, members, other, "")
        return rule

    def _value(self, name: str, schema: Schema | bool) -> str | None:
        """The Lark for a value and the tag that ends it, or None if no value fits."""
        try:
            options = alternatives(schema, self._tool.parameters)
        except TooManyAlternatives:
            if self._tool.is_strict:
                raise
            options = [{}]
        # What starts like an array or object is held to their schema, and cannot pass as a string.
        taken = "".join(_BRACKETS.get(option.get("type", ""), "") for option in options)
        bodies = []
        for option in options:
            if option.get("type", "string") == "string":
                rule, limits = next(self._names), string_limits(name, option, self._tool.is_strict)
                self.lines.append(f"{rule}[lazy]: {_string_rule(option, limits, taken)}")
                bodies.append(rule)
            else:
                words = [literal(k) for k, value in PYTHON_WORDS.items() if admits(option, value)]
                spellings = " | ".join([self._json.value(as_schema(option)), *words])
                bodies.append(f"({spellings}) {_VALUE_END}")
        return f"({' | '.join(bodies)})" if bodies else None


def _string_rule(schema: Schema, limits: list[str], taken_starts: str) -> str:
    """The Lark for a bare string and its end tag. It may not start with any of `taken_starts`."""
    if taken_starts and not listed(schema):
        limits.append("~" + regex_rule(rf"\s*[{re.escape(taken_starts)}](?s:.*)"))
    if not limits:  # a model may leave out the newline
        return f"{ANY_TEXT} {literal(END_TAG)}"
    no_early_end = f"~({ANY_TEXT} {literal(END_TAG.strip())} {ANY_TEXT})"
    return f"({' & '.join([ANY_TEXT, *limits, no_early_end])}) {_VALUE_END}"


class _Types(NamedTuple):
    """A parameter's possible types, which decide whether its bare text is a string or JSON."""

    others: Sequence[Schema] = ({},)  # its alternatives that are not strings
    may_be_string: bool = False
    strings: Sequence[Sequence[Any]] = ()  # the values of each enum or const

    @classmethod
    def of(cls, schemas: list[Any], root: Schema) -> "_Types":
        check_wanted()
        try:
            options = alternatives({"anyOf": schemas}, root) or [{}]
        except TooManyAlternatives:
            return cls()
        options = [each for at, each in enumerate(options) if each not in options[:at]]
        others = [each for each in options if each.get("type") != "string"]
        return cls(others, len(others) < len(options), [*filter(None, map(listed, options))])


def _read_arguments(types: Mapping[str | None, _Types], emit: Callable[[str], None]) -> Reading:
    """Read a call's parameters and its closing tag, and emit them as a JSON object."""
    emit("{")
    separator = ""
    while (yield) + (yield) != "</":
        name = (yield from read_until(">\n")).partition("=")[2]
        emit(f"{separator}{literal(name)}: ")
        if (value_types := types.get(name) or types.get(None, _Types())).others:
            emit(_as_json((yield from read_until(END_TAG)).removesuffix("\n"), value_types))
        else:
            yield from _read_string(emit)
        separator = ", "
    yield from read_until(">")
    emit("}")


def _read_string(emit: Callable[[str], None]) -> Reading:
    held = ""  # a newline that may be the one before the tag

    def release(character: str) -> None:
        nonlocal held
        text, held = (held, character) if character == "\n" else (held + character, "")
        emit(literal(text)[1:-1])

    emit('"')
    yield from read_until(END_TAG, release)
    emit('"')


def _as_json(text: str, types: _Types) -> str:
    """Convert a bare value to JSON: as it is if it parses and suits `types`, else as a string."""
    source = text.strip()
    source = json.dumps(PYTHON_WORDS[source]) if source in PYTHON_WORDS else source
    try:
        value = json.loads(source, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return literal(text)
    if isinstance(value, str) or any(text in values for values in types.strings):
        return literal(text)
    fits = not types.may_be_string or any(admits(each, value) for each in types.others)
    return source if fits else literal(text)
