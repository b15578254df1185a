"""Fill a step's grammar masks, in parallel and outside the GIL."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import llguidance
import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par

from jaxserve.scheduling.chains import NO_DRAFT
from jaxserve.scheduling.plan import Plan
from jaxserve.text.grammar_state import GrammarState

_threads = functools.cache(llguidance.LLExecutor)


class _Walker(NamedTuple):
    """Follows one chain."""

    row: int
    state: GrammarState
    token_ids: list[int]
    nodes: list[int]  # after 0 to K of its drafts


class MaskFiller:
    """It writes the node of each mask as it writes the mask, so no row can shift.

    A node that follows an illegal draft gets no mask. It is never reached, since the token that is
    chosen before it is legal and so differs from the draft.
    """

    def __init__(self, max_masks: int, vocab_size: int) -> None:
        self.bits = np.empty((max_masks, -(-vocab_size // 32)), np.uint32)
        self.places: dict[int, int] = {}  # by node, its line of `bits`
        self.failures: dict[int, str] = {}  # by row. An empty mask ends a request that reaches it.

    def fill(self, plan: Plan, states: Mapping[int, GrammarState]) -> None:
        """`states` are at their newest tokens, by their index among the rows that sample.

        Chains are walked side by side, so that each depth is one parallel call.
        """
        first = plan.first_nodes(len(plan.sampling)).tolist()
        self._add({first[row]: (row, state) for row, state in states.items()})
        walkers, depth = _walkers(plan, states, first), 0
        while walkers := [each for each in walkers if self._allows(each, depth)]:
            for each in walkers:
                each.state.advance(each.token_ids[depth])
            depth += 1
            # A hedge shares its first nodes with the lead.
            self._add({each.nodes[depth]: (each.row, each.state) for each in walkers})

    def _allows(self, walker: _Walker, depth: int) -> bool:
        if depth == len(walker.token_ids) or (token_id := walker.token_ids[depth]) == NO_DRAFT:
            return False
        word = self.bits.item(self.places[walker.nodes[depth]], token_id // 32)
        return bool(word >> token_id % 32 & 1)

    def _add(self, by_node: Mapping[int, tuple[int, GrammarState]]) -> None:
        lines = list(enumerate(by_node.values(), len(self.places)))
        self.bits[len(self.places) : len(self.places) + len(lines)] = 2**32 - 1
        self.places |= {node: place for place, node in enumerate(by_node, len(self.places))}
        if matchers := [(state.matcher, place) for place, (_, state) in lines if state.matcher]:
            fill_next_token_bitmask_par(_threads(), matchers, self.bits.view(np.int32))
        for place, (row, state) in lines:
            if failure := state.finish_mask(self.bits[place]):
                self.failures[row] = failure


def _walkers(plan: Plan, states: Mapping[int, GrammarState], first: list[int]) -> list[_Walker]:
    drafts, walkers = plan.drafts, []
    for row, state in states.items() if drafts else ():
        assert drafts
        for chain in np.flatnonzero(drafts.num_own[row]) if row < len(plan.decodes) else ():
            nodes = [first[row], *(first[row] + drafts.offsets[row, chain]).tolist()]
            walkers.append(_Walker(row, state.copy(), drafts.token_ids[row, chain].tolist(), nodes))
    return walkers
