"""A decision model's typed questions, checked and put into words. The wording is D3's format."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxserve.checkpoint.configs.decision import NUM_CODES

MAX_LEVELS = 10


class InvalidQuestion(ValueError):
    pass


class Question(NamedTuple):
    kind: str  # choice, noul or score
    instructions: str
    options: list[str]  # as the prompt shows them
    labels: list[str]  # as the answer shows them: a choice's keys, or a score's legend


def as_text(value: Any, **layout: Any) -> str:
    try:
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, allow_nan=False, **layout)
        value.encode()  # a lone surrogate is not text
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidQuestion("value is not JSON data") from error
    return value


def read_question(fields: Any) -> Question:
    if not isinstance(fields, Mapping):
        raise InvalidQuestion("a question is an object with a type")
    kind, readers = fields.get("type"), {"choice": _choice, "noul": _noul, "score": _score}
    if not isinstance(kind, str) or kind not in readers:
        raise InvalidQuestion(f"unsupported question type {kind!r:.200} (choice, noul or score)")
    options, labels = readers[kind](fields.get("criteria"))
    instructions = as_text(fields.get("instructions") or "Choose the best matching option.")
    return Question(kind, instructions, options, labels)


def _choice(criteria: Any) -> tuple[list[str], list[str]]:
    if not isinstance(criteria, Mapping) or not 1 <= len(criteria) <= NUM_CODES:
        raise InvalidQuestion(
            f"choice criteria must map 1 to {NUM_CODES} option keys to descriptions"
        )
    if not all(key and isinstance(key, str) for key in criteria):
        raise InvalidQuestion("choice option keys must be nonempty strings")
    options = (key if v is None else f"{key}: {as_text(v)}" for key, v in criteria.items())
    return list(map(as_text, options)), list(criteria)


def _noul(criteria: Any) -> tuple[list[str], list[str]]:
    defaults = {"false": "No / false", "true": "Yes / true"}
    criteria = {} if criteria is None else criteria
    if not isinstance(criteria, Mapping) or criteria.keys() - defaults.keys():
        raise InvalidQuestion('noul criteria may only describe "false" and "true"')
    return [as_text(criteria.get(key) or text) for key, text in defaults.items()], list(defaults)


def _score(criteria: Any) -> tuple[list[str], list[str]]:
    if not isinstance(criteria, list | tuple) or not 2 <= len(criteria) <= MAX_LEVELS:
        raise InvalidQuestion(f"score criteria must be an ordered list of 2 to {MAX_LEVELS} levels")
    options = list(map(as_text, criteria))
    if "" in options or len(set(options)) < len(options):
        raise InvalidQuestion("score levels must be distinct and nonempty")
    return options, [as_text(level, sort_keys=True, separators=(",", ":")) for level in criteria]
