"""The frozen target, which gives the hidden states that a drafter reads and learns to predict."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.config import EngineConfig
from jaxserve.core.loading.devices import choose_devices
from jaxserve.core.loading.placement import Placement
from jaxserve.core.runtime.compiling.compiler import Program, startup_threads
from jaxserve.distill.conversations import Batch
from jaxserve.models.decoder import Decoder
from jaxserve.models.views import PaddedView
from jaxserve.models.weight_maps.decoder_map import decoder_weights, settle_tying
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.matrices import look_up

DATA = "data"  # the mesh axis over a batch's conversations


class Features(NamedTuple):
    taps: Array  # [B, L, taps * E]
    hidden: Array  # f32[B, L, E], after the final norm


def forward(
    decoder: Decoder,
    taps: tuple[int, ...],
    _: Any,
    params: Params,
    token_ids: Array,
    lengths: Array,
) -> Features:
    arch, padded_len = decoder.arch, token_ids.shape[1]
    is_long = jnp.repeat(lengths > arch.max_short_tokens, padded_len)
    view = PaddedView(
        jnp.arange(padded_len) < lengths[:, None], is_long if arch.max_short_tokens else None
    )
    target = decoder.bind({"params": params})
    streams, *_ = target.residual_streams(token_ids.ravel(), [None] * arch.num_layers, view, None)
    tapped = jnp.concatenate([streams[layer + 1].total for layer in taps], axis=1)
    return Features._make(map(view.by_sequence, (tapped, target.hidden_states(streams[-1]))))


class _Replica:
    """One copy of the target, loaded as an engine with the same flags would load it."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, taps: tuple[int, ...]) -> None:
        placement = Placement(config)
        tensors = placement.tensors(checkpoint.source)
        arch = settle_tying(checkpoint.arch, tensors)
        self.decoder = Decoder(placement.replicate_kv_heads(arch), placement.operations(arch))
        pending = placement.params(decoder_weights(self.decoder.arch, tensors), tensors, arch)
        self.params = pending.load(startup_threads(config))
        self.forward = Program(placement.compiler, forward, self.decoder, taps)


class Teacher:
    """A copy of the target on each device, or on each group of --tensor-parallel-size devices.

    `mesh` has the first device of each copy. The drafter is trained on those.
    """

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, taps: tuple[int, ...]) -> None:
        devices, size = (
            choose_devices(config) if config.devices else jax.local_devices(),
            config.tensor_parallel_size,
        )
        groups = [tuple(devices[at : at + size]) for at in range(0, len(devices) - size + 1, size)]
        configs = (dataclasses.replace(config, devices=group) for group in groups)
        self._replicas = [_Replica(each, checkpoint, taps) for each in configs]
        self.arch = self._replicas[0].decoder.arch
        self.mesh = Mesh(np.array([group[0] for group in groups]), (DATA,))
        self.by_conversation = NamedSharding(self.mesh, PartitionSpec(DATA))

    def features(self, batch: Batch) -> Features:
        parts = []
        inputs = (np.split(array, self.mesh.size) for array in (batch.token_ids, batch.lengths))
        for replica, token_ids, lengths in zip(self._replicas, *inputs, strict=True):
            parts.append(replica.forward(token_ids.shape, replica.params, token_ids, lengths))

        def joined(*arrays: Array) -> Array:
            shards = [*map(jax.device_put, arrays, self.mesh.devices)]
            shape = len(batch.lengths), *arrays[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, self.by_conversation, shards)

        return jax.tree.map(joined, *parts)

    def rows(self, name: str, token_ids: np.ndarray) -> np.ndarray:
        """Rows of the target's "head" or "embedding", in bfloat16."""
        params = self._replicas[0].params
        table = params.get(name, params["head"])
        rows = jax.jit(lambda *inputs: look_up(*inputs).astype(jnp.bfloat16))(table, token_ids)
        return np.asarray(rows)
