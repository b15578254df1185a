"""Qwen3.5: <function=add>, then <parameter=a>, a value and </parameter> for each, on own lines.

A string is written bare and any other value as JSON, so only the schema can tell "1" from 1.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.grammar import json_rule, literal, regex_rule
from jaxserve.text.tools.call_format import CallFormat, Reading, Tool, read_until

Schema = Mapping[str, Any]

_VALUE_END = "\n</parameter>\n"
_ANY_TEXT = "/(?s:.*)/"
_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_KINDS |= {dict: "object", type(None): "null"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes them
_MAX_NESTING = 16


class XmlFormat(CallFormat):
    before_name = "\n<function="
    after_name = ">\n"
    ending = "</function>\n"
    no_arguments = ""

    def argument_rules(self, rule: str, schema: Schema | None) -> list[str]:
        if schema is None:
            return [
                f'{rule}: ("<parameter=" /[^<>\\n]+/ ">\\n" {rule}_value)*',
                f"{rule}_value[lazy]: {_ANY_TEXT} {literal(_VALUE_END)}",
            ]
        _refuse_others(schema, {"type", "properties", "required", "additionalProperties"})
        required = schema.get("required", [])
        properties = {**schema.get("properties", {})}
        properties |= {name: {} for name in required if name not in properties}
        lines, parameters = [], []
        for index, (name, value) in enumerate(properties.items()):
            options = []
            for branch in _branches(value, schema):
                options.append(option := f"{rule}_{index}_{len(options)}")
                lines += _value_rules(option, branch, schema)
            opening = literal(f"<parameter={name}>\n")
            parameters.append(
                f"({opening} ({' | '.join(options)})){'' if name in required else '?'}"
            )
        return [f"{rule}: {' '.join(parameters) or literal('')}", *lines]

    def read_arguments(self, tool: Tool, emit: Callable[[str], None]) -> Reading:
        emit("{")
        separator = ""
        while (tag := (yield from read_until(">\n"))).startswith("<parameter="):
            name = tag.removeprefix("<parameter=")
            emit(f"{separator}{literal(name)}: ")
            kinds = _kinds(tool.parameters, name)
            if kinds == {"string"}:
                emit('"')
                yield from read_until(_VALUE_END, lambda text: emit(literal(text)[1:-1]))
                emit('"')
            else:
                emit(_as_json((yield from read_until(_VALUE_END)), kinds))
            separator = ", "
        emit("}")


def _branches(schema: Any, root: Schema, nesting: int = 0) -> Iterator[Schema]:
    """A schema as alternatives that each have one type, or none."""
    if not isinstance(schema, dict) or nesting > _MAX_NESTING:
        yield {}
        return
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
    alternatives: list[Any]
    if "$ref" in schema:
        alternatives = [root]
        for step in str(schema["$ref"]).split("/")[1:]:
            alternatives = [found[step] for found in alternatives if step in found]
        if not alternatives:
            raise RequestError("tools", f"$ref {schema['$ref']} is not in the schema")
    elif "anyOf" in schema or "oneOf" in schema:
        alternatives = schema.get("anyOf") or schema["oneOf"]
    elif isinstance(schema.get("type"), list):
        alternatives = [{"type": kind} for kind in schema["type"]]
    elif "type" not in schema and (values := _listed(schema)):
        alternatives = [{"type": kind} for kind in dict.fromkeys(_KINDS[type(v)] for v in values)]
    else:
        yield schema
        return
    for alternative in alternatives:
        yield from _branches({**rest, **alternative}, root, nesting + 1)


def _listed(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _value_rules(rule: str, schema: Schema, root: Schema) -> list[str]:
    end = literal(_VALUE_END)
    if schema.get("type", "string") != "string":
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        if (values := _listed(schema)) and not any(_fits(v, {schema["type"]}) for v in values):
            return [f"{rule}: /[^\\s\\S]/"]  # a type that the enum leaves out
        return [
            f"{rule}: {rule}_json {end}",
            f"{rule}_json: {json_rule({**schema, **definitions})}",
        ]
    _refuse_others(schema, {"type", "enum", "const", "pattern", "minLength", "maxLength"})
    limits = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    if values := _listed(schema):
        limits.append(f"({' | '.join(literal(v) for v in values if isinstance(v, str))})")
    if pattern := schema.get("pattern"):  # a schema's pattern may match anywhere, unless anchored
        before, after = (
            "" if pin else "(?s:.*)" for pin in (pattern[0] == "^", pattern[-1] == "$")
        )
        limits.append(
            regex_rule(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}")
        )
    if len(limits) > 1 or schema.get("minLength"):  # or the end could come before they are met
        limits.append(f"~({_ANY_TEXT} {literal(_VALUE_END[:-1])} {_ANY_TEXT})")
    return [f"{rule}[lazy]: ({' & '.join(limits)}) {end}"]


def _refuse_others(schema: Schema, known: set[str]) -> None:
    if others := schema.keys() - known - _NOTES:
        raise RequestError("tools", f"{min(others)} cannot be enforced in this model's call format")


def _kinds(root: Schema, name: str) -> set[str]:
    """The types that a parameter may have. Empty if its schema does not say."""
    try:
        branches = list(_branches(root["properties"][name], root))
    except (RequestError, LookupError, TypeError):  # a schema that was not enforced may be unsound
        return set()
    return (
        {str(branch["type"]) for branch in branches}
        if all("type" in b for b in branches)
        else set()
    )


def _fits(value: Any, kinds: set[str]) -> bool:
    kind = _KINDS[type(value)]
    return not kinds or kind in kinds or (kind == "integer" and "number" in kinds)


def _as_json(text: str, kinds: set[str]) -> str:
    """The text as JSON if it is a value that the parameter can take, and else as a string."""
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(source, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return literal(text)
    is_value = not isinstance(value, str) and ("string" not in kinds or _fits(value, kinds))
    return source if is_value else literal(text)
