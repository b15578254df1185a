"""Split an answer into content and tool calls, as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxserve.text.tools.call_format import (
    CLOSE_TAG,
    OPEN_TAG,
    CallFormat,
    Reading,
    Tool,
    read_until,
)


@dataclass
class CallFragment:
    index: int
    name: str | None = None  # in a call's first fragment
    arguments: str = ""


@dataclass
class Parsed:
    content: str = ""
    calls: list[CallFragment] = field(default_factory=list)  # one for each call that grew


class CallParser:
    """Space before and between calls is not content. With `calls_or_content`, there is only one."""

    def __init__(
        self, call_format: CallFormat, tools: Mapping[str, Tool], *, calls_or_content: bool = False
    ) -> None:
        self.num_calls = 0
        self.is_in_call = False
        self._format = call_format
        self._tools = tools
        self._calls_or_content = calls_or_content
        self._parsed = Parsed()
        self._held = ""  # space, and then what may be the start of a tag
        self._reader = self._read()
        next(self._reader)

    def feed(self, text: str, *, is_last: bool = False) -> Parsed:
        for character in text:
            self._reader.send(character)
        parsed, self._parsed = self._parsed, Parsed()
        if is_last and self._held:
            parsed.content += self._held
        return parsed

    def _read(self) -> Reading:
        yield from self._read_content()
        while True:
            self.is_in_call = True
            yield from read_until(self._format.before_name)
            name = yield from read_until(self._format.after_name)
            self._parsed.calls.append(CallFragment(self.num_calls, name))
            self.num_calls += 1
            yield from self._format.read_arguments(self._tools[name], self._add_arguments)
            yield from read_until(CLOSE_TAG)
            self.is_in_call = False
            yield from read_until(OPEN_TAG[0])

    def _read_content(self) -> Reading:
        has_content = False
        while not self._held.endswith(OPEN_TAG):
            character = yield
            self._held += character
            while self._held and (
                (has_content and self._calls_or_content)
                or not OPEN_TAG.startswith(self._held.lstrip())
            ):
                self._parsed.content += self._held[0]
                self._held, has_content = self._held[1:], True
        self._held = ""

    def _add_arguments(self, text: str) -> None:
        if not self._parsed.calls:
            self._parsed.calls.append(CallFragment(self.num_calls - 1))
        self._parsed.calls[-1].arguments += text
