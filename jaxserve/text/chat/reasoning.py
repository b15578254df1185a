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

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


class Tags(NamedTuple):
    """The markup around a model's reasoning. `open` and `close` are one token each."""

    open: str
    close: str
    label: str = ""  # text that follows `open`
    starts_answers: bool = False  # an answer may begin like the opening, up to its last token
    may_recur: bool = False  # a block may open inside the answer, even with thinking off


THINK = Tags("<think>", "</think>")
_KNOWN_TAGS = (
    THINK,
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>", "<channel|>", "thought\n", may_recur=True),
)
_HARMONY = Tags(CHANNEL, END, f"analysis{MESSAGE}", starts_answers=True)


class ReasoningFormat(NamedTuple):
    """A model's reasoning tags, as text and as token ids."""

    tags: Tags
    closed: Thinking  # for a reply whose prompt has not opened the block

    def after(self, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> Thinking | None:
        """The reasoning block that may follow this prompt, or None if the prompt has closed it.

        Only the prompt's end counts, so a tag that a user quotes changes nothing.
        """

        def backwards(ids: Sequence[int]) -> Iterator[int]:
            return (i for i in reversed(ids) if tokenizer.token_bytes(i).strip())

        opening = [*backwards(self.closed.opening)]
        end = [*itertools.islice(backwards(prompt_ids), len(opening))]
        if end[:1] == [self.closed.close_id]:
            return None
        return self.closed._replace(is_open=end == opening)

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.tags.open) > text.rfind(self.tags.close)


class LateReasoningReader:
    """Finds reasoning blocks that open inside an answer. It has `ChannelReader`'s interface."""

    def __init__(self, thinking: Thinking) -> None:
        self.is_reasoning = False
        self._thinking = thinking
        self._label: Sequence[int] = ()  # the tokens of the label that may still come

    def read(self, token_id: int) -> bytes | None:
        """Return b"" to hide a tag or its label, and None for ordinary text."""
        thinking, label, self._label = self._thinking, self._label, ()
        if token_id in (thinking.open_id, thinking.close_id):
            self.is_reasoning = token_id == thinking.open_id
            self._label = thinking.label_ids if self.is_reasoning else ()
        elif token_id in label[:1]:
            self._label = label[1:]
        else:
            return None
        return b""


def find_reasoning_format(
    tokenizer: Tokenizer, *, is_harmony: bool, lead: str = ""
) -> ReasoningFormat | None:
    """The first known reasoning format whose tags are in the vocabulary.

    `lead` is text that the model writes before it opens its reasoning.
    """
    for tags in (_HARMONY,) if is_harmony else _KNOWN_TAGS:
        first, close_id = tokenizer.token_id(tags.open), tokenizer.token_id(tags.close)
        if first is None or close_id is None:
            continue
        ids = (
            tokenizer.encode(lead + tags.open + tags.label, add_special_tokens=False)
            if tags.label or lead
            else [first]
        )
        at = len(ids) - 1 if tags.starts_answers or lead else 0
        lead_ids, label_ids = tuple(ids[:at]), tuple(ids[at + 1 :])
        thinking = Thinking(ids[at], close_id, False, lead_ids=lead_ids, label_ids=label_ids)
        return ReasoningFormat(tags, thinking._replace(is_lead_matched=tags.starts_answers))
    return None


def nearest_efforts(template: ChatTemplate, trained: Sequence[str] = ()) -> dict[str, str]:
    """Map each reasoning effort to the nearest one that the template takes.

    `trained` lists those that the model knows, for a template that prints whatever it is given. A
    tie goes to the higher effort, and only `none` maps to `none`.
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
    """Whether the template knows this effort. Some refuse unknown ones, some use their highest."""

    def prompt(value: str) -> str | None:
        variables = {"reasoning_effort": value, "enable_thinking": effort != "none"}
        try:
            return template.render([{"role": "user", "content": "Hi"}], variables=variables)
        except RequestError:
            return None

    is_named = re.search(f"[\"']{effort}[\"']", template.source) is not None
    return (rendered := prompt(effort)) is not None and (is_named or rendered != prompt("unheard"))
