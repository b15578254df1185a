"""Share the device's LoRA slots among the adapters that requests want. They take turns.

An adapter keeps its LoRA slot until another waits for one. When its turn ends, its sequences are
paused. They keep their pages, so a turn costs only the copy of the next adapter.
"""

from dataclasses import dataclass

import numpy as np

from jaxserve.core.scheduling.plan import Plan
from jaxserve.core.scheduling.slots import Slots

# A turn ends sooner if its steps are large, so that the others wait about as long either way.
MIN_TURN_STEPS, MAX_TURN_STEPS, TURN_TOKENS = 2, 8, 64


@dataclass
class _Turn:
    """One adapter's stay in a LoRA slot."""

    lora_slot: int
    first_step: int
    num_tokens: int = 0  # planned while another adapter waited
    is_stalled: bool = False  # none of its sequences could run


class LoraSlots:
    def __init__(self, count: int, slots: Slots) -> None:
        self._count, self._slots = count, slots
        self._num_steps = 0
        self._turns: dict[int, _Turn] = {}  # by their adapters' ids, oldest first
        self.queue: dict[int, None] = {}  # the ids of the adapters that wait, in order

    @property
    def by_adapter(self) -> dict[int, int]:
        """The LoRA slot of each adapter that the newest plan may use."""
        return {adapter_id: turn.lora_slot for adapter_id, turn in self._turns.items()}

    def has(self, adapter_id: int) -> bool:
        """Whether the adapter has a LoRA slot now. The base model, whose id is 0, needs none."""
        return not adapter_id or adapter_id in self._turns

    def request(self, adapter_id: int) -> int | None:
        """Get the adapter a LoRA slot. If all are in use, queue it and return None."""
        if adapter_id not in self._turns:
            if len(self._turns) < self._count:
                self._start_turn(adapter_id, len(self._turns))
            elif unused := self._unused():
                self._start_turn(adapter_id, self._end_turn(unused[0]))
            else:
                self.queue[adapter_id] = None
                return None
        return self._turns[adapter_id].lora_slot

    def before_plan(self) -> None:
        """Give each LoRA slot whose turn is over to the adapter that has waited longest."""
        self._num_steps += 1
        if self.queue:
            over = (adapter_id for adapter_id, turn in self._turns.items() if self._is_over(turn))
            leaving = dict.fromkeys([*self._unused(), *over])
            for old, new in zip(leaving, [*self.queue], strict=False):
                self._start_turn(new, self._end_turn(old))

    def after_plan(self, plan: Plan) -> None:
        """Count the plan's tokens against each adapter's turn, if another adapter waits."""
        if not self.queue:
            return
        slots, num_tokens = self._slots, np.zeros_like(self._slots.num_in_flight)
        num_tokens[plan.decodes] = 1
        for prefill in plan.prefills:
            num_tokens[prefill.sequence.slot] = prefill.num_tokens
        for adapter_id, turn in self._turns.items():
            rows = self._slots_of(adapter_id)
            turn.num_tokens += int(num_tokens[rows].sum())
            turn.is_stalled = not slots.num_in_flight[rows].any()

    def _is_over(self, turn: _Turn) -> bool:
        most = MIN_TURN_STEPS if turn.num_tokens >= TURN_TOKENS else MAX_TURN_STEPS
        return turn.is_stalled or self._num_steps - turn.first_step >= most

    def _unused(self) -> list[int]:
        """The adapters with no running sequence, though they have had a step to start one."""
        return [
            adapter_id
            for adapter_id, turn in self._turns.items()
            if turn.first_step < self._num_steps and not len(self._slots_of(adapter_id))
        ]

    def _slots_of(self, adapter_id: int) -> np.ndarray:
        running = self._slots.running
        return running[self._slots.adapter_id[running] == adapter_id]

    def _start_turn(self, adapter_id: int, lora_slot: int) -> None:
        self.queue.pop(adapter_id, None)
        self._turns[adapter_id] = _Turn(lora_slot, self._num_steps)
        rows = self._slots_of(adapter_id)
        self._slots.lora_slot[rows], self._slots.is_paused[rows] = lora_slot, False

    def _end_turn(self, adapter_id: int) -> int:
        """Pause and queue the adapter's sequences, if it has any, and return its LoRA slot."""
        if len(rows := self._slots_of(adapter_id)):
            self._slots.is_paused[rows] = True
            self.queue[adapter_id] = None
        return self._turns.pop(adapter_id).lora_slot
