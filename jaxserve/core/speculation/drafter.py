"""The interface of every drafter, and what those share that keep their drafts on the device."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

import numpy as np

from jaxserve.core.runtime.compiling.transfers import Download
from jaxserve.core.runtime.compiling.warmup import WarmupShape, bucket_shapes
from jaxserve.core.runtime.step_runner import StepRunner
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.core.scheduling.drafts import NO_DRAFT, Proposal
from jaxserve.core.scheduling.plan import Prefill
from jaxserve.core.speculation.draft_policy import HOPE
from jaxserve.core.speculation.picking import are_plain

# How far a slot's forecast moves towards each round's confidence, and at each proposal towards
# HOPE, so that a slot whose drafts were dropped is tried again.
ROUND_WEIGHT, HOPE_WEIGHT = 0.3, 0.02


class Drafter(abc.ABC):
    """Proposes drafts. `rows` are the slots of some decodes of the step about to be launched."""

    # Whether its drafts stay on the device. If not, every earlier step is committed before it
    # proposes, and so its steps do not overlap.
    IS_ON_DEVICE: ClassVar[bool] = False

    @abc.abstractmethod
    def propose(self, rows: np.ndarray, depth: int) -> Proposal:
        """Propose chains of up to `depth` drafts.

        A drafter on the device gives codes in place of ids, and a forecast of its confidence.
        """

    @abc.abstractmethod
    def seconds(self, rows: np.ndarray) -> dict[int, float]:
        """What drafting would cost, at each depth that is worth asking for."""

    def launch(self, rows: np.ndarray, depth: int) -> Callable[[], np.ndarray]:
        """Draft on the device for the rows that took a code.

        Returns a function that fetches the ids, i32[R, C, K].
        """
        raise NotImplementedError

    def forecast(self, rows: np.ndarray) -> np.ndarray | None:
        """The lead chains' likely confidence, f32[R, K], if that is known without drafting."""
        return None

    def num_positions(self, depth: int) -> int:
        """How many positions drafting writes in a row's pages, from its newest token on."""
        return 0

    def follow(self, prefills: list[Prefill]) -> None:
        """Keep up with a step's prefills. It is called only while drafting pays."""
        return

    def warmup_shapes(self) -> Iterable[WarmupShape]:
        return ()


class DeviceDrafter(Drafter):
    """A drafter whose weights and pools are part of the target's, and whose drafts stay there.

    The host chooses each row's chains before their drafts exist, from the confidence of the slot's
    last rounds.
    """

    IS_ON_DEVICE = True

    def __init__(self, target: StepRunner, codes: np.ndarray, max_rows: int) -> None:
        """codes: i32[C, K], with NO_DRAFT where a chain has no draft."""
        self._target, self._limits, self._codes = target, target.limits, codes
        fewest = min(target.ops.mesh.size, 2)  # XLA gathers a sharded table to look up one token
        self._row_buckets = Buckets(max(min(max_rows, self._limits.max_num_seqs), 1), fewest)
        self._confidence = np.full((self._limits.max_num_seqs, *codes.shape), HOPE, np.float32)

    @abc.abstractmethod
    def _run(self, rows: np.ndarray, count: int, depth: int, is_plain: bool) -> Download:
        """Launch the programs for `count` rows, padding included. It returns a Pick, [R, C, K]."""

    def propose(self, rows: np.ndarray, depth: int) -> Proposal:
        proposal = Proposal.empty(len(rows), self._limits.num_chains, depth)
        rows = rows[: self._row_buckets.lengths[-1]]
        self._confidence[rows] += HOPE_WEIGHT * (HOPE - self._confidence[rows])
        proposal.token_ids[: len(rows)] = self._codes[:, :depth]
        proposal.confidence[: len(rows)] = self._confidence[rows, :, :depth]
        return proposal

    def launch(self, rows: np.ndarray, depth: int) -> Callable[[], np.ndarray]:
        count = self._row_buckets.pad(len(rows))
        download = self._run(rows, count, depth, are_plain(self._target.sampler.wants[rows]))

        def fetch() -> np.ndarray:
            picks, old = download.wait(), self._confidence[rows, :, :depth]
            seen = picks.confidence[: len(rows), :, :depth]
            self._confidence[rows, :, :depth] = old + ROUND_WEIGHT * (seen - old)
            return np.where(self._codes == NO_DRAFT, NO_DRAFT, picks.token_id[: len(rows)])

        return fetch

    def warmup_shapes(self) -> Iterator[WarmupShape]:
        run = functools.partial(self._run, np.zeros(0, np.intp), depth=self._limits.max_drafts)
        yield from bucket_shapes(self._row_buckets, functools.partial(run, is_plain=True))
        for count in self._row_buckets.lengths:
            yield WarmupShape(functools.partial(run, count, is_plain=False))

    def _full_seconds(self, rows: np.ndarray) -> float:
        """What drafting to the full depth would cost."""
        count = min(len(rows), self._row_buckets.lengths[-1])
        return self._row_buckets.cost(count) * len(rows) / count

    def _padded(self, rows: np.ndarray, count: int) -> np.ndarray:
        slot = np.full(count, self._limits.max_num_seqs, np.int32)
        slot[: len(rows)] = rows
        return slot
