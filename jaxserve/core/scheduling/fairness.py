"""Who has how much of the engine, and so who goes first and who yields.

A lower priority goes first. Within one, the API key that has the least of the engine does: of its
slots, of its pages, or of the last steps' room for prompts.
"""

from collections.abc import Collection

from jaxserve.config import Limits, pages_for
from jaxserve.core.scheduling.plan import Prefill
from jaxserve.core.scheduling.sequence import Group, Sequence
from jaxserve.core.scheduling.slots import Slots
from jaxserve.core.scheduling.windows import Windows
from jaxserve.request import Lane

STEP_WEIGHT = 0.25  # of the newest step, in a key's share of the prefills


class Fairness:
    def __init__(self, limits: Limits, slots: Slots, windows: Windows | None) -> None:
        self._limits, self._slots, self._windows = limits, slots, windows
        self._prefill_shares: dict[bytes, float] = {}

    def count_prefills(self, prefills: Collection[Prefill], budget: int) -> None:
        """Record who has had a step's `budget` of tokens. Short requests hold little else."""
        older = self._prefill_shares.items()
        shares = {owner: share * (1 - STEP_WEIGHT) for owner, share in older if share > 0.01}
        for prefill in prefills:
            owner = prefill.sequence.lane.owner
            shares[owner] = shares.get(owner, 0) + STEP_WEIGHT * prefill.num_tokens / budget
        self._prefill_shares = shares

    def share(self, running: Collection[Sequence], newcomer: Sequence | None = None) -> float:
        """The share of the slots or of the pages that these hold, whichever is more."""
        limits, windows = self._limits, self._windows
        num_new = pages_for(len(newcomer.token_ids)) if newcomer else 0
        shares = [(len(running) + bool(newcomer)) / limits.max_num_seqs]
        shares.append((sum(len(each.pages) for each in running) + num_new) / limits.num_pages)
        if windows:
            num_held = sum(len(windows.pages[each.slot]) for each in running)
            shares.append((num_held + min(num_new, limits.window_span)) / limits.num_window_pages)
        return max(shares)

    def rank(self, lane: Lane) -> tuple[int, float, int]:
        """A key to sort waiting lanes by. The least goes first."""
        level, held, priority = self._holding(lane)
        return level, max(held, self._prefill_shares.get(lane.owner, 0)), priority

    def _holding(self, lane: Lane) -> tuple[int, float, int]:
        """A key to sort running lanes by. The greatest yields first."""
        return lane.level, self.share(self._slots.by_owner.get(lane.owner, ())), lane.priority

    def hog(self) -> Group | None:
        """The request that has over half of the engine and several running choices, if any."""
        hog = max(self._slots.crowds, key=lambda group: self.share(group.running), default=None)
        return hog if hog and self.share(hog.running) > 0.5 else None

    def first_to_yield(self) -> Sequence:
        """The youngest sequence of the last lane: that of its hog, if it has one."""
        youngest = {each.lane: each for owned in self._slots.by_owner.values() for each in owned}
        lane = max(youngest, key=self._holding) if len(youngest) > 1 else next(iter(youngest))
        hog = self.hog()
        return hog.running[-1] if hog and hog.running[-1].lane == lane else youngest[lane]

    def yields_to(self, waiting: Sequence) -> Sequence | None:
        """The running sequence that should give up its place to a waiting one, if any should.

        A key yields to another only if it is left with no less, so that it cannot take it back.
        """
        lane, by_owner = waiting.lane, self._slots.by_owner
        if all(each.lane == lane for owned in by_owner.values() for each in owned):
            return None
        victim, own = self.first_to_yield(), by_owner.get(lane.owner, [])
        if lane.outranks(victim.lane):
            return victim
        if victim.lane.owner != lane.owner and victim.lane.level == lane.level:
            left = [each for each in by_owner[victim.lane.owner] if each is not victim]
            if self.share(left) >= self.share(own, waiting):
                return victim
        outranked = (each for each in reversed(own) if lane.outranks(each.lane))
        return max(outranked, key=lambda each: each.lane.priority, default=None)
