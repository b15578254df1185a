"""The interface of every drafter."""

import abc
from collections.abc import Callable, Iterable
from typing import ClassVar

import numpy as np

from jaxserve.core.runtime.compiling.warmup import Trial
from jaxserve.core.scheduling.drafts import Proposal
from jaxserve.core.scheduling.plan import Prefill


class Drafter(abc.ABC):
    """`rows` are the slots of some decodes of the step that is about to be launched."""

    # Whether its drafts stay on the device. If not, every earlier step is committed before it
    # proposes, and so its steps do not overlap.
    IS_ON_DEVICE: ClassVar[bool] = False

    @abc.abstractmethod
    def propose(self, rows: np.ndarray, depth: int) -> Proposal:
        """Chains of up to `depth` drafts. One on the device gives codes, and a forecast."""

    @abc.abstractmethod
    def seconds(self, rows: np.ndarray) -> dict[int, float]:
        """What drafting would cost, at each depth that is worth asking for."""

    def launch(self, rows: np.ndarray) -> Callable[[], np.ndarray]:
        """On the device, draft for the rows that took a code -> what fetches the ids, [R, C, K]."""
        raise NotImplementedError

    def forecast(self, rows: np.ndarray) -> np.ndarray | None:
        """The lead chains' likely confidence, f32[R, K], if that is known without drafting."""
        return None

    def num_positions(self, depth: int) -> int:
        """How many positions drafting writes in a row's pages, from its newest token on."""
        return 0

    def follow(self, prefills: list[Prefill]) -> None:
        """Told of each step's prefills while drafting pays, so that it can keep up."""
        return

    def trials(self) -> Iterable[Trial]:
        return ()
