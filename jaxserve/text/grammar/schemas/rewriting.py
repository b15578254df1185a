"""Rewrite a client's schema, in one pass, into one that llguidance takes.

What fits the result fits the original, apart from the keywords that were loosened. The result has
only keywords that constrain, no `oneOf`, and references only to its own `$defs`.
"""

import contextlib
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxserve.errors import RequestError
from jaxserve.text.grammar.lark_writer import MAX_WIDTH
from jaxserve.text.grammar.schemas import formats, keywords, patterns, unions
from jaxserve.text.grammar.schemas.references import References
from jaxserve.text.grammar.schemas.unions import (
    DEFS,
    Schema,
    TooManyAlternatives,
    alternatives,
    as_schema,
    listed,
)

T = TypeVar("T")
Node = dict[str, Any]


class Policy(NamedTuple):
    is_strict: bool = False  # a keyword that cannot be enforced is refused, and not loosened
    forgives: bool = False  # a malformed keyword is loosened, and not refused
    closes_objects: bool = False  # those that list properties have no others, unless they say so


def enforced(schema: Schema, policy: Policy, compile_: Callable[[Schema], T]) -> T:
    """Rewrite a schema and compile it. If that fails, probe each keyword and try again.

    Asking llguidance about each keyword is slow, so it is not done at first.
    """
    quick = rewritten(schema, policy)
    try:
        return compile_(quick)
    except RequestError:
        if (careful := rewritten(schema, policy, probes=True)) == quick:
            raise
    return compile_(careful)


def rewritten(schema: Schema, policy: Policy, *, probes: bool = False) -> Schema:
    """Rewrite a schema. Without `probes` no llguidance code runs, so it needs no sandbox."""
    return _Rewriter(schema, policy, probes).result()


class _Place(NamedTuple):
    path: str  # of the property, as in `users[].name`
    base: Any  # what its references start from

    def member(self, name: str) -> "_Place":
        return self._replace(path=f"{self.path}.{name}"[-200:] if self.path else name[:200])


class _Rewriter:
    def __init__(self, root: Schema, policy: Policy, probes: bool) -> None:
        self._root, self._policy, self._probes = root, policy, probes
        self._references = References(root)
        self._defs: Node = {}
        self._names: dict[int, str] = {}  # of definitions, by the id of the given schema
        self._undefined: list[tuple[str, Any, _Place]] = []
        self._num_optional = 0  # properties
        self._any_of: list[tuple[Node, _Place]] = []
        self._unions: list[tuple[Node, bool, str | None, _Place]] = []

    def result(self) -> Schema:
        root = self._schema(self._root, _Place("", self._root))
        while self._undefined:
            name, original, place = self._undefined.pop()
            self._defs[name] = self._schema(original, place)
        for union in self._unions:
            self._check_union(*union)
        for any_of, place in self._any_of if self._num_optional > MAX_WIDTH else ():
            with contextlib.suppress(TooManyAlternatives):
                if (width := unions.width(any_of, {"$defs": self._defs})) > MAX_WIDTH:
                    limit = f"the limit is {MAX_WIDTH:,}"
                    self._malformed(place, f"a union may start with {width:,} properties; {limit}")
        return {**(root if isinstance(root, dict) else {"allOf": [root]}), "$defs": self._defs}

    def _schema(self, original: Any, place: _Place) -> Node | bool:
        if isinstance(original, bool):
            return original
        if not isinstance(original, Mapping):
            self._malformed(place, f"{reprlib.repr(original)} is not a schema")
            return True
        if isinstance(original.get("$id"), str) and not original["$id"].startswith("#"):
            place = place._replace(base=original)
        schema = keywords.modernised(original)
        for key in keywords.malformed(schema):
            self._malformed(place, f"{key} cannot be {reprlib.repr(schema.pop(key))}")
        for key in keywords.unenforceable(schema):
            self._loosen(place, key)
        node: Node = {
            key: schema[key] for key in ("type", "const", "enum", "multipleOf") if key in schema
        }
        node |= sorted(keywords.bounds(schema, self._policy.is_strict))
        if "not" in schema and not self._exclude(node, schema["not"], place):
            return False
        self._add_items(node, schema, place)
        self._add_members(node, schema, place)
        parts = self._string_parts(node, schema, place)
        self._probe(node, place)
        whole = self._joined(node, [*parts, *self._other_parts(schema, place)])
        return {"anyOf": [whole, {"type": "null"}]} if schema.get("nullable") is True else whole

    def _exclude(self, node: Node, unwanted: Any, place: _Place) -> bool:
        """Apply `not` to the node, and return whether any value is left."""
        match unwanted:
            case True | {} if unwanted in (True, {}):
                return False
            case {"type": str(kind)} if len(unwanted) == 1 and kind != "integer":
                gone = ("number", "integer") if kind == "number" else (kind,)
                kinds = keywords.types_of(node.get("type", [*keywords.TYPES]))
                node["type"] = [each for each in kinds if each not in gone]
                return bool(node["type"])
            case {"enum": list()} | {"const": _} if len(unwanted) == 1 and "enum" in node:
                banned = [(v, isinstance(v, bool)) for v in listed(unwanted) or ()]  # true is not 1
                node["enum"] = [v for v in node["enum"] if (v, isinstance(v, bool)) not in banned]
            case _ if unwanted is not False:
                self._loosen(place, "not")
        return True

    def _add_items(self, node: Node, schema: Schema, place: _Place) -> None:
        place = place._replace(path=f"{place.path}[]")
        if "prefixItems" in schema:
            node["prefixItems"] = [self._schema(each, place) for each in schema["prefixItems"]]
        if "items" in schema:
            node["items"] = self._schema(schema["items"], place)

    def _add_members(self, node: Node, schema: Schema, place: _Place) -> None:
        properties, required = schema.get("properties", {}), [*schema.get("required", ())]
        required += [
            k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True
        ]
        if "properties" in schema:
            node["properties"] = {
                k: self._schema(v, place.member(k)) for k, v in properties.items()
            }
        self._num_optional += len(properties.keys() - required)
        if required:
            node["required"] = list(dict.fromkeys(required))
        others = place.member("*")
        if "additionalProperties" in schema:
            node["additionalProperties"] = self._schema(schema["additionalProperties"], others)
        elif self._policy.closes_objects and schema.keys() & {"properties", "patternProperties"}:
            node["additionalProperties"] = False
        for pattern, value_schema in schema.get("patternProperties", {}).items():
            (first, *more), is_exact = patterns.translated(pattern)
            node.setdefault("patternProperties", {})[first] = self._schema(value_schema, others)
            if more or not is_exact:
                self._loosen(place, "patternProperties")
        if "propertyNames" in schema:
            self._limit_names(node, schema["propertyNames"], place)
        if node.get("minProperties", 0) <= len(node.get("required", ())):
            node.pop("minProperties", None)

    def _limit_names(self, node: Node, original: Any, place: _Place) -> None:
        """Turn `propertyNames` into the properties that it lists, or a pattern for them."""
        if (
            isinstance(original, Mapping)
            and isinstance(original.get("$ref"), str)
            and len(original) == 1
        ):
            original = self._references.target(original["$ref"], place.base)[0]
        names = self._schema(original, place)
        if names is True or (limits := {"enum": []} if names is False else names).keys() <= {
            "type"
        }:
            return
        values, others = listed(limits), node.get("additionalProperties", True)
        properties, keys = node.get("properties", {}), limits.keys() - {"type"}
        pattern = formats.PATTERNS[limits["format"]] if keys == {"format"} else None
        if "pattern" in keys and keys <= {"pattern", "format"}:
            pattern = limits["pattern"]
        elif keys <= {"minLength", "maxLength"}:
            pattern = (
                f"^{patterns.ANY}{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"
            )
        if "patternProperties" in node or (values is None and (properties or not pattern)):
            self._loosen(place, "propertyNames")
            return
        if values is None:
            node["patternProperties"] = {pattern: others}
        else:
            node["properties"] = {
                v: properties.get(v, others) for v in values if isinstance(v, str)
            }
        node["additionalProperties"] = False

    def _string_parts(self, node: Node, schema: Schema, place: _Place) -> list[Node]:
        """Give the node its format and one pattern, and return schemas for any other patterns."""
        if "string" not in keywords.types_of(node.get("type", "string")):
            return []
        regexes: list[str] = []
        if "pattern" in schema:
            regexes, is_exact = patterns.translated(schema["pattern"])
            if not is_exact:
                self._loosen(place, "an assertion in pattern")
        name = schema.get("format", "base64" if schema.get("contentEncoding") == "base64" else "")
        if name in formats.BUILT_IN:
            node["format"] = name
        elif regexes or any(
            isinstance(p, dict) and "pattern" in p for p in schema.get("allOf", ())
        ):
            pass  # as in Zod's schemas, the pattern defines the format
        elif name in formats.PATTERNS:
            regexes = [formats.PATTERNS[name]]
        elif name not in formats.HINTS:
            self._loosen(place, f"the format {reprlib.repr(name)}")
        parts = [{"pattern": each} for each in regexes]
        node |= parts.pop(0) if parts else {}
        for part in parts:
            self._probe(part, place)
        return parts

    def _other_parts(self, schema: Schema, place: _Place) -> list[Node | bool]:
        """The schemas that a value must fit besides the node's own keywords."""
        parts = [self._schema(each, place) for each in schema.get("allOf", ())]
        if "$ref" in schema:
            parts.append(self._reference(schema["$ref"], place))
        for key in ("anyOf", "oneOf"):
            if key in schema:
                union = {"anyOf": [self._schema(each, place) for each in schema[key]]}
                self._any_of.append((union, place))
                match schema.get("discriminator"):
                    case {"propertyName": str(tag)}:
                        self._unions.append((union, key == "oneOf", tag, place))
                    case _ if key == "oneOf":
                        self._unions.append((union, True, None, place))
                parts.append(union)
        return parts

    @staticmethod
    def _joined(node: Node, parts: list[Any]) -> Node:
        if len(parts) == 1 and not node and isinstance(parts[0], dict):
            return parts[0]
        return node | {"allOf": parts} if parts else node

    def _reference(self, ref: str, place: _Place) -> Node | bool:
        target, base = self._references.target(ref, place.base)
        if target is None:
            self._malformed(place, f"$ref {ref:.200} is not in the schema")
            return True
        if id(target) not in self._names:
            self._names[id(target)] = name = str(len(self._names))
            self._undefined.append((name, target, place._replace(base=base)))
        return {"$ref": DEFS + self._names[id(target)]}

    def _check_union(self, union: Node, is_exclusive: bool, tag: str | None, place: _Place) -> None:
        """Make a union's options exclusive if possible, and loosen a `oneOf` if not.

        It requires the tag that tells the options apart, which is optional if it has a default.
        """
        root = {"$defs": self._defs}
        try:
            options = [alternatives(each, root) for each in union["anyOf"]]
            tags = unions.tags_of(options, root)
            if tag is None and unions.are_exclusive(options, root, tags):
                return
            tags = [tag] if tag else tags[:1]
            tagged = [[_requiring(each, tags) for each in option] for option in options]
            if tagged != options:
                union["anyOf"] = [self._defined(each) for option in tagged for each in option]
            is_disjoint = unions.are_exclusive(tagged, root, unions.tags_of(tagged, root))
        except TooManyAlternatives:
            is_disjoint = False
        if is_exclusive and not is_disjoint:
            self._loosen(place, "oneOf, with options that may overlap,")

    def _defined(self, alternative: Schema) -> Node:
        self._defs[name := f"option{len(self._defs)}"] = as_schema(alternative)
        return {"$ref": DEFS + name}

    def _probe(self, node: Node, place: _Place) -> None:
        """Remove from the node each keyword that llguidance refuses, if probing is on."""
        for key, is_empty in keywords.refused(node) if self._probes else ():
            value = node.pop(key)
            if key == "patternProperties":
                options = [*value.values(), node.get("additionalProperties", True)]
                node["additionalProperties"] = {"anyOf": options}
            if is_empty:
                self._malformed(place, f"no value fits {key} and the keywords beside it")
            else:
                self._loosen(place, key)

    def _loosen(self, place: _Place, what: str) -> None:
        """Let a keyword go unenforced, or refuse the schema if the policy is strict."""
        if self._policy.is_strict:
            raise _refusal(place, f"{what} cannot be enforced; remove it, or set strict to false")

    def _malformed(self, place: _Place, reason: str) -> None:
        """Refuse an invalid schema, unless the policy forgives it."""
        if not self._policy.forgives:
            raise _refusal(place, reason)


def _requiring(schema: Schema, tags: list[str]) -> Schema:
    required = schema.get("required", [])
    missing = [tag for tag in tags if tag in schema.get("properties", ()) and tag not in required]
    return {"type": "object", **schema, "required": [*required, *missing]} if missing else schema


def _refusal(place: _Place, reason: str) -> RequestError:
    return RequestError(None, f"at the property {place.path!r}: {reason}" if place.path else reason)
