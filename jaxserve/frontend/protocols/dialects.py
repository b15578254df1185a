"""What sets the protocols apart on the wire: the shape of an error, and the frames of a stream."""

from collections.abc import Callable
from typing import NamedTuple

from jaxserve.errors import AttachmentError, DecisionError, EngineError, RequestError
from jaxserve.frontend.protocols.reply import Json

Failure = RequestError | EngineError
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 503: "server_is_overloaded"}
_RESPONSES_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "max_tokens": "max_output_tokens",
}


class Dialect(NamedTuple):
    """How one API writes an error and frames a stream."""

    error_body: Callable[[Failure], Json]
    names_events: bool = False  # each frame has an `event:` line with its type
    keep_alive: bytes = b": keep-alive\n\n"
    last_frame: bytes = b""


def _openai_error(error: Failure) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    param = error.param if isinstance(error, RequestError) else None
    return {"error": {"message": str(error), "type": kind, "param": param, "code": error.status}}


def _responses_error(error: Failure) -> Json:
    """OpenAI's error, with the Responses API's field names and a string as its code.

    Codex needs a string, and tries again after a code that it does not know.
    """
    inner = _openai_error(error)["error"]
    code = _CODES.get(error.status, "invalid_prompt" if error.status < 500 else "server_error")
    if inner["message"].endswith("(context_length_exceeded)"):
        code = "context_length_exceeded"
    if (error.status, inner["param"]) == (404, "previous_response_id"):
        code = "previous_response_not_found"
    if param := _RESPONSES_NAMES.get(inner["param"]):
        inner |= {"param": param, "message": inner["message"].replace(inner["param"], param, 1)}
    return {"error": inner | {"code": code}}


def _anthropic_error(error: Failure) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    inner: Json = {"type": _ANTHROPIC_TYPES.get(error.status, usual), "message": str(error)}
    if isinstance(error, AttachmentError):  # Claude Code then takes it out of the history
        inner["message"] = f"Could not process image: {error.reason}"
    if getattr(error, "param", None) == "thread":  # the SDK then sends the whole history
        inner["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": inner}


def _decision_error(error: Failure) -> Json:
    return {"detail": error.detail if isinstance(error, DecisionError) else str(error)}


OPENAI = Dialect(_openai_error, last_frame=b"data: [DONE]\n\n")
RESPONSES = Dialect(_responses_error, names_events=True)
ANTHROPIC = Dialect(_anthropic_error, True, b'event: ping\ndata: {"type":"ping"}\n\n')
DECISIONS = Dialect(_decision_error)  # in the form of D3's own server
