"""The padded lengths that get a program, and what each costs."""

import bisect
from typing import Any

import numpy as np


class Buckets:
    """The lengths that inputs are padded to: powers of two, and `largest` itself.

    Warm-up fills in `seconds`, the time of each, if a drafter needs them.
    """

    def __init__(
        self,
        largest: int,
        smallest: int = 1,
        *,
        halves: bool = False,
        elastic: bool = False,
        also: int = 0,
    ) -> None:
        """`halves` adds the lengths half way between, for programs that are quick to compile.

        `elastic` says that padding costs next to nothing, so every second power is enough. `also`
        is one more length, below `smallest`.
        """
        self._is_elastic = elastic
        powers = [smallest << shift for shift in range(0, largest.bit_length(), 1 + elastic)]
        powers = sorted(powers + [power * 3 // 2 for power in powers if halves])
        powers = [also, *powers] if also else powers
        self.lengths = [*(power for power in powers if power < largest), largest]
        self.seconds = np.ones(len(self.lengths))

    def pad(self, count: int) -> int:
        return self.lengths[bisect.bisect_left(self.lengths, count)]

    def cost(self, counts: Any, factors: Any = 1) -> Any:
        """The seconds for a count or an array of them, with a factor on each length's own."""
        seconds = self.seconds * factors
        if self._is_elastic:
            return np.interp(counts, self.lengths, seconds)
        return seconds[np.searchsorted(self.lengths, counts)]

    def parts(self, count: int) -> np.ndarray:
        """What each length's measured seconds add to the cost of a count."""
        weights, upper = np.zeros(len(self.lengths)), bisect.bisect_left(self.lengths, count)
        weights[upper] = 1
        if self._is_elastic and upper:
            below, above = self.lengths[upper - 1 : upper + 1]
            weights[upper] = (count - below) / (above - below)
            weights[upper - 1] = 1 - weights[upper]
        return weights * self.seconds
