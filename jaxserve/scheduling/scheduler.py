"""Continuous batching: first come, first served, and the youngest yields when pages run out.

A step is planned while the one before it is still running, so planning never looks at a token that
has not been committed. It counts positions, and the device supplies the newest token itself. Only a
step with drafts, whose length is not known, has to land before the next is planned.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.config import PAGE_TOKENS, Limits, pages_for
from jaxserve.scheduling.chains import Chain
from jaxserve.scheduling.pages import PagePool
from jaxserve.scheduling.sequence import Sequence
from jaxserve.scheduling.snapshots import Snapshots, StateUse


class Row(NamedTuple):
    """One sequence's part in one step."""

    sequence: Sequence
    start: int  # position of its first token
    num_tokens: int
    is_decode: bool  # its token is the newest one, which only the device may know yet
    samples: bool
    scored: range = range(0)  # positions whose logits score the prompt's next token
    chains: tuple[Chain, ...] = ()  # the drafts that follow a decode's token
    states: StateUse = StateUse()

    @property
    def num_nodes(self) -> int:
        """Its last tokens, whose logits go to the verifier."""
        return self.num_tokens if self.chains else int(self.samples)


@dataclass
class Plan:
    rows: list[Row] = field(default_factory=list)
    admitted: list[Row] = field(default_factory=list)  # rows whose slot must be written first
    num_preempted: int = 0
    num_tokens: int = 0

    @property
    def has_drafts(self) -> bool:
        return any(row.chains for row in self.rows)


class Scheduler:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.num_pages)
        self.snapshots = Snapshots(limits) if limits.num_states else None
        self.free_slots = list(reversed(range(limits.max_num_seqs)))
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # any can leave at no cost
        self.running: list[Sequence] = []  # oldest first
        self._max_step_tokens = limits.max_num_batched_tokens
        self._window = limits.max_model_len
        self._prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not sequence.request.goes_first)

    def clear_cache(self) -> None:
        self.pool.clear()
        if self.snapshots:
            self.snapshots.pool.clear()

    def plan(self) -> Plan:
        """The next step. It has no rows if there is no work, or a running step must land first."""
        plan = Plan()
        if not self._reserve_decode_pages(plan):
            return plan
        for sequence in self.running:
            if sequence.needs_step and plan.num_tokens < self._max_step_tokens:
                self._add_row(plan, sequence)
        while (
            self.waiting
            and plan.num_tokens < self._max_step_tokens
            and self._admit(next(iter(self.waiting)))
        ):
            sequence, _ = self.waiting.popitem(last=False)
            plan.admitted.append(self._add_row(plan, sequence))
        return plan

    def landed(self, row: Row) -> None:
        """The row's step has run, and whatever it produced has been committed."""
        sequence = row.sequence
        sequence.num_steps_in_flight -= 1
        if row.chains:
            sequence.num_planned = len(sequence.token_ids) - 1
            self.fit_pages(sequence, sequence.num_planned)
        self._publish(sequence, min(row.start + row.num_tokens, len(sequence.token_ids) - 1))
        if self.snapshots:
            self.snapshots.landed(sequence, row.states, row.start, row.is_decode)
        self._release_if_done(sequence)

    def with_chains(self, row: Row, chains: list[Chain]) -> Row:
        """The row with drafts, which must fit its `room`."""
        if chains:
            row = row._replace(num_tokens=chains[-1].end, chains=tuple(chains))
            if self.snapshots:
                longest = 1 + max(len(chain.token_ids) for chain in chains)
                row = row._replace(states=self.snapshots.decode(row.states, row.start, longest))
        self.fit_pages(row.sequence, row.start + row.num_tokens)
        return row

    def room(self, row: Row) -> int:
        """How many tokens the row could hold if it took every free page."""
        num_pages = len(row.sequence.pages) + self.pool.num_free
        return min(num_pages * PAGE_TOKENS, self._window) - row.start

    def fit_pages(self, sequence: Sequence, num_tokens: int) -> None:
        """Drafts borrow pages for one step, so they never cause a preemption."""
        num_pages = pages_for(max(num_tokens, sequence.num_planned))
        self.pool.release(sequence.pages[num_pages:])
        del sequence.pages[num_pages:]
        sequence.pages.extend(
            [self.pool.allocate() for _ in range(num_pages - len(sequence.pages))]
        )

    def finish(self, sequence: Sequence) -> None:
        """Plan no more for it. Its pages and slot return when its last step has landed."""
        sequence.is_finished = True
        if sequence.slot < 0:
            del self.waiting[sequence]
        else:
            self._release_if_done(sequence)

    def _reserve_decode_pages(self, plan: Plan) -> bool:
        for sequence in self.running:  # preemption only shortens the list from its end
            if not sequence.needs_step or sequence.num_planned < len(sequence.pages) * PAGE_TOKENS:
                continue
            while not self.pool.num_free and sequence.slot >= 0:
                if any(other.num_steps_in_flight for other in self.running):
                    return False  # that step may free pages, and a victim must not be in it
                victim = self.running[-1]
                self._release(victim)
                self.waiting[victim] = None
                self.waiting.move_to_end(victim, last=False)
                plan.num_preempted += 1
            if sequence.slot >= 0:
                sequence.pages.append(self.pool.allocate())
        return True

    def _admit(self, sequence: Sequence) -> bool:
        """Take a slot and pages for all its known tokens, so that a prefill never runs dry."""
        if not self.free_slots:
            return False
        num_tokens = len(sequence.token_ids)
        # A token whose logits are wanted has to be run, whether or not its KV is cached.
        num_skippable = sequence.unscored.start if sequence.unscored else num_tokens - 1
        hits = self.pool.lookup(map(sequence.page_key, range(num_skippable // PAGE_TOKENS)))
        num_matched = len(hits)
        if self.snapshots:
            del hits[self.snapshots.num_usable(sequence, num_matched) :]
        num_new = pages_for(num_tokens) - len(hits)
        headroom = len(self.running)  # a page each, or this prefill would soon be thrown away
        if num_new + self.pool.count_free(hits) + headroom > self.pool.num_free:
            return False
        self.pool.share(hits)
        sequence.pages.extend(hits + [self.pool.allocate() for _ in range(num_new)])
        sequence.slot = self.free_slots.pop()
        sequence.num_published_pages = len(hits)
        sequence.num_planned = len(hits) * PAGE_TOKENS
        sequence.num_prefill_tokens = num_tokens
        sequence.num_mirrored = 0
        if self.snapshots:
            self.snapshots.admit(sequence, num_matched)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_planned
        self.running.append(sequence)
        return True

    def _add_row(self, plan: Plan, sequence: Sequence) -> Row:
        start, is_decode = sequence.num_planned, sequence.is_decoding
        end, scored, states = start + 1, range(0), StateUse()
        if is_decode and self.snapshots:
            states = self.snapshots.decode(StateUse(sequence.slot, sequence.slot), start, 1)
        elif not is_decode:
            end = min(sequence.num_prefill_tokens, start + self._max_step_tokens - plan.num_tokens)
            if self.snapshots:
                end, states = self.snapshots.prefill(sequence, start, end)
            scored = range(sequence.unscored.start, min(sequence.unscored.stop, end))
            sequence.num_scored += len(scored)
            # Steps run in order and each layer writes before it reads, so these pages can be shared
            # even within this step: the choices of one prompt prefill it once.
            self._publish(sequence, end)
        sequence.num_planned = end
        sequence.num_steps_in_flight += 1
        samples = sequence.is_decoding and sequence.request.max_tokens > 0
        row = Row(sequence, start, end - start, is_decode, samples, scored, states=states)
        plan.rows.append(row)
        plan.num_tokens += row.num_tokens
        return row

    def _publish(self, sequence: Sequence, num_tokens: int) -> None:
        while self._prefix_caching and sequence.num_published_pages < num_tokens // PAGE_TOKENS:
            index = sequence.num_published_pages
            self.pool.publish(sequence.pages[index], sequence.page_key(index))
            sequence.num_published_pages += 1

    def _release_if_done(self, sequence: Sequence) -> None:
        if sequence.is_finished and not sequence.num_steps_in_flight:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self.free_slots.append(sequence.slot)
        del sequence.pages[:]
        sequence.slot = -1
