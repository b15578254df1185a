"""The plan of one step: its decoding rows as arrays, and then its prefills."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxserve.config import NO_STATE
from jaxserve.core.scheduling.drafts import Drafts
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.request import ImageInput


class StateUse(NamedTuple):
    """Which recurrent states a row reads and writes."""

    read: int = NO_STATE
    write: int = NO_STATE
    snapshot: int = NO_STATE
    snapshot_after: int = 0  # tokens of a prefill; a decode's is at its next page boundary


class Prefill(NamedTuple):
    """A chunk of one sequence's known tokens."""

    sequence: Sequence
    start: int  # position of its first token
    num_tokens: int
    samples: bool
    scored: range = range(0)  # positions whose logits score the prompt's next token
    states: StateUse = StateUse()


@dataclass(eq=False)
class Plan:
    """The rows of one step. Decodes come first, so each of their tokens has its node's index."""

    decodes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))  # slots
    prefills: list[Prefill] = field(default_factory=list)
    drafts: Drafts | None = None  # of every decode
    decode_states: np.ndarray | None = None  # i32[decodes, 4] under a hybrid model: a StateUse
    admitted: list[Sequence] = field(default_factory=list)  # whose slots must be written first
    # Sequences that are held until these images of theirs have been encoded.
    unencoded: list[tuple[Sequence, list[ImageInput]]] = field(default_factory=list)
    num_preempted: int = 0

    def __bool__(self) -> bool:
        return bool(len(self.decodes) or self.prefills)

    @property
    def decode_tokens(self) -> np.ndarray:
        """The number of tokens in each decode's row, drafts included."""
        return self.drafts.num_tokens if self.drafts else np.ones(len(self.decodes), np.int32)

    @property
    def num_decode_tokens(self) -> int:
        return len(self.decodes) + (self.drafts.total if self.drafts else 0)

    @property
    def num_tokens(self) -> int:
        return self.num_decode_tokens + sum(prefill.num_tokens for prefill in self.prefills)

    @property
    def num_nodes(self) -> int:
        return self.num_decode_tokens + sum(prefill.samples for prefill in self.prefills)

    @property
    def sampling(self) -> np.ndarray:
        """The slots of the rows that yield tokens: the decodes, and then each last prefill."""
        last = [prefill.sequence.slot for prefill in self.prefills if prefill.samples]
        return np.concatenate([self.decodes, last]) if last else self.decodes

    def first_nodes(self, num_sampling: int) -> np.ndarray:
        """The index of the first node of each row that samples."""
        if not self.drafts:
            return np.arange(num_sampling)
        lengths = np.ones(num_sampling, np.int32)
        lengths[: len(self.decodes)] = self.drafts.num_tokens
        return lengths.cumsum() - lengths
