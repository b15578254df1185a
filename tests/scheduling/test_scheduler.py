"""The real scheduler under random events, against a pool that records what each place holds."""

import random
from collections import Counter

import numpy as np
import pytest

from jaxserve.config import PAGE_TOKENS, Limits
from jaxserve.request import Request, SamplingParams
from jaxserve.scheduling.chains import lay_out
from jaxserve.scheduling.scheduler import Scheduler
from jaxserve.scheduling.sequence import Sequence


class World:
    """It plans a step before the one in flight lands, as the engine does."""

    def __init__(self, seed, num_states):
        self.rng, self.seen = random.Random(seed), Counter()
        self.limits = Limits(128, 4, 24, num_pages=10, num_states=num_states)
        self.scheduler = Scheduler(self.limits, prefix_caching=True)
        self.live, self.in_flight = [], None
        self.weights, self.places, self.states = 0, {}, {}
        self.truth = {}  # each sequence's prompt, and all that it will say

    def arrive(self):
        rng, start = self.rng, [self.rng.randrange(2)] * self.rng.choice([0, 20, 40])
        prompt = start + rng.choices(range(3), k=rng.randint(1, 20))
        if self.truth and rng.random() < 0.5:  # the next turn of a recent reply
            prompt = rng.choice([*self.truth.values()][-8:])[:64] + prompt[-1:]
        budget = rng.choice([rng.randint(1, 60), PAGE_TOKENS - len(prompt) % PAGE_TOKENS])
        sequence = Sequence(Request(prompt, SamplingParams(), None, budget, (0, 0)))
        self.truth[sequence] = prompt + rng.choices(range(3), k=sequence.request.max_tokens)
        self.live.append(sequence)
        self.scheduler.add(sequence)

    def finish(self, sequence):
        self.live.remove(sequence)
        self.scheduler.finish(sequence)

    def swap(self):
        while self.live or self.in_flight:
            self.step()
        self.scheduler.clear_cache()
        self.weights += 1

    def step(self):
        plan = self.scheduler.plan()
        self.seen.update(
            preempted=plan.num_preempted, hit=sum(row.start > 0 for row in plan.admitted)
        )
        if self.rng.random() < 0.3:
            self.land()
            plan.rows = list(map(self.with_drafts, plan.rows))
        assert sum(row.num_tokens for row in plan.rows if not row.chains) <= 24
        launched = [(row, self.run(row)) for row in plan.rows]
        self.land()
        self.in_flight = launched
        if plan.has_drafts:
            self.land()
        self.audit()

    def with_drafts(self, row):
        left = len(self.truth[row.sequence]) - row.start - 2
        if not row.is_decode or row.sequence.is_finished or left < 1:
            return row
        depth = self.rng.randint(1, min(left, 20))
        room = self.scheduler.room(row) - 1
        chains = lay_out(np.zeros((2, depth)), np.array([0, 0]), np.array([depth, depth]), room)
        self.seen.update(drafted=bool(chains))
        return self.scheduler.with_chains(row, chains)

    def run(self, row):
        """Write the row and check all that it reads -> how many tokens it yields."""
        pages, truth = row.sequence.pages, self.truth[row.sequence]
        kept = (
            self.rng.randint(1, len(row.chains[0].token_ids) + 1) if row.chains else row.num_tokens
        )

        def content(length):
            return self.weights, *truth[:length]

        for position in range(row.start + row.num_tokens):
            place = pages[position // PAGE_TOKENS], position % PAGE_TOKENS
            if position < row.start:
                assert self.places[place] == content(position + 1)
            else:
                self.places[place] = content(position + 1) if position < row.start + kept else None
        if self.limits.num_states:
            use = row.states
            assert not row.start or self.states[use.read] == content(row.start)
            self.states[use.write] = content(row.start + kept)
            self.states[use.snapshot] = use.snapshot_after <= kept and content(
                row.start + use.snapshot_after
            )
        return kept if row.chains else int(row.samples)

    def land(self):
        launched, self.in_flight = self.in_flight or [], None
        for row, count in launched:
            sequence, truth = row.sequence, self.truth[row.sequence]
            if not sequence.is_finished:
                sequence.token_ids[:] = truth[: len(sequence.token_ids) + count]
                if len(sequence.token_ids) == len(truth):
                    self.finish(sequence)
                    self.seen.update(finished=1)
            self.scheduler.landed(row)

    def audit(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        held = Counter(page for sequence in scheduler.running for page in sequence.pages)
        assert pool._holders == [held[page] for page in range(pool.num_pages)]
        assert sorted([*held, *pool._blank, *pool._idle]) == list(range(pool.num_pages))
        slots = [*scheduler.free_slots, *(sequence.slot for sequence in scheduler.running)]
        assert sorted(slots) == list(range(self.limits.max_num_seqs))
        assert not any(sequence.pages for sequence in scheduler.waiting)
        assert set(self.live) <= {*scheduler.running, *scheduler.waiting}


@pytest.mark.parametrize("num_states", [0, 7], ids=["dense", "hybrid"])
@pytest.mark.parametrize("seed", range(3))
def test_every_row_reads_its_own_tokens_and_nothing_leaks(seed, num_states):
    world = World(seed, num_states)
    for _ in range(2000):
        event = world.rng.random()
        if event < 0.2 and len(world.live) < 8:
            world.arrive()
        elif 0.2 < event < 0.21 and world.live:
            world.finish(world.rng.choice(world.live))
        elif event > 0.997:
            world.swap()
        world.step()
    world.swap()
    assert world.scheduler.pool.num_free == world.limits.num_pages
    assert min(world.seen[name] for name in ("preempted", "hit", "drafted", "finished")) > 5
