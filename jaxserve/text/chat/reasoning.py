"""How a model marks its reasoning, and which reasoning efforts its template takes."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from jaxserve.errors import RequestError
from jaxserve.request import Thinking
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.grammar.channels import CHANNEL, END, MESSAGE
from jaxserve.text.tokenizer.tokenizer import Tokenizer


class Tags(NamedTuple):
    """`open` and `close` are one token each."""

    open: str
    close: str
    label: str = ""
    starts_answers: bool = False  # the opening may do so as well, up to its last token
    may_recur: bool = False  # in the answer, even with thinking off


THINK = Tags("<think>", "</think>")
_KNOWN = (
    THINK,
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>", "<channel|>", "thought\n", may_recur=True),
)
_HARMONY = Tags(CHANNEL, END, f"analysis{MESSAGE}", starts_answers=True)


class Thoughts(NamedTuple):
    tags: Tags
    closed: Thinking  # for a reply whose prompt has not opened the block

    def after(self, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> Thinking | None:
        """Only the prompt's end counts, so a tag that a user quotes changes nothing."""

        def backwards(ids: Sequence[int]) -> Iterator[int]:
            return (i for i in reversed(ids) if tokenizer.token_bytes(i).strip())

        opening = [*backwards(self.closed.opening)]
        end = [*itertools.islice(backwards(prompt_ids), len(opening))]
        if end[:1] == [self.closed.close_id]:
            return None
        return self.closed._replace(is_open=end == opening)

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.tags.open) > text.rfind(self.tags.close)


class LateThoughts:
    """Sets apart any further block in an answer. It is used as a `ChannelReader` is."""

    def __init__(self, thinking: Thinking) -> None:
        self.is_reasoning = False
        self._thinking = thinking
        self._label: Sequence[int] = ()  # what may still come of it

    def read(self, token_id: int) -> bytes | None:
        thinking, label, self._label = self._thinking, self._label, ()
        if token_id in (thinking.open_id, thinking.close_id):
            self.is_reasoning = token_id == thinking.open_id
            self._label = thinking.label_ids if self.is_reasoning else ()
        elif token_id in label[:1]:
            self._label = label[1:]
        else:
            return None
        return b""


def find_thoughts(tokenizer: Tokenizer, *, is_harmony: bool) -> Thoughts | None:
    for tags in (_HARMONY,) if is_harmony else _KNOWN:
        first, close_id = tokenizer.token_id(tags.open), tokenizer.token_id(tags.close)
        if first is None or close_id is None:
            continue
        ids = (
            tokenizer.encode(tags.open + tags.label, add_special_tokens=False)
            if tags.label
            else [first]
        )
        at = len(ids) - 1 if tags.starts_answers else 0
        lead_ids, label_ids = tuple(ids[:at]), tuple(ids[at + 1 :])
        thinking = Thinking(ids[at], close_id, False, lead_ids=lead_ids, label_ids=label_ids)
        return Thoughts(tags, thinking)
    return None


# The reasoning efforts that a chat template takes, and the nearest one for each of the others.


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


def nearest_efforts(template: ChatTemplate, trained: Sequence[str] = ()) -> dict[str, str]:
    """`trained` has those that the model knows, if its template prints whatever it is given.

    A tie goes to the higher effort, and no wish to think becomes `none`.
    """
    if "reasoning_effort" not in template.source:
        return {}
    taken = [each for each in trained or EFFORTS if _takes(template, each)]
    nearest = {}
    for rank, effort in enumerate(EFFORTS):
        options = [each for each in reversed(taken) if each != "none" or effort == "none"]
        distances = [abs(EFFORTS.index(each) - rank) for each in options]
        nearest[effort] = options[distances.index(min(distances))] if options else effort
    return nearest


def _takes(template: ChatTemplate, effort: str) -> bool:
    """Some refuse an effort that they do not know, and some take it for their highest."""

    def prompt(value: str) -> str | None:
        variables = {"reasoning_effort": value, "enable_thinking": effort != "none"}
        try:
            return template.render([{"role": "user", "content": "Hi"}], variables=variables)
        except RequestError:
            return None

    is_named = re.search(f"[\"']{effort}[\"']", template.source) is not None
    return (found := prompt(effort)) is not None and (is_named or found != prompt("unheard"))
