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
        """So that it can pass from the core's process to the front end's."""
        return RequestError, (self.param, self.reason, self.status)


def over_window(param: str, detail: str, window: int, *, by_prompt: bool = True) -> RequestError:
    """Clients tell an overflow by its words: LangChain's, Claude Code's and LiteLLM's are here."""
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


class Asleep(EngineError):
    status = 503

    def __str__(self) -> str:
        return "the engine is asleep; call wake_up first"


def release_frames(error: BaseException | None) -> None:
    """A traceback keeps its frames' variables alive, and with them a half-loaded model."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def log_without_text(logger: logging.Logger, summary: str, error: BaseException) -> None:
    """An exception's message may quote a prompt, so only its type and its frames are logged."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s with %s\n%s", summary, type(error).__name__, frames.rstrip())
