"""The grammar of a call's arguments in Qwen3.5's format, where strings are bare."""

import itertools
import re

from jaxserve.errors import RequestError
from jaxserve.text.chat.tools.bare_strings import string_limits
from jaxserve.text.chat.tools.call_format import Tool
from jaxserve.text.grammar.lark_writer import ANY_TEXT, literal, regex_rule
from jaxserve.text.grammar.schemas.alternatives import (
    Schema,
    TooManyAlternatives,
    admits,
    alternatives,
    as_schema,
    listed,
)
from jaxserve.text.grammar.schemas.any_order import JsonRules, Member, any_order

END_TAG = "</parameter>\n"
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them
_VALUE_END = literal("\n" + END_TAG)
_BRACKETS = {"array": "[", "object": "{"}
# What llguidance enforces on an object in JSON, and we cannot on a list of tags.
_BEYOND_TAGS = {"enum", "const", "patternProperties", "minProperties", "maxProperties"}


def parameter_sets(tool: Tool) -> list[Schema]:
    """The alternatives of a tool's rewritten parameters."""
    return alternatives({**tool.parameters, "type": "object"}, tool.parameters)


def unlisted(parameters: Schema) -> Schema | bool:
    """The schema of a parameter that is not listed. Where some are, it has to be allowed."""
    others = parameters.get("additionalProperties", not parameters.get("properties"))
    patterned = parameters.get("patternProperties")
    return {"anyOf": [*patterned.values(), others]} if patterned else others


class XmlRules:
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
        if self._tool.is_strict and (beyond := schema.keys() & _BEYOND_TAGS):
            reason = f"{min(beyond)} over all parameters cannot be enforced in this call format"
            raise RequestError("tools", reason)
        required, others, members = schema.get("required", []), unlisted(schema), []
        properties = {**schema.get("properties", {})}
        properties |= {name: others or True for name in required if name not in properties}
        for name, own in properties.items():
            if value := self._value(name, own):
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
        """A value and the tag that ends it. None if no value fits."""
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
                self.lines.append(f"{rule}[lazy]: {_string(option, limits, taken)}")
                bodies.append(rule)
            else:
                words = [literal(k) for k, value in PYTHON_WORDS.items() if admits(option, value)]
                spellings = " | ".join([self._json.value(as_schema(option)), *words])
                bodies.append(f"({spellings}) {_VALUE_END}")
        return f"({' | '.join(bodies)})" if bodies else None


def _string(schema: Schema, limits: list[str], taken_starts: str) -> str:
    if taken_starts and not listed(schema):
        limits.append("~" + regex_rule(rf"\s*[{re.escape(taken_starts)}](?s:.*)"))
    if not limits:  # a model may leave out the newline
        return f"{ANY_TEXT} {literal(END_TAG)}"
    no_early_end = f"~({ANY_TEXT} {literal(END_TAG.strip())} {ANY_TEXT})"
    return f"({' & '.join([ANY_TEXT, *limits, no_early_end])}) {_VALUE_END}"
