"""Turn a plan into device work, without waiting for it, and read the results later."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxserve.config import NO_STATE, PAGE_TOKENS
from jaxserve.models.recurrence import DRAFT_ROWS_AT_ONCE
from jaxserve.request import Request, StopCause, TokenScore
from jaxserve.runtime.batch import Download, NodesShape, pending_starts
from jaxserve.runtime.masks import MaskFiller, open_masks
from jaxserve.runtime.placed_model import Nodes, PlacedModel
from jaxserve.runtime.state import allocate, blank_request, slot_contents, slot_shapes
from jaxserve.runtime.warmup import Trial, trials_of
from jaxserve.sampling.scores import Scores
from jaxserve.sampling.verifier import Masks, Verified
from jaxserve.scheduling.scheduler import Plan, Row
from jaxserve.sharding import place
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
    nodes: Nodes | None  # until they are verified
    scored: list[Download]
    masks: Masks | None = None
    verified: Download | None = None
    grammar_failures: Mapping[Any, str] = field(default_factory=dict)  # by sequence


class Runner(PlacedModel):
    """The target model, and the slots of the requests that it runs."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        model, limits = self.model, self.limits
        self.slots = allocate(slot_shapes(model.arch.vocab_size, limits, model.backend.mesh))
        self._open_masks = {  # so that a step without grammars uploads none
            count: self._place(open_masks(NodesShape(count, limits), model.arch.vocab_size))
            for count in self.node_buckets.lengths
        }

    def launch(self, plan: Plan) -> Step:
        """Launch the model. Masks can be filled while it runs, before `verify`."""
        for row in plan.admitted:
            sequence = row.sequence
            output_ids = sequence.token_ids[sequence.num_prompt_tokens :]
            self._admit(sequence.slot, sequence.request, output_ids)
        self._forward(plan.rows)
        scored = self._score(_score_targets(plan.rows))
        samples = any(row.samples for row in plan.rows)
        return Step(plan, self.head(plan.rows) if samples else None, scored)

    def fill_masks(self, step: Step, guides: Mapping[Any, Guide]) -> None:
        """Each sequence's guide has seen all its earlier tokens."""
        assert step.nodes
        filler = MaskFiller(step.nodes.shape, self.model.arch.vocab_size)
        filler.fill(step.plan.rows, guides)
        step.masks, step.grammar_failures = self._place(filler.masks), filler.failures

    def verify(self, step: Step) -> None:
        """Launch the rest of the step."""
        if step.nodes:
            step.verified = self._verify(step.nodes, step.masks)
        step.nodes = step.masks = None

    def land(self, step: Step) -> list[RowResult]:
        """Wait for the step, and bring KV and recurrent states in line with the kept drafts."""
        scored = [download.wait() for download in step.scored]
        verified = None
        if step.verified:
            *by_row, scores = step.verified.wait()
            verified = Verified._make([*(field.tolist() for field in by_row), scores])
        results, moves = [], []
        index = node = num_scored = 0
        for row in step.plan.rows:
            result = _NO_RESULT
            if verified and row.samples:
                result = _read_row(verified, index, node, row)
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
        yield Trial(lambda: self._admit(0, blank_request(self.model.arch.vocab_size), []))
        yield from trials_of(self.token_buckets, lambda count: self._forward([], count))
        yield from trials_of(self.node_buckets, lambda count: self._verify(self.head([], count)))
        yield Trial(lambda: self._score([(0, 0)]))
        if self.limits.num_chains > 1:
            yield Trial(lambda: self._move([(0, 0)]))
        if self.limits.num_states and self.limits.max_drafts:
            yield Trial(lambda: self._fold([[NO_STATE]]))
        if self.encoder:
            yield from self.encoder.trials()

    def _admit(self, slot: int, request: Request, output_ids: list[int]) -> None:
        contents = slot_contents(request, output_ids, self.model.arch.vocab_size)
        self.slots = self.programs.admit(self.slots, np.int32(slot), contents)

    def _forward(self, rows: Sequence[Row], at_least: int = 0) -> Array:
        return self.forward(rows, self.slots.last_token, self.slots.is_done, at_least)

    def _place(self, masks: Masks) -> Masks:
        return Masks(*(place(array, self.model.backend.mesh) for array in masks))

    def _verify(self, nodes: Nodes, masks: Masks | None = None) -> Download:
        shape, logits, packed = nodes
        masks = masks or self._open_masks[shape.num_nodes]
        self.slots, verified = self.programs.verify(shape, logits, self.slots, packed, masks)
        verified.words.copy_to_host_async()
        return verified

    def _score(self, targets: list[tuple[int, int]]) -> list[Download]:
        return [
            self.programs.score(self.model, self.head_params, self.state.hidden, block)
            for block in _blocks(targets, SCORE_ROWS, 0)
        ]

    def _move(self, moves: list[tuple[int, int]]) -> None:
        for block in _blocks(moves, MOVE_TOKENS, self.limits.kv_cache_tokens):
            self.state = self.programs.move(self.state, block)

    def _fold(self, folds: list[list[int]]) -> None:
        length = DRAFT_ROWS_AT_ONCE[self.model.backend.name]
        for start in range(0, len(folds), length):
            block = np.full((length, 4 + self.limits.max_drafts), NO_STATE, np.int32)
            for line, fold in zip(block, folds[start:], strict=False):
                line[: len(fold)] = fold
            self.state = self.programs.fold(self.state, block)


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


def _read_row(verified: Any, index: int, first_node: int, row: Row) -> RowResult:
    """`verified` has lists for its rows' fields."""
    winner, kept = verified.winner[index], verified.kept[index]
    token_ids = verified.token_ids[index][: kept[winner]]
    num_top, scores = row.sequence.request.params.logprobs, []
    if num_top is not None:
        offsets = row.chains[winner].offsets if row.chains else [0]
        scores = [
            _read_score(verified.scores, first_node + offset, token_id, num_top)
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
