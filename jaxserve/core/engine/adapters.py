"""The LoRA adapters that an engine has loaded. All lie on the host, and a few on the device too."""

import itertools

from jaxserve.core.loading.adapter_reader import AdapterArrays, AdapterReader, InMemory
from jaxserve.core.runtime.adapter_bank import AdapterBank
from jaxserve.core.scheduling.lora_slots import LoraSlots
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.errors import StartError

_adapter_ids = itertools.count(1)  # never reused, since cached pages carry them


class Adapters:
    """Any thread may load and drop. The rest belongs to the engine's."""

    def __init__(self, reader: AdapterReader, bank: AdapterBank) -> None:
        self._reader, self._bank = reader, bank
        self._loaded: dict[int, AdapterArrays] = {}
        # An adapter that is dropped stays here until its last sequence has finished.
        self._in_use: dict[int, tuple[AdapterArrays, set[Sequence]]] = {}
        self._installed: dict[int, int] = {}  # the id of the adapter in each LoRA slot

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
        if arrays := self._loaded.get(adapter_id := sequence.request.adapter_id):
            self._in_use.setdefault(adapter_id, (arrays, set()))[1].add(sequence)
        return bool(arrays)

    def finished(self, sequence: Sequence) -> None:
        if (adapter_id := sequence.request.adapter_id) in self._in_use:
            _, users = self._in_use[adapter_id]
            users.discard(sequence)
            if not users:
                del self._in_use[adapter_id]

    def install(self, lora_slots: LoraSlots) -> None:
        """Copy to the device the adapters that the newest plan needs, before it is launched."""
        for adapter_id, lora_slot in lora_slots.by_adapter.items():
            if self._installed.get(lora_slot) != adapter_id and adapter_id in self._in_use:
                self._bank.install(lora_slot, self._in_use[adapter_id][0])
                self._installed[lora_slot] = adapter_id
