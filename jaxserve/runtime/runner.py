"""Turn a plan into device work, without waiting for it, and read the results later."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxserve.config import NO_STATE, PAGE_TOKENS
from jaxserve.request import StopCause, TokenScore
from jaxserve.runtime import programs
from jaxserve.runtime.batch import Download, Work, pending_starts
from jaxserve.runtime.compiler import Program
from jaxserve.runtime.masks import MaskFiller
from jaxserve.runtime.placed_model import PlacedModel
from jaxserve.runtime.sampler import Sampled, Sampler, Uploaded
from jaxserve.runtime.state import blank_request
from jaxserve.runtime.warmup import Trial, trials_of
from jaxserve.sampling.scores import Scores
from jaxserve.sampling.state import SamplerState
from jaxserve.sampling.verifier import Verified
from jaxserve.scheduling.scheduler import Plan, Row
from jaxserve.text.guide import Guide

SCORE_ROWS = 64  # prompt positions that reach the vocabulary at a time
MOVE_TOKENS = 32  # tokens whose KV is moved at a time
_CAUSES = tuple(StopCause)


class RowResult(NamedTuple):
    token_ids: Sequence[int] = ()
    scores: Sequence[TokenScore] = ()
    cause: StopCause = StopCause.NONE
    winner: int = 0  # among the row's chains
    num_lead_tokens: int = 0  # what the lead chain alone would have kept
    prompt_scores: Sequence[TokenScore] = ()


_NO_RESULT = RowResult()


@dataclass
class Step:
    """A launched plan."""

    plan: Plan
    nodes: Uploaded | None
    scored: list[Download]
    sampled: Sampled | None = None
    grammar_failures: Mapping[Any, str] = field(default_factory=dict)  # by sequence


class Runner(PlacedModel):
    """The target model, and the sampler of the requests that it runs."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        compiler, model = self.compiler, self.model
        self.sampler = Sampler(compiler, self.ops, self.limits, model.arch.vocab_size)
        self._score_block = Program(compiler, programs.score, model)
        in_place = functools.partial(Program, compiler, donate=(0,), outputs=self.state_shardings)
        self._move_block, self._fold_block = in_place(programs.move), in_place(programs.fold)

    @property
    def slots(self) -> SamplerState:
        return self.sampler.slots

    def allocate(self) -> None:
        super().allocate()
        self.sampler.allocate()

    def release(self) -> None:
        super().release()
        self.sampler.release()

    def launch(self, plan: Plan) -> Step:
        """Launch the model. Masks can be filled while it runs, before `verify`."""
        for row in plan.admitted:
            sequence = row.sequence
            output_ids = sequence.token_ids[sequence.num_prompt_tokens :]
            self.sampler.admit(sequence.slot, sequence.request, output_ids)
        self._run(plan.rows)
        scored = self._score(_score_targets(plan.rows))
        samples = any(row.samples for row in plan.rows)
        return Step(plan, self.head(plan.rows) if samples else None, scored)

    def fill_masks(self, step: Step, guides: Mapping[Any, Guide]) -> None:
        """Each sequence's guide has seen all its earlier tokens."""
        filler = MaskFiller(self.model.arch.vocab_size)
        filler.fill(step.plan.rows, guides)
        self.logits = self.sampler.apply_masks(self.logits, filler.masks)
        step.grammar_failures = filler.failures

    def verify(self, step: Step) -> None:
        """Launch the rest of the step."""
        if step.nodes:
            step.sampled = self._sample(step.nodes)

    def land(self, step: Step) -> list[RowResult]:
        """Wait for the step, and bring KV and recurrent states in line with the kept drafts."""
        scored = [download.wait() for download in step.scored]
        verified = scores = None
        if step.sampled:
            verified = Verified._make(field.tolist() for field in step.sampled.verified.wait())
            scores = step.sampled.scores and step.sampled.scores.wait()
        results, moves = [], []
        index = node = num_scored = 0
        for row in step.plan.rows:
            result = _NO_RESULT
            if verified and row.samples:
                result = _read_row(verified, scores, index, node, row)
                index, node = index + 1, node + row.num_nodes
            if row.scored:
                result = result._replace(prompt_scores=_read_prompt(scored, num_scored, row))
                num_scored += len(row.scored)
            if result.winner:
                moves += _moves(row, result)
            results.append(result)
        self._move(moves)
        if self.limits.num_states:
            self._fold(_folds(step.plan.rows, results))
        return results

    def trials(self) -> Iterator[Trial]:
        """Those that take longest to compile come first."""
        yield from trials_of(self.token_buckets, lambda count: self._run([], count))
        yield from trials_of(self.node_buckets, lambda count: self._sample(self.head([], count)))
        for count in self.sampler.buckets.lengths:
            yield Trial(functools.partial(self._try_all_work, count))
        yield Trial(lambda: self.sampler.admit(0, blank_request(self.model.arch.vocab_size), []))
        yield Trial(lambda: self._score([(0, 0)]))
        if self.limits.num_chains > 1:
            yield Trial(lambda: self._move([(0, 0)]))
        if self.limits.num_states and self.limits.max_drafts:
            yield Trial(lambda: self._fold([[NO_STATE]]))
        if self.encoder:
            yield from self.encoder.trials()

    def _try_all_work(self, count: int) -> Sampled:
        nodes = self.head([])._replace(num_wanting=[count] * len(Work))
        self.logits = self.sampler.apply_masks(self.logits, {}, count)
        return self._sample(nodes)

    def _list_work(self, packed: np.ndarray, num_nodes: int) -> Sequence[int]:
        return self.sampler.list_work(packed, num_nodes)

    def _run(self, rows: Sequence[Row], at_least: int = 0) -> Array:
        return self.forward(rows, self.slots.last_token, self.slots.is_done, at_least)

    def _sample(self, nodes: Uploaded) -> Sampled:
        self.logits, sampled = self.sampler.run(self.logits, nodes)
        return sampled

    def _score(self, targets: list[tuple[int, int]]) -> list[Download]:
        return [
            self._score_block(None, self.head_params, self.state.hidden, block)
            for block in _blocks(targets, SCORE_ROWS, 0)
        ]

    def _move(self, moves: list[tuple[int, int]]) -> None:
        for block in _blocks(moves, MOVE_TOKENS, self.limits.kv_cache_tokens):
            self.state = self._move_block(None, self.state, block)

    def _fold(self, folds: list[list[int]]) -> None:
        length = self.ops.draft_rows_at_once
        for start in range(0, len(folds), length):
            block = np.full((length, 4 + self.limits.max_drafts), NO_STATE, np.int32)
            for line, fold in zip(block, folds[start:], strict=False):
                line[: len(fold)] = fold
            self.state = self._fold_block(None, self.state, block)


def _blocks(pairs: list[tuple[int, int]], length: int, padding: int) -> Iterator[np.ndarray]:
    """-> arrays i32[2, length]."""
    pairs = pairs + [(padding, padding)] * (-len(pairs) % length)
    for start in range(0, len(pairs), length):
        yield np.array(pairs[start : start + length], np.int32).T


def _score_targets(rows: list[Row]) -> list[tuple[int, int]]:
    """For each prompt position to score: its index in the step, and the id that follows."""
    targets, first_token = [], 0
    for row in rows:
        token_ids, shift = row.sequence.token_ids, first_token - row.start
        targets += [(position + shift, token_ids[position + 1]) for position in row.scored]
        first_token += row.num_tokens
    return targets


def _moves(row: Row, result: RowResult) -> list[tuple[int, int]]:
    """Places in the pool, from and to. The last token that is kept has no KV yet."""

    def in_pool(offset: int) -> int:
        column, within = divmod(row.start + offset, PAGE_TOKENS)
        return row.sequence.pages[column] * PAGE_TOKENS + within

    offsets = row.chains[result.winner].offsets[: len(result.token_ids)]
    return [
        (in_pool(offset), in_pool(depth)) for depth, offset in enumerate(offsets) if offset != depth
    ]


def _folds(rows: list[Row], results: list[RowResult]) -> list[list[int]]:
    """What `keep_drafts` reads. A snapshot comes first, while the slot's state is the old one."""
    folds = []
    for row, result, first in zip(rows, results, pending_starts(rows), strict=True):
        if row.chains and (count := len(result.token_ids)):
            path, use = [first + at for at in row.chains[result.winner].offsets[:count]], row.states
            if 0 < use.snapshot_after <= count:
                folds.append([use.read, use.snapshot, use.snapshot_after, *path])
            folds.append([use.read, use.write, count, *path])
    return folds


def _read_row(verified: Any, node_scores: Any, index: int, first_node: int, row: Row) -> RowResult:
    """`verified` has lists for its rows' fields."""
    winner, kept = verified.winner[index], verified.kept[index]
    token_ids = verified.token_ids[index][: kept[winner]]
    num_top, scores = row.sequence.request.params.logprobs, []
    if num_top is not None:
        offsets = row.chains[winner].offsets if row.chains else [0]
        scores = [
            _read_score(node_scores, first_node + offset, token_id, num_top)
            for token_id, offset in zip(token_ids, offsets, strict=False)
        ]
    return RowResult(token_ids, scores, _CAUSES[verified.cause[index]], winner, kept[0])


def _read_prompt(blocks: list[Scores], first: int, row: Row) -> list[TokenScore]:
    token_ids, num_top = row.sequence.token_ids, row.sequence.request.params.prompt_logprobs
    return [
        _read_score(blocks[at // SCORE_ROWS], at % SCORE_ROWS, token_ids[position + 1], num_top)
        for at, position in enumerate(row.scored, first)
    ]


def _read_score(scores: Scores, at: int, token_id: int, num_top: int | None) -> TokenScore:
    top_ids, top_logprobs = scores.top_ids[at, :num_top], scores.top_logprobs[at, :num_top]
    top = list(zip(top_ids.tolist(), top_logprobs.tolist(), strict=True))
    return TokenScore(token_id, float(scores.logprob[at]), int(scores.rank[at]), top)
