"""Write llguidance's Lark for a regex, a list of choices or a JSON schema, and limit its size."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from jaxserve.errors import RequestError
from jaxserve.request import Grammar

# Enough for a newline and deep indentation. Unbounded, a model can pad an object for ever.
BOUNDED_WHITESPACE = r"[ ]|\r?\n[ \t]{0,20}"
ANY_TEXT = "/(?s:.*)/"
MAX_GRAMMAR_CHARACTERS = 2**20
MAX_WIDTH = 5000  # properties of an object, or options of a union


def json_rule(schema: Mapping[str, Any], whitespace: str | None = BOUNDED_WHITESPACE) -> str:
    """The body of a Lark rule for JSON that fits a rewritten schema."""
    options: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
    options |= {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def regex_rule(pattern: str, ascii_classes: str = "d") -> str:
    """A regex as a Lark terminal. Bad text or half an escape is left for the compiler to refuse."""
    pattern = pattern.encode(errors="backslashreplace").decode()
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        pattern += "x"  # the converter would drop the backslash
    return f"/{llguidance.regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def from_regex(param: str, pattern: str) -> Grammar:
    check_size(param, len(pattern))
    return Grammar(param, f"start: {regex_rule(pattern)}", is_exact=True)


def from_choices(param: str, choices: Sequence[str]) -> Grammar:
    check_size(param, sum(map(len, choices)))
    return Grammar(param, f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}", (), True)


def from_lark_or_gbnf(param: str, source: str) -> Grammar:
    return Grammar(param, source, is_exact=True, may_be_gbnf=True, may_force_far=True)


def check_size(param: str, num_characters: int, limit: int = MAX_GRAMMAR_CHARACTERS) -> None:
    if num_characters > limit:
        raise RequestError(param, f"its grammar is over the limit of {limit:,} characters")


def check_width(param: str, schema: Any) -> None:
    """Refuse an object or union so wide that the parser would run out of room mid-reply."""
    pending = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, Mapping):
            pending += part.values()
            for keyword in ("properties", "anyOf", "oneOf"):
                if (
                    isinstance(entries := part.get(keyword), dict | list)
                    and len(entries) > MAX_WIDTH
                ):
                    raise RequestError(
                        param, f"{keyword} has {len(entries):,} entries; the limit is {MAX_WIDTH:,}"
                    )
