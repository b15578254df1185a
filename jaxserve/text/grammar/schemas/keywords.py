"""Normalise a schema's keywords to JSON Schema 2020-12, and find those that llguidance lacks."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import llguidance

from jaxserve.request import MAX_REPLY_VALUES
from jaxserve.text.grammar.lark_writer import json_rule

LOWER, UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
UNIONS = ("allOf", "anyOf", "oneOf")
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
LARGEST = 2**63 - 1024  # the last double within llguidance's 64-bit bounds

_TYPE_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPE_NAMES |= {"list": "array", "tuple": "array", "dict": "object"}
_KEYWORD_ALIASES = {"$dynamicRef": "$ref", "$recursiveRef": "$ref", "x-nullable": "nullable"}
_PROBED_FIRST = ("type", "const", "enum", "properties", "additionalProperties", "required")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _is(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: all(kind in TYPES for kind in types_of(value)),
    "required": lambda value: isinstance(value, list) and all(map(_is(str), value)),
    "multipleOf": lambda value: _is_number(value) and 0 < value < math.inf,
    **dict.fromkeys((*LOWER, *UPPER), _is_number),
    **dict.fromkeys(COUNTS, lambda value: type(value) is int and value >= 0),
    **dict.fromkeys(("$ref", "pattern", "format"), _is(str)),
    **dict.fromkeys(("enum", "prefixItems", *UNIONS), _is(list)),
    **dict.fromkeys(("properties", "patternProperties"), _is(dict)),
}


def types_of(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def malformed(schema: Mapping[str, Any]) -> list[str]:
    """The keywords whose values are invalid."""
    return [
        key for key, value in schema.items() if key in _VALIDATORS and not _VALIDATORS[key](value)
    ]


def modernised(original: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite one schema's keywords from older drafts and dialects into those of 2020-12."""
    schema = {
        _KEYWORD_ALIASES.get(key, key): value
        for key, value in original.items()
        if value is not None or key == "const"
    }
    if "type" in schema:
        names = [
            each.lower() if isinstance(each, str) else each for each in types_of(original["type"])
        ]
        names = [_TYPE_NAMES.get(str(name), name) for name in names]
        schema["type"] = names[0] if len(names) == 1 else names
    for key in COUNTS:
        if type(schema.get(key)) is float and schema[key].is_integer():
            schema[key] = int(schema[key])
    for inclusive, exclusive in (LOWER, UPPER):  # draft 4 and OpenAPI 3.0 have a flag
        is_flag = isinstance(schema.get(exclusive), bool)
        if is_flag and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = (
            schema["items"],
            schema.get("additionalItems", True),
        )
    if not schema.keys() & {"$ref", *UNIONS, "if", "dependentSchemas", "contains"}:
        for key, plain in (("Properties", "additionalProperties"), ("Items", "items")):
            if f"unevaluated{key}" in schema:  # no other schema evaluates any
                schema.setdefault(plain, schema.pop(f"unevaluated{key}"))
    if schema.get("properties") == []:  # PHP's and Lua's empty object
        del schema["properties"]
    if isinstance(schema.get("required"), bool):  # draft 3, which the parent reads
        del schema["required"]
    return schema


def bounds(schema: Mapping[str, Any], is_strict: bool) -> Iterator[tuple[str, Any]]:
    """Yield the count and number bounds that constrain, clamped to what llguidance can enforce.

    A bounded number has no exponent, so the limits of a double are left out unless `is_strict`.
    """
    for key in COUNTS:
        if key in schema and (key.startswith("min") or schema[key] < 64 * MAX_REPLY_VALUES):
            yield key, schema[key]
    for keys, sign in ((LOWER, -1), (UPPER, 1)):
        for key in schema.keys() & keys:
            if is_strict or sign * schema[key] < 1e308:
                yield key, sign * min(sign * schema[key], LARGEST)


def unenforceable(schema: Mapping[str, Any]) -> Iterator[str]:
    """The keywords that llguidance lacks, where they rule something out."""
    if schema.get("uniqueItems") and schema.get("maxItems", 2) > 1:
        yield "uniqueItems"
    if "if" in schema and schema.keys() & {"then", "else"}:
        yield "if"
    if "contains" in schema:
        yield "contains"
    for key in ("dependentRequired", "dependentSchemas", "dependencies"):
        if schema.get(key):
            yield key
    for key in ("unevaluatedProperties", "unevaluatedItems"):
        if schema.get(key, True) not in (True, {}):
            yield key


def refused(schema: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """Ask llguidance which of one schema's own keywords it cannot enforce.

    Yields each keyword that fails beside those before it, and whether it leaves no value at all.
    """
    shallow = {
        key: _shallow(key, schema[key]) for key in [*_PROBED_FIRST, *schema] if key in schema
    }
    shallow = {
        key: value for key, value in shallow.items() if key not in ("$ref", "anyOf", "allOf")
    }
    if not rule_error(json_rule(shallow)):
        return
    kept: dict[str, Any] = {}
    for key, value in shallow.items():
        if error := rule_error(json_rule(kept | {key: value})):
            yield key, "Unsatisfiable" in error
        else:
            kept[key] = value


def _shallow(key: str, value: Any) -> Any:
    """A keyword's value with `true` for its subschemas, which are probed by themselves."""
    if key in ("properties", "patternProperties"):
        return {name: each is not False for name, each in value.items()}
    if key == "prefixItems":
        return [each is not False for each in value]
    return value is not False if key in ("items", "additionalProperties") else value


@functools.lru_cache(1024)
def rule_error(rule: str) -> str:
    """llguidance's error for the body of a rule, or "" if it takes it."""
    return llguidance.LLMatcher.validate_grammar(f"start: {rule}")
