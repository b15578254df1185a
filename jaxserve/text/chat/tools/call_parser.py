"""Split an answer into content and tool calls, as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxserve.request import CallStart
from jaxserve.text.chat.tools.call_format import CallFormat, Reader, Reading
from jaxserve.text.tokenizer.detokenizer import ContentSplitter


@dataclass
class CallFragment:
    """The part of one tool call that has just arrived."""

    index: int
    name: str | None = None  # in a call's first fragment
    arguments: str = ""


@dataclass
class Parsed:
    """What one piece of an answer adds to its content and its tool calls."""

    content: str = ""
    calls: list[CallFragment] = field(default_factory=list)  # one for each call that grew


class CallParser:
    """Parses one choice's streamed answer. Whitespace before and between calls is not content.

    `readers` maps each tool's name to the parser of its arguments.
    """

    def __init__(
        self, call_format: CallFormat, readers: Mapping[str, Reader], start: CallStart
    ) -> None:
        self.num_calls = 0
        self.is_in_call = False
        self._format, self._readers = call_format, readers
        self._splitter = ContentSplitter(start)
        # By call index, the name and the pieces of arguments that the current `feed` has read.
        self._calls: dict[int, tuple[str | None, list[str]]] = {}
        self._reader = self._read()
        next(self._reader)

    def feed(self, text: str, *, is_last: bool = False) -> Parsed:
        content, markup = self._splitter.feed(text, is_last=is_last)
        for character in markup:
            self._reader.send(character)
        calls = [
            CallFragment(at, name, "".join(pieces)) for at, (name, pieces) in self._calls.items()
        ]
        self._calls = {}
        return Parsed(content, calls)

    def _read(self) -> Reading:
        while (first := (yield)) != self._format.list_end:
            if first.isspace():
                continue
            self.is_in_call = True
            if (name := (yield from self._format.read_name())) is not None:
                self._calls[self.num_calls] = name, []
                self.num_calls += 1
                yield from self._readers[name](self._add_arguments)
                yield from self._format.read_close()
            self.is_in_call = False
        while True:
            yield

    def _add_arguments(self, text: str) -> None:
        self._calls.setdefault(self.num_calls - 1, (None, []))[1].append(text)
