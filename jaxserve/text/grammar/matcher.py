"""Match one request's choices against its grammar, and compute their masks.

Copies of an llguidance matcher share one lexer, with its lock, its memory and its failures. So each
request compiles its own, and the engine's thread never touches one.
"""

import functools
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher

from jaxserve.errors import EngineError, RequestError
from jaxserve.request import Structure
from jaxserve.text.grammar.compiler import GrammarCompiler, summarise
from jaxserve.text.grammar.forcing import MAX_FORCED_BYTES, Scout
from jaxserve.text.grammar.reply_state import GrammarState, Part

BUDGET_SECONDS, TOKEN_SECONDS = 10, 0.005  # of processor time: for a request, and for each token
SLOW_COMPILE_SECONDS, SLOW_MASK_SECONDS = 0.05, 0.001


class Mask(NamedTuple):
    """The tokens that may come next, a bit for each."""

    bits: np.ndarray  # u32[V/32]
    failure: RequestError | EngineError | None = None  # then no token is allowed


class Cursor:
    """Where one choice stands in the grammar."""

    def __init__(self, matcher: "GrammarMatcher", state: GrammarState) -> None:
        self.matcher, self.state = matcher, state
        self.mask: Mask | None = None  # of its next token, if that is known
        self.ll_matcher: LLMatcher | None = None
        self.scout: Scout | None = None
        self.start: LLMatcher | None = None  # what `ll_matcher` is a copy of
        self.num_matched = 0  # of the state's answer_ids


class Chain(NamedTuple):
    """Drafts that follow a cursor's newest token."""

    cursor: Cursor
    token_ids: list[int]
    nodes: list[int]  # the node reached after 0, 1, ... K of the drafts


class GrammarMatcher:
    """Computes the token masks of one request's choices.

    Its methods may take seconds, most of them without the GIL.
    """

    def __init__(self, structure: Structure, compiler: GrammarCompiler) -> None:
        self.debt = 0.0  # seconds by which its masks have outlasted the steps that they were for
        self.may_draft = True
        self._structure, self._compiler = structure, compiler
        self._lock = threading.Lock()
        self._seconds_left: float = BUDGET_SECONDS
        self._slowest = 0.0  # of its recent masks
        self._compile()
        self._first_mask: Mask | None = None

    def cursor(self) -> Cursor:
        """Make the cursor of a choice that has no tokens yet."""
        cursor = Cursor(self, GrammarState(self._structure, keeps_answer=True))
        cursor.mask = self._first_mask = self._first_mask or self._next_mask(cursor)
        return cursor

    def catch_up(self, cursors: Sequence[Cursor]) -> None:
        """Compute the next mask of each cursor that lacks it, and charge the time budget."""
        with self._lock:
            for cursor in cursors:
                if cursor.mask is None:
                    started, num_matched = time.thread_time(), cursor.num_matched
                    cursor.mask = self._next_mask(cursor)
                    earned = TOKEN_SECONDS * max(cursor.num_matched - num_matched, 0)
                    self._seconds_left += earned - (time.thread_time() - started)

    def add_drafts(self, chains: Sequence[Chain], masks: dict[int, Mask]) -> bool:
        """Add to `masks`, by node, the mask after each legal draft. Returns whether all is usable.

        A node that follows an illegal draft gets none. It is never reached, since the token that is
        chosen before it is legal and so differs from the draft.
        """
        with self._lock:
            for chain in chains:
                if not self._walk(chain, masks):
                    # It may have broken the lexer, with text that the reply would never have held.
                    self.may_draft = False
                    self._compile()
                    return False
        return True

    def failed(self, failure: RequestError | EngineError) -> Mask:
        """A mask that allows no token and carries the failure."""
        return Mask(np.zeros(self._compiler.num_mask_words, np.uint32), failure)

    def _compile(self) -> None:
        started, grammar = time.thread_time(), self._structure.grammar
        self._start = self._compiler.compile(grammar) if grammar else None
        self._scout = self._compiler.scout(grammar) if grammar else None
        self._is_large = time.thread_time() - started > SLOW_COMPILE_SECONDS or not self.may_draft

    def _walk(self, chain: Chain, masks: dict[int, Mask]) -> bool:
        """Compute the masks along one chain, on a copy of its cursor. False if one fails."""
        cursor, fork = chain.cursor, Cursor(self, chain.cursor.state.fork())
        if cursor.ll_matcher:
            fork.ll_matcher, fork.start = cursor.ll_matcher.deep_copy(), cursor.start
            fork.scout = cursor.scout and cursor.scout.copy()
        for token_id, before, node in zip(
            chain.token_ids, chain.nodes, chain.nodes[1:], strict=False
        ):
            if token_id < 0 or not masks[before].bits.item(token_id // 32) >> token_id % 32 & 1:
                break
            fork.state.advance(token_id)
            if node not in masks:  # a hedge shares its first nodes with the lead
                masks[node] = self._next_mask(fork)
                if masks[node].failure:
                    return False
        return True

    def _next_mask(self, cursor: Cursor) -> Mask:
        bits = np.empty(self._compiler.num_mask_words, np.uint32)
        try:
            if self._start and cursor.state.part is not Part.REASONING:
                self._match(cursor, self._start, bits)
            else:
                bits[:] = 2**32 - 1
            cursor.state.finish_mask(bits)
        except RequestError as error:
            return self.failed(error.with_traceback(None))
        return Mask(bits)

    def _match(self, cursor: Cursor, start: LLMatcher, bits: np.ndarray) -> None:
        """Feed the cursor's new tokens to its matcher, and write the next mask into `bits`."""
        assert self._structure.grammar
        param = self._structure.grammar.param
        if self._seconds_left < 0:
            raise RequestError(
                param,
                f"its grammar took over the limit of {BUDGET_SECONDS} s, and "
                f"{1000 * TOKEN_SECONDS:g} ms for each token, to match; it may be ambiguous",
            )
        if cursor.ll_matcher is None or cursor.start is not start:
            cursor.ll_matcher, cursor.start, cursor.num_matched = start.deep_copy(), start, 0
            cursor.scout = self._scout and self._scout.copy()
        matcher, answer_ids = cursor.ll_matcher, cursor.state.answer_ids
        for token_id in answer_ids[cursor.num_matched :]:
            self._consume(matcher, token_id)
            if cursor.scout:
                self._consume(cursor.scout.matcher, token_id)
                cursor.scout.passed(token_id)
        cursor.num_matched = len(answer_ids)
        if cursor.scout and not cursor.scout.finds_a_choice(bits):
            matcher = cursor.scout.matcher
            if not matcher.is_error():
                limit = f"the limit of {MAX_FORCED_BYTES:,} bytes in a row"
                raise RequestError(param, f"its grammar leaves no choice for over {limit}")
        started = time.perf_counter()
        matcher.unsafe_compute_mask_ptr(bits.ctypes.data, bits.nbytes)
        self._slowest = max(time.perf_counter() - started, 0.95 * self._slowest)
        if matcher.is_error():  # it would allow EOS, which would pass for a clean stop
            reason = f"its grammar passed a limit of the parser: {summarise(matcher)}"
            raise RequestError(param, reason)

    def _consume(self, matcher: LLMatcher, token_id: int) -> None:
        """Feed a token to a matcher, releasing the GIL if that is likely to be slow.

        A token costs about as much as its mask did, and `consume_token` holds the GIL. The call for
        several matchers releases it, but hands over to another thread, which is slow.
        """
        if self._is_large or self._slowest > SLOW_MASK_SECONDS:
            self._executor.consume_token_par([(matcher, token_id), (self._spare, token_id)])
        else:
            matcher.consume_token(token_id)

    @functools.cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(1)

    @functools.cached_property
    def _spare(self) -> LLMatcher:
        """A failed matcher, which does no work, to fill out the call for several matchers."""
        assert self._start
        spare = self._start.deep_copy()
        spare.consume_token(2**31)
        return spare
