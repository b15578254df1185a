"""Record the experts that each token was routed to, for the requests that ask for them.

The host keeps a copy by KV page, so that a hit in the prefix cache has its tokens' experts too.
"""

import numpy as np

from jaxserve.config import PAGE_TOKENS
from jaxserve.core.runtime.step_runner import Step
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.core.scheduling.slots import Slots


class RoutingRecorder:
    """Collects i16[tokens, layers, K] for each sequence, as its tokens are first computed.

    A sequence that is preempted computes them again, perhaps with newer weights. The first record
    stands, since that is what its reply was sampled from.
    """

    def __init__(self, slots: Slots, num_pages: int, shape: tuple[int, int]) -> None:
        self._slots = slots
        self._by_page = np.zeros((num_pages, PAGE_TOKENS, *shape), np.int16)
        self._records: dict[Sequence, tuple[int, list[np.ndarray]]] = {}  # tokens, and their parts

    def record(self, step: Step, nodes: np.ndarray, counts: np.ndarray) -> None:
        """Record a step whose tokens have been committed.

        Each decode kept `counts` tokens, which were chosen at the first of its `nodes`.
        """
        plan, slots = step.plan, self._slots
        routing = np.concatenate([download.wait() for download in step.routing])
        for row in np.flatnonzero(slots.wants_routing[plan.decodes]):
            slot, kept = plan.decodes[row], nodes[row, : counts[row]]
            if len(kept):
                self._add(slots.sequences[slot], slots.num_tokens[slot] - 1, routing[kept])
        first = plan.num_decode_tokens
        for sequence, start, num_tokens, *_ in plan.prefills:
            if slots.wants_routing[sequence.slot]:
                self._add(sequence, start + num_tokens, routing[first : first + num_tokens])
            first += num_tokens

    def take(self, sequence: Sequence) -> np.ndarray:
        """Remove the record of a sequence that has ended, and return it."""
        _, parts = self._records.pop(sequence, (0, []))
        return np.concatenate([self._by_page[0, :0], *parts])

    def _add(self, sequence: Sequence, end: int, routing: np.ndarray) -> None:
        """Store the experts of the tokens before `end`. A finished sequence's pages stay cached."""
        self._by_page[_places(sequence, end - len(routing), end)] = routing
        num_recorded, parts = self._records.get(sequence, (0, []))
        if end > num_recorded and not sequence.is_finished:
            parts.append(self._by_page[_places(sequence, num_recorded, end)])
            self._records[sequence] = end, parts


def _places(sequence: Sequence, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    """The page of each of these positions, and its offset there."""
    first = start // PAGE_TOKENS
    columns, offsets = np.divmod(np.arange(start, end), PAGE_TOKENS)
    return np.array(sequence.pages[first : columns[-1] + 1])[columns - first], offsets
