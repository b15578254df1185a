"""Fit past calls to a template that has room for only one in a message."""

import itertools
from collections.abc import Sequence

from jaxserve.text.chat.tools.call_format import Message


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
