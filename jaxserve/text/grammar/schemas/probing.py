"""Ask llguidance which of one schema's own keywords it cannot enforce."""

import functools
from collections.abc import Iterator
from typing import Any

import llguidance

from jaxserve.text.grammar.lark_writer import json_rule
from jaxserve.text.grammar.schemas.alternatives import Schema

_FIRST = ("type", "const", "enum", "properties", "additionalProperties", "required")


def refused(schema: Schema) -> Iterator[tuple[str, bool]]:
    """-> each keyword that fails beside those before it, and whether it leaves no value at all."""
    own = {key: _shallow(key, schema[key]) for key in [*_FIRST, *schema] if key in schema}
    own = {key: value for key, value in own.items() if key not in ("$ref", "anyOf", "allOf")}
    if not complaint_of(json_rule(own)):
        return
    kept: dict[str, Any] = {}
    for key, value in own.items():
        if complaint := complaint_of(json_rule(kept | {key: value})):
            yield key, "Unsatisfiable" in complaint
        else:
            kept[key] = value


def _shallow(key: str, value: Any) -> Any:
    """With `true` for the schemas that it holds, which are probed by themselves."""
    if key in ("properties", "patternProperties"):
        return {name: each is not False for name, each in value.items()}
    if key == "prefixItems":
        return [each is not False for each in value]
    return value is not False if key in ("items", "additionalProperties") else value


@functools.lru_cache(1024)
def complaint_of(rule: str) -> str:
    """Empty if llguidance takes the body of a rule."""
    return llguidance.LLMatcher.validate_grammar(f"start: {rule}")
