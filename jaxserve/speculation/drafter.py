"""The interface of every drafter."""

import abc
from collections.abc import Iterable

import numpy as np

from jaxserve.runtime.warmup import Trial
from jaxserve.scheduling.chains import Proposal
from jaxserve.scheduling.scheduler import Row


class Drafter(abc.ABC):
    """`rows` are decoding rows of the step that is about to be launched, unless said otherwise."""

    @abc.abstractmethod
    def propose(self, rows: list[Row], depth: int) -> Proposal:
        """Chains of up to `depth` drafts. Every earlier step has been committed."""

    @abc.abstractmethod
    def seconds(self, rows: list[Row]) -> dict[int, float]:
        """What `propose` would cost, at each depth that is worth asking for."""

    def forecast(self, rows: list[Row]) -> np.ndarray | None:
        """The lead chains' likely confidence, f32[R, K], if that is known without drafting."""
        return None

    def num_positions(self, depth: int) -> int:
        """How many positions `propose` writes in a row's pages, from its newest token on."""
        return 0

    def follow(self, rows: list[Row]) -> None:
        """Told of each step's prefill rows while drafting pays, so that it can keep up."""
        return

    def trials(self) -> Iterable[Trial]:
        return ()
