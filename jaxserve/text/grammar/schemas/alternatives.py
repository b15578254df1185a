"""A rewritten schema as a union of plain ones, each of which has one type or none."""

import math
from collections.abc import Mapping
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.grammar.schemas.keywords import types_of

Schema = Mapping[str, Any]

DEFS = "#/$defs/"
ALSO = "also"  # in an alternative: second values of its keywords, which must hold too
MAX_STEPS = 1024  # references can form loops, and unions of them multiply
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_KINDS |= {dict: "object", type(None): "null"}


class TooManyAlternatives(RequestError):
    def __init__(self) -> None:
        super().__init__(None, "$ref and anyOf are nested too deeply")


def alternatives(schema: Schema | bool, root: Schema) -> list[Schema]:
    found: list[Schema] = []
    pending = [_merged({}, schema)]
    for _ in range(MAX_STEPS):
        if not pending:
            return found
        if (first := pending.pop()) is None:
            continue
        rest, options = _split(first, root)
        if options is None:
            found.append(first)
        else:
            pending += [_merged(rest, option) for option in reversed(options)]
    raise TooManyAlternatives


def _split(schema: Schema, root: Schema) -> tuple[Schema, list[Any] | None]:
    """-> the schema without one of its keywords, and the options that replace it."""
    rest = dict(schema)
    if "$ref" in rest:
        return rest, [root["$defs"][rest.pop("$ref").removeprefix(DEFS)]]
    if "anyOf" in rest:
        return rest, rest.pop("anyOf")
    if "allOf" in rest:
        first, *others = rest.pop("allOf") or [True]
        return rest | ({"allOf": others} if others else {}), [first]
    kinds = rest.pop("type", None)
    if kinds is None and (values := listed(schema)):
        kinds = list(dict.fromkeys(_KINDS[type(value)] for value in values))
    return rest, [{"type": kind} for kind in kinds] if isinstance(kinds, list) else None


def _merged(one: Schema, other: Schema | bool) -> Schema | None:
    """What fits both, or None if plainly nothing does."""
    if isinstance(other, bool):
        return one if other else None
    both = {**one, **other}
    both.pop("$defs", None)
    for key in ("allOf", ALSO, "required"):
        if key in one and key in other:
            both[key] = [*one[key], *(each for each in other[key] if each not in one[key])]
    if "properties" in both and one:
        names = {**one.get("properties", {}), **other.get("properties", {})}
        both["properties"] = {n: _both(member(one, n), member(other, n)) for n in names}
    if "type" in one and "type" in other:
        kinds = [_common(a, b) for a in types_of(one["type"]) for b in types_of(other["type"])]
        kinds = list(dict.fromkeys(filter(None, kinds)))
        both["type"] = kinds[0] if len(kinds) == 1 else kinds
    for key in one.keys() & other.keys() - {"allOf", ALSO, "required", "properties", "type"}:
        if key in ("items", "additionalProperties"):
            both[key] = _both(one[key], other[key])
        elif one[key] != other[key]:
            place = "allOf" if key in ("$ref", "anyOf") else ALSO
            both[place] = [*both.get(place, []), {key: one[key]}]
    values = listed(both)
    return None if values is not None and not any(_has_type(both, v) for v in values) else both


def _both(one: Any, other: Any) -> Any:
    return other if one in (True, other) else one if other is True else {"allOf": [one, other]}


def _common(one: str, other: str) -> str | None:
    return one if one == other else "integer" if {one, other} == {"integer", "number"} else None


def member(schema: Schema, name: str) -> Any:
    """The schema of an object's property. Under `patternProperties` it may be too wide."""
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, others)


def listed(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def may_share_type(one: Schema, other: Schema) -> bool:
    return "type" not in one or "type" not in other or bool(_common(one["type"], other["type"]))


def _has_type(schema: Schema, value: Any) -> bool:
    kind, wanted = _KINDS[type(value)], schema.get("type")
    return not isinstance(wanted, str) or kind == wanted or (kind, wanted) == ("integer", "number")


def admits(schema: Schema, value: Any) -> bool:
    """By type, listed values and numeric bounds. What an array or object holds is not looked at."""
    if not _has_type(schema, value) or value not in (listed(schema) or [value]):
        return False
    if type(value) not in (int, float):
        return True
    return (
        schema.get("minimum", -math.inf) <= value <= schema.get("maximum", math.inf)
        and schema.get("exclusiveMinimum", -math.inf)
        < value
        < schema.get("exclusiveMaximum", math.inf)
        and not (schema.get("multipleOf") and value % schema["multipleOf"])
    )


def as_schema(alternative: Schema) -> dict[str, Any]:
    return {"allOf" if key == ALSO else key: value for key, value in alternative.items()}


def rooted(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with just the definitions that it needs."""
    own = {key: value for key, value in schema.items() if key != "$defs"}
    needed: dict[str, Any] = {}
    pending: list[Any] = [own]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, Mapping):
            pending += part.values()
            name = ref.removeprefix(DEFS) if isinstance(ref := part.get("$ref"), str) else None
            if name is not None and name in root["$defs"] and name not in needed:
                needed[name] = root["$defs"][name]
                pending.append(needed[name])
    return own | {"$defs": needed}
