"""Qwen3.5: <function=add>, then <parameter=a>, a value and </parameter> for each, on own lines.

A string is written bare and any other value as JSON, so only the schema can tell "1" from 1.
"""

import json
import re
from collections.abc import Callable

from jaxserve.errors import RequestError
from jaxserve.text.grammar import ANY_TEXT, json_rule, literal, regex_rule
from jaxserve.text.tools.alternatives import Schema, admits, alternatives, listed, rooted
from jaxserve.text.tools.call_format import CallFormat, Reading, Tool, read_until

_END_TAG = "</parameter>\n"
_VALUE_END = literal("\n" + _END_TAG)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes them
_BRACKETS = {"array": "[", "object": "{"}
# What llguidance enforces in JSON, or refuses there, and we cannot in bare text.
_BEYOND_STRINGS = {"format", "not", "if", "allOf"}
_BEYOND_PARAMETERS = _BEYOND_STRINGS | {"enum", "const", "patternProperties", "propertyNames"}
_BEYOND_PARAMETERS |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}


class XmlFormat(CallFormat):
    before_name = "\n<function="
    after_name = ">\n"
    ending = "</function>\n"
    no_arguments = ""

    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        root = _parameters(tool)
        _refuse(tool, root.keys() & _BEYOND_PARAMETERS)
        required, properties = root.get("required", []), root.get("properties", {})
        others = root.get("additionalProperties", not properties)
        properties = {
            **properties,
            **{name: others or {} for name in required if name not in properties},
        }
        lines, parameters = [], []
        for index, (name, schema) in enumerate(properties.items()):
            if value := _value_rules(f"{rule}_{index}", schema, tool):
                opening = literal(f"<parameter={name}>\n")
                parameters.append(f"({opening} {rule}_{index}){'' if name in required else '?'}")
                lines += value
            elif name in required:
                raise RequestError("tools", f"no value fits the required parameter {name}")
        if value := _value_rules(f"{rule}_other", others, tool):
            unlisted = " & ".join(["/[^<>\\n]+/", *(f"~{literal(name)}" for name in properties)])
            lines += [f'{rule.upper()}_OTHER: "<parameter=" ({unlisted}) ">\\n"', *value]
            parameters.append(f"({rule.upper()}_OTHER {rule}_other)*")
        return [f"{rule}: {' '.join(parameters) or literal('')}", *lines]

    def read_arguments(self, tool: Tool, emit: Callable[[str], None]) -> Reading:
        emit("{")
        separator = ""
        while (tag := (yield from read_until(">\n"))).startswith("<parameter="):
            name = tag.removeprefix("<parameter=")
            emit(f"{separator}{literal(name)}: ")
            options = _options(tool, name)
            if all(option.get("type") == "string" for option in options):
                yield from _read_string(emit)
            else:
                emit(_as_json((yield from read_until(_END_TAG)).removesuffix("\n"), options))
            separator = ", "
        emit("}")


def _parameters(tool: Tool) -> Schema:
    options = alternatives(tool.parameters, tool.parameters)
    if len(options) != 1:
        raise RequestError("tools", "anyOf over all parameters cannot be enforced in this format")
    return options[0]


def _refuse(tool: Tool, keywords: set[str]) -> None:
    if keywords and tool.is_strict:
        raise RequestError(
            "tools", f"{min(keywords)} cannot be enforced in this model's call format"
        )


def _value_rules(rule: str, schema: Schema | bool, tool: Tool) -> list[str]:
    """A value and the tag that ends it. Empty if no value fits."""
    options = alternatives(schema, tool.parameters)
    # What starts like an array or object is held to their schema, and cannot pass as a string.
    taken = "".join(_BRACKETS.get(option.get("type", ""), "") for option in options)
    names, lines = [f"{rule}_{index}" for index in range(len(options))], []
    for name, option in zip(names, options, strict=True):
        if option.get("type", "string") == "string":
            _refuse(tool, option.keys() & _BEYOND_STRINGS)
            lines.append(f"{name}[lazy]: {_string_rule(option, taken)}")
        else:
            as_json = json_rule(rooted(option, tool.parameters))
            lines += [f"{name}: {name}_json {_VALUE_END}", f"{name}_json: {as_json}"]
    return [f"{rule}: {' | '.join(names)}", *lines] if options else []


def _string_rule(schema: Schema, taken_starts: str) -> str:
    limits = []
    if schema.keys() & {"minLength", "maxLength"}:
        limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if values := listed(schema):
        limits.append(f"({' | '.join(literal(v) for v in values if isinstance(v, str))})")
    elif taken_starts:
        limits.append("~" + regex_rule(rf"\s*[{re.escape(taken_starts)}](?s:.*)"))
    if "pattern" in schema:
        limits.append(regex_rule(_whole_match(schema["pattern"])))
    if not limits:  # a model may leave out the newline
        return f"{ANY_TEXT} {literal(_END_TAG)}"
    no_early_end = f"~({ANY_TEXT} {literal(_END_TAG.strip())} {ANY_TEXT})"
    return f"({' & '.join([ANY_TEXT, *limits, no_early_end])}) {_VALUE_END}"


def _whole_match(pattern: str) -> str:
    """Each alternative of a schema's pattern may match anywhere, unless it is anchored."""
    options: list[list[str]] = [[]]
    depth = 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^]])*]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    for pieces in options:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else ["(?s:.*)", *pieces]
        pieces[:] = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, "(?s:.*)"]
    return "|".join(map("".join, options))


def _options(tool: Tool, name: str) -> list[Schema]:
    try:
        root = _parameters(tool)
        schema = root.get("properties", {}).get(name, root.get("additionalProperties", {}))
        return alternatives(schema, tool.parameters) or [{}]
    except RequestError:  # a schema that was not enforced may be unsound
        return [{}]


def _read_string(emit: Callable[[str], None]) -> Reading:
    held = ""  # a newline that may be the one before the tag

    def release(character: str) -> None:
        nonlocal held
        text, held = (held, character) if character == "\n" else (held + character, "")
        emit(literal(text)[1:-1])

    emit('"')
    yield from read_until(_END_TAG, release)
    emit('"')


def _as_json(text: str, options: list[Schema]) -> str:
    """The text as a JSON value, unless it is none or reads better as a string."""
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(source, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return literal(text)
    strings = [option for option in options if option.get("type") == "string"]
    is_listed = any(text in (listed(option) or ()) for option in strings)
    if isinstance(value, str) or is_listed:
        return literal(text)
    return source if not strings or any(admits(o, value) for o in options) else literal(text)
