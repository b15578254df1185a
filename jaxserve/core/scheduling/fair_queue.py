"""A queue in which priorities go in order, and API keys take turns."""

from collections import deque
from typing import Generic, TypeVar

from jaxserve.request import Lane

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        # By owner, in the order of their turns, and then by lane.
        self._owners: dict[bytes, dict[Lane, deque[T]]] = {}

    def __bool__(self) -> bool:
        return bool(self._owners)

    @property
    def first(self) -> T:
        lane = self._first_lane()
        return self._owners[lane.owner][lane][0]

    def add(self, lane: Lane, item: T) -> None:
        self._owners.setdefault(lane.owner, {}).setdefault(lane, deque()).append(item)

    def take(self) -> T:
        """Remove the first item, and send its owner to the back."""
        lane = self._first_lane()
        lanes = self._owners.pop(lane.owner)
        item = lanes[lane].popleft()
        if not lanes[lane]:
            del lanes[lane]
        if lanes:
            self._owners[lane.owner] = lanes
        return item

    def _first_lane(self) -> Lane:
        return min(map(min, self._owners.values()), key=lambda lane: lane.level)
