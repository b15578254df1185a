"""From a request's bytes to its fields, within limits that keep parsing quick."""

import json
from typing import Any

from jaxserve.errors import DecisionError, RequestError

MAX_BODY_BYTES = 64 * 2**20  # holds the largest video, in base64
MAX_VALUES = 2**22  # the parser holds the GIL, and so every stream, while it runs
MAX_DEPTH = 100


def read_fields(body: bytes | bytearray, *, is_decision: bool = False) -> dict[str, Any]:
    """A decision request is refused in the words of D3's own server."""
    num_nested = body.count(b"[") + body.count(b"{")
    if num_nested + body.count(b",") > MAX_VALUES:
        raise RequestError(None, f"the body is over the limit of {MAX_VALUES:,} JSON values", 413)
    try:
        fields = json.loads(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        if is_decision:
            raise DecisionError("The request body must be JSON.") from error
        raise RequestError(None, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        if is_decision:
            raise DecisionError("The request body must be a JSON object.")
        raise RequestError(None, "the body must be a JSON object")
    if num_nested > MAX_DEPTH:
        check_depth(fields)
    return fields


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(None, f"the JSON is nested deeper than the limit of {MAX_DEPTH}")
