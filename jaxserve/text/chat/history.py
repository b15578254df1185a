"""Fit a conversation to a template that refuses some orders of roles, or drops their text."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from jaxserve.errors import RequestError
from jaxserve.text.chat.tools.call_format import Message
from jaxserve.text.chat.tools.prompting import joined, spell_out_tools

Messages = Sequence[Message]
_MARK = re.compile(r"text(\d+)here")


def render_all_messages(render: Callable[[Messages], str], messages: Messages) -> str:
    """Render the least changed arrangement of the messages that loses no message's text.

    If all lose some, the first that renders is taken. If none renders, the first error is raised.
    """
    outcomes: list[str | RequestError] = []
    for arranged, _ in itertools.groupby(_arrangements(messages)):
        try:
            outcomes.append(prompt := render(arranged))
            if _keeps_all(render, arranged):
                return prompt
        except RequestError as error:
            outcomes.append(error)
    for outcome in outcomes:
        if isinstance(outcome, str):
            return outcome
    assert isinstance(outcomes[0], RequestError)
    raise outcomes[0]


def _keeps_all(render: Callable[[Messages], str], messages: Messages) -> bool:
    """Whether the template prints every message's text.

    It is tried with a marker in place of each text, since a template may trim or quote the real
    one.
    """
    marked = {
        at
        for at, message in enumerate(messages)
        if message["content"] and "tool_calls" not in message
    }
    stand_ins = [
        {**message, "content": f"text{at}here"} if at in marked else message
        for at, message in enumerate(messages)
    ]
    return set(map(str, marked)) <= set(_MARK.findall(render(stand_ins)))


def _arrangements(messages: Messages) -> Iterator[Messages]:
    """Yield rearrangements of the conversation, from the least changed to the most.

    A later system message becomes a user's where it stands, which keeps the prefix cached.
    """
    yield messages
    num_system = sum(
        1 for _ in itertools.takewhile(lambda message: message["role"] == "system", messages)
    )
    system, turns = _alternating(messages[:num_system]), messages[num_system:]
    yield [*system, *turns]
    turns = [*map(_system_as_user, turns)]
    yield [*system, *turns]
    yield [*system, *_with_results_answered(turns)]
    # Some templates refuse an empty turn, or do not count a quoted tool result as a user's turn.
    nonempty = [
        message
        for message in turns
        if message["role"] != "assistant" or message["content"] or "tool_calls" in message
    ]
    answered = ([*_with_results_answered(variant)] for variant in (turns, nonempty))
    for variant in (turns, *answered):
        yield from _in_strict_order(system, variant)
    yield [*system, *_alternating(nonempty)]
    yield [*system, {"role": "user", "content": ""}, *turns]
    # Calls as plain text come last, since the model was not trained on this markup.
    for variant in (turns, nonempty):
        yield from _in_strict_order(system, spell_out_tools(variant, ()))


def _in_strict_order(system: Messages, turns: Messages) -> Iterator[Messages]:
    """Yield the turns with a user first and roles alternating, then also with no system role."""
    opening = [] if turns and turns[0]["role"] == "user" else [{"role": "user", "content": ""}]
    yield [*system, *_alternating([*opening, *turns])]
    yield _alternating([*map(_system_as_user, system), *opening, *turns])


def _with_results_answered(messages: Messages) -> Iterator[Message]:
    """Put a non-empty assistant turn between a tool and a user, as Mistral's templates require."""
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        if (before["role"], message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": " "}
        yield message


def _system_as_user(message: Message) -> Message:
    return {**message, "role": "user"} if message["role"] == "system" else message


def _alternating(messages: Messages) -> list[Message]:
    """Merge consecutive messages of one role into one. Tool results stay apart."""
    merged: list[Message] = []
    for role, group in itertools.groupby(messages, lambda turn: turn["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1:
            merged += run
            continue
        message = {key: value for turn in run for key, value in turn.items()}
        for key in message.keys() & {"content", "reasoning_content", "reasoning"}:
            message[key] = joined([turn.get(key) for turn in run], "\n\n")
        if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
            message["tool_calls"] = calls
        merged.append(message)
    return merged
