"""Simplify tools' schemas for templates that cannot print references or unions.

Only the prompt has the simplified schema. A call is still held to the one that was given.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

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
    def of(cls, render: Callable[[Tool], str]) -> Self:
        """Probe a template. `render` gives the prompt of a chat with one tool."""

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
        """The tool with references inlined, and with what would still be lost in descriptions."""
        if not (
            self.references and isinstance(parameters := tool["function"].get("parameters"), dict)
        ):
            return tool
        schema = _Inliner(parameters).plain(parameters, ())
        before = _properties(parameters)
        for name, parameter in _properties(schema).items():
            if parameter != before.get(name) and self._hides_some(parameter):
                parameter["description"] = _with_schema_text(
                    parameter.get("description"), parameter
                )
        function = {**tool["function"], "parameters": schema}
        if "anyOf" in schema:
            function["description"] = _with_schema_text(function.get("description"), schema)
        return {**tool, "function": function}

    def _hides_some(self, schema: Schema) -> bool:
        """Whether the template would omit part of the schema, such as a union or a number enum."""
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
    """Inlines references and flattens unions, within MAX_DEPTH and MAX_GROWTH."""

    def __init__(self, root: Schema) -> None:
        self._root, self._references = root, References(root)
        self._room = MAX_GROWTH * len(_dumps(root)) + 2**12  # characters
        self._sizes: dict[int, int] = {}

    def plain(self, original: Any, enclosing: Sequence[Any]) -> Schema:
        """Simplify one schema. `enclosing` has the schemas that it is nested in."""
        check_wanted()
        if not isinstance(original, dict):
            return {}
        if len(enclosing) > MAX_DEPTH:
            return _type_of(original)
        schema, enclosing = dict(original), [*enclosing, original]
        for name in ("$defs", "definitions"):
            schema.pop(name, None)
        if "properties" in schema:
            schema["properties"] = {
                k: self.plain(v, enclosing) for k, v in _properties(original).items()
            }
        for name in ("items", "additionalProperties"):
            if isinstance(schema.get(name), dict):
                schema[name] = self.plain(schema[name], enclosing)
        if isinstance(schema.get("items"), list):  # as older drafts write a tuple
            schema["prefixItems"] = schema.pop("items")
        if "prefixItems" in schema:
            schema["prefixItems"] = self._plain_list(schema["prefixItems"], enclosing)
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        parts = self._plain_list(schema.pop("allOf", None), enclosing)
        if isinstance(ref := schema.pop("$ref", None), str):
            parts.append(self._target(ref, enclosing))
        for name in ("anyOf", "oneOf"):
            if options := self._plain_list(schema.pop(name, None), enclosing):
                parts.append(_union(options))
        if isinstance(kinds := schema.get("type"), list):
            del schema["type"]
            parts.append(_union([{"type": kind} for kind in kinds]))
        schema = _typed(_merged([*parts, schema]))
        if parts and schema.get("type") == "object":  # or Gemma lists its keywords as its fields
            schema.setdefault("properties", {})
        return schema

    def _plain_list(self, schemas: Any, enclosing: Sequence[Any]) -> list[Schema]:
        return (
            [self.plain(each, enclosing) for each in schemas] if isinstance(schemas, list) else []
        )

    def _target(self, ref: str, enclosing: Sequence[Any]) -> Schema:
        """Inline a reference. Only its type is kept if it is recursive, or the room is used up."""
        target, _ = self._references.target(ref, self._root)
        if not isinstance(target, dict):
            return {}
        if id(target) not in self._sizes and self._room > 0:
            self._sizes[id(target)] = len(_dumps(target))
        if self._room <= 0 or any(target is each for each in enclosing):
            return _type_of(target)
        self._room -= self._sizes[id(target)]
        return self.plain(target, enclosing)


def _with_schema_text(description: Any, schema: Schema) -> str:
    """Append the schema, as JSON, to a description."""
    shape = {key: value for key, value in schema.items() if key != "description"}
    return " ".join(map(str, filter(None, [description, f"Schema: {_dumps(shape)}"])))


def _union(options: Sequence[Schema]) -> Schema:
    """Merge a union's options into one schema, using `nullable`, `enum` or a list of types."""
    non_null = [option for option in options if option.get("type") != "null"]
    nullable = {"nullable": True} if len(non_null) < len(options) else {}
    if len(non_null) < 2:
        return {**(non_null[0] if non_null else {"type": "null"}), **nullable}
    types = (option.get("type") for option in non_null)
    kinds = [*dict.fromkeys(kind for kind in types if isinstance(kind, str))]
    schema: Schema = {"type": kinds if kinds[1:] else kinds[0]} if kinds else {}
    if all(isinstance(option.get("enum"), list) for option in non_null):
        schema["enum"] = [value for option in non_null for value in option["enum"]]
    elif any(option.keys() - {"type"} for option in non_null):
        schema["anyOf"] = non_null
    return schema | nullable


def _merged(parts: Sequence[Schema]) -> Schema:
    """Merge schemas. The last part's keywords win, but all properties are kept."""
    schema = {key: value for part in parts for key, value in part.items()}
    if "properties" in schema:
        schema["properties"] = {k: v for part in parts for k, v in _properties(part).items()}
    if lists := [part["required"] for part in parts if isinstance(part.get("required"), list)]:
        schema["required"] = [*dict.fromkeys(str(name) for names in lists for name in names)]
    return schema


def _typed(schema: Schema) -> Schema:
    """Add the `type` that an enum or properties imply, since templates go by the type."""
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
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
