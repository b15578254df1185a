"""What the formats of tool calls share. The defaults put each call between two tags."""

import abc
import itertools
import re
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from jaxserve.text.grammar.lark_writer import ANY_TEXT, literal
from jaxserve.text.grammar.schemas.rewriting import Policy

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
Message = Mapping[str, Any]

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


class ToolUse(NamedTuple):
    """A named function is `required`, with that tool alone and no parallel calls."""

    tools: Sequence[Tool]
    choice: Literal["none", "auto", "required"]
    is_parallel: bool


class CallFormat(abc.ABC):
    """A call is a tag, `before_name`, the name, `after_name`, the arguments, `ending`, `close_tag`.

    It is sent to the sandbox, and writes its rules there.
    """

    tags: tuple[str, ...] = (OPEN_TAG,)  # any of which starts the calls
    close_tag = CLOSE_TAG
    before_name: str
    after_name: str
    ending: str
    no_arguments = "{}"
    list_end = ""  # the character that follows the last call, if any does
    words: tuple[str, ...] = ()  # other markup that a tokenizer may have as one token
    stop_words: tuple[str, ...] = ()  # tokens with which the model waits for results
    efforts: tuple[str, ...] = ()  # that its models know, if their templates take any
    follows_text = True  # calls may

    def __init__(self, token_id: Callable[[str], int | None] = lambda _: None) -> None:
        """`token_id` finds an added token."""
        ids = {word: token_id(word) for word in (*self.tags, self.close_tag, *self.words)}
        self.token_ids = {word: own for word, own in ids.items() if own is not None}

    def spell(self, text: str) -> str:
        """As Lark. No grammar can spell an added token, and a tag that is not one must be spelt."""
        ids = self.token_ids
        pieces = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
        return " ".join(f"<[{ids[x]}]>" if x in ids else literal(x) for x in pieces if x)

    def starts(self, tools: Sequence[Tool]) -> Sequence[str]:
        """The texts at which an answer turns into calls."""
        return self.tags

    def answer_rules(self, use: ToolUse, has_content: bool) -> list[str]:
        """Lark that defines `start`. It may use `call`, which has no tags, TEXT and @content."""
        tags = " | ".join(map(self.spell, self.tags))
        options = [f"SPACE? ({tags}) calls"]
        lines = [f"calls: {self.calls_rule(use.is_parallel)}", "SPACE: /\\n\\n?/"]
        if use.choice == "auto" and has_content:
            options.append("@content")
        elif use.choice == "auto":
            options = ["TEXT?"]
            for index, tag in enumerate(self.tags):
                if tag in self.token_ids:
                    options.append(f"TEXT? {self.spell(tag)} calls")
                else:
                    options.append(f"opening_{index} calls")
                    lines.append(f"opening_{index}[lazy]: {ANY_TEXT} {literal(tag)}")
        return [f"start: {' | '.join(options)}", *lines]

    def calls_rule(self, is_parallel: bool) -> str:
        """What follows the first tag."""
        one = f"call {self.spell(self.close_tag)}"
        return f"{one} (SPACE? {self.spell(self.tags[0])} {one})* SPACE?" if is_parallel else one

    def call_rule(self, name: str, arguments: str) -> str:
        head = self.spell(self.before_name + name + self.after_name)
        return f"{head} {arguments} {self.spell(self.ending)}"

    def text_rule(self, tools: Sequence[Tool]) -> str:
        """Text that no parser takes for a call."""
        tags = any_of(filter(None, (*self.starts(tools), self.close_tag)))
        return f"{ANY_TEXT} & ~({ANY_TEXT} {tags} {ANY_TEXT})"

    def framed(self, rule: str) -> list[str]:
        """Lark that defines `start` as an answer with that content."""
        return [f"start: {rule}"]

    def continuing(self) -> Self:
        """For a reply that goes on from the last message's text."""
        return self

    def read_name(self) -> Reading:
        """From a call's second character up to its arguments -> the name, or None for no call."""
        yield from read_until((self.before_name or self.tags[0])[1:])
        return (yield from read_until(self.after_name))

    def read_close(self) -> Reading:
        """What must follow a call's `ending`."""
        yield from read_until(self.close_tag)

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        """Both as the templates of this format want them."""
        return messages, tools

    def written(self, functions: Sequence[Message]) -> str | None:
        """Past calls as the model writes them, for a template that would leave them out."""
        return None

    def new_id(self) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"

    @abc.abstractmethod
    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        """Lark lines that define `rule` as arguments that fit the tool's rewritten parameters."""

    @abc.abstractmethod
    def reader(self, tool: Tool) -> Reader:
        """All work on the schema is done here, and none while a reply is read."""


def any_of(texts: Iterable[str]) -> str:
    """A Lark terminal. Each text is cut in two, or the grammar would seem to spell a token."""
    return f"({' | '.join(f'{literal(text[:1])} {literal(text[1:])}' for text in texts)})"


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


# Fit past calls to a template that has room for only one in a message.


def one_by_one(messages: Sequence[Message]) -> list[Message]:
    """Each of several calls gets a message of its own, which its result follows."""
    turns: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        own = list(run)
        if is_result and turns and turns[-1].get("tool_calls"):
            turns += _apart(turns.pop(), own)
        else:
            turns += own
    return [part for each in turns for part in _apart(each, [])]


def _apart(message: Message, results: list[Message]) -> list[Message]:
    """Results are matched by id, and otherwise taken in order."""
    if len(calls := message.get("tool_calls", ())) < 2:
        return [message, *results]
    ids = [str(call.get("id")) for call in calls]
    places = {own: at for at, own in enumerate(ids)} if len({*ids}) == len(ids) else {}
    bare = {"role": "assistant", "content": ""}
    rounds: list[list[Message]] = [
        [{**(bare if at else message), "tool_calls": [call]}] for at, call in enumerate(calls)
    ]
    for at, result in enumerate(results):
        rounds[places.get(str(result.get("tool_call_id")), min(at, len(calls) - 1))].append(result)
    return [each for own in rounds for each in own]
