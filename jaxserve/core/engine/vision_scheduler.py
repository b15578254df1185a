"""Run the vision tower between the steps, a few blocks at a time, so that streams go on."""

import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxserve.core.runtime.vision_encoder import VisionEncoder
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.request import ImageInput

TURN_SECONDS = 0.02  # after these, the tower starts no further block


class VisionScheduler:
    """Encodes the images of held sequences, and resumes each sequence when its images are done.

    When both have work, the steps get as much time as the tower. Requests take turns.
    """

    def __init__(self, encoder: VisionEncoder, scheduler: Scheduler) -> None:
        self._encoder, self._scheduler = encoder, scheduler
        self._held: list[tuple[Sequence, list[ImageInput]]] = []
        self._pass: Iterator[Any] | None = None
        self._next_turn = 0.0
        scheduler.is_encoded = encoder.has_encoded

    @property
    def has_work(self) -> bool:
        return bool(self._held)

    def add(self, held: list[tuple[Sequence, list[ImageInput]]]) -> None:
        self._held += held

    def forget(self) -> None:
        """Drop what the tower has encoded, and any pass under way, since its weights changed."""
        self._pass = None
        self._encoder.forget()

    def take_turn(self, *, is_alone: bool) -> None:
        """Run the tower for about TURN_SECONDS, if its turn has come.

        `is_alone` says that no step can run, so the tower need not wait.
        """
        started = time.monotonic()
        if not is_alone and started < self._next_turn:
            return
        self._resume_those_done()
        while self._held:
            if self._pass is None:
                images = [image for _, needed in self._held for image in needed]
                self._pass = self._encoder.next_pass(images)
            if jax.block_until_ready(next(self._pass, None)) is None:
                first_group = self._held[0][0].group
                self._pass = None
                self._held.sort(key=lambda entry: entry[0].group is first_group)
                self._resume_those_done()
            if time.monotonic() - started > TURN_SECONDS:
                break
        self._next_turn = 2 * time.monotonic() - started

    def _resume_those_done(self) -> None:
        held, self._held = self._held, []
        for sequence, images in reversed(held):
            if sequence.is_finished or all(map(self._encoder.has_encoded, images)):
                self._scheduler.resume(sequence)
            else:
                self._held.append((sequence, images))
        self._held.reverse()
        if not self._held:
            self._pass = None
