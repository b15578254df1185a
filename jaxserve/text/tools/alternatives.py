"""Just enough of JSON Schema to tell which types a parameter may have."""

import math
import urllib.parse
from collections.abc import Mapping
from typing import Any

from jaxserve.errors import RequestError

Schema = Mapping[str, Any]

MAX_STEPS = 128  # references can form loops, and unions of them multiply
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_KINDS |= {dict: "object", type(None): "null"}
_SHAPES: dict[str, Any] = {"$ref": str, "pattern": str, "minLength": int, "maxLength": int}
_SHAPES |= dict.fromkeys(("anyOf", "oneOf", "allOf", "enum", "required"), list)
_SHAPES |= dict.fromkeys(
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), int | float
)
_SHAPES |= {"properties": dict, "type": str | list, "multipleOf": int | float}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schema as a union of schemas that each have one type, or none."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(MAX_STEPS):
        if not pending:
            return found
        if (schema := _checked(pending.pop())) is None:
            continue
        keyword, options = _split(schema, root)
        if options is None:
            found.append(schema)
            continue
        rest = {key: value for key, value in schema.items() if key != keyword}
        checked = (_checked(option) for option in reversed(options))
        pending += [{**rest, **option} for option in checked if option is not None]
    raise RequestError("tools", "$ref and anyOf are nested too deeply")


def _checked(schema: Any) -> Schema | None:
    """None for a schema that nothing fits."""
    if isinstance(schema, bool):
        return {} if schema else None
    if not isinstance(schema, Mapping):
        raise RequestError("tools", f"{schema!r:.40} is not a schema")
    for keyword, shape in _SHAPES.items():
        if keyword in schema and not isinstance(schema[keyword], shape):
            raise RequestError("tools", f"{keyword} cannot be {schema[keyword]!r:.40}")
    values = listed(schema)
    is_empty = values is not None and not any(_has_type(schema, value) for value in values)
    return None if is_empty else schema


def _split(schema: Schema, root: Schema) -> tuple[str, list[Any] | None]:
    """-> a keyword, and the options that replace it."""
    if "$ref" in schema:
        return "$ref", [_target(schema["$ref"], root)]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if keyword in schema and (keyword != "allOf" or len(schema[keyword]) == 1):
            return keyword, schema[keyword]
    kinds = schema.get("type")
    if kinds is None and (values := listed(schema)):
        kinds = list(dict.fromkeys(_KINDS[type(value)] for value in values))
    return "type", [{"type": kind} for kind in kinds] if isinstance(kinds, list) else None


def listed(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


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


def rooted(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with copies of just the parts that it refers to."""
    names: dict[str, str] = {}
    pending: list[str] = []

    def moved(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(moved, part))
        if not isinstance(part, Mapping):
            return part
        own = {key: moved(value) for key, value in part.items()}
        if isinstance(ref := part.get("$ref"), str) and ref.startswith("#"):
            if ref not in names:
                names[ref] = str(len(names))
                pending.append(ref)
            own["$ref"] = f"#/$defs/{names[ref]}"
        return own

    def without_definitions(part: Any) -> Any:
        is_schema = isinstance(part, Mapping)
        return (
            {k: v for k, v in part.items() if k not in ("$defs", "definitions")}
            if is_schema
            else part
        )

    result, definitions = moved(without_definitions(schema)), {}
    while pending:
        ref = pending.pop()
        definitions[names[ref]] = moved(without_definitions(_target(ref, root)))
    return result | {"$defs": definitions}


def _target(ref: str, root: Schema) -> Any:
    target: Any = root
    for step in urllib.parse.unquote(ref).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = dict(zip(map(str, range(len(target))), target, strict=True))
        if not isinstance(target, Mapping) or step not in target:
            raise RequestError("tools", f"$ref {ref:.200} is not in the schema")
        target = target[step]
    return target
