"""Fill a step's grammar masks, and the index that says which one each node gets."""

from collections.abc import Mapping

import numpy as np

from jaxserve.request import has_token
from jaxserve.runtime.batch import NodesShape
from jaxserve.sampling.verifier import Masks
from jaxserve.scheduling.scheduler import Row
from jaxserve.scheduling.sequence import Sequence
from jaxserve.text.guide import Guide


def open_masks(shape: NodesShape, vocab_size: int) -> Masks:
    """Masks that allow everything everywhere, with room for one to each node."""
    bits = np.full((1 + shape.num_nodes, -(-vocab_size // 32)), 2**32 - 1, np.uint32)
    limits = shape.limits
    return Masks(
        bits, np.zeros((shape.num_rows, limits.num_chains, limits.max_drafts + 1), np.int32)
    )


class MaskFiller:
    """It writes the index of each mask as it writes the mask, so no row can shift.

    A node that follows an illegal draft keeps mask 0. It is never reached, since the token that is
    chosen before it is legal and so differs from the draft.
    """

    def __init__(self, shape: NodesShape, vocab_size: int) -> None:
        self.masks = open_masks(shape, vocab_size)
        self.failures: dict[Sequence, str] = {}  # an empty mask ends a request that reaches it
        self._num_used = 1

    def fill(self, rows: list[Row], guides: Mapping[Sequence, Guide]) -> None:
        """`rows` are the step's as it was launched, and the guides are at their newest tokens."""
        for index, row in enumerate(row for row in rows if row.samples):
            if (guide := guides.get(row.sequence)) and not row.sequence.is_finished:
                self._fill_row(self.masks.index[index], row, guide)

    def _fill_row(self, index: np.ndarray, row: Row, guide: Guide) -> None:
        """index: i32[C, K+1]."""
        index[:, 0] = self._add(row.sequence, guide)
        for rank, chain in enumerate(row.chains):
            walker = guide.copy()
            for depth, token_id in enumerate(chain.token_ids, start=1):
                if not has_token(self.masks.bits[index[rank, depth - 1]], token_id):
                    break
                walker.advance(token_id)
                is_shared = depth <= chain.fork
                index[rank, depth] = (
                    index[0, depth] if is_shared else self._add(row.sequence, walker)
                )

    def _add(self, sequence: Sequence, guide: Guide) -> int:
        if failure := guide.fill_mask(self.masks.bits[self._num_used]):
            self.failures[sequence] = failure
        self._num_used += 1
        return self._num_used - 1
