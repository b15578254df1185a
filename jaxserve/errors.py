"""Failures whose message is meant for the user."""

import logging
import traceback

INTERNAL = "internal error; the log has the cause"
MAX_MESSAGE_CHARACTERS = 2000


class StartError(Exception):
    """A command cannot start. The message is one line that names the cause."""


class RequestError(ValueError):
    """A request is refused. `param` names the field at fault."""

    def __init__(self, param: str | None, message: str, status: int = 400) -> None:
        message = message[:MAX_MESSAGE_CHARACTERS]  # it may quote the request
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.status = status
        self.reason = message

    def __reduce__(self) -> tuple[type, tuple[str | None, str, int]]:
        """Make the error picklable, so that the core's process can send it to the front end's."""
        return RequestError, (self.param, self.reason, self.status)


def over_window(param: str, detail: str, window: int, *, by_prompt: bool = True) -> RequestError:
    """The error for a request that does not fit the context window.

    Clients recognise an overflow by its wording, so the message has the phrases that LangChain,
    Claude Code and LiteLLM look for.
    """
    cause = f"prompt is too long: {detail}" if by_prompt else detail
    limit = f"this model's maximum context length is {window} tokens"
    return RequestError(param, f"{cause}; {limit} (context_length_exceeded)")


class AttachmentError(RequestError):
    """An image or a file that the user has just attached cannot be read."""


class DecisionError(RequestError):
    """A request to a decision model is refused. `detail` is a message, or `invalid_questions`."""

    def __init__(self, detail: str | dict[str, dict[str, str]]) -> None:
        super().__init__(None, str(detail), status=422)
        self.detail = detail


class EngineError(RuntimeError):
    """An accepted request could not be finished."""

    status = 500


class ShuttingDown(EngineError):
    status = 503

    def __str__(self) -> str:
        return "the server is shutting down"


class Unavailable(EngineError):
    """A model cannot take requests for now. The message says why."""

    status = 503


class Asleep(EngineError):
    status = 503

    def __str__(self) -> str:
        return "the engine is asleep; call wake_up first"


def release_frames(error: BaseException | None) -> None:
    """Clear the variables in an error's tracebacks, which may keep a half-loaded model alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def log_without_text(logger: logging.Logger, summary: str, error: BaseException) -> None:
    """Log an exception's type and frames but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s with %s\n%s", summary, type(error).__name__, frames.rstrip())
