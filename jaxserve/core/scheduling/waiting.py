"""The sequences that wait for a slot, by request."""

from collections import OrderedDict
from collections.abc import Iterator

from jaxserve.core.scheduling.sequence import Group, Sequence


class Waiting:
    """Requests are in the order of their turns. Any sequence can leave at no cost."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Group, OrderedDict[Sequence, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for own in self._groups.values() for sequence in own)

    def heads(self) -> Iterator[Sequence]:
        """The first of each request."""
        return (next(iter(own)) for own in self._groups.values())

    def add(self, sequence: Sequence, *, goes_first: bool) -> None:
        own = self._groups.setdefault(sequence.group, OrderedDict())
        own[sequence] = None
        if goes_first:
            own.move_to_end(sequence, last=False)
            self._groups.move_to_end(sequence.group, last=False)

    def send_back(self, group: Group) -> None:
        if group in self._groups:
            self._groups.move_to_end(group)

    def discard(self, sequence: Sequence) -> None:
        if own := self._groups.get(sequence.group):
            own.pop(sequence, None)
            if not own:
                del self._groups[sequence.group]
