"""Continuous batching: first come, first served, and the youngest yields when pages run out.

A step is planned while the one before it is still running, so planning never looks at a token that
has not been committed. The device supplies each row's newest token and its position. Decoding rows
are planned as columns, and a row runs Python only at admission, a page boundary or its end.

No one request may keep the others out. One with many choices takes turns, and lets others go first
while it holds half of the slots or pages. A short request takes a slot from one that holds more,
and overtakes a long prefill. Adapters for which the device has no room take turns. Priorities and
API keys come before all that, as `Fairness` says.
"""

import itertools
import time
from collections.abc import Callable

import numpy as np

from jaxserve.config import NO_ADAPTER, PAGE_TOKENS, Limits, pages_for
from jaxserve.core.scheduling.drafts import Drafts
from jaxserve.core.scheduling.fairness import Fairness
from jaxserve.core.scheduling.lora_slots import LoraSlots
from jaxserve.core.scheduling.offloading import Kind, Load, Offloading
from jaxserve.core.scheduling.pages import PagePool
from jaxserve.core.scheduling.plan import Plan, Prefill, StateUse
from jaxserve.core.scheduling.sequence import Sequence, Waiting
from jaxserve.core.scheduling.slots import Slots
from jaxserve.core.scheduling.snapshots import Snapshots
from jaxserve.core.scheduling.windows import Windows
from jaxserve.request import ImageInput, ImagePlaceholder

LONG_PREFILL_STEPS = 2
LONG_CONTEXT = 2**14  # past it attention is slow, so a chunk that shares its step is halved
MAX_ADMISSION_ENTRIES = 2**14  # a step admits no more once its upload has this many numbers
MAX_OVERTAKEN = 16  # waiting requests that a short one passes


class Scheduler:
    """Plans each step: admits and preempts sequences, and gives them slots and pages."""

    def __init__(self, limits: Limits, prefix_caching: bool, max_loras: int = 0) -> None:
        self.pool = PagePool(limits.num_pages)
        self.slots = Slots(limits)
        self.snapshots = Snapshots(limits, self.slots) if limits.num_states else None
        self.windows = Windows(limits, self.slots) if limits.sliding_window else None
        self.lora_slots = LoraSlots(max_loras, self.slots)
        self._second_cache = self.snapshots or self.windows  # no model has both
        self._fairness = Fairness(limits, self.slots, self.windows)
        self.waiting = Waiting(self._fairness.rank)
        self.offloading: Offloading | None = None
        self.is_encoded: Callable[[ImageInput], bool] = lambda _: True
        self._prefilling: list[Sequence] = []  # running, with a part of their prefill unplanned
        self._leaving: list[Sequence] = []  # finished or evicted, and still in a step
        self._favoured: Sequence | None = None  # goes next, since another was evicted for it
        self._has_lent = False  # whether drafts have ever borrowed pages
        self._max_step_tokens = limits.max_num_batched_tokens - limits.image_overshoot
        self._keeps_images_whole = limits.image_overshoot > 0
        self._max_tokens = limits.max_model_len
        self._max_short_tokens = limits.max_short_tokens or limits.max_model_len
        self._prefix_caching = prefix_caching

    def offload_to(self, is_stored: Callable[[Kind, bytes], bool]) -> Offloading:
        """Start keeping cached pages in a store beyond the device."""
        self.offloading = Offloading(self.pool, self._second_cache, is_stored)
        return self.offloading

    def end_restore(self, loaded: list[Load], *, is_stuck: bool = False) -> None:
        """Let a sequence that waited for stored KV go on, with the pages that have come back.

        Those that waited behind it have their turn, unless the store `is_stuck`.
        """
        if self.offloading and self.offloading.restore:
            for sequence in reversed(self.offloading.restore.behind):
                sequence.has_tried_restore = is_stuck
                self.resume(sequence)
            self.resume(self.offloading.end(loaded))

    def add(self, sequence: Sequence) -> None:
        self._wait(sequence, goes_first=sequence.request.goes_first)

    @property
    def num_running(self) -> int:
        """The number of unfinished sequences that hold a slot."""
        return len(self.slots.sequences) - sum(each.is_finished for each in self._leaving)

    @property
    def pools(self) -> list[PagePool]:
        """The pools of KV pages: whole pages, and then any window pages."""
        return [self.pool, self.windows.pool] if self.windows else [self.pool]

    def clear_cache(self) -> None:
        """Empty the prefix cache. Running sequences keep their KV, and share none of it."""
        self.end_restore([])
        for sequence in self.slots.sequences.values():
            sequence.is_stale = True
        for pool in self.pools:
            pool.clear()
        if self.snapshots:
            self.snapshots.pool.clear()

    def evict_all(self) -> None:
        """Give up all KV, before the pools are freed. No step may be in flight."""
        for slot in self.slots.running[::-1].tolist():
            self.vacate_slot(self.slots.sequences[slot])
        self.clear_cache()

    def plan(self) -> Plan:
        """Plan the next step. It has no rows if there is no work, or another must end first."""
        plan, queue = self._plan_turn(), self.lora_slots.queue
        # An adapter that cannot run passes its turn on. Meanwhile two more may join the queue:
        # that of the next sequence, and that of a short one that would overtake it.
        for _ in range(len(queue) + 2):
            if not queue or plan.num_preempted or plan.unencoded or self.slots.num_in_flight.any():
                break
            plan = self._plan_turn()
        return plan

    def _plan_turn(self) -> Plan:
        self.lora_slots.before_plan()
        plan = self._plan_step()
        self.lora_slots.after_plan(plan)
        return plan

    def _plan_step(self) -> Plan:
        plan, slots = Plan(), self.slots
        if self.windows:
            self.windows.slide()
        if not self._plan_decodes(plan):
            return plan
        slots.num_planned[plan.decodes] += 1
        slots.num_in_flight[plan.decodes] += 1
        if self.snapshots:
            self.snapshots.decode(plan)
        prefilling = [each for each in self._prefilling if not slots.is_paused[each.slot]]
        self._plan_prefills(plan, prefilling)
        if plan:
            self._fairness.count_prefills(
                plan.prefills, max(self._max_step_tokens - len(plan.decodes), 1)
            )
        if prefilling and not (plan or plan.num_preempted or slots.num_in_flight.any()):
            self._preempt(plan)  # the prefills have run out of window pages
        return plan

    def borrow(self, rows: np.ndarray, num_tokens: np.ndarray | int) -> np.ndarray:
        """Lend pages so that planned decodes can hold `num_tokens`, and return each one's room.

        Both count tokens from the row's newest on. Drafts take only free pages, and give them back
        before anyone is preempted.
        """
        slots, self._has_lent = self.slots, True
        latest = slots.num_planned[rows] + slots.slack[rows] - 1
        missing = np.minimum(latest + num_tokens, slots.ceiling[rows]) - slots.capacity[rows]
        for row in (missing > 0).nonzero()[0].tolist():
            self._grow(int(rows[row]), pages_for(missing[row]))
        return np.minimum(slots.capacity, slots.ceiling)[rows] - latest

    def add_drafts(self, plan: Plan, drafts: Drafts) -> None:
        """Add drafts to a plan. They must fit the room that `borrow` gave."""
        plan.drafts = drafts
        self.slots.slack[plan.decodes] += drafts.longest
        if self.snapshots:
            self.snapshots.decode(plan)

    def committed(self, plan: Plan, counts: np.ndarray) -> None:
        """Account for a finished step, in which each decode added `counts` tokens.

        It caches the pages that are now full, and releases what is no longer needed.
        """
        slots, decodes = self.slots, plan.decodes
        if plan.drafts:
            slots.slack[decodes] -= plan.drafts.longest
            slots.num_planned[decodes] += counts - 1
        if self._prefix_caching:
            num_full = (slots.num_tokens[decodes] - 1) // PAGE_TOKENS
            for row in (num_full > slots.num_published[decodes]).nonzero()[0].tolist():
                self._publish(slots.sequences[decodes[row]], num_full[row])
        if self.snapshots:
            self.snapshots.committed(plan, counts)
        slots.num_in_flight[decodes] -= 1
        for prefill in plan.prefills:
            slots.num_in_flight[prefill.sequence.slot] -= 1
        if self._leaving:
            self._release_leaving()
        if self._has_lent:
            resting = decodes[(slots.is_decoding & (slots.num_in_flight == 0))[decodes]]
            for slot in resting[slots.capacity[resting] > slots.num_planned[resting] + PAGE_TOKENS]:
                self._cut(int(slot), pages_for(slots.num_planned[slot] + 1))

    def finish(self, sequence: Sequence) -> None:
        """End a sequence. Its pages and slot are released when its last step is committed."""
        sequence.is_finished = True
        self._stop_waiting(sequence)
        if (
            restore := self.offloading and self.offloading.restore
        ) and restore.sequence is sequence:
            self.end_restore([])
        self.vacate_slot(sequence)

    def vacate_slot(self, sequence: Sequence) -> None:
        """Take a sequence out of its slot, and drop what its steps in flight yield.

        Unless it has finished, it then waits again.
        """
        if (slot := sequence.slot) >= 0 and not self.slots.is_finished[slot]:
            self.slots.is_finished[slot], self.slots.is_decoding[slot] = True, False
            self._stop_prefilling(sequence)
            self._leaving.append(sequence)
            self._release_leaving()

    def hold(self, sequence: Sequence) -> None:
        """Leave a sequence out of the steps that are planned until `resume`."""
        sequence.is_held = True
        self._stop_waiting(sequence)
        if sequence.slot >= 0:
            self.slots.is_held[sequence.slot] = True

    def resume(self, sequence: Sequence) -> None:
        sequence.is_held = False
        if sequence.slot >= 0:
            self.slots.is_held[sequence.slot] = False
        elif not sequence.is_finished:
            self._wait(sequence, goes_first=True)

    def _plan_decodes(self, plan: Plan) -> bool:
        """Add the decodes that are due, each with a page for the latest position it may have.

        Returns False if pages have run out and a step in flight must end first.
        """
        slots = self.slots
        # The last token of a budget needs no KV.
        last = slots.longest - 1
        is_due = slots.is_decoding & ~(slots.is_held | slots.is_paused) & (slots.num_planned < last)
        reach = np.minimum(slots.num_planned + slots.slack + 1, last)
        if self._max_short_tokens < self._max_tokens:
            is_over = is_due & (slots.num_planned + slots.slack >= slots.ceiling)
            is_due &= ~is_over
            for slot in np.flatnonzero(is_over & (slots.num_in_flight == 0)).tolist():
                self.vacate_slot(slots.sequences[slot])  # it starts again as a long one
        decodes = slots.running[is_due[slots.running]]
        for slot in decodes[(reach > slots.capacity)[decodes]].tolist():
            while slots.is_decoding[slot] and reach[slot] > slots.capacity[slot]:
                if not self._grow(slot, 1):
                    if slots.num_in_flight.any():
                        return False  # that step may free pages, and a victim must not be in it
                    self._preempt(plan)
        plan.decodes = decodes[slots.is_decoding[decodes]] if plan.num_preempted else decodes
        return True

    def _grow(self, slot: int, num_pages: int) -> int:
        """Give a decode up to `num_pages` more pages of each kind, and return how many it got."""
        if count := min(num_pages, *(pool.num_free for pool in self.pools)):
            self.slots.add_pages(slot, [self.pool.allocate() for _ in range(count)])
            if self.windows:
                self.windows.cover(slot, int(self.slots.capacity[slot]))
        return count

    def _cut(self, slot: int, num_pages: int) -> None:
        """Release a slot's pages after its first `num_pages`."""
        self.pool.release(self.slots.drop_pages(slot, num_pages))
        if self.windows:
            self.windows.cut(slot, num_pages)

    def _preempt(self, plan: Plan) -> None:
        self.vacate_slot(self._fairness.first_to_yield())
        plan.num_preempted += 1

    def _plan_prefills(self, plan: Plan, prefilling: list[Sequence]) -> None:
        """Fill the step's token budget with prefills, admitting sequences that wait.

        Long prefills come last. Half of the budget is reserved for them, unless another that has
        started outranks them all.
        """
        budget, planned = self._max_step_tokens - len(plan.decodes), self.slots.num_planned
        longest = LONG_PREFILL_STEPS * self._max_step_tokens
        long = [s for s in prefilling if s.num_prefill_tokens - planned[s.slot] > longest]
        long.sort(key=lambda sequence: (sequence.lane.level, sequence.lane.priority))
        is_reserved = long and all(self._waits_for(each, long) for each in prefilling)
        reserved, num_entries = (budget + 1) // 2 if is_reserved else 0, 0
        for sequence in prefilling:
            if budget > reserved and sequence not in long:
                budget -= self._add_prefill(plan, sequence, budget - reserved)
        while self.waiting and budget > reserved and num_entries < MAX_ADMISSION_ENTRIES:
            if not (taken := self._take_next(plan, long)):
                break
            if not taken.is_held:
                plan.admitted.append(taken)
                num_entries += taken.num_admission_entries
                budget -= self._add_prefill(plan, taken, budget - reserved)
        if self.waiting and not (self._leaving or plan.num_preempted):
            self._make_room(plan, long)
        for sequence in long:
            if planned[sequence.slot] > LONG_CONTEXT and plan:
                budget = min(budget, -(-self._max_step_tokens // 2))
            if budget > 0 and sequence in self._prefilling:
                budget -= self._add_prefill(plan, sequence, budget)

    def _take_next(self, plan: Plan, long: list[Sequence]) -> Sequence | None:
        """Take the next sequence off the queue, for a slot or to be held."""
        slots, heads, usual = self.slots, self.waiting.heads, None
        first = next(heads())
        only_short = self._waits_for(first, long)
        if slots.free and not only_short:
            in_lane = itertools.takewhile(lambda each: each.lane == first.lane, heads())
            modest = (each for each in in_lane if self._fairness.share(each.group.running) < 0.5)
            usual = self._favoured or next(modest, first)
            if self._admit(plan, usual):
                return usual
            if passer := self._admit_past(plan, usual):
                return passer
        hog = None if self._leaving else self._fairness.hog()
        # One that waits for pages is not passed, or it might never get them.
        count = MAX_OVERTAKEN if hog or (only_short and slots.free) else min(len(slots.free), 1)
        peers = (each for each in heads() if not first.lane.outranks(each.lane))
        newcomers = itertools.islice((each for each in peers if not each.group.running), count)
        short = (each for each in newcomers if self._num_uncached(each) <= self._max_step_tokens)
        if not (newcomer := next(short, None)):
            return None
        if slots.free and newcomer is not usual and self._admit(plan, newcomer):
            return newcomer
        waits_for_adapter = slots.free and newcomer.request.adapter_id in self.lora_slots.queue
        if hog and not (waits_for_adapter or hog.running[-1].lane.outranks(newcomer.lane)):
            self.vacate_slot(hog.running[-1])
            self._favoured = newcomer
            plan.num_preempted += 1
        return None

    def _admit_past(self, plan: Plan, first: Sequence) -> Sequence | None:
        """Admit another while `first` waits for its adapter's turn, but keep a slot for it.

        Others may take the pages that it needs, so it is passed only so many times.
        """
        slots, lora_slots = self.slots, self.lora_slots
        if first.request.adapter_id not in lora_slots.queue or first is self._favoured:
            return None
        if len(slots.free) < 2 or first.num_passes >= len(slots.capacity):
            return None
        ready = (each for each in self.waiting.heads() if lora_slots.has(each.request.adapter_id))
        if (passer := next(ready, None)) and self._admit(plan, passer):
            first.num_passes += 1
            return passer
        return None

    def _make_room(self, plan: Plan, long: list[Sequence]) -> None:
        """Evict a sequence for the first that waits, if its priority or its key's share says so."""
        first = next(self.waiting.heads())
        if not (victim := self._fairness.yields_to(first)):
            return
        if first.request.adapter_id in self.lora_slots.queue:
            return
        if self._waits_for(first, long) and self._num_uncached(first) > self._max_step_tokens:
            return
        if not (self.slots.free and self._has_room(first, self._cached_pages(first)[0])):
            self.vacate_slot(victim)
            plan.num_preempted += 1

    def _waits_for(self, sequence: Sequence, long: list[Sequence]) -> bool:
        """Whether these long prefills must end before it starts another."""
        return not all(sequence.lane.outranks(each.lane) for each in long)

    def _num_uncached(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's tokens its prefill would have to run."""
        num_pages = len(self._cached_pages(sequence)[0])
        if self.offloading and not sequence.has_tried_restore:
            available = self.offloading.num_available(sequence, sequence.num_skippable_pages)[0]
            num_pages = max(num_pages, available)
        return len(sequence.token_ids) - PAGE_TOKENS * num_pages

    def _cached_pages(self, sequence: Sequence) -> tuple[list[int], int]:
        """The cached pages that a sequence can start after, and how many of its pages match.

        More may match than can be used, if the snapshot or the window at their end is not cached.
        """
        hits = self.pool.lookup(map(sequence.page_key, range(sequence.num_skippable_pages)))
        num_matched = len(hits)
        if second := self._second_cache:
            del hits[second.num_usable(sequence, num_matched, second.pool.has) :]
        return hits, num_matched

    def _has_room(self, sequence: Sequence, hits: list[int]) -> bool:
        """Whether there are pages for all of a sequence's tokens after these cached ones."""
        num_new = pages_for(len(sequence.token_ids)) - len(hits)
        headroom = len(self.slots.running)  # a page each, or this prefill would soon be thrown away
        if num_new + self.pool.count_free(hits) + headroom > self.pool.num_free:
            return False
        start = len(hits) * PAGE_TOKENS
        return not self.windows or self.windows.has_room(sequence, start, self._prefilling)

    def _admit(self, plan: Plan, sequence: Sequence) -> bool:
        """Give a sequence a slot, and pages for all its tokens so that its prefill never runs out.

        Returns whether it left the queue. One whose stored KV is not back yet, or whose images are
        not encoded, is held in place of being admitted.
        """
        hits, num_matched = self._cached_pages(sequence)
        start = len(hits) * PAGE_TOKENS
        if not self._has_room(sequence, hits):
            return False
        if offloading := self.offloading:
            available, num_known = offloading.num_available(sequence, sequence.num_skippable_pages)
            num_matched = max(num_matched, num_known)
            if available > len(hits) and not sequence.has_tried_restore:
                if offloading.restore:
                    offloading.restore.behind.append(sequence)
                    self.hold(sequence)
                    return True
                if offloading.start(sequence, available):
                    sequence.has_tried_restore = True
                    self.hold(sequence)
                    return True
        needed = (
            placeholder.image for placeholder in sequence.request.images if placeholder.end > start
        )
        if images := [image for image in needed if not self.is_encoded(image)]:
            self.hold(sequence)
            plan.unencoded.append((sequence, images))
            return True
        adapter_id = sequence.request.adapter_id
        if (lora_slot := self.lora_slots.request(adapter_id) if adapter_id else NO_ADAPTER) is None:
            return False
        self._start(sequence, hits, num_matched, lora_slot)
        return True

    def _start(self, sequence: Sequence, hits: list[int], num_matched: int, lora_slot: int) -> None:
        """Move a sequence from the queue into a slot, after the cached pages `hits`."""
        slots, num_tokens, start = self.slots, len(sequence.token_ids), len(hits) * PAGE_TOKENS
        self._stop_waiting(sequence)
        self.pool.share(hits)
        slot, num_new = slots.take(sequence, lora_slot), pages_for(num_tokens) - len(hits)
        slots.add_pages(slot, hits + [self.pool.allocate() for _ in range(num_new)])
        slots.num_published[slot], slots.num_planned[slot] = len(hits), start
        sequence.num_prefill_tokens, sequence.num_mirrored = num_tokens, 0
        slots.ceiling[slot] = self._max_tokens if sequence.is_long else self._max_short_tokens
        if self._second_cache:
            self._second_cache.admit(sequence, start, num_matched)
        if self.offloading:
            sequence.admitted_ns, sequence.has_tried_restore = time.time_ns(), False
            self.offloading.save_hits(sequence, len(hits))
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = start
        self._prefilling.append(sequence)
        sequence.group.num_turn_tokens += num_tokens - start
        if has_had_turn := sequence.group.num_turn_tokens >= self._max_step_tokens:
            sequence.group.num_turn_tokens = 0
        self.waiting.end_turn(sequence, of_its_request=has_had_turn)

    def _add_prefill(self, plan: Plan, sequence: Sequence, budget: int) -> int:
        """Add the sequence's next chunk to the plan, and return its number of tokens."""
        slots, slot, states = self.slots, sequence.slot, StateUse()
        start = int(slots.num_planned[slot])
        end = min(sequence.num_prefill_tokens, start + budget)
        if image := self._image_around(sequence, end):
            end = image.end
        if self.windows:
            end = self.windows.cover(slot, end)
            if image := self._image_around(sequence, end):
                end = image.start
            if end <= start:
                return 0
        if self.snapshots:
            end, states = self.snapshots.prefill(sequence, start, end)
            if states.snapshot_after:
                self._save_before(sequence, start + states.snapshot_after)
        scored = range(sequence.unscored.start, min(sequence.unscored.stop, end))
        sequence.num_scored += len(scored)
        # Steps run in order and each layer writes before it reads, so these pages can be shared
        # even within this step: the choices of one prompt prefill it once.
        if self._prefix_caching:
            self._publish(sequence, end // PAGE_TOKENS)
        slots.num_planned[slot] = end
        slots.num_in_flight[slot] += 1
        if is_last := end == sequence.num_prefill_tokens:
            slots.is_decoding[slot] = True
            self._stop_prefilling(sequence)
        samples = is_last and sequence.request.max_tokens > 0
        plan.prefills.append(Prefill(sequence, start, end - start, samples, scored, states))
        return end - start

    def _image_around(self, sequence: Sequence, position: int) -> ImagePlaceholder | None:
        """The image that a chunk must not cut by ending at this position, if there is one."""
        images = sequence.request.images if self._keeps_images_whole else ()
        return next((each for each in images if each.start < position < each.end), None)

    def _release_leaving(self) -> None:
        for sequence in [each for each in self._leaving if not self.slots.num_in_flight[each.slot]]:
            self._leaving.remove(sequence)
            self._release(sequence)

    def _wait(self, sequence: Sequence, *, goes_first: bool) -> None:
        sequence.is_long = len(sequence.token_ids) > self._max_short_tokens
        self.waiting.add(sequence, goes_first=goes_first)

    def _stop_waiting(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        if sequence is self._favoured:
            self._favoured = None

    def _stop_prefilling(self, sequence: Sequence) -> None:
        if sequence in self._prefilling:
            self._prefilling.remove(sequence)

    def _publish(self, sequence: Sequence, num_pages: int) -> None:
        """Put the sequence's first `num_pages` pages in the prefix cache."""
        for index in range(self.slots.num_published[sequence.slot], num_pages):
            self.pool.publish(sequence.pages[index], sequence.page_key(index))
            if self.windows:
                self.windows.publish(sequence, index)
            if self.offloading:
                self.offloading.save(sequence, column := range(index, index + 1))
                if self.windows and self.windows.is_worth_keeping(sequence.slot, index):
                    self.offloading.save(sequence, column, Kind.WINDOW)
        self.slots.num_published[sequence.slot] = num_pages

    def _save_before(self, sequence: Sequence, position: int) -> None:
        """Store the snapshot or the window that a later prompt needs to start at this position."""
        if self.offloading and self._second_cache:
            columns = self._second_cache.columns_before(position // PAGE_TOKENS)
            self.offloading.save(sequence, columns, self.offloading.second_kind)

    def _release(self, sequence: Sequence) -> None:
        self._save_before(sequence, int(self.slots.num_tokens[sequence.slot]) - 1)
        self._cut(sequence.slot, 0)
        self.slots.give_back(sequence)
        sequence.is_stale = False
        if not (sequence.is_finished or sequence.is_held):
            self._wait(sequence, goes_first=True)
