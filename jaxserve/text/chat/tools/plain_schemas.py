"""Tools' schemas without references or unions, for templates that print types in their own way.

Only the prompt has these. A call is still held to the schema as it was given.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxserve.errors import RequestError
from jaxserve.text.cancellation import check_wanted
from jaxserve.text.grammar.schemas.references import References

Schema = dict[str, Any]
Tool = Mapping[str, Any]
MAX_DEPTH = 24
MAX_GROWTH = 8  # of a schema, by the references that are inlined
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Losses(NamedTuple):
    """What a template leaves out of a schema."""

    references: bool = False  # or unions
    item_fields: bool = False  # of the objects in an array

    @classmethod
    def of(cls, render: Callable[[Tool], str]) -> "Losses":
        def loses(parameter: Schema, **more: Any) -> bool:
            schema = {"type": "object", "properties": {"a": parameter}, "required": [], **more}
            function = {"name": "f", "description": "d", "parameters": schema}
            try:
                return mark not in render({"type": "function", "function": function})
            except RequestError:
                return True

        mark = "probe" * 12
        inner = {"type": "object", "properties": {mark: {"type": "string"}}}
        if loses(inner):  # it shows no nested field in any case, or refuses the probe
            mark, inner = "probed", {"type": "string", "description": "probed"}
            return cls(not loses(inner) and loses({"anyOf": [inner, {"type": "null"}]}), True)
        is_lost = loses({"$ref": "#/$defs/A"}, **{"$defs": {"A": inner}})
        is_lost = is_lost or loses({"anyOf": [inner, {"type": "null"}]})
        return cls(is_lost, loses({"type": "array", "items": inner}))

    def mended(self, tool: Tool) -> Tool:
        if not (self.references and isinstance(given := tool["function"].get("parameters"), dict)):
            return tool
        schema = _Inliner(given).plain(given, ())
        before = _properties(given)
        for name, parameter in _properties(schema).items():
            if parameter != before.get(name) and self._hides_some(parameter):
                parameter["description"] = _with_shape(parameter.get("description"), parameter)
        function = {**tool["function"], "parameters": schema}
        if "anyOf" in schema:
            function["description"] = _with_shape(function.get("description"), schema)
        return {**tool, "function": function}

    def _hides_some(self, schema: Schema) -> bool:
        """Neither a union nor the values of a number have a notation in these templates."""
        if "anyOf" in schema or ("enum" in schema and schema.get("type") != "string"):
            return True
        inner = [*_properties(schema).values()]
        if isinstance(items := schema.get("items"), dict):
            if self.item_fields and items.keys() & {"properties", "enum"}:
                return True
            inner.append(items)
        others = schema.get("additionalProperties")
        return any(map(self._hides_some, inner)) or bool(
            schema.get("prefixItems") or (others and isinstance(others, dict))
        )


class _Inliner:
    def __init__(self, root: Schema) -> None:
        self._root, self._references = root, References(root)
        self._room = MAX_GROWTH * len(_dumps(root)) + 2**12  # characters
        self._sizes: dict[int, int] = {}

    def plain(self, given: Any, above: Sequence[Any]) -> Schema:
        """`above` has the schemas that enclose it."""
        check_wanted()
        if not isinstance(given, dict):
            return {}
        if len(above) > MAX_DEPTH:
            return _type_of(given)
        schema, above = dict(given), [*above, given]
        for name in ("$defs", "definitions"):
            schema.pop(name, None)
        if "properties" in schema:
            schema["properties"] = {k: self.plain(v, above) for k, v in _properties(given).items()}
        for name in ("items", "additionalProperties"):
            if isinstance(schema.get(name), dict):
                schema[name] = self.plain(schema[name], above)
        if isinstance(schema.get("items"), list):  # as older drafts write a tuple
            schema["prefixItems"] = schema.pop("items")
        if "prefixItems" in schema:
            schema["prefixItems"] = self._each(schema["prefixItems"], above)
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        parts = self._each(schema.pop("allOf", None), above)
        if isinstance(ref := schema.pop("$ref", None), str):
            parts.append(self._target(ref, above))
        for name in ("anyOf", "oneOf"):
            if options := self._each(schema.pop(name, None), above):
                parts.append(_union(options))
        if isinstance(kinds := schema.get("type"), list):
            del schema["type"]
            parts.append(_union([{"type": kind} for kind in kinds]))
        schema = _typed(_merged([*parts, schema]))
        if parts and schema.get("type") == "object":  # or Gemma lists its keywords as its fields
            schema.setdefault("properties", {})
        return schema

    def _each(self, schemas: Any, above: Sequence[Any]) -> list[Schema]:
        return [self.plain(each, above) for each in schemas] if isinstance(schemas, list) else []

    def _target(self, ref: str, above: Sequence[Any]) -> Schema:
        """Only its type, where it holds itself or the room is used up."""
        target, _ = self._references.target(ref, self._root)
        if not isinstance(target, dict):
            return {}
        if id(target) not in self._sizes and self._room > 0:
            self._sizes[id(target)] = len(_dumps(target))
        if self._room <= 0 or any(target is each for each in above):
            return _type_of(target)
        self._room -= self._sizes[id(target)]
        return self.plain(target, above)


def _with_shape(description: Any, schema: Schema) -> str:
    shape = {key: value for key, value in schema.items() if key != "description"}
    return " ".join(map(str, filter(None, [description, f"Schema: {_dumps(shape)}"])))


def _union(options: Sequence[Schema]) -> Schema:
    others = [each for each in options if each.get("type") != "null"]
    nullable = {"nullable": True} if len(others) < len(options) else {}
    if len(others) < 2:
        return {**(others[0] if others else {"type": "null"}), **nullable}
    listed = (each.get("type") for each in others)
    kinds = [*dict.fromkeys(kind for kind in listed if isinstance(kind, str))]
    schema: Schema = {"type": kinds if kinds[1:] else kinds[0]} if kinds else {}
    if all(isinstance(each.get("enum"), list) for each in others):
        schema["enum"] = [value for each in others for value in each["enum"]]
    elif any(each.keys() - {"type"} for each in others):
        schema["anyOf"] = others
    return schema | nullable


def _merged(parts: Sequence[Schema]) -> Schema:
    """The last part's keywords win, but all properties are kept."""
    schema = {key: value for part in parts for key, value in part.items()}
    if "properties" in schema:
        schema["properties"] = {k: v for part in parts for k, v in _properties(part).items()}
    if lists := [part["required"] for part in parts if isinstance(part.get("required"), list)]:
        schema["required"] = [*dict.fromkeys(str(name) for names in lists for name in names)]
    return schema


def _typed(schema: Schema) -> Schema:
    """Templates go by the type, which a list of values or of properties may only imply."""
    if "type" in schema:
        return schema
    if "properties" in schema:
        return schema | {"type": "object"}
    values = schema["enum"] if isinstance(schema.get("enum"), list) else []
    kinds = {_TYPES.get(type(value)) for value in values}
    return schema | {"type": kind} if len(kinds) == 1 and (kind := kinds.pop()) else schema


def _type_of(schema: Schema) -> Schema:
    kind = schema.get("type")
    return {"type": kind if isinstance(kind, str) else "object"}


def _properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
