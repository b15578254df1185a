"""The drafter's loss, through the engine's own layers, for many blocks of a conversation at once.

The drafter's tensors have their published names, and reach the layers through the engine's weight
map. Axes: B conversations of L tokens, A anchors in each, K drafts, and M tokens in its vocabulary.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array, lax

from jaxserve.checkpoint.configs.block import BlockArchitecture
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.core.loading.params import Storage
from jaxserve.distill.conversations import Batch
from jaxserve.distill.teacher import Features
from jaxserve.models.attention import Heads
from jaxserve.models.decoder import head_logits
from jaxserve.models.drafters.block import BlockLayers, Context
from jaxserve.models.weight_maps.decoder_map import HEAD
from jaxserve.models.weight_maps.drafter_map import MARKOV_OUT, block_weights
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.operations import Operations

TEMPERATURE = 0.6  # at which the two models are compared; drafts mostly follow the likeliest tokens
CONFIDENCE_WEIGHT = 0.1
MIN_REACH = 0.3  # the weight that a draft keeps after one that is sure to be wrong


class Frozen(NamedTuple):
    """What training reads and does not change."""

    tensors: dict[str, Array]  # of the drafter, such as its head
    table: Any  # [V, E], the target's embedding
    target_head: Any  # [M, E], the target's rows for the drafter's vocabulary
    columns: Any  # i32[V], each token's place in that vocabulary, or -1


class Outputs(NamedTuple):
    logits: Array  # f32[B, A, K, M]
    confidence_logits: Array | None  # f32[B, A, K]


class AnchoredView(NamedTuple):
    """Blocks that each see their conversation's context before their anchor, and themselves."""

    anchors: Array  # i32[B, A]

    @property
    def is_live(self) -> None:
        return None

    def attend(self, heads: Heads, context: Context) -> tuple[Array, None]:
        spec, ops, blocks = heads.spec, heads.ops, self.anchors.shape
        einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
        queries, keys, values = (
            part.reshape(
                *blocks, len(part) // self.anchors.size, spec.num_kv_heads, -1, spec.head_dim
            )
            for part in heads.split()
        )
        _, *stored = ops.split_heads(*context, group=0, eps=heads.eps)
        past_keys, past_values = (part.reshape(blocks[0], -1, *part.shape[1:]) for part in stored)
        offset, padded_len = jnp.arange(queries.shape[2]), past_keys.shape[1]
        before = self.anchors[:, :, None, None] - jnp.arange(padded_len)  # [B, A, 1, L]
        within, window = offset[:, None] - offset, spec.window or 2 * padded_len
        sees_past = (before > 0) & (before + offset[:, None] < window)
        sees_block = (within < window) & ((within >= 0) | (not spec.is_causal))

        queries = queries * spec.head_dim**-0.5
        past = jnp.where(
            sees_past[:, None, :, :, None],
            einsum("bakjgd,bljd->bjakgl", queries, past_keys),
            -jnp.inf,
        )
        own = jnp.where(
            sees_block[:, None], einsum("bakjgd,banjd->bjakgn", queries, keys[..., 0, :]), -jnp.inf
        )
        top = lax.stop_gradient(jnp.maximum(past.max(axis=5), own.max(axis=5)))[..., None]
        past, own = jnp.exp(past - top), jnp.exp(own - top)
        attended = einsum("bjakgl,bljd->bjakgd", past.astype(values.dtype), past_values)
        attended += einsum("bjakgn,banjd->bjakgd", own.astype(values.dtype), values[..., 0, :])
        attended /= (past.sum(axis=5) + own.sum(axis=5))[..., None]
        attended = jnp.moveaxis(attended, 1, 3).reshape(len(heads.qkv), -1, spec.head_dim)
        return attended.astype(values.dtype), None


@dataclass(frozen=True)
class Student:
    spec: BlockArchitecture
    target: Architecture
    ops: Operations

    def outputs(
        self, tensors: dict[str, Array], frozen: Frozen, batch: Batch, taps: Array
    ) -> Outputs:
        """The drafts' logits at each anchor, when the drafts before them are the true tokens."""
        spec, (num_sequences, padded_len) = self.spec, batch.token_ids.shape
        drafter = BlockLayers(spec, self.ops).bind({"params": self._params(tensors, frozen)})
        positions = jnp.tile(jnp.arange(padded_len), num_sequences)
        contexts = drafter.contexts(lax.collapse(taps, 0, 2), positions)
        previous = lax.collapse(self._at_drafts(batch, batch.token_ids), 0, 2)
        block_positions = (batch.anchors[..., None] + jnp.arange(spec.num_tokens)).ravel()
        views = [AnchoredView(batch.anchors)] * len(contexts)
        hidden, _ = drafter(previous[:, 0], block_positions, contexts, views)
        scores = jax.tree.map(lambda x: lax.collapse(x, 0, 2), drafter.scores(hidden))
        logits = drafter.logits_after(scores, previous.reshape(-1, 1)).logits
        shape, confidence = (*batch.anchors.shape, spec.max_drafts), None
        if spec.has_confidence_head:
            confidence = drafter.confidence_logits(lax.stop_gradient(hidden), previous).reshape(
                shape
            )
        return Outputs(logits.reshape(*shape, -1), confidence)

    def loss(
        self,
        tensors: dict[str, Array],
        frozen: Frozen,
        batch: Batch,
        features: Features,
        key: Array | None,
    ) -> tuple[Array, Array]:
        """The loss, and which column of the logits is each draft's best, i32[B, A, K].

        While a draft is far from the target the loss is their KL divergence. As it comes nearer,
        the loss turns into the chance of rejection, which is what speed depends on. With a random
        `key`, it is estimated from a sample of the vocabulary.
        """
        arch, hidden = self.target, lax.collapse(features.hidden, 0, 2)
        head = self.ops.matrix.of(frozen.target_head, self.ops.dtype)
        target = head_logits(self.ops, head, hidden, arch.logit_scale, arch.logit_cap)
        target, offsets = target.reshape(*batch.token_ids.shape, -1), jnp.zeros(())
        if key is not None and len(frozen.target_head) > 2 * batch.token_ids.size:
            columns, offsets = _sample_columns(target, batch, key)
            tensors, frozen, target = *_narrowed(tensors, frozen, columns), target[..., columns]
        logits, confidence = self.outputs(tensors, frozen, batch, features.taps)
        probs = jax.nn.softmax(target / TEMPERATURE + offsets)
        entropy = self._at_drafts(batch, jax.scipy.special.entr(probs).sum(axis=2))
        cross_entropy, overlap = _compare(
            logits / TEMPERATURE + offsets, self._at_drafts(batch, probs)
        )

        places = batch.anchors[..., None] + jnp.arange(1, self.spec.max_drafts + 1)
        is_real = places < batch.lengths[:, None, None]
        is_draftable = is_real & (self.labels(frozen, batch) >= 0)
        chance = lax.stop_gradient(overlap) * is_draftable
        weights = _reach((MIN_REACH + (1 - MIN_REACH) * chance) * is_draftable) * is_real
        mix = jnp.exp(-3 * (chance * weights).sum((0, 1)) / (1e-6 + weights.sum((0, 1))))
        losses = (mix * (cross_entropy - entropy) + (1 - mix) * (1 - overlap)) * is_draftable
        if confidence is not None:
            losses += CONFIDENCE_WEIGHT * (jax.nn.softplus(confidence) - chance * confidence)
        return (weights * losses).sum() / jnp.maximum(weights.sum(), 1), logits.argmax(axis=3)

    def labels(self, frozen: Frozen, batch: Batch) -> Array:
        """The column of each draft's true token, or -1 if the drafter lacks it: i32[B, A, K]."""
        return frozen.columns[self._at_drafts(batch, batch.token_ids, ahead=1)]

    def _at_drafts(self, batch: Batch, by_position: Array, ahead: int = 0) -> Array:
        """The entries at the token before each draft: [B, L, ...] -> [B, A, K, ...]."""
        places = batch.anchors[..., None] + jnp.arange(ahead, ahead + self.spec.max_drafts)
        return jax.vmap(lambda row, at: row.at[at].get(mode="clip"))(by_position, places)

    def _params(self, tensors: dict[str, Array], frozen: Frozen) -> Params:
        arrays: Any = tensors | frozen.tensors
        storage = Storage(None, self.ops.dtype, self.ops.matrix)
        by_path = {
            weight.path: storage.maker(weight)(*(arrays[name] for name in weight.sources))
            for weight in block_weights(self.spec, Names(arrays))
        }
        borrowed = {
            "head": storage.matrix.of(frozen.target_head, storage.dtype),
            "table": frozen.table,
        }
        return borrowed | traverse_util.unflatten_dict(by_path, sep="/")


def _reach(chances: Array) -> Array:
    """The chance that verification comes to each draft, from each one's own: [..., K]."""
    return jnp.cumprod(jnp.roll(chances, 1, axis=-1).at[..., 0].set(1), axis=-1)


def _sample_columns(target: Array, batch: Batch, key: Array) -> tuple[Array, Array]:
    """Choose the tokens that the target finds likeliest anywhere in the replies, and some others.

    Returns their columns, and what to add to their logits so that the others stand for all that
    were left out. The output head would otherwise take half of a step's time.
    """
    count, position = batch.token_ids.size, jnp.arange(target.shape[1])
    in_reply = (position >= batch.anchors.min(axis=1)[:, None]) & (
        position < batch.lengths[:, None]
    )
    top = jnp.where(in_reply, target.max(axis=2), jnp.inf)
    likeliest = lax.top_k((target - top[..., None]).max(axis=(0, 1)), count)[1]
    lots = jax.random.uniform(key, target.shape[2:]).at[likeliest].set(-1)
    others = lax.top_k(lots, count // 2)[1]
    log_weight = math.log((len(lots) - count) / len(others))
    return jnp.append(likeliest, others), jnp.append(
        jnp.zeros(count), jnp.full(len(others), log_weight)
    )


def _narrowed(tensors: dict[str, Array], frozen: Frozen, columns: Array) -> tuple[Any, Frozen]:
    """The same drafter, with only these outputs."""

    def narrow(arrays: dict[str, Array]) -> dict[str, Array]:
        return arrays | {name: arrays[name][columns] for name in arrays.keys() & {HEAD, MARKOV_OUT}}

    head = frozen.target_head[columns]
    return narrow(tensors), frozen._replace(tensors=narrow(frozen.tensors), target_head=head)


class Names:
    """Tensors of which only the names are needed, to choose a weight map."""

    def __init__(self, names: Any) -> None:
        self._names = set(names)

    def names(self) -> set[str]:
        return self._names


@jax.custom_vjp
def _compare(logits: Array, probs: Array) -> tuple[Array, Array]:
    """The cross-entropy of a drafter's logits under the target's `probs`, and their overlap.

    Its gradient is written out, since JAX's own makes twice as many passes over the logits.
    """
    return _compare_forward(logits, probs)[0]


def _compare_forward(logits: Array, probs: Array) -> Any:
    top = logits.max(axis=-1)
    weights = jnp.exp(logits - top[..., None])
    total = weights.sum(axis=-1)
    drafted = weights / total[..., None]
    cross_entropy = top + jnp.log(total) - (probs * logits).sum(axis=-1)
    return (cross_entropy, jnp.minimum(drafted, probs).sum(axis=-1)), (drafted, probs)


def _compare_backward(saved: Any, cotangents: Any) -> tuple[Array, None]:
    (drafted, probs), (for_entropy, for_overlap) = saved, (x[..., None] for x in cotangents)
    below = jnp.where(drafted < probs, drafted, 0)
    overlap_gradient = below - drafted * below.sum(axis=-1, keepdims=True)
    return for_entropy * (drafted - probs) + for_overlap * overlap_gradient, None


_compare.defvjp(_compare_forward, _compare_backward)
