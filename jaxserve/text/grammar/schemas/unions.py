"""Flatten a schema into a union of plain ones, and check that `oneOf` can be enforced."""

import itertools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.grammar.schemas.keywords import types_of

Schema = Mapping[str, Any]

DEFS = "#/$defs/"
ALSO = "also"  # in an alternative: second values of its keywords, which must hold too
MAX_STEPS = 1024  # references can form loops, and unions of them multiply
MAX_COMPARED = 200  # options that are compared in pairs
MAX_DEPTH = 3  # of properties that tell objects apart
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_KINDS |= {dict: "object", type(None): "null"}


class TooManyAlternatives(RequestError):
    def __init__(self) -> None:
        super().__init__(None, "$ref and anyOf are nested too deeply")


def alternatives(schema: Schema | bool, root: Schema) -> list[Schema]:
    """Flatten a rewritten schema into a union of plain ones, each with one type or none."""
    flat: list[Schema] = []
    pending = [_merged({}, schema)]
    for _ in range(MAX_STEPS):
        if not pending:
            return flat
        if (first := pending.pop()) is None:
            continue
        rest, options = _split(first, root)
        if options is None:
            flat.append(first)
        else:
            pending += [_merged(rest, option) for option in reversed(options)]
    raise TooManyAlternatives


def _split(schema: Schema, root: Schema) -> tuple[Schema, list[Any] | None]:
    """Take off one keyword to expand. Returns the rest, and the options that replace it, if any."""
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
    """The intersection of two schemas, or None if plainly nothing fits both."""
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
    """The values that `const` or `enum` allows, or None if the schema has neither."""
    return [schema["const"]] if "const" in schema else schema.get("enum")


def may_share_type(one: Schema, other: Schema) -> bool:
    return "type" not in one or "type" not in other or bool(_common(one["type"], other["type"]))


def _has_type(schema: Schema, value: Any) -> bool:
    kind, wanted = _KINDS[type(value)], schema.get("type")
    return not isinstance(wanted, str) or kind == wanted or (kind, wanted) == ("integer", "number")


def admits(schema: Schema, value: Any) -> bool:
    """Whether a value fits by type, listed values and numeric bounds. Its contents are ignored."""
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
    """Turn an alternative back into standard JSON Schema."""
    return {"allOf" if key == ALSO else key: value for key, value in alternative.items()}


def rooted(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with just the definitions that it needs."""
    part_schema = {key: value for key, value in schema.items() if key != "$defs"}
    needed: dict[str, Any] = {}
    pending: list[Any] = [part_schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, Mapping):
            pending += part.values()
            name = ref.removeprefix(DEFS) if isinstance(ref := part.get("$ref"), str) else None
            if name is not None and name in root["$defs"] and name not in needed:
                needed[name] = root["$defs"][name]
                pending.append(needed[name])
    return part_schema | {"$defs": needed}


def tags_of(options: Sequence[list[Schema]], root: Schema) -> list[str]:
    """The properties in which every object among the options has listed values of its own."""
    objects = [[each for each in option if "properties" in each] for option in options]
    names = next((option[0]["properties"] for option in objects if option), ())

    def values(option: list[Schema], name: str) -> list[Schema]:
        return [value for each in option for value in alternatives(member(each, name), root)]

    return [name for name in names if _differ([values(option, name) for option in objects])]


def are_exclusive(
    options: Sequence[list[Schema]], root: Schema, tags: Collection[str], depth: int = 0
) -> bool:
    """Whether no value can fit two options.

    Each option is a list of its alternatives. `tags` are among those of `tags_of`.
    """
    every = [each for option in options for each in option]
    is_tagged = any(all(_requires(each, tag) for each in every) for tag in tags)
    return (
        is_tagged
        or _differ(options)
        or (
            len(options) <= MAX_COMPARED
            and all(
                _are_disjoint(one, other, root, depth)
                for pair in itertools.combinations(options, 2)
                for one, other in itertools.product(*pair)
            )
        )
    )


def width(union: Schema, root: Schema) -> int:
    """How many optional properties may come first. The parser holds them all at once."""
    count = 0
    for option in alternatives(union, root):
        required = set(option.get("required", ()))
        names = [*option.get("properties", ())]
        count += next((at for at, name in enumerate(names) if name in required), len(names))
    return count


def _requires(schema: Schema, name: str) -> bool:
    return schema.get("type") == "object" and name in schema.get("required", ())


def _differ(options: Sequence[list[Schema]]) -> bool:
    """Whether all list their values, and no two options share one."""
    if any(listed(each) is None for option in options for each in option):
        return False
    values = [{_key(v) for each in option for v in listed(each) or ()} for option in options]
    return sum(map(len, values)) == len(set().union(*values))


def _key(value: object) -> object:
    return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)


def _are_disjoint(one: Schema, other: Schema, root: Schema, depth: int) -> bool:
    """Whether no value can fit both alternatives."""
    if not may_share_type(one, other) or _differ([[one], [other]]):
        return True
    if "object" not in (one.get("type"), other.get("type")) or depth == MAX_DEPTH:
        return False
    names = dict.fromkeys([*one.get("required", ()), *other.get("required", ())])
    pairs = ([alternatives(member(each, name), root) for each in (one, other)] for name in names)
    return any(are_exclusive(pair, root, (), depth + 1) for pair in pairs)
