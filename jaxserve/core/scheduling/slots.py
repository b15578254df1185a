"""The running requests as NumPy columns, by slot, so that a decoding row costs no Python."""

import numpy as np

from jaxserve.config import NO_ADAPTER, PAGE_TOKENS, Limits
from jaxserve.core.scheduling.sequence import Group, Sequence
from jaxserve.text.stop_checker import StopChecker


class Slots:
    """The host's state of each running sequence, as arrays indexed by slot.

    A step with drafts may be in flight, so the position of a slot's next token is a range. It is at
    least `num_planned`, and at most `slack` more. The device knows which.
    """

    def __init__(self, limits: Limits) -> None:
        count = limits.max_num_seqs

        def column(dtype: type = np.intp) -> np.ndarray:
            return np.zeros(count, dtype)

        self.free = list(reversed(range(count)))
        self.running = np.zeros(0, np.intp)  # the slots in use, oldest first
        self.sequences: dict[int, Sequence] = {}
        self.crowds: set[Group] = set()  # the requests that hold several slots
        self.by_owner: dict[bytes, list[Sequence]] = {}  # oldest first
        self.stop_checkers: dict[int, StopChecker] = {}
        # By slot, the first column of its page table that the device does not have yet.
        self.stale_tables: dict[int, int] = {}

        self.token_ids = np.zeros((count, limits.max_model_len + limits.max_drafts + 1), np.int32)
        self._depths = np.arange(limits.max_drafts + 1)
        self.num_tokens = column()  # committed, the prompt included
        self.num_planned = column()  # tokens whose KV is written once every planned step has run
        self.slack = column()  # the most drafts that its steps in flight can keep
        self.num_in_flight = column()  # steps
        self.num_published = column()  # pages
        self.capacity = column()  # tokens that its pages hold
        self.ceiling = column()  # tokens that may have KV before it must start again
        self.is_decoding = column(bool)  # its whole prefill is planned, and it has not finished
        self.is_finished = column(bool)  # or evicted: the tokens of its last steps are dropped
        self.is_held = column(bool)
        self.is_paused = column(bool)  # until its adapter's next turn
        self.may_draft = column(bool)

        self.request_id = column()
        self.longest = column()  # tokens at the end of its budget, the prompt included
        self.position_shift = column()  # images take fewer positions than tokens
        self.wants_logprobs = column(bool)
        self.wants_routing = column(bool)
        self.adapter_id = column()
        self.lora_slot = column()  # of its adapter, unless it is paused

    def take(self, sequence: Sequence, lora_slot: int = NO_ADAPTER) -> int:
        slot, request = self.free.pop(), sequence.request
        self.running = np.append(self.running, slot)
        self.sequences[slot], sequence.slot = sequence, slot
        sequence.group.running.append(sequence)
        self.by_owner.setdefault(sequence.lane.owner, []).append(sequence)
        if len(sequence.group.running) > 1:
            self.crowds.add(sequence.group)
        self.num_tokens[slot] = count = len(sequence.token_ids)
        self.token_ids[slot, :count], sequence.token_ids = sequence.token_ids, self.token_ids[slot]
        self.is_finished[slot], self.is_held[slot], self.may_draft[slot] = False, False, True
        self.request_id[slot] = sequence.request_id
        self.longest[slot] = sequence.num_prompt_tokens + request.max_tokens
        self.adapter_id[slot], self.lora_slot[slot] = request.adapter_id, lora_slot
        self.is_paused[slot] = False
        images = [placed.image for placed in request.images]
        self.position_shift[slot] = sum(max(each.grid) - each.num_tokens for each in images)
        if sequence.stop_checker:
            self.stop_checkers[slot] = sequence.stop_checker
        self.wants_logprobs[slot] = request.params.logprobs is not None
        self.wants_routing[slot] = bool(request.params.return_routed_experts)
        return slot

    def give_back(self, sequence: Sequence) -> None:
        slot, sequence.slot = sequence.slot, -1
        sequence.group.running.remove(sequence)
        self.by_owner[owner := sequence.lane.owner].remove(sequence)
        if not self.by_owner[owner]:
            del self.by_owner[owner]
        if len(sequence.group.running) < 2:
            self.crowds.discard(sequence.group)
        sequence.token_ids = self.token_ids[slot, : self.num_tokens[slot]].copy()
        self.running = self.running[self.running != slot]
        self.is_decoding[slot] = False
        self.stale_tables.pop(slot, None)
        self.stop_checkers.pop(slot, None)
        del self.sequences[slot]
        self.free.append(slot)

    def add_pages(self, slot: int, pages: list[int]) -> None:
        held = self.sequences[slot].pages
        self.stale_tables[slot] = min(len(held), self.stale_tables.get(slot, len(held)))
        held.extend(pages)
        self.capacity[slot] = len(held) * PAGE_TOKENS

    def drop_pages(self, slot: int, num_kept: int) -> list[int]:
        pages = self.sequences[slot].pages
        dropped = pages[num_kept:].tolist()
        del pages[num_kept:]
        self.capacity[slot] = len(pages) * PAGE_TOKENS
        return dropped

    def append(self, slots: np.ndarray, token_ids: np.ndarray, counts: np.ndarray) -> None:
        """Commit the first `counts` of each line of token_ids, i32[R, K+1]."""
        ends = self.num_tokens[slots]
        self.token_ids[slots[:, None], ends[:, None] + self._depths] = token_ids
        self.num_tokens[slots] = ends + counts

    def new_table_entries(self) -> np.ndarray:
        """Take the entries that the device's page table lacks, i32[3, n]: slot, column, page."""
        slots: list[int] = []
        columns: list[int] = []
        pages: list[int] = []
        for slot, first in self.stale_tables.items():
            new = self.sequences[slot].pages[first:]
            slots += [slot] * len(new)
            columns += range(first, first + len(new))
            pages += new
        self.stale_tables.clear()
        return np.array([slots, columns, pages], np.int32)
