"""What the formats share: both put each call between the same two tags."""

import abc
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

from jaxserve.text.schemas.rewriting import Policy

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"

# A reader is sent the reply a character at a time, so how it was split cannot matter.
Reading = Generator[None, str, Any]
# It reads up to the end of a format's `ending`, and emits the arguments as JSON as they form.
Reader = Callable[[Callable[[str], None]], Reading]


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    is_strict: bool = False
    closes_objects: bool = False
    keeps_order: bool = False  # of its keys, though it is not strict

    @property
    def is_ordered(self) -> bool:
        return self.is_strict or self.keeps_order

    @property
    def policy(self) -> Policy:
        return Policy(self.is_strict, not self.is_strict, self.closes_objects)

    @property
    def takes_nothing(self) -> bool:
        """It has no parameters, or lists none. A bare object, in contrast, takes any."""
        said = self.parameters.keys() - {"type", "title", "description", "$schema"}
        is_listing = "properties" in said or not self.parameters
        return (
            is_listing
            and not any(self.parameters[keyword] for keyword in said)
            and self.parameters.get("additionalProperties") != {}
        )


class CallFormat(abc.ABC):
    """The text between the tags: `before_name`, the name, `after_name`, the arguments, `ending`."""

    before_name: str
    after_name: str
    ending: str
    no_arguments: str

    @abc.abstractmethod
    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        """Lark lines that define `rule` as arguments that fit the tool's rewritten parameters."""

    @abc.abstractmethod
    def reader(self, tool: Tool) -> Reader:
        """All work on the schema is done here, and none while a reply is read."""


def read_until(marker: str, emit: Callable[[str], None] = lambda text: None) -> Reading:
    """-> the text before the marker. Each piece is emitted once it cannot be part of the marker."""
    text, held = [], ""
    while held != marker:
        held += yield
        while not marker.startswith(held):
            text.append(held[0])
            emit(held[0])
            held = held[1:]
    return "".join(text)
