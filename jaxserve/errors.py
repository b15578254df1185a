"""Failures whose message is meant for the user."""


class StartError(Exception):
    """A command cannot start. The message is one line that names the cause."""


class RequestError(ValueError):
    """A request is refused. `param` names the field at fault."""

    def __init__(self, param: str | None, message: str, status: int = 400) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.status = status


class EngineError(RuntimeError):
    """An accepted request could not be finished."""
