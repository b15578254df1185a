"""The formats that put each argument between tags: Qwen3.5's, GLM's and MiniMax's.

A string is written bare and any other value as JSON, so only the schema can tell "1" from 1.
"""

import contextlib
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    any_of,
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
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them
_BRACKETS = {"array": "[", "object": "{"}
# What llguidance enforces on an object in JSON, and we cannot on a list of tags.
_UNENFORCED = {"enum", "const", "patternProperties", "minProperties", "maxProperties"}


class TaggedFormat(CallFormat):
    """An argument is `before_key`, its name, `after_key`, its value, `padding` and `end_tag`."""

    before_key: str
    after_key: str
    end_tag = "</parameter>\n"
    padding = ""  # which a model may leave out after a string
    no_arguments = ""

    def read_close(self) -> Reading:
        yield from ()

    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        return XmlRules(rule, tool, self).lines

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
        return functools.partial(self._read_arguments, types)

    def _read_arguments(
        self, types: Mapping[str | None, "_Types"], emit: Callable[[str], None]
    ) -> Reading:
        """Read a call's parameters and the tag after them, and emit them as a JSON object."""
        emit("{")
        separator = ""
        if self.after_name:  # or the name has ended with that bracket
            yield from read_until("<")
        while (yield) != "/":
            name = (yield from read_until(self.after_key)).removeprefix(self.before_key[2:])
            emit(f"{separator}{literal(name)}: ")
            if (value_types := types.get(name) or types.get(None, _Types())).others:
                text = yield from read_until(self.end_tag)
                emit(_as_json(text.removesuffix(self.padding), value_types))
            else:
                yield from self._read_string(emit)
            separator = ", "
            yield from read_until("<")
        yield from read_until(">")
        emit("}")

    def _read_string(self, emit: Callable[[str], None]) -> Reading:
        held = ""  # what may be the padding

        def release(character: str) -> None:
            nonlocal held
            text, held = (held, character) if character == self.padding else (held + character, "")
            emit(literal(text)[1:-1])

        emit('"')
        yield from read_until(self.end_tag, release)
        emit('"')


class GlmFormat(TaggedFormat):
    """GLM-4.7: <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>."""

    before_name = after_name = ending = ""
    before_key, after_key, end_tag = "<arg_key>", "</arg_key><arg_value>", "</arg_value>"
    words = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

    def read_name(self) -> Reading:
        yield from read_until(OPEN_TAG[1:])
        return (yield from read_until(self.after_name or "<"))


class GlmLinesFormat(GlmFormat):
    """GLM-4.5 and 4.6 put each part on a line, and a newline before their reasoning."""

    after_name, after_key, end_tag = "\n", "</arg_key>\n<arg_value>", "</arg_value>\n"
    before_thinking = "\n"


class MiniMaxFormat(TaggedFormat):
    """One block holds all calls: <invoke name="add">, <parameter name="a">1</parameter>, ..."""

    tags, close_tag = ("<minimax:tool_call>",), "</minimax:tool_call>"
    before_name, after_name, ending = '\n<invoke name="', '">\n', "</invoke>"
    before_key, after_key = '<parameter name="', '">'

    def calls_rule(self, is_parallel: bool) -> str:
        return f'call{"+" * is_parallel} "\\n" {self.spell(self.close_tag)}'

    def read_name(self) -> Reading:
        name = (yield from read_until(">")).partition('"')[2]
        return name.removesuffix('"') or None


class XmlFormat(TaggedFormat):
    """Qwen3.5: <function=add>, then <parameter=a>, a value and </parameter>, on their own lines.

    Qwen3-Coder often leaves out the tag before a call, and then maybe the one after it.
    """

    before_name = ""  # the rules write it, since it may be what starts the calls
    after_name = after_key = ">\n"
    before_key, padding, ending = "<parameter=", "\n", "</function>"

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

    def __init__(self, rule: str, tool: Tool, form: TaggedFormat) -> None:
        self._tool, self._form = tool, form
        self._value_end = form.spell(form.padding + form.end_tag)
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
                opening = self._form.spell(self._form.before_key + name + self._form.after_key)
                members.append(Member(f"{opening} {value}", name in required))
            elif name in required:
                raise RequestError("tools", f"no value fits the required parameter {name}")
        rule, other = next(self._names), None
        if value := self._value("*", others):
            other = f"{self._other_key(f'{rule.upper()}_OTHER', properties)} {value}"
        if self._tool.is_ordered:
            parts = [lark if is_required else f"({lark})?" for lark, is_required in members]
            parts += [f"({other})*"] if other else []
            self.lines.append(f"{rule}: {' '.join(parts) or literal('')}")
        else:
            self.lines += any_order(rule, members, other, "")
        return rule

    def _other_key(self, terminal: str, listed_names: Iterable[str]) -> str:
        """The Lark for a name that is not listed, with its tags."""
        form = self._form
        name = " & ".join(['/[^<>"\\n]+/', *(f"~{literal(name)}" for name in listed_names)])
        before, after = form.spell(form.before_key), form.spell(form.after_key)
        if form.before_key in form.token_ids:  # a terminal cannot hold a token
            self.lines.append(f"{terminal}: {name}")
            return f"{before} {terminal} {after}"
        self.lines.append(f"{terminal}: {before} ({name}) {after}")
        return terminal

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
                self.lines += self._string_rules(rule, option, limits, taken)
                bodies.append(rule)
            else:
                words = [literal(k) for k, value in PYTHON_WORDS.items() if admits(option, value)]
                spellings = " | ".join([self._json.value(as_schema(option)), *words])
                bodies.append(f"({spellings}) {self._value_end}")
        return f"({' | '.join(bodies)})" if bodies else None

    def _string_rules(self, rule: str, schema: Schema, limits: list[str], taken: str) -> list[str]:
        """The Lark for a bare string and its end tag. It may not start with any of `taken`."""
        tag = self._form.end_tag.strip()
        if taken and not listed(schema):
            limits.append("~" + regex_rule(rf"\s*[{re.escape(taken)}](?s:.*)"))
        text = " & ".join([ANY_TEXT, *limits, f"~({ANY_TEXT} {any_of([tag])} {ANY_TEXT})"])
        if tag in self._form.token_ids:
            return [f"{rule.upper()}: {text}", f"{rule}: {rule.upper()} {self._value_end}"]
        if not limits:  # a model may leave out the padding
            return [f"{rule}[lazy]: {ANY_TEXT} {literal(self._form.end_tag)}"]
        return [f"{rule}[lazy]: ({text}) {self._value_end}"]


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
