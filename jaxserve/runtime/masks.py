"""Fill a step's grammar masks, each beside the index of its node."""

from collections.abc import Mapping

import numpy as np

from jaxserve.request import has_token
from jaxserve.scheduling.scheduler import Row
from jaxserve.scheduling.sequence import Sequence
from jaxserve.text.guide import Guide


class MaskFiller:
    """It writes the node of each mask as it writes the mask, so no row can shift.

    A node that follows an illegal draft gets no mask. It is never reached, since the token that is
    chosen before it is legal and so differs from the draft.
    """

    def __init__(self, vocab_size: int) -> None:
        self.masks: dict[int, np.ndarray] = {}  # by node: u32[V/32]
        self.failures: dict[Sequence, str] = {}  # an empty mask ends a request that reaches it
        self._num_words = -(-vocab_size // 32)

    def fill(self, rows: list[Row], guides: Mapping[Sequence, Guide]) -> None:
        """`rows` are the step's as it was launched, and the guides are at their newest tokens."""
        first_node = 0
        for row in rows:
            if row.samples and (guide := guides.get(row.sequence)) and not row.sequence.is_finished:
                self._fill_row(first_node, row, guide)
            first_node += row.num_nodes

    def _fill_row(self, first_node: int, row: Row, guide: Guide) -> None:
        self._add(first_node, row.sequence, guide)
        for chain in row.chains:
            walker, nodes = guide.copy(), [first_node + offset for offset in chain.offsets]
            for before, token_id, node in zip(nodes, chain.token_ids, nodes[1:], strict=False):
                if not has_token(self.masks[before], token_id):
                    break
                walker.advance(token_id)
                if node not in self.masks:  # a hedge shares its first nodes with the lead
                    self._add(node, row.sequence, walker)

    def _add(self, node: int, sequence: Sequence, guide: Guide) -> None:
        self.masks[node] = np.full(self._num_words, 2**32 - 1, np.uint32)
        if failure := guide.fill_mask(self.masks[node]):
            self.failures[sequence] = failure
