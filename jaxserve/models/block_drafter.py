"""DFlash and DSpark: a few Qwen3 layers that draft a whole block from the target's hidden states.

The drafter's *context* is keys and values made from the target's residual stream at some layers,
the *taps*. A block is the newest token and then mask tokens. It sees the context and, unless
a layer is causal, all of itself.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.block import MASK_EMBEDDING, BlockArchitecture
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec
from jaxserve.models.attention import rope_store
from jaxserve.models.decoder import Decoder, ImageEmbeddings, first_inputs, head_logits, run_layers
from jaxserve.models.layers import AddNorm, RMSNorm
from jaxserve.models.rope import rotation_at
from jaxserve.models.views import CacheView, StepView
from jaxserve.ops.matrices import Linear, look_up
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import HeadNorms, Rotation


class BlockLayers(nn.Module):
    """The drafter's layers, its projection of the taps, and any Markov or confidence head."""

    block: BlockArchitecture
    ops: Operations

    def setup(self) -> None:
        block, arch = self.block, self.block.layers
        self.fc = Linear()
        self.hidden_norm = RMSNorm(arch.norm_eps, self.ops)
        self.norm = AddNorm(arch.norm_eps, self.ops)
        if block.markov_rank:
            self.markov_in: Any = self.get_variable("params", "markov_in")
            self.markov_out = Linear()
        if block.has_confidence_head:
            self.confidence = Linear()

    def store_context(
        self, taps: list[Array], positions: Array, pools: list[Array], write_at: Array
    ) -> list[Array]:
        """Write the tokens' context keys and values into the drafter's pools, and return those.

        taps: one f32[T, E] for each tapped layer.
        """
        arch, params = self.block.layers, self.variables["params"]
        context, (rope,) = self.hidden_norm(self.fc(jnp.concatenate(taps, axis=1))), arch.ropes
        inputs = context, rotation_at(self.ops, positions, rope), write_at
        return [
            _store_context(self.ops, arch.norm_eps, params[f"context_{index}"], pool, *inputs)
            for index, pool in enumerate(pools)
        ]

    def __call__(self, x: Array, pools: list[Array], view: StepView) -> tuple[Array, list[Array]]:
        """x: [T, E], embedded blocks -> f32[T, E], and the new pools."""
        arch, params = self.block.layers, self.variables["params"]
        inputs = first_inputs(arch, self.ops, x, view.positions)
        views = [self._view_for(layer, view) for layer in arch.layers]
        streams, pools = run_layers(arch, self.ops, params, inputs, pools, views)
        return self.norm(streams[-1], jnp.float32)[1], pools

    def to_target_vocab(self, values: Array, fill: float) -> Array:
        """Scatter values for the drafter's reduced vocabulary into the target's.

        values: [R, the head's vocabulary] -> f32[R, V], with `fill` for the ids that it lacks.
        """
        token_ids: Any = self.get_variable("params", "token_ids")
        if token_ids is None:
            return values.astype(jnp.float32)
        whole = jnp.full((len(values), self.block.layers.vocab_size), fill, jnp.float32)
        return whole.at[:, token_ids.astype(jnp.int32)].set(values, mode="drop")

    def _view_for(self, layer: LayerSpec, step: StepView) -> CacheView:
        view, is_causal = (
            step._replace(windowed=None).of(layer),
            layer.attention and layer.attention.is_causal,
        )
        mask = None if is_causal else jnp.ones((len(step.positions), self.block.num_tokens), bool)
        return view._replace(rows=view.rows._replace(tail_mask=mask))


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that all layers share one trace
def _store_context(
    ops: Operations,
    eps: float,
    params: Any,
    pool: Array,
    context: Array,
    rotation: Rotation,
    write_at: Array,
) -> Array:
    """Write one layer's context keys and values into its pool.

    `params` are copies of a layer's key and value weights, so the context needs no queries.
    """
    keys_values: Any = Linear(parent=None).apply({"params": params}, context)
    norms = HeadNorms(keys=params["scale"])
    return rope_store(ops, 0, eps)(keys_values, norms, rotation, write_at, pool)[1]


class WithBlockDrafter(nn.Module):
    """A Decoder that also keeps a block drafter's context, in pools that follow the target's."""

    target: Decoder
    drafter: BlockLayers

    @property
    def arch(self) -> Architecture:
        return self.target.arch

    @property
    def ops(self) -> Operations:
        return self.target.ops

    @property
    def stacks(self) -> list[Architecture]:
        return [self.arch, self.drafter.block.layers]

    def __call__(
        self,
        token_ids: Array,
        pools: list[Any],
        view: StepView,
        images: ImageEmbeddings | None,
    ) -> tuple[Array, list[Any]]:
        split = self.arch.num_layers
        inputs = token_ids, pools[:split], view, images
        streams, target_pools = self.target.residual_streams(*inputs)
        taps = [streams[layer + 1].total for layer in self.drafter.block.taps]
        context = self.drafter.store_context(
            taps, view.positions, pools[split:], view.whole.write_at
        )
        return self.target.hidden_states(streams[-1]), target_pools + context

    def logits(self, hidden: Array) -> Array:
        return self.target.logits(hidden)

    def draft_logits(self, hidden: Array) -> Array:
        block = self.drafter.block
        draft_head: Any = self.drafter.get_variable("params", "head")
        head = draft_head if block.head_vocab_size else self.target.head
        logits = head_logits(self.ops, head, hidden, block.logit_scale, block.logit_cap)
        return self.drafter.to_target_vocab(logits, -jnp.inf)

    def embed_block(self, anchors: Array) -> Array:
        """Embed each row's block: its anchor (the newest token), and then mask tokens.

        anchors: i32[R] -> f32[R, block, E].
        """
        block = self.drafter.block
        token_ids = jnp.full((len(anchors), block.num_tokens), block.mask_id).at[:, 0].set(anchors)
        rows = look_up(self.target.table(), token_ids.ravel()).astype(jnp.float32)
        rows = rows.reshape(*token_ids.shape, -1)
        mask: Any = self.drafter.get_variable("params", MASK_EMBEDDING)
        return (rows if mask is None else rows.at[:, 1:].set(mask)) * block.embedding_scale

    def run_block(
        self, anchors: Array, pools: list[Array], view: StepView
    ) -> tuple[Array, list[Array]]:
        """Run the drafter on one block for each row.

        anchors: i32[R] -> the hidden state of each draft, f32[R, K, E], and the new pools.
        """
        block, split = self.drafter.block, self.arch.num_layers
        x = self.embed_block(anchors)
        hidden, context = self.drafter(x.reshape(-1, x.shape[2]), pools[split:], view)
        hidden = hidden.reshape(x.shape)
        return hidden[:, -block.max_drafts :], pools[:split] + context

    def bias_after(self, previous: Array) -> Array:
        """The Markov head's bias on the logits that follow each token.

        previous: i32[R] -> f32[R, V], or a scalar zero if there is no such head.
        """
        if not self.drafter.block.markov_rank:
            return jnp.zeros(())
        return self.drafter.to_target_vocab(
            self.drafter.markov_out(self.drafter.markov_in[previous]), 0
        )

    def confidence(self, hidden: Array, previous: Array) -> Array:
        """The chance that each draft is right, given that the earlier ones are.

        hidden: f32[R, K, E]; previous: i32[R, K] -> f32[R, K].
        """
        if self.drafter.block.confidence_reads_markov:
            hidden = jnp.concatenate([hidden, self.drafter.markov_in[previous]], axis=2)
        logit = self.drafter.confidence(hidden.reshape(previous.size, -1))
        return jax.nn.sigmoid(logit.astype(jnp.float32)).reshape(previous.shape)


Model = Decoder | WithBlockDrafter
