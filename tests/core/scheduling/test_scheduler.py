"""The real scheduler under random events, against a pool that records what each place holds."""

import random
from collections import Counter

import numpy as np
import pytest

from jaxserve.config import PAGE_TOKENS, Limits
from jaxserve.core.scheduling.drafts import Proposal, lay_out
from jaxserve.core.scheduling.offloading import Kind
from jaxserve.core.scheduling.plan import StateUse
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.core.scheduling.sequence import Group, Sequence
from jaxserve.request import DEFAULT_LANE, Lane, Request, SamplingParams

MAX_DRAFTS = 20


class World:
    """It plans a step before the one in flight is committed, as the engine does."""

    def __init__(self, seed, options, max_loras=0, num_slots=4):
        self.rng, self.seen = random.Random(seed), Counter()
        self.limits = Limits(
            128, num_slots, 24, max_drafts=MAX_DRAFTS, **{"num_pages": 10} | options
        )
        self.scheduler = Scheduler(self.limits, prefix_caching=True, max_loras=max_loras)
        self.adapter_ids = range(max_loras and max_loras + 3)
        self.live, self.held, self.in_flight = [], [], None
        self.weights, self.places, self.states = 0, {}, {}
        # The device's page tables and lengths.
        self.tables, self.lengths = np.full((2, num_slots, 8), -1), np.zeros(num_slots, int)
        self.lanes, self.stored = [DEFAULT_LANE], {}
        self.truth = {}  # each sequence's prompt, and all that it will say

    def arrive(self):
        rng, start = self.rng, [self.rng.randrange(2)] * self.rng.choice([0, 20, 40])
        prompt = start + rng.choices(range(3), k=rng.randint(1, 20))
        if self.truth and rng.random() < 0.5:  # the next turn of a recent reply
            prompt = rng.choice([*self.truth.values()][-8:])[:64] + prompt[-1:]
        budget = rng.choice([rng.randint(1, 60), PAGE_TOKENS - len(prompt) % PAGE_TOKENS])
        adapter_id = rng.choice(self.adapter_ids) if self.adapter_ids else 0
        lane = rng.choice(self.lanes) if self.lanes[1:] else DEFAULT_LANE
        self.add(prompt, budget, rng.choice([1, 1, 1, 5]), adapter_id, lane)

    def add(self, prompt, budget, num_choices=1, adapter_id=0, lane=DEFAULT_LANE):
        """-> its last choice."""
        request = Request(
            prompt, SamplingParams(), None, budget, (0, 0), adapter_id=adapter_id, lane=lane
        )
        group = Group()
        for _ in range(num_choices):
            sequence = Sequence(request, group=group)
            self.truth[sequence] = prompt + self.rng.choices(range(3), k=budget)
            self.live.append(sequence)
            self.scheduler.add(sequence)
        return sequence

    def hold(self):
        """As for a mask that is slow, or so late that the step goes on without its row."""
        running = self.scheduler.slots.sequences.values()
        if rows := [each for each in running if self.scheduler.slots.is_decoding[each.slot]]:
            self.scheduler.hold(sequence := self.rng.choice(rows))
            self.held.append(sequence)
            self.seen.update(held=1)
            if self.rng.random() < 0.5:
                self.scheduler.vacate_slot(sequence)

    def finish(self, sequence):
        self.live.remove(sequence)
        self.scheduler.finish(sequence)

    def swap(self):
        while self.live or self.in_flight:
            self.step()
        self.scheduler.clear_cache()
        self.weights += 1
        self.stored.clear()

    def step(self):
        if self.held and self.rng.random() < 0.2:
            self.scheduler.resume(self.held.pop(0))
        plan = self.scheduler.plan()
        assert not any(self.scheduler.slots.sequences[slot].is_held for slot in plan.decodes)
        if not (plan or plan.num_preempted or self.in_flight or self.held or self.restore):
            assert not self.live  # or the engine would wait for a message that never comes
        self.seen.update(paused=int(self.scheduler.slots.is_paused.any()))
        hits = sum(sequence.num_cached_tokens > 0 for sequence in plan.admitted)
        self.seen.update(preempted=plan.num_preempted, hit=hits)
        assert plan.num_tokens <= 24
        if self.rng.random() < 0.1:  # as for a drafter on the host
            self.commit()
        if len(plan.decodes) and self.rng.random() < 0.4:
            self.add_drafts(plan)
        for table, owner in zip(
            self.tables, (self.scheduler.slots, self.scheduler.windows), strict=True
        ):
            slots, columns, pages = owner.new_table_entries() if owner else np.zeros((3, 0), int)
            table[slots, columns] = pages
        launched = plan, self.run(plan)
        self.commit()
        self.in_flight = launched if plan else None
        if self.scheduler.offloading:
            self.move_kv()
        self.audit()

    @property
    def restore(self):
        return self.scheduler.offloading and self.scheduler.offloading.restore

    def cells(self, kind, page):
        """-> the dict that holds a page's contents, and their keys in it."""
        if kind is Kind.SNAPSHOT:
            return self.states, [self.limits.max_num_seqs + page]
        return self.places, [(int(kind), page, offset) for offset in range(PAGE_TOKENS)]

    def move_kv(self):
        """As the store does, which is slow and loses some pages."""
        for save, page in self.scheduler.offloading.take_saves():
            holder, cells = self.cells(save.kind, page)
            self.stored.setdefault(save[:2], [holder.get(cell) for cell in cells])
        if self.restore and self.rng.random() < 0.4:
            loaded = [load for load in self.restore.loads if self.rng.random() < 0.95]
            for load in loaded:
                holder, cells = self.cells(load.kind, load.page)
                holder.update(zip(cells, self.stored[load[:2]], strict=True))
            self.seen.update(restored=len(loaded))
            self.scheduler.end_restore(loaded)

    def add_drafts(self, plan):
        count, slots = len(plan.decodes), self.scheduler.slots
        num_placed = np.array([[self.rng.randint(0, MAX_DRAFTS)] * 2 for _ in range(count)])
        num_placed *= slots.is_decoding[plan.decodes][:, None]  # as the speculator does
        room = self.scheduler.borrow(plan.decodes, 1 + num_placed.sum(axis=1))
        token_ids = np.tile(np.arange(2)[:, None], (count, 1, MAX_DRAFTS))
        self.seen.update(drafted=1, uncertain=int(slots.slack[plan.decodes].any()))
        self.scheduler.add_drafts(plan, lay_out(Proposal(token_ids, None), num_placed, room - 1))

    def run(self, plan):
        """As the device would, which alone knows the lengths -> the tokens that each row yields."""
        slots, counts = self.scheduler.slots, []
        for sequence in plan.admitted:
            self.lengths[sequence.slot] = sequence.num_prefill_tokens - 1
        for row, slot in enumerate(plan.decodes):
            sequence, start = slots.sequences[slot], self.lengths[slot]
            longest = plan.drafts.longest[row] if plan.drafts else 0
            kept = min(self.rng.randint(1, longest + 1), len(self.truth[sequence]) - 1 - start)
            use = StateUse()
            if plan.decode_states is not None:
                use = StateUse(*plan.decode_states[row, :3], PAGE_TOKENS - start % PAGE_TOKENS)
            if kept:
                self.run_row(sequence, start, plan.decode_tokens[row], kept, use)
            counts.append(kept)
        for each in plan.prefills:
            self.run_row(each.sequence, each.start, each.num_tokens, each.num_tokens, each.states)
            counts += [1] * each.samples
        self.lengths[plan.sampling] += np.array(counts, int)
        return counts

    def run_row(self, sequence, start, num_tokens, kept, use):
        """Write the row and check all that it reads."""
        pages, truth = self.tables[0, sequence.slot], self.truth[sequence]

        adapter_ids = {
            lora_slot: adapter_id
            for adapter_id, lora_slot in self.scheduler.lora_slots.by_adapter.items()
        }
        adapter_id = adapter_ids.get(self.scheduler.slots.lora_slot[sequence.slot], 0)
        assert adapter_id == sequence.request.adapter_id

        def content(length):
            return self.weights, adapter_id, sequence.lane.owner, sequence.is_long, *truth[:length]

        assert pages[: len(sequence.pages)].tolist() == sequence.pages.tolist()
        assert start + num_tokens <= len(sequence.pages) * PAGE_TOKENS
        assert (
            sequence.is_long == (0 < self.limits.max_short_tokens < start + num_tokens)
            or start < sequence.num_prefill_tokens
        )
        seen = [(0, position) for position in range(start + num_tokens)]
        if width := self.limits.sliding_window:
            seen += [(1, at) for at in range(max(start + 1 - width, 0), start + num_tokens)]
        for kind, position in seen:
            place = (
                kind,
                self.tables[kind, sequence.slot, position // PAGE_TOKENS],
                position % PAGE_TOKENS,
            )
            if position < start:
                assert self.places[place] == content(position + 1)
            else:
                self.places[place] = content(position + 1) if position < start + kept else None
        if self.limits.num_states:
            assert not start or self.states[use.read] == content(start)
            self.states[use.write] = content(start + kept)
            self.states[use.snapshot] = use.snapshot_after <= kept and content(
                start + use.snapshot_after
            )

    def commit(self):
        if not self.in_flight:
            return
        (plan, counts), self.in_flight, slots = self.in_flight, None, self.scheduler.slots
        counts = np.array(counts, np.int32) * ~slots.is_finished[plan.sampling]
        for slot, count in zip(plan.sampling, counts, strict=True):
            sequence = slots.sequences[slot]
            new_ids = self.truth[sequence][slots.num_tokens[slot] :][:count]
            slots.append(np.array([slot]), np.resize(new_ids or [0], (1, MAX_DRAFTS + 1)), count)
            if count and slots.num_tokens[slot] == len(self.truth[sequence]):
                self.finish(sequence)
                self.seen.update(finished=1)
        self.scheduler.committed(plan, counts[: len(plan.decodes)])

    def audit(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        held = Counter(
            page for sequence in scheduler.slots.sequences.values() for page in sequence.pages
        )
        held.update(self.restore.held[Kind.WHOLE] if self.restore else ())
        assert pool._holders == [held[page] for page in range(pool.num_pages)]
        assert sorted([*held, *pool._blank, *pool._idle]) == list(range(pool.num_pages))
        if windows := scheduler.windows:
            held = Counter(page for pages in windows.pages.values() for page in pages)
            held.update(self.restore.held[Kind.WINDOW] if self.restore else ())
            assert windows.pool._holders == [held[page] for page in range(windows.pool.num_pages)]
            assert windows.pages.keys() == scheduler.slots.sequences.keys()
        slots = [
            *scheduler.slots.free,
            *(sequence.slot for sequence in scheduler.slots.sequences.values()),
        ]
        assert sorted(slots) == list(range(self.limits.max_num_seqs))
        assert not any(sequence.pages for sequence in scheduler.waiting)
        tracked = {*scheduler.slots.sequences.values(), *scheduler.waiting, *self.held}
        assert set(self.live) <= tracked | {
            *([self.restore.sequence, *self.restore.behind] if self.restore else [])
        }


KINDS = {
    "dense": {},
    "hybrid": {"num_states": 7},
    "windowed": {"sliding_window": 20, "num_window_pages": 9},
    "starved": {"sliding_window": 5, "num_window_pages": 4},
    "long rope": {"max_short_tokens": 50},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("seed", "max_loras", "is_shared"), [(0, 0, 0), (3, 1, 0), (4, 2, 0), (5, 0, 1), (6, 2, 1)]
)
def test_every_row_reads_its_own_tokens_and_nothing_leaks(seed, max_loras, is_shared, kind):
    """A shared engine has several keys and priorities, and a store."""
    world = World(seed, KINDS[kind], max_loras)
    if is_shared:
        world.lanes = [Lane(b"a"), Lane(b"a"), Lane(b"a", -1), Lane(b"b"), Lane(b"b", 3)]
        world.scheduler.offload_to(lambda *name: name in world.stored)
    for _ in range(2000):
        event = world.rng.random()
        if event < 0.2 and len(world.live) < 8:
            world.arrive()
        elif 0.2 < event < 0.21 and world.live:
            world.finish(world.rng.choice(world.live))
        elif 0.3 < event < 0.33:
            world.hold()
        elif event > 0.997:
            world.swap()
        world.step()
    world.swap()
    assert all(pool.num_free == pool.num_pages for pool in world.scheduler.pools)
    assert (
        min(world.seen[name] for name in ("preempted", "hit", "uncertain", "finished", "held")) > 5
    )
    assert world.seen["paused"] or max_loras != 1
    assert world.seen["restored"] > 5 or not is_shared


def steps_until_done(world, sequence, each_step=lambda: None):
    for count in range(1000):
        if sequence.is_finished:
            return count
        each_step()
        world.step()
    raise AssertionError("it is starved")


@pytest.fixture
def undrafted():
    """One LoRA slot, and a token a step."""
    world = World(0, {"num_pages": 40}, max_loras=1)
    world.add_drafts = lambda plan: None
    return world


@pytest.mark.parametrize(
    "heavy",
    [
        [([1], 100, 1)],
        [([1], 100, 32)],
        [([1], 100, 1), ([2], 100, 1), ([0], 100, 1)],
        [([number % 3, number // 3] * 60, 1, 1) for number in range(2)],
    ],
    ids=["one reply", "choices that fill the slots", "several requests", "long prefills"],
)
def test_a_short_request_on_another_adapter_waits_for_one_turn(undrafted, heavy):
    last = [undrafted.add(*each, adapter_id=1) for each in heavy][-1]
    undrafted.step()
    assert steps_until_done(undrafted, undrafted.add([2], 3, adapter_id=2)) <= 16
    assert not last.is_finished
    steps_until_done(undrafted, last)


def test_long_replies_on_two_adapters_take_turns_and_compute_nothing_twice(undrafted):
    first, second = (undrafted.add([1], 100, adapter_id=number) for number in (1, 2))
    steps_until_done(undrafted, first)
    assert steps_until_done(undrafted, second) <= 16
    assert undrafted.seen["preempted"] == 0


@pytest.mark.parametrize("prompt", [[2], [2] * 120], ids=["for a slot", "for pages"])
def test_a_stream_of_requests_on_one_adapter_cannot_keep_another_out(prompt):
    def arrive():
        while len(world.live) < 8:
            world.add(world.rng.choices(range(3), k=17), world.rng.randint(5, 14), adapter_id=1)

    world = World(0, {}, max_loras=1)
    for _ in range(5):
        arrive()
        world.step()
    assert steps_until_done(world, world.add(prompt, 3, adapter_id=2), arrive) < 100


def test_others_are_admitted_while_the_first_waits_for_its_turn_but_a_slot_is_kept(undrafted):
    undrafted.add([1], 100, adapter_id=1)
    undrafted.step()
    first = undrafted.add([2], 3, adapter_id=2)
    others = [undrafted.add([0], 100, adapter_id=number % 2) for number in range(3)]
    undrafted.step()
    assert [each.slot >= 0 for each in (first, *others)] == [False, True, True, False]
    assert steps_until_done(undrafted, first) <= 16


def test_a_request_that_waits_for_its_turn_is_passed_only_a_few_times():
    world = World(0, {}, max_loras=1)
    world.add([1], 100, adapter_id=1)
    world.step()
    first = world.add([2], 3, adapter_id=2)
    passers = [world.add([0], 1) for _ in range(20)]
    for _ in range(7):
        world.step()
    assert (first.slot, sum(each.is_finished for each in passers)) == (-1, 4)


def flood(world, lane, prompt=(1,), count=50):
    world.add_drafts = lambda plan: None
    sequences = [world.add([n % 3, n // 3 % 3, *prompt], 80, lane=lane) for n in range(count)]
    for _ in range(10):
        world.step()
    return sequences


@pytest.mark.parametrize("num_pages", [40, 9], ids=["slots", "pages"])
@pytest.mark.parametrize("priority", [0, -100])
def test_a_key_that_floods_the_queue_cannot_starve_another(num_pages, priority):
    world = World(0, {"num_pages": num_pages})
    flood(world, Lane(b"a", priority), [1] * 15)
    assert steps_until_done(world, world.add([2], 5, lane=Lane(b"b"))) <= 10


@pytest.mark.parametrize("length", [30, 100])
def test_a_flood_of_prompts_that_hold_little_cannot_starve_a_key_that_holds_more(length):
    world = World(0, {"num_pages": 100}, num_slots=8)
    world.add_drafts = lambda plan: None
    for n in range(3):
        world.add([n], 120, lane=Lane(b"a"))
    for _ in range(200):
        world.add(world.rng.choices(range(3), k=length), 1, lane=Lane(b"b"))
    for _ in range(10):
        world.step()
    assert steps_until_done(world, world.add([2] * 40, 1, lane=Lane(b"a"))) <= 20


def test_two_keys_that_flood_get_half_each_and_do_not_take_turns_to_evict():
    world = World(0, {"num_pages": 40})
    flood(world, Lane(b"a"))
    flood(world, Lane(b"b"))
    for _ in range(300):
        world.step()
    assert [len(each) for each in world.scheduler.slots.by_owner.values()] == [2, 2]
    assert world.seen["preempted"] == 2


@pytest.mark.parametrize("owner", [b"a", b"b"])
def test_a_lower_priority_takes_the_whole_engine_and_then_gives_it_back(owner):
    world = World(0, {"num_pages": 40})
    evaluations = flood(world, Lane(b"a", 10), count=6)
    people = [world.add([2], 20, lane=Lane(owner)) for _ in range(4)]
    assert steps_until_done(world, people[-1]) <= 20 + 10
    assert not any(each.is_finished for each in evaluations)
    steps_until_done(world, evaluations[-1])


def test_a_long_prompt_does_not_wait_for_the_long_prefill_of_a_higher_priority():
    world = World(0, {"num_pages": 40})
    evaluation = world.add([1] * 120, 1, lane=Lane(priority=1))
    world.step()
    steps_until_done(world, world.add([2] * 60, 1))
    assert not evaluation.is_finished
