"""Constrain a string argument that a call format writes bare, without JSON's quoting."""

from jaxserve.errors import RequestError
from jaxserve.text.grammar.lark_writer import literal, regex_rule
from jaxserve.text.grammar.schemas import formats
from jaxserve.text.grammar.schemas.keywords import rule_error
from jaxserve.text.grammar.schemas.patterns import whole_match
from jaxserve.text.grammar.schemas.unions import ALSO, Schema, listed


def string_limits(name: str, schema: Schema, is_strict: bool) -> list[str]:
    """Lark terminals that a bare string must all match to fit the schema of property `name`.

    A pattern that can be enforced only in a JSON string is dropped, or refused if `is_strict`.
    """
    parts = [schema, *schema.get(ALSO, ())]
    limits = [limit for part in parts for limit in _limits(part)]
    if not any("pattern" in part for part in parts):
        return limits
    kept = [limit for limit in limits if not rule_error(limit)]
    if is_strict and kept != limits:
        reason = "its pattern cannot be enforced in this call format"
        raise RequestError("tools", f"at the property {name[:200]!r}: {reason}")
    return kept


def _limits(schema: Schema) -> list[str]:
    patterns = [schema.get("pattern"), formats.PATTERNS.get(schema.get("format", ""))]
    limits = [regex_rule(whole_match(pattern), "dw") for pattern in patterns if pattern]
    if schema.keys() & {"minLength", "maxLength"}:
        limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if values := listed(schema):
        limits.append(f"({' | '.join(literal(v) for v in values if isinstance(v, str))})")
    return limits
