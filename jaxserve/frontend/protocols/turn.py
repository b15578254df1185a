"""What the chat dialects share: making a task from a body, and items from the task's events."""

import abc
import contextlib
import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

import pydantic_core

from jaxserve.frontend.protocols.reply import Json, OnEnd, Reply
from jaxserve.frontend.protocols.schemas import TurnBody
from jaxserve.frontend.tasks.chat import (
    Arguments,
    CallBegun,
    ChatTask,
    Ended,
    Event,
    Reasoning,
    chat_format,
)
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from jaxserve.request import Structure, Update
from jaxserve.text.settings import TextSettings


class TurnReply(Reply):
    """The reply to one turn of a conversation, in any dialect."""

    CAN_SEAL = False  # whether the dialect has a field for sealed reasoning
    _body: TurnBody

    def __init__(self, builder: RequestBuilder, body: TurnBody, answer: Structure) -> None:
        client = builder.client
        chat_input = body.chat_input(
            client.text.sampling_defaults, client.config.compress_reasoning
        )
        self._task = ChatTask(builder, chat_input, answer)
        super().__init__(builder, body, self._task.requests)
        if self._task.compressed:
            self.batches = self._task.compressed.batches

    @staticmethod
    def structure(text: TextSettings, body: TurnBody) -> Structure:
        return chat_format(text).answer(body.grammar(), body.tool_use(), body.chat.continues)

    def events(self, update: Update) -> list[Event]:
        shows = self._body.include_reasoning and (self.CAN_SEAL or not self._body.seal_reasoning)
        return [e for e in self._task.events(update) if shows or not isinstance(e, Reasoning)]

    @property
    def compression_fields(self) -> Json:
        """The `reasoning_compression` field of a reply that has ended, if it was compressed."""
        compressed = self._task.compressed
        return {"reasoning_compression": asdict(compressed.report)} if compressed else {}


@dataclass
class Item:
    """A run of reasoning, a run of text, or a call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call: CallBegun | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def arguments_of(item: Item) -> Json:
    """A call's arguments, parsed as far as they were written."""
    try:
        arguments = pydantic_core.from_json(item.text, allow_partial="trailing-strings")
        json.dumps(arguments, allow_nan=False)
    except ValueError:  # nothing yet, half of a surrogate pair, or a number beyond any float
        return {}
    return arguments


class ItemsReply(TurnReply):
    """A reply of one choice, as items that open, grow and close.

    Subclasses render each of those as frames. A whole reply runs the same code and drops the
    frames.
    """

    CAN_SEAL = True

    def __init__(self, builder: RequestBuilder, body: TurnBody, answer: Structure) -> None:
        super().__init__(builder, body, answer)
        self._items: list[Item] = []
        self._ended: Ended | None = None

    def render(self, updates: Sequence[Update]) -> Json:
        list(self._frames(updates[0]))
        return self._whole()

    async def chunks(self, on_end: OnEnd) -> AsyncGenerator[list[Json], None]:
        if first := [*self._accepted()]:
            yield first
        async with contextlib.aclosing(self.batches(on_end)) as batches:
            async for batch in batches:
                yield [frame for update in batch for frame in self._frames(update)]

    def _frames(self, update: Update) -> Iterator[Json]:
        self._count(update)
        if update.is_first:
            yield from self._started()
        for event in self.events(update):
            if isinstance(event, Ended):
                self._ended = event
                yield from self._close_last()
                yield from self._finished()
            elif isinstance(event, CallBegun):
                yield from self._begin(Item("call", len(self._items), event))
            else:
                item = Item(
                    "reasoning" if isinstance(event, Reasoning) else "text", len(self._items)
                )
                if not isinstance(event, Arguments) and not (
                    self._items and self._items[-1].kind == item.kind
                ):
                    yield from self._begin(item)
                self._items[-1].pieces.append(event.text)
                if not self._is_sealed(self._items[-1]):
                    yield from self._grown(self._items[-1], event.text)

    def _is_sealed(self, item: Item) -> bool:
        return item.kind == "reasoning" and self._body.seal_reasoning

    def _begin(self, item: Item) -> Iterator[Json]:
        yield from self._close_last()
        self._items.append(item)
        yield from self._opened(item)

    def _close_last(self) -> Iterator[Json]:
        return self._closed(self._items[-1]) if self._items else iter(())

    def _accepted(self) -> Iterator[Json]:
        """The frames that go out at once, while the request may still wait."""
        return iter(())

    def _started(self) -> Iterator[Json]:
        """The frames that go out when the prompt has been read."""
        return iter(())

    @abc.abstractmethod
    def _opened(self, item: Item) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _grown(self, item: Item, text: str) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _closed(self, item: Item) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _finished(self) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _whole(self) -> Json: ...
