"""Fit a conversation to a template that refuses some orders of roles, or drops their text."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from jaxserve.errors import RequestError
from jaxserve.text.chat.tools.call_format import Message
from jaxserve.text.chat.tools.prompting import joined, spell_out_tools

Messages = Sequence[Message]
_MARK = re.compile(r"text(\d+)here")


def render_whole(render: Callable[[Messages], str], messages: Messages) -> str:
    """The prompt of the least changed arrangement that loses no message's text."""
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
    """Tried with a mark in place of each text, since a template may trim or quote the real one."""
    marked = {
        at for at, each in enumerate(messages) if each["content"] and "tool_calls" not in each
    }
    stand_ins = [
        {**each, "content": f"text{at}here"} if at in marked else each
        for at, each in enumerate(messages)
    ]
    return set(map(str, marked)) <= set(_MARK.findall(render(stand_ins)))


def _arrangements(messages: Messages) -> Iterator[Messages]:
    """A later system message becomes a user's where it stands, which keeps the prefix cached."""
    yield messages
    count = sum(1 for _ in itertools.takewhile(lambda each: each["role"] == "system", messages))
    system, turns = _alternating(messages[:count]), messages[count:]
    yield [*system, *turns]
    turns = [*map(_without_system, turns)]
    yield [*system, *turns]
    yield [*system, *_with_results_answered(turns)]
    # Some refuse an empty turn, and some take a user who quotes a tool's result for no user.
    said = [
        each
        for each in turns
        if each["role"] != "assistant" or each["content"] or "tool_calls" in each
    ]
    answered = ([*_with_results_answered(own)] for own in (turns, said))
    for own in (turns, *answered):
        yield from _in_strict_order(system, own)
    yield [*system, *_alternating(said)]
    yield [*system, {"role": "user", "content": ""}, *turns]
    # Only now, since a model has never seen its calls in this markup.
    for own in (turns, said):
        yield from _in_strict_order(system, spell_out_tools(own, ()))


def _in_strict_order(system: Messages, turns: Messages) -> Iterator[Messages]:
    """A user first, and no role twice running. Then the same without a system message."""
    opening = [] if turns and turns[0]["role"] == "user" else [{"role": "user", "content": ""}]
    yield [*system, *_alternating([*opening, *turns])]
    yield _alternating([*map(_without_system, system), *opening, *turns])


def _with_results_answered(messages: Messages) -> Iterator[Message]:
    """Mistral's templates want an assistant, who says something, between a tool and a user."""
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        if (before["role"], message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": " "}
        yield message


def _without_system(message: Message) -> Message:
    return {**message, "role": "user"} if message["role"] == "system" else message


def _alternating(messages: Messages) -> list[Message]:
    """With each run of one role as one message. Tool results stay apart."""
    merged: list[Message] = []
    for role, group in itertools.groupby(messages, lambda each: each["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1:
            merged += run
            continue
        message = {key: value for each in run for key, value in each.items()}
        for key in message.keys() & {"content", "reasoning_content", "reasoning"}:
            message[key] = joined([each.get(key) for each in run], "\n\n")
        if calls := [call for each in run for call in each.get("tool_calls", ())]:
            message["tool_calls"] = calls
        merged.append(message)
    return merged
