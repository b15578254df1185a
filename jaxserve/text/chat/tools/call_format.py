"""The base class of tool call formats, and what they share. By default a call is between tags."""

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

# A parser that is sent the reply a character at a time, so how it was split cannot matter.
Reading = Generator[None, str, Any]
# A reader consumes one call's arguments and its `ending`, and emits the arguments as JSON.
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
        """Whether it has no parameters, or lists none. A bare object, in contrast, takes any."""
        keywords = self.parameters.keys() - {"type", "title", "description", "$schema"}
        lists_properties = "properties" in keywords or not self.parameters
        return (
            lists_properties
            and not any(self.parameters[keyword] for keyword in keywords)
            and self.parameters.get("additionalProperties") != {}
        )


class ToolUse(NamedTuple):
    """A request's tools and how it may call them.

    Naming a function is `required`, with that tool alone and no parallel calls.
    """

    tools: Sequence[Tool]
    choice: Literal["none", "auto", "required"]
    is_parallel: bool


class CallFormat(abc.ABC):
    """How a model writes tool calls: their grammar, their parser, and their place in a prompt.

    A call is a tag, `before_name`, the name, `after_name`, the arguments, `ending` and `close_tag`.
    The object is pickled to the sandbox, and writes its grammar rules there.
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
    efforts: tuple[
        str, ...
    ] = ()  # reasoning efforts that its models know, if their templates take any
    follows_text = True  # whether calls may come after text
    before_thinking = ""  # what its models write before the tag that opens their reasoning

    def __init__(self, token_id: Callable[[str], int | None] = lambda _: None) -> None:
        """`token_id` looks up an added token's id."""
        ids = {word: token_id(word) for word in (*self.tags, self.close_tag, *self.words)}
        self.token_ids = {word: word_id for word, word_id in ids.items() if word_id is not None}

    def spell(self, text: str) -> str:
        """Write a text as Lark: added tokens by id, as no literal matches them, the rest quoted."""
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
        """The Lark for all that follows the first tag."""
        one = f"call {self.spell(self.close_tag)}"
        return f"{one} (SPACE? {self.spell(self.tags[0])} {one})* SPACE?" if is_parallel else one

    def call_rule(self, name: str, arguments: str) -> str:
        """The Lark for one call without its tags. `arguments` names the rule for those."""
        head = self.spell(self.before_name + name + self.after_name)
        return f"{head} {arguments} {self.spell(self.ending)}"

    def text_rule(self, tools: Sequence[Tool]) -> str:
        """A Lark terminal for text that no parser takes for a call."""
        tags = any_of(filter(None, (*self.starts(tools), self.close_tag)))
        return f"{ANY_TEXT} & ~({ANY_TEXT} {tags} {ANY_TEXT})"

    def framed(self, rule: str) -> list[str]:
        """Lark that defines `start` as an answer whose content matches `rule`."""
        return [f"start: {rule}"]

    def continuing(self) -> Self:
        """The format for a reply that continues the last message's text."""
        return self

    def read_name(self) -> Reading:
        """Read from a call's second character to its arguments. Returns its name, or None."""
        yield from read_until((self.before_name or self.tags[0])[1:])
        return (yield from read_until(self.after_name))

    def read_close(self) -> Reading:
        """Read what must follow a call's `ending`."""
        yield from read_until(self.close_tag)

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        """Rewrite the messages and tools as the templates of this format expect them."""
        return messages, tools

    def render_calls(self, functions: Sequence[Message]) -> str | None:
        """Render past calls as the model writes them, for a template that would leave them out."""
        return None

    def new_id(self) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"

    @abc.abstractmethod
    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        """Lark lines that define `rule` as arguments that fit the tool's rewritten parameters."""

    @abc.abstractmethod
    def reader(self, tool: Tool) -> Reader:
        """Make the parser of a tool's arguments. All work on the schema is done here, up front."""


def any_of(texts: Iterable[str]) -> str:
    """A Lark terminal for any of the texts, each cut in two so as not to look like a token."""
    return f"({' | '.join(f'{literal(text[:1])} {literal(text[1:])}' for text in texts)})"


def read_until(marker: str, emit: Callable[[str], None] = lambda text: None) -> Reading:
    """Read through `marker`, and return the text before it.

    Each character is emitted once it cannot be part of the marker.
    """
    text, held = [], ""
    while held != marker:
        held += yield
        while not marker.startswith(held):
            text.append(held[0])
            emit(held[0])
            held = held[1:]
    return "".join(text)


def one_call_per_message(messages: Sequence[Message]) -> list[Message]:
    """Give each past call its own message, followed by its result, for templates that need it."""
    turns: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        if is_result and turns and turns[-1].get("tool_calls"):
            turns += _split_calls(turns.pop(), group)
        else:
            turns += group
    return [part for message in turns for part in _split_calls(message, [])]


def _split_calls(message: Message, results: list[Message]) -> list[Message]:
    """Split one message's calls, and put each result after its call: by id, or else in order."""
    if len(calls := message.get("tool_calls", ())) < 2:
        return [message, *results]
    ids = [str(call.get("id")) for call in calls]
    places = {call_id: at for at, call_id in enumerate(ids)} if len({*ids}) == len(ids) else {}
    bare = {"role": "assistant", "content": ""}
    rounds: list[list[Message]] = [
        [{**(bare if at else message), "tool_calls": [call]}] for at, call in enumerate(calls)
    ]
    for at, result in enumerate(results):
        rounds[places.get(str(result.get("tool_call_id")), min(at, len(calls) - 1))].append(result)
    return [turn for turns in rounds for turn in turns]
