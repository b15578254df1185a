"""The LoRA adapters that an engine has loaded. All lie on the host, and a few on the device too."""

import itertools
from collections.abc import Iterator

from jaxserve.errors import StartError
from jaxserve.loading.adapters import AdapterArrays, AdapterReader, InMemory
from jaxserve.runtime.adapter_bank import AdapterBank
from jaxserve.scheduling.berths import Berths
from jaxserve.scheduling.sequence import Sequence

_adapter_ids = itertools.count(1)  # never reused, since cached pages carry them


class Adapters:
    """Any thread may load and drop. The rest belongs to the engine's."""

    def __init__(self, reader: AdapterReader, bank: AdapterBank, count: int) -> None:
        self._reader, self._bank, self._berths = reader, bank, Berths(count)
        self._loaded: dict[int, AdapterArrays] = {}
        self.finished = self._berths.finished

    def load(self, name: str, source: str | InMemory) -> int:
        try:
            arrays = self._reader.read(source)
        except (StartError, ValueError) as error:
            raise StartError(f"cannot load the adapter {name!r:.200}: {error}") from error
        self._loaded[own := next(_adapter_ids)] = arrays
        return own

    def drop(self, adapter_id: int) -> None:
        self._loaded.pop(adapter_id, None)

    def add(self, sequence: Sequence) -> bool:
        """-> whether its adapter is loaded."""
        if arrays := self._loaded.get(sequence.request.adapter_id):
            self._berths.add(sequence, arrays)
        return bool(arrays)

    def admit(self) -> Iterator[Sequence]:
        """Those whose adapters are now on the device. No step may be planned and not launched."""
        for berth, arrays, sequences in self._berths.admit():
            if arrays:
                self._bank.install(berth, arrays)
            yield from sequences
