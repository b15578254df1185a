"""Parse a request's JSON within limits, and without ever holding the GIL for long."""

import json
import json.decoder
import json.scanner
from collections.abc import Callable, Iterable
from typing import Any

from jaxserve.errors import DecisionError, RequestError

MAX_BODY_BYTES = 64 * 2**20  # holds the largest video, in base64
MAX_VALUES = 2**22
MAX_NESTED = 2**18  # arrays and objects
MAX_OTHER_VALUES = 2**19  # outside prompts. A template may print them all in one call.
MAX_DEPTH = 100
# The parser reads a string or a number in one call.
MAX_ESCAPES, MAX_DIGITS = 12_000_000, 2**23
QUICK_CHARACTERS = 2**19
VALUE_BYTES = 64  # about what a parsed value takes


def count_values(body: bytes | bytearray) -> int:
    """An upper bound on the JSON values in a body. It refuses one that is too costly to parse."""
    count = sum(map(body.count, (b"[", b"{", b",")))
    if count > MAX_VALUES:
        raise RequestError(None, f"the body is over the limit of {MAX_VALUES:,} JSON values", 413)
    if len(body) > MAX_ESCAPES and body.count(b"\\") > MAX_ESCAPES:
        raise RequestError(None, f"the body is over the limit of {MAX_ESCAPES:,} escapes", 413)
    half = MAX_DIGITS // 2  # a longer run covers one of these blocks
    if any(body[end - half : end].isdigit() for end in range(half, len(body), half)):
        raise RequestError(None, f"the body is over the limit of {half:,} digits in a row", 413)
    return count


def read_fields(body: bytes | bytearray, *, is_decision: bool = False) -> dict[str, Any]:
    """Parse a body as a JSON object. A decision request gets the errors of D3's own server."""
    num_values = count_values(body)
    try:
        fields = loads(body)
    except RequestError:
        raise
    except ValueError as error:
        if is_decision:
            raise DecisionError("The request body must be JSON.") from error
        raise RequestError(None, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        if is_decision:
            raise DecisionError("The request body must be a JSON object.")
        raise RequestError(None, "the body must be a JSON object")
    if num_values > MAX_DEPTH:
        inner = fields["body"] if isinstance(fields.get("body"), dict) else {}  # of a batch line
        pairs = (pair for each in (fields, inner) for pair in each.items() if pair[1] is not inner)
        check_shape([value for name, value in pairs if not _is_prompt(name, value)])
    return fields


def _is_prompt(name: str, value: Any) -> bool:
    """Whether a field holds prompts, whose shape their own validator checks.

    `input` may instead hold the items of /v1/responses.
    """
    if name == "input" and isinstance(value, list):
        return not any(isinstance(each, dict) for each in value)
    return name in ("prompt", "tokens")


def loads(text: str | bytes | bytearray) -> Any:
    """Parse JSON, with the decoder that lets other threads run if the text is long."""
    try:
        return json.loads(text, cls=_PatientDecoder if len(text) > QUICK_CHARACTERS else None)
    except RecursionError:
        raise _too_deep() from None


class _PatientDecoder(json.JSONDecoder):
    """The standard library's parser in Python, which unlike the one in C lets other threads run."""

    parse_object: Callable[..., Any]
    parse_array: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__()
        self._num_nested = self._num_members = 0
        self.parse_object, self.parse_array = self._object, self._array
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _object(self, start: Any, strict: bool, scan: Callable[..., Any], *rest: Any) -> Any:
        def member(*args: Any) -> Any:
            self._num_members += 1
            if self._num_members > MAX_OTHER_VALUES:  # a dict of millions is slow to grow
                raise _too_many_values()
            return scan(*args)

        self._count_nested()
        return json.decoder.JSONObject(start, strict, member, *rest)  # type: ignore[attr-defined]

    def _array(self, *args: Any) -> Any:
        self._count_nested()
        return json.decoder.JSONArray(*args)  # type: ignore[attr-defined]

    def _count_nested(self) -> None:
        self._num_nested += 1
        if self._num_nested > MAX_NESTED:
            limit = f"the limit of {MAX_NESTED:,} arrays and objects"
            raise RequestError(None, f"the JSON is over {limit}", 413)


def check_shape(values: Iterable[Any]) -> None:
    """Refuse values that are nested too deeply, or that hold too many others."""
    level, count = values, 0
    for _ in range(MAX_DEPTH):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return
        if (count := count + sum(map(len, nested))) > MAX_OTHER_VALUES:
            raise _too_many_values()
        level = (x for each in nested for x in (each.values() if isinstance(each, dict) else each))
    raise _too_deep()


def _too_many_values() -> RequestError:
    limit = f"the limit of {MAX_OTHER_VALUES:,} values outside its prompts"
    return RequestError(None, f"the JSON is over {limit}", 413)


def _too_deep() -> RequestError:
    return RequestError(None, f"the JSON is nested deeper than the limit of {MAX_DEPTH}")
