"""Read LoRA adapters, keep them on the host, and copy those that a step needs to the device.

`Adapters` holds the loaded ones. `AdapterReader` checks each against the model, and lays it out as
the model's matrices are.
"""

import hashlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.peft import Factors, Peft, read_peft, read_peft_folder
from jaxserve.checkpoint.tensors import DummyTensors, Tensors
from jaxserve.checkpoint.weight_tree import named_arrays
from jaxserve.config import EngineConfig
from jaxserve.core.loading.params import widened
from jaxserve.core.runtime.adapter_bank import AdapterBank
from jaxserve.core.scheduling.lora_slots import LoraSlots
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.decoder_map import (
    EMBEDDING,
    HEAD,
    decoder_weights,
    embedding_name,
    head_name,
)
from jaxserve.models.weight_maps.lora_map import LoraTarget, module_name
from jaxserve.models.weight_maps.weight import Weight
from jaxserve.ops.jax_settings import default_jax_settings
from jaxserve.ops.lora import LowRank

QUANTISED_ERROR = 0.2  # relative; a table of four bits is well within it
_adapter_ids = itertools.count(1)  # never reused, since the keys of cached pages include them

AdapterArrays = dict[str, LowRank]  # by the paths of the parameters


class InMemory(NamedTuple):
    """An adapter given as its PEFT config and arrays, in place of a folder."""

    config: Mapping[str, Any]
    tensors: Any  # a pytree


class Adapters:
    """The loaded adapters, on the host.

    Any thread may call `load` and `drop`. The other methods are for the engine's thread.
    """

    def __init__(self, reader: "AdapterReader", bank: AdapterBank, *, has_digests: bool) -> None:
        """`has_digests` names each adapter by its contents, for KV on disk or for replicas."""
        self._reader, self._bank, self._has_digests = reader, bank, has_digests
        self.digests: dict[int, bytes] = {}
        self._loaded: dict[int, AdapterArrays] = {}
        # An adapter that is dropped stays here until its last sequence has finished.
        self._in_use: dict[int, tuple[AdapterArrays, set[Sequence]]] = {}
        self._installed: dict[int, int] = {}  # the id of the adapter in each LoRA slot

    def load(self, name: str, source: str | InMemory, adapter_id: int | None = None) -> int:
        """Returns the adapter's id, which the caller may choose so that replicas agree on it."""
        try:
            arrays = self._reader.read(source)
        except (StartError, ValueError) as error:
            raise StartError(f"cannot load the adapter {name!r:.200}: {error}") from error
        self._loaded[adapter_id := adapter_id or next(_adapter_ids)] = arrays
        if self._has_digests:
            self.digests[adapter_id] = _digest(arrays)
        return adapter_id

    def drop(self, adapter_id: int) -> None:
        self._loaded.pop(adapter_id, None)
        self.digests.pop(adapter_id, None)

    def add(self, sequence: Sequence) -> bool:
        """Keep the sequence's adapter until it finishes. Returns False if that is not loaded."""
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


def _digest(arrays: AdapterArrays) -> bytes:
    digest = hashlib.blake2b(digest_size=16, person=b"adapter")
    for array in jax.tree.leaves(arrays):
        digest.update(np.asarray(array).tobytes())
    return digest.digest()


class AdapterReader:
    """Reads adapters, and lays them out as the model's matrices are, on the host.

    Any thread may read. An adapter that does not fit the model raises a StartError.
    """

    def __init__(
        self,
        config: EngineConfig,
        arch: Architecture,
        stored: Tensors,
        vision: Vision | None = None,
    ) -> None:
        self._runs_tower = vision is not None
        self._arch, self._stored, self._max_rank = arch, stored, config.max_lora_rank
        table = arch.vocab_size, arch.hidden_size
        tables = [Weight("head", {HEAD: table}), Weight("embedding", {EMBEDDING: table})]
        others = (
            weight
            for weight in decoder_weights(arch, stored)
            if weight.path.endswith(("/weight", "/embedding"))
        )
        self._targets = {weight.path: LoraTarget.of(weight) for weight in (*tables, *others)}

    def blank(self) -> AdapterArrays:
        """An adapter that changes nothing. Every adapter has its shapes."""
        return self._laid_out({})

    @default_jax_settings()
    def read(self, source: str | InMemory) -> AdapterArrays:
        if isinstance(source, str):
            peft = read_peft_folder(source, runs_tower=self._runs_tower)
        else:
            tensors = named_arrays(source.tensors)
            for name, x in tensors.items():
                if isinstance(x, jax.Array) and not (
                    x.is_fully_addressable or x.is_fully_replicated
                ):
                    raise StartError(
                        f"{name} is sharded over several processes; replicate it first"
                    )
            peft = read_peft(source.config, tensors, runs_tower=self._runs_tower)
        self._check_bases(peft)
        factors = {module_name(name): pair for name, pair in peft.factors.items()}
        shapes = {
            name: shape
            for target in self._targets.values()
            for name, shape in target.modules.items()
        }
        for name, (down, up, is_for_rows) in peft.factors.items():
            if (shape := shapes.get(module_name(name))) is None or is_for_rows != (
                "embed_tokens" in name
            ):
                raise StartError(f"{name} is not a module of this model that can be adapted")
            if (trained := (len(up), down.shape[1])) != shape:
                cause = f"it is for a {name} of {list(trained)}, and this model's is {list(shape)}"
                raise StartError(f"{cause}; was it trained on another model?")
            if len(down) > self._max_rank:
                raise StartError(f"its rank, {len(down)}, is over --max-lora-rank {self._max_rank}")
        if len(factors) < len(peft.factors):
            raise StartError("it has a module under two names")
        return self._laid_out(factors)

    def _laid_out(self, factors: dict[str, Factors]) -> AdapterArrays:
        targets = self._targets.items()
        return {path: target.lay_out(factors, self._max_rank) for path, target in targets}

    def _check_bases(self, peft: Peft) -> None:
        """Refuse an adapter whose saved embedding or head differs from the checkpoint's.

        Such a table, resized or trained, would be ignored.
        """
        stored, table = self._stored, (self._arch.vocab_size, self._arch.hidden_size)
        for name, copy in peft.bases.items():
            is_head = f"{module_name(name)}.weight" == HEAD and not self._arch.tied_head
            is_same = copy.shape == table and f"{module_name(name)}.weight" in (HEAD, EMBEDDING)
            if is_same and not isinstance(stored, DummyTensors):
                stored_table = stored.read(
                    (head_name if is_head else embedding_name)(stored), table
                )
                values = np.asarray(widened(stored_table)).astype(copy.dtype).astype(np.float32)
                allowed = 0 if isinstance(stored_table, np.ndarray) else QUANTISED_ERROR
                is_same = np.linalg.norm(values - copy) <= allowed * np.linalg.norm(values)
            if not is_same:
                raise StartError(
                    f"its {name} is not the model's own; merge the adapter into the model"
                )
