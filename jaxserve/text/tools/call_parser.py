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
        # What the text that is being fed has brought: content, and by call its name and arguments.
        self._content: list[str] = []
        self._calls: dict[int, tuple[str | None, list[str]]] = {}
        self._space: list[str] = []  # that may stand before a tag
        self._tag = ""  # what may be the start of one
        self._reader = self._read()
        next(self._reader)

    def feed(self, text: str, *, is_last: bool = False) -> Parsed:
        for character in text:
            self._reader.send(character)
        if is_last:
            self._content += [*self._space, self._tag]
        calls = [CallFragment(at, name, "".join(own)) for at, (name, own) in self._calls.items()]
        parsed, self._content, self._calls = Parsed("".join(self._content), calls), [], {}
        return parsed

    def _read(self) -> Reading:
        yield from self._read_content()
        while True:
            self.is_in_call = True
            yield from read_until(self._format.before_name)
            name = yield from read_until(self._format.after_name)
            self._calls[self.num_calls] = name, []
            self.num_calls += 1
            yield from self._format.read_arguments(self._tools[name], self._add_arguments)
            yield from read_until(CLOSE_TAG)
            self.is_in_call = False
            yield from read_until(OPEN_TAG[0])

    def _read_content(self) -> Reading:
        has_content = False
        while self._tag != OPEN_TAG:
            self._tag += yield
            while self._tag:
                may_call = not (has_content and self._calls_or_content)
                if may_call and OPEN_TAG.startswith(self._tag):
                    break
                first, self._tag = self._tag[0], self._tag[1:]
                self._space.append(first)
                if not (may_call and first.isspace()):
                    self._content += self._space
                    self._space, has_content = [], True
        self._space, self._tag = [], ""

    def _add_arguments(self, text: str) -> None:
        self._calls.setdefault(self.num_calls - 1, (None, []))[1].append(text)
