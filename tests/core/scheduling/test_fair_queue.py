"""The order of a pooling model's requests."""

from jaxserve.core.scheduling.fair_queue import FairQueue
from jaxserve.request import Lane


def test_keys_take_turns_and_only_a_positive_priority_counts_across_them():
    queue = FairQueue()
    queue.add(Lane(b"c", 1), "c")
    for number in range(3):
        queue.add(Lane(b"a", -number), f"a{number}")
    for number in range(2):
        queue.add(Lane(b"b"), f"b{number}")
    assert [queue.take() for _ in range(6)] == ["a2", "b0", "a1", "b1", "a0", "c"]
    assert not queue
