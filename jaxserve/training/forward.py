"""Hidden states, logits and logprobs of padded or packed rows, through the engine's own decoder."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array, lax

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.weight_tree import WeightTree
from jaxserve.core.loading.params import Storage
from jaxserve.models.decoder import Decoder
from jaxserve.models.views import PaddedView
from jaxserve.models.weight_maps.decoder_map import decoder_weights
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.differentiable import cut_into_blocks, join_blocks
from jaxserve.ops.jax_settings import usual_promotion
from jaxserve.ops.lora import with_adapters
from jaxserve.ops.references import over_temperature
from jaxserve.training.lora import Lora

HEAD_TOKENS = 1024  # that reach the vocabulary at a time
MIN_HEAD_BLOCKS = 4


class Rows(NamedTuple):
    """A batch as the caller gave it."""

    token_ids: Any  # [B, T]
    mask: Any  # [B, T], 1 at tokens and 0 at padding
    segment_ids: Any = None  # [B, T], 0 at padding
    routing: Any = None  # [B, T, layers with experts, K]


class Aligned(NamedTuple):
    """A batch whose tokens have moved to the front of their rows, so that padding comes last."""

    token_ids: Array  # i32[B, T]
    view: PaddedView
    routing: Array | None
    is_valid: Array  # bool[B]. Under a trace no error can be raised, so a bad row gives NaN.
    is_real: Array  # bool[B, T], where the caller has the tokens
    place: Array  # i32[B, T], to which each of those has moved

    def restored(self, array: Array) -> Array:
        """Move results, [B, T, ...], back to the caller's places, with zeros at padding."""
        axes = (..., *[None] * (array.ndim - 2))
        moved = jnp.take_along_axis(array, jnp.maximum(self.place, 0)[axes], axis=1)
        checked = jnp.where(self.is_valid[:, None][axes], moved, jnp.nan)
        return jnp.where(self.is_real[axes], checked, 0)


@functools.partial(jax.jit, static_argnums=0)
@usual_promotion()
def hidden_states(
    decoder: Decoder, arrays: dict[str, Array], rows: Rows, lora: Lora | None
) -> Array:
    """The states after the final norm, f32[B, T, E]."""
    aligned = _align(decoder.arch, rows)
    return aligned.restored(_run(decoder, arrays, aligned, lora)[0])


@functools.partial(jax.jit, static_argnums=0)
@usual_promotion()
def head_logits(decoder: Decoder, arrays: dict[str, Array], hidden: Array) -> Array:
    """f32[B, T, E] -> f32[B, T, V]."""
    return _logits(decoder, _engine_params(decoder, arrays), hidden)


@functools.partial(jax.jit, static_argnums=(0, 1))
@usual_promotion()
def token_logprobs(
    decoder: Decoder,
    has_entropy: bool,
    arrays: dict[str, Array],
    rows: Rows,
    lora: Lora | None,
    temperature: Array,
) -> list[Array]:
    """Each token's logprob given those before it in its document, and if asked the entropy there.

    temperature: f32[] or f32[B] -> f32[B, T - 1] each. A document's first token gets 0.
    """
    aligned = _align(decoder.arch, rows)
    aligned = aligned._replace(is_valid=aligned.is_valid & (temperature > 0))
    hidden, params = _run(decoder, arrays, aligned, lora)
    (num_rows, padded_len), view = aligned.token_ids.shape, aligned.view
    block = max(min(HEAD_TOKENS // num_rows, -(-(padded_len - 1) // MIN_HEAD_BLOCKS)), 1)

    @jax.checkpoint
    def score(inputs: tuple[Array, Array]) -> list[Array]:
        block_hidden, targets = inputs
        logits = _logits(decoder, params, block_hidden)
        logits = over_temperature(logits, temperature.reshape(-1, 1, 1))
        logprobs = decoder.ops.softmax(logits, log=True)
        chosen = jnp.take_along_axis(logprobs, targets[:, :, None], axis=2)[..., 0]
        return [chosen, -(jnp.exp(logprobs) * logprobs).sum(axis=2)] if has_entropy else [chosen]

    # Blocks cut T, since a mesh splits B.
    blocks = (cut_into_blocks(x, 1, block) for x in (hidden[:, :-1], aligned.token_ids[:, 1:]))
    is_first, results = view.by_sequence(view.positions) == 0, []
    for by_block in lax.map(score, tuple(blocks)):
        by_token = jnp.pad(join_blocks(by_block, 1, padded_len - 1), [(0, 0), (1, 0)])
        results.append(aligned.restored(jnp.where(is_first, 0, by_token))[:, 1:])
    return results


def _align(arch: Architecture, rows: Rows) -> Aligned:
    token_ids, mask, segment_ids, routing = rows
    (num_rows, padded_len), is_real = token_ids.shape, mask.astype(bool)
    is_sound = mask == is_real.astype(mask.dtype)
    if segment_ids is not None:
        is_real &= segment_ids != 0
    is_known = (token_ids >= 0) & (token_ids.astype(jnp.uint32) < arch.vocab_size)
    if routing is not None:
        (count,) = {experts.count for experts in arch.expert_layers.values()}
        is_known &= (routing.astype(jnp.int32) < count).all(axis=(2, 3))
    is_valid = (is_sound & (is_known | ~is_real)).all(axis=1)
    place, index = jnp.cumsum(is_real, axis=1) - 1, jnp.arange(padded_len, dtype=jnp.int32)
    at = jnp.arange(num_rows)[:, None], jnp.where(is_real, place, padded_len)

    def moved(array: Array) -> Array:
        return jnp.zeros_like(array).at[at].set(array, mode="drop")

    lengths, offsets = is_real.sum(axis=1, keepdims=True), None
    is_live = index < lengths
    if segment_ids is not None:
        segments = moved(segment_ids)
        is_first = jnp.pad(segments[:, 1:] != segments[:, :-1], [(0, 0), (1, 0)])
        starts = lax.cummax(jnp.where(is_first, index, 0), axis=1)
        next_starts = jnp.where(jnp.roll(is_first, -1, axis=1), index + 1, padded_len)
        offsets, lengths = index - starts, lax.cummin(next_starts, axis=1, reverse=True) - starts
        is_valid &= ~(is_live & (lengths > arch.max_positions)).any(axis=1)
    is_long = jnp.broadcast_to(lengths > arch.max_short_tokens, is_live.shape).ravel()
    view = PaddedView(is_live, is_long if arch.max_short_tokens else None, offsets)
    ids = moved(jnp.where(is_known, token_ids, 0).astype(jnp.int32))
    routing = None if routing is None else moved(routing.astype(jnp.int32))
    return Aligned(ids, view, routing, is_valid, is_real, place)


def _run(
    decoder: Decoder, arrays: dict[str, Array], aligned: Aligned, lora: Lora | None
) -> tuple[Array, Params]:
    """The final hidden states of the aligned tokens, f32[B, T, E], and the decoder's parameters."""
    arch, token_ids, routing = decoder.arch, aligned.token_ids.ravel(), aligned.routing
    params = _engine_params(decoder, arrays)
    if lora:
        bank = lora.bank(decoder_weights(arch, WeightTree(arrays, arch.names.alternates_gates)))
        params = with_adapters(params, bank, jnp.zeros_like(token_ids), decoder.ops)
    if routing is not None:
        routing = routing.reshape(len(token_ids), *arch.routing_shape)
    bound, pools = decoder.bind({"params": params}), [None] * arch.num_layers
    streams, *_ = bound.residual_streams(token_ids, pools, aligned.view, None, routing)
    return aligned.view.by_sequence(bound.hidden_states(streams[-1])), params


def _logits(decoder: Decoder, params: Params, hidden: Array) -> Array:
    rows = hidden.reshape(-1, hidden.shape[-1]).astype(jnp.float32)
    flat: Any = decoder.apply({"params": params}, rows, method="logits")
    return flat.reshape(*hidden.shape[:-1], -1)


def _engine_params(decoder: Decoder, arrays: dict[str, Array]) -> Params:
    """Arrange a checkpoint's arrays as the decoder's parameters, by the engine's weight map.

    Gradients flow back through it to the stored names.
    """
    arch, ops = decoder.arch, decoder.ops
    tree = WeightTree(arrays, arch.names.alternates_gates)
    storage = Storage(None, ops.dtype, ops.matrix, multiply_groups=ops.grouped_matmul)
    by_path = {
        weight.path: storage.maker(weight)(
            *(tree.pieces(*source).whole() for source in weight.sources.items())
        )
        for weight in decoder_weights(arch, tree)
    }
    return traverse_util.unflatten_dict(by_path, sep="/")
