"""The logprobs of padded sequences, through the engine's own decoder."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array, lax

from jaxserve.checkpoint.weight_tree import WeightTree
from jaxserve.core.loading.params import Storage
from jaxserve.models.decoder import Decoder
from jaxserve.models.views import PaddedView
from jaxserve.models.weight_maps.decoder_map import decoder_weights
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.differentiable import cut_into_blocks, join_blocks
from jaxserve.ops.jax_settings import usual_promotion

HEAD_TOKENS = 1024  # that reach the vocabulary at a time
MIN_HEAD_BLOCKS = 4


@functools.partial(jax.jit, static_argnums=0)
@usual_promotion()
def token_logprobs(
    decoder: Decoder, arrays: dict[str, Array], token_ids: Array, mask: Array, temperature: Array
) -> Array:
    """The logprob of each real token, given the real tokens before it.

    token_ids, mask: [B, T]; temperature: f32[] or f32[B] -> f32[B, T - 1].

    Real tokens move to the front of their rows, so the layers meet padding only at the end. A row
    with an invalid mask or temperature gives NaN, since no error can be raised here.
    """
    is_real = mask.astype(bool)
    is_valid = (mask == is_real.astype(mask.dtype)).all(axis=1) & (temperature > 0)
    temperature = jnp.where(is_valid, temperature, jnp.nan)
    arch, (num_sequences, padded_len) = decoder.arch, token_ids.shape
    place, lengths = jnp.cumsum(is_real, axis=1) - 1, is_real.sum(axis=1)
    ids = jnp.where(token_ids < 0, arch.vocab_size, token_ids).astype(jnp.int32)
    at = jnp.arange(num_sequences)[:, None], jnp.where(is_real, place, padded_len)
    left_aligned = jnp.zeros_like(ids).at[at].set(ids, mode="drop")
    is_long = (
        jnp.repeat(lengths > arch.max_short_tokens, padded_len - 1)
        if arch.max_short_tokens
        else None
    )
    view = PaddedView(jnp.arange(1, padded_len) < lengths[:, None], is_long)

    variables = {"params": _engine_params(decoder, arrays)}
    inputs = left_aligned[:, :-1].ravel(), [None] * arch.num_layers, view, None
    outputs: Any = decoder.apply(variables, *inputs)
    aligned_logprobs = _target_logprobs(
        decoder, variables, view.by_sequence(outputs[0]), left_aligned[:, 1:], temperature
    )
    logprobs = jnp.take_along_axis(aligned_logprobs, jnp.maximum(place[:, 1:] - 1, 0), axis=1)
    return jnp.where((is_real & (place > 0))[:, 1:], logprobs, 0)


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


def _target_logprobs(
    decoder: Decoder, variables: Any, hidden: Array, targets: Array, temperature: Array
) -> Array:
    """The logprobs of `targets`, from the logits of one block of tokens at a time.

    hidden: f32[B, T, E]; targets: i32[B, T] -> f32[B, T]. Blocks cut T, since a mesh splits B.
    """
    num_sequences, padded_len = targets.shape
    block = max(min(HEAD_TOKENS // num_sequences, -(-padded_len // MIN_HEAD_BLOCKS)), 1)

    @jax.checkpoint
    def score(inputs: tuple[Array, Array]) -> Array:
        block_hidden, block_targets = inputs
        flat: Any = decoder.apply(
            variables, block_hidden.reshape(num_sequences * block, -1), method="logits"
        )
        logits = flat.reshape(num_sequences, block, -1) / temperature.reshape(-1, 1, 1)
        logprobs = decoder.ops.softmax(logits, log=True)
        return jnp.take_along_axis(logprobs, block_targets[:, :, None], axis=2, mode="fill")[..., 0]

    blocks = cut_into_blocks(hidden, 1, block), cut_into_blocks(targets, 1, block)
    return join_blocks(lax.map(score, blocks), 1, padded_len)
