"""What steps cost: the times from warm-up, corrected by the steps that really run.

Each measured time has a factor, and a *pace* that they all share stands for a machine that is busy
and for long contexts. A Kalman filter over their logarithms puts a surprise down to the factors
that it knows least, so a step of an untried size corrects that size and leaves the others alone.
"""

import math

import numpy as np

from jaxserve.core.scheduling.buckets import Buckets

# Each octave of rows has a factor for the drafter's time, and one for the whole of a drafted step,
# which stands for the host's work.
NUM_OCTAVES = 12
# Standard deviations of logarithms: at the start, of one step's time, and of the drift in a step.
FIRST_DOUBT, STEP_NOISE = 1.0, 0.15
FACTOR_DRIFT, PACE_DRIFT = 0.007, 0.03
# A pause of the host can make a step seem to take any time, so surprises count up to so many.
MOST_SLOWER, MOST_QUICKER = 2.0, 3.0


class StepCosts:
    def __init__(self, token_buckets: Buckets, node_buckets: Buckets) -> None:
        self._tokens, self._nodes = token_buckets, node_buckets
        ends = np.cumsum(
            [1, len(token_buckets.lengths), len(node_buckets.lengths), 2 * NUM_OCTAVES]
        )
        self._for_tokens, self._for_nodes = slice(*ends[:2]), slice(*ends[1:3])
        self._factors = np.ones(ends[-1])  # the pace comes first
        self._covariance = FIRST_DOUBT**2 * np.eye(ends[-1])
        self._drift = np.diag([PACE_DRIFT**2] + [FACTOR_DRIFT**2] * (ends[-1] - 1))

    def step(self, num_tokens: np.ndarray | int, num_nodes: np.ndarray | int) -> np.ndarray:
        """The seconds of the target's part of a step."""
        factors = self._factors * self._factors[0]
        forward = self._tokens.cost(num_tokens, factors[self._for_tokens])
        return forward + self._nodes.cost(num_nodes, factors[self._for_nodes])

    def drafted(self, step_seconds: np.ndarray, num_rows: int, expected: float) -> np.ndarray:
        """The seconds of such steps with drafting, if the drafter expects to take so many."""
        drafter, host = self._factors[self._for_drafting(num_rows)]
        return host * (step_seconds + self._factors[0] * drafter * expected)

    def observe(
        self, seconds: float, num_rows: int, num_tokens: int, expected_seconds: float | None
    ) -> float:
        """Learn from a step without prefill. If no drafter ran, `expected_seconds` is None.

        Returns how much slower the step was than predicted, in standard deviations.
        """
        parts = np.zeros_like(self._factors)
        parts[self._for_tokens] = self._tokens.parts(num_tokens)
        parts[self._for_nodes] = self._nodes.parts(num_tokens)
        drafter, host = self._for_drafting(num_rows)
        parts[drafter] = expected_seconds or 0
        parts *= self._factors
        shares = parts / (predicted := parts.sum())
        for whole in (0,) if expected_seconds is None else (0, host):  # the factors of all parts
            shares[whole], predicted = 1, predicted * self._factors[whole]
        covariance = self._covariance
        covariance += self._drift * (covariance < FIRST_DOUBT**2)
        spread = covariance @ shares
        variance = shares @ spread + STEP_NOISE**2
        surprise = math.log(max(seconds, 1e-9) / predicted) / math.sqrt(variance)
        surprise = min(max(surprise, -MOST_QUICKER), MOST_SLOWER)
        self._factors *= np.exp(spread * (surprise / math.sqrt(variance)))
        # After a large surprise the factors are still far off, so they stay in doubt.
        covariance -= np.outer(spread, spread * math.exp(-(surprise**2) / 2) / variance)
        return surprise

    def _for_drafting(self, num_rows: int) -> list[int]:
        first = self._for_nodes.stop + 2 * min((num_rows - 1).bit_length(), NUM_OCTAVES - 1)
        return [first, first + 1]
