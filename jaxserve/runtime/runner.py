"""Turn a plan into device work, without waiting for it, and read the results later."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve.config import Limits
from jaxserve.models.decoder import Decoder
from jaxserve.models.weight_map import Params
from jaxserve.request import StopCause, TokenScore
from jaxserve.runtime.batch import BatchShape, Download
from jaxserve.runtime.programs import Programs
from jaxserve.runtime.state import slot_contents, state_shapes
from jaxserve.sampling.scores import Scores
from jaxserve.scheduling.scheduler import Plan, Row

SCORE_ROWS = 64  # prompt positions that reach the vocabulary at a time


class RowResult(NamedTuple):
    token_ids: list[int]
    scores: list[TokenScore]
    cause: StopCause
    prompt_scores: list[TokenScore]


@dataclass(frozen=True)
class Step:
    """A launched plan."""

    plan: Plan
    sampled: Download | None
    scored: list[Download]

    def results(self) -> Iterator[tuple[Row, RowResult]]:
        """Waits for the device."""
        scored = [download.wait() for download in self.scored]
        sampled = self.sampled.wait() if self.sampled else None
        pick = num_scored = 0
        for row in self.plan.rows:
            params = row.sequence.request.params
            prompt_scores = []
            for position in row.scored:
                block, at = divmod(num_scored, SCORE_ROWS)
                token_id = row.sequence.token_ids[position + 1]
                prompt_scores.append(_score(scored[block], at, token_id, params.prompt_logprobs))
                num_scored += 1
            token_ids, scores, cause = [], [], StopCause.NONE
            if sampled and row.samples:
                token_ids = sampled.token_ids[pick, : sampled.num_tokens[pick]].tolist()
                cause = StopCause(sampled.cause[pick])
                if params.logprobs is not None:
                    scores = [
                        _score(sampled.scores, (pick, index), token_id, params.logprobs)
                        for index, token_id in enumerate(token_ids)
                    ]
                pick += 1
            yield row, RowResult(token_ids, scores, cause, prompt_scores)


def _score(
    scores: Scores, at: int | tuple[int, int], token_id: int, num_top: int | None
) -> TokenScore:
    top_ids, top_logprobs = scores.top_ids[at][:num_top], scores.top_logprobs[at][:num_top]
    top = list(zip(top_ids.tolist(), top_logprobs.tolist(), strict=True))
    return TokenScore(token_id, float(scores.logprob[at]), int(scores.rank[at]), top)


def buckets(largest: int, smallest: int = 1) -> list[int]:
    """The padded lengths that get a program: powers of two, and `largest` itself."""
    powers = (smallest << shift for shift in range(largest.bit_length()))
    return [*(power for power in powers if power < largest), largest]


def _bucket_for(count: int, choices: list[int]) -> int:
    return choices[bisect.bisect_left(choices, count)]


class Runner:
    def __init__(self, model: Decoder, params: Params, limits: Limits, dtype: DTypeLike) -> None:
        self.model = model
        self.params = params
        self.limits = limits
        self.dtype = dtype
        self.device = model.backend.mesh.devices.flat[0]
        # XLA:CPU multiplies a single bfloat16 row by first widening every weight.
        smallest = 2 if self.device.platform == "cpu" and dtype == jnp.bfloat16 else 1
        self.token_buckets = buckets(limits.max_num_batched_tokens, smallest)
        self.row_buckets = buckets(limits.max_num_seqs, smallest)
        shapes = state_shapes(model.arch, limits, dtype, model.backend.mesh)
        self._programs = Programs(shapes)
        self._state, self._slots = jax.tree.map(
            lambda shape: jnp.zeros(shape.shape, shape.dtype, device=shape.sharding), shapes
        )

    def launch(self, plan: Plan) -> Step:
        programs = self._programs
        for row in plan.admitted:
            self._admit(row)
        shape = BatchShape.of(_bucket_for(plan.num_tokens, self.token_buckets), self.limits)
        self._state, picks = programs.forward(
            self.model, shape, self.params, self._state, self._slots, shape.pack(plan.rows)
        )
        scored = [
            programs.score(self.model, self.params, self._state.hidden, targets)
            for targets in _score_targets(plan.rows)
        ]
        sampled = None
        if num_picks := sum(row.samples for row in plan.rows):
            num_rows = _bucket_for(num_picks, self.row_buckets)
            logits = programs.head(self.model, num_rows, self.params, self._state.hidden, picks)
            self._slots, sampled = programs.sample(logits, self._slots, picks)
            sampled.words.copy_to_host_async()
        return Step(plan, sampled, scored)

    def _admit(self, row: Row) -> None:
        sequence = row.sequence
        output_ids = sequence.token_ids[sequence.num_prompt_tokens :]
        contents = slot_contents(sequence.request, output_ids, self.model.arch.vocab_size)
        length, self._slots = self._programs.admit(
            self._state.length, self._slots, np.int32(sequence.slot), np.int32(row.start), contents
        )
        self._state = self._state._replace(length=length)


def _score_targets(rows: list[Row]) -> Iterator[np.ndarray]:
    """Blocks of i32[2, SCORE_ROWS]: an index into the step's tokens, and the id that follows."""
    targets, first_token = [], 0
    for row in rows:
        for position in row.scored:
            targets.append(
                (first_token + position - row.start, row.sequence.token_ids[position + 1])
            )
        first_token += row.num_tokens
    targets += [(0, 0)] * (-len(targets) % SCORE_ROWS)
    for start in range(0, len(targets), SCORE_ROWS):
        yield np.array(targets[start : start + SCORE_ROWS], np.int32).T
