"""Write a step's new requests into their slots, in one sparse call.

Nothing as long as the vocabulary is uploaded. A request's biases, counts and sets of ids go as
*entries*.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import Limits
from jaxserve.core.runtime.compiling.transfers import NO_TOKEN, in_blocks, split
from jaxserve.core.runtime.sampler.programs import fill_rows
from jaxserve.core.sampling.state import FLOAT_SETTINGS, SamplerState
from jaxserve.ops.operations import Operations
from jaxserve.request import Request

_INTEGERS = ("top_k", "min_tokens", "max_tokens", "eos_id", "num_output", "length")
_WIDTH = 1 + len(FLOAT_SETTINGS) + len(_INTEGERS) + 2  # with the slot and the noise key
# The fields that entries are added to. An entry is a slot, an index into these, an id and a value.
_SPARSE = ("logit_bias", "counts", "prompt_bits", "stop_bits", "early_bits")


class Admitted(NamedTuple):
    """A request that the scheduler has just given a slot."""

    slot: int
    request: Request
    output_ids: Sequence[int] = ()  # from before a preemption


class AdmissionShape(NamedTuple):
    """The layout of the upload that initialises slots: a line of settings each, then entries."""

    limits: Limits
    vocab_size: int

    @property
    def field_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the settings and of the entries.

        There are entries for a step's prompts under a repetition penalty. More take more calls.
        """
        count, step_tokens = self.limits.max_num_seqs, self.limits.max_num_batched_tokens
        return [(count, _WIDTH), (4, 2 * step_tokens + 16 * count)]

    def pack(self, admitted: Sequence[Admitted]) -> tuple[SamplerState, Iterator[np.ndarray]]:
        """The requests' settings, with None for the vocabulary-sized fields, and the uploads."""
        settings_shape, (_, num_entries) = self.field_shapes
        lines = np.full(settings_shape, NO_TOKEN, np.int32)
        used_lines = lines[: len(admitted)]
        used_lines[:] = np.array([self._line(each) for each in admitted], np.uint32).reshape(
            used_lines.shape
        )
        entries: list[tuple[int, int, int, int]] = []
        for newcomer in admitted:
            entries += _entries(newcomer)

        def uploads() -> Iterator[np.ndarray]:
            flat = np.array(entries or [(NO_TOKEN,) * 4], np.int32).T
            for index, block in enumerate(in_blocks(flat, num_entries)):
                settings = np.full_like(lines, NO_TOKEN) if index else lines
                yield np.concatenate([settings.ravel(), block.ravel()])

        return SamplerState._make(map(_settings(used_lines).get, SamplerState._fields)), uploads()

    def _line(self, admitted: Admitted) -> list[int]:
        """One request's slot and scalar settings, as unsigned 32-bit words."""
        slot, request, output_ids = admitted
        params, num_earlier, eos_id = request.params, len(request.earlier_ids), request.stops.eos_id
        integers = {
            "top_k": params.top_k if 0 < params.top_k < self.vocab_size else 0,
            "min_tokens": min(params.min_tokens, 2**31 - 1),
            "max_tokens": num_earlier + request.max_tokens,
            "eos_id": 2**32 - 1 if eos_id is None else eos_id,
            "num_output": num_earlier + len(output_ids),
            "length": len(request.prompt_ids) + len(output_ids) - 1,
        }
        floats = np.array([getattr(params, name) for name in FLOAT_SETTINGS], np.float32)
        return [
            slot,
            *floats.view(np.uint32).tolist(),
            *(integers[n] for n in _INTEGERS),
            *request.noise_key,
        ]


def _entries(admitted: Admitted) -> Iterator[tuple[int, int, int, int]]:
    """One request's entries. Fields that none of its settings reads are left out."""
    slot, request, output_ids = admitted
    params = request.params
    sets = {"stop_bits": request.stops.stop_ids}
    if params.min_tokens:
        sets["early_bits"] = request.stops.early_ids
    if params.repetition_penalty != 1:
        sets["prompt_bits"] = frozenset(request.prompt_ids)
    values: dict[str, Any] = {name: ((at, 0) for at in ids) for name, ids in sets.items()}
    if params.logit_bias:
        bias = np.clip(list(params.logit_bias.values()), -100, 100).astype(np.float32)
        values["logit_bias"] = zip(params.logit_bias, bias.view(np.int32).tolist(), strict=True)
    if params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty:
        values["counts"] = Counter([*request.earlier_ids, *output_ids]).items()
    for name, pairs in values.items():
        kind = _SPARSE.index(name)
        yield from ((slot, kind, token_id, value) for token_id, value in pairs)


def _settings(lines: Any) -> dict[str, Any]:
    """Split lines, i32[R, width], into fields of SamplerState, on the host or the device."""
    first_integer = 1 + len(FLOAT_SETTINGS)
    floats, integers = lines[:, 1:first_integer].view(np.float32), lines[:, first_integer:-2]
    names, columns = (*FLOAT_SETTINGS, *_INTEGERS), (*floats.T, *integers.T)
    return dict(zip(names, columns, strict=True)) | {"noise_key": lines[:, -2:].view(np.uint32)}


def admit(
    ops: Operations, shape: AdmissionShape, _: None, slots: SamplerState, packed: Array
) -> SamplerState:
    """Reset the uploaded slots to their new settings, and add the uploaded entries."""
    lines, (entry_slot, kind, token_id, value) = split(packed, shape.field_shapes)
    slot, fields = lines[:, 0], slots._asdict()
    for name, column in (_settings(lines) | {"is_done": False}).items():
        fields[name] = fields[name].at[slot].set(column, mode="drop")

    def blank(old: list[Array], slot: Array) -> list[Array]:
        return [jnp.zeros((len(slot), each.shape[1]), each.dtype) for each in old]

    cleared = fill_rows(ops, [fields[name] for name in _SPARSE], blank, slot)
    for index, (name, field) in enumerate(zip(_SPARSE, cleared, strict=True)):
        column, added = token_id, value.view(field.dtype)
        if name.endswith("_bits"):  # no id comes twice, so adding its bit sets it
            column, added = token_id // 32, jnp.uint32(1) << (token_id % 32).astype(jnp.uint32)
        at = jnp.where(kind == index, entry_slot, NO_TOKEN)
        fields[name] = field.at[at, column].add(added, mode="drop")
    return SamplerState(**fields)
