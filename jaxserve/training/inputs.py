"""Check the batches that `Model` is given. Under a trace only shapes can be checked."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.training.forward import Rows


def checked_rows(
    arch: Architecture, min_tokens: int, token_ids: Any, mask: Any, segment_ids: Any, routing: Any
) -> Rows:
    token_ids = as_array(token_ids)
    shape = token_ids.shape
    if len(shape) != 2 or not shape[0] or shape[1] < min_tokens or not _are_integers(token_ids):
        given = f"{token_ids.dtype}{list(shape)}"
        raise ValueError(f"token_ids must be integers [B, {min_tokens} or more], not {given}")
    mask = np.ones(shape, bool) if mask is None else _shaped("attention_mask", mask, shape)
    if _is_readable(mask) and (others := np.setdiff1d(np.asarray(mask), [0, 1])).size:
        raise ValueError(
            f"attention_mask must hold only 0 and 1, not {others[0]}; "
            "give the numbers of packed documents as segment_ids"
        )
    if segment_ids is not None:
        segment_ids = _shaped("segment_ids", segment_ids, shape)
        if not _are_integers(segment_ids):
            raise ValueError(f"segment_ids must be integers, not {segment_ids.dtype}")
    elif shape[1] > arch.max_positions:
        raise ValueError(f"token_ids has {shape[1]} positions; the limit is {arch.max_positions}")
    rows = Rows(token_ids, mask, segment_ids, _checked_routing(arch, routing, shape))
    if not any(isinstance(array, Array) for array in rows):
        _check_values(arch, rows)
    return rows


def checked_temperature(temperature: Any, num_rows: int) -> Any:
    temperature = as_array(temperature).astype(np.float32)
    if temperature.shape not in ((), (num_rows,)):
        raise ValueError(f"temperature must be one number or {num_rows} of them")
    if _is_readable(temperature) and not (np.asarray(temperature) > 0).all():
        raise ValueError("temperature must be above 0")
    return temperature


def as_array(value: Any) -> Any:
    return value if isinstance(value, Array) else np.asarray(value)


def _checked_routing(arch: Architecture, routing: Any, shape: tuple[int, ...]) -> Any:
    """The experts to replay, for all T tokens. The engine gives none for a reply's last token."""
    if routing is None:
        return None
    if not arch.expert_layers:
        raise ValueError("routed_experts was given, but this model has no experts")
    routing, (num_rows, num_tokens) = as_array(routing), shape
    if not _are_integers(routing):
        raise ValueError(f"routed_experts must be integers, not {routing.dtype}")
    if routing.shape == (num_rows, num_tokens - 1, *arch.routing_shape):
        pad: Any = jnp.pad if isinstance(routing, Array) else np.pad
        widths = [(0, 0), (0, 1), (0, 0), (0, 0)]
        routing = pad(routing.astype(np.int32), widths, constant_values=-1)
    return _shaped("routed_experts", routing, (*shape, *arch.routing_shape))


def _check_values(arch: Architecture, rows: Rows) -> None:
    """Check arrays that are on the host, where reading them makes no device wait."""
    is_real = rows.mask.astype(bool)
    if rows.segment_ids is not None:
        is_real = is_real & (rows.segment_ids != 0)
        for segments, row_is_real in zip(rows.segment_ids, is_real, strict=True):
            runs = itertools.groupby(segments[row_is_real].tolist())
            if (longest := max((len([*run]) for _, run in runs), default=0)) > arch.max_positions:
                limit = f"the limit is {arch.max_positions}"
                raise ValueError(f"segment_ids has a document of {longest} tokens; {limit}")
    token_ids = rows.token_ids[is_real]
    if ((token_ids < 0) | (token_ids >= arch.vocab_size)).any():
        raise ValueError(f"token_ids must be from 0 to {arch.vocab_size - 1}, but for padding")
    count = max((experts.count for experts in arch.expert_layers.values()), default=0)
    if rows.routing is not None and (rows.routing[is_real] >= count).any():
        raise ValueError(f"routed_experts must be below {count}")


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    if (array := as_array(value)).shape != shape:
        raise ValueError(f"{name} has shape {list(array.shape)}, not {list(shape)}")
    return array


def _are_integers(array: Any) -> bool:
    return array.dtype.kind in "iu"


def _is_readable(array: Any) -> bool:
    """Whether this process can read its values."""
    return not isinstance(array, Tracer) and getattr(array, "is_fully_addressable", True)
