"""DFlash and DSpark: a few Qwen3 layers that draft a whole block from the target's hidden states.

The drafter's *context* is keys and values made from the target's residual stream at some layers,
the *taps*. A block is the newest token and then mask tokens. It sees the context and, unless
a layer is causal, all of itself.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.block import MASK_EMBEDDING, BlockArchitecture
from jaxserve.models.attention import LayerView
from jaxserve.models.decoder import first_inputs, head_logits, run_layers
from jaxserve.models.drafters.head import DraftLogits, best_columns, head_token_ids
from jaxserve.models.layers import AddNorm, RMSNorm
from jaxserve.models.rope import rotation_at
from jaxserve.models.views import CacheView, StepView, rope_store
from jaxserve.ops.matrices import Linear, look_up
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import HeadNorms, Rotation


class Context(NamedTuple):
    """One layer's context keys and values, before their norm and RoPE."""

    keys_values: Array  # [T, J, 2, D]
    norms: HeadNorms
    rotation: Rotation


class BlockScores(NamedTuple):
    """All that a block says about its drafts before any is picked. Its axes start with [R, K]."""

    logits: Array  # f32[R, K, M]
    candidates: Array | None = None  # DFlash 2's: i32[R, K, M], the ids that the logits are for
    successors: Array | None = None  # f32[R, K, M, rank], which meet the previous token's code


class BlockLayers(nn.Module):
    """The drafter's layers, its projection of the taps, and any heads that follow them.

    Its parameters include the target's `head`, unless it has its own, and the target's `table`.
    """

    spec: BlockArchitecture
    ops: Operations

    def setup(self) -> None:
        eps = self.spec.layers.norm_eps
        self.fc, self.markov_out, self.selector, self.confidence = (Linear() for _ in range(4))
        self.hidden_norm, self.norm = RMSNorm(eps, self.ops), AddNorm(eps, self.ops)

    def contexts(self, taps: Array, positions: Array) -> list[Context]:
        """Each layer's context, from the tapped layers' outputs side by side, [T, taps * E]."""
        arch, features = self.spec.layers, self.hidden_norm(self.fc(taps))
        rotation = rotation_at(self.ops, positions, arch.ropes[0])
        # These are copies of the layers' key and value weights, so no queries are computed.
        by_layer = (self.variables["params"][f"context_{i}"] for i in range(arch.num_layers))
        return [
            Context(_project(params, features), HeadNorms(keys=params["scale"]), rotation)
            for params in by_layer
        ]

    def store_context(self, taps: Array, view: StepView, pools: list[Array]) -> list[Array]:
        """Write the context of a step's tokens into the drafter's pools, and return those."""
        contexts, eps = self.contexts(taps, view.positions), self.spec.layers.norm_eps
        return [
            _store(self.ops, eps, context, view.whole.write_at, pool)
            for context, pool in zip(contexts, pools, strict=True)
        ]

    def cache_views(self, step: StepView) -> list[CacheView]:
        """Each layer's view of a step whose rows are blocks."""
        sees_all, views = jnp.ones((len(step.positions), self.spec.num_tokens), bool), []
        for layer, attention in zip(
            self.spec.layers.layers, self.spec.layers.attentions, strict=True
        ):
            view, mask = (
                step._replace(windowed=None).of(layer),
                None if attention.is_causal else sees_all,
            )
            views.append(view._replace(rows=view.rows._replace(tail_mask=mask)))
        return views

    def __call__(
        self, anchors: Array, positions: Array, pools: list[Any], views: Sequence[LayerView]
    ) -> tuple[Array, list[Any]]:
        """Run one block for each anchor, i32[R], at positions i32[R * block].

        Returns the hidden state of each draft, f32[R, K, E], and the new pools.
        """
        arch, x = self.spec.layers, self.embed(anchors)
        inputs = first_inputs(arch, self.ops, x.reshape(-1, x.shape[2]), positions)
        streams, pools, _ = run_layers(
            arch, self.ops, self.variables["params"], inputs, pools, views
        )
        hidden = self.norm(streams[-1], jnp.float32)[1].reshape(x.shape)
        return hidden[:, -self.spec.max_drafts :], pools

    def embed(self, anchors: Array) -> Array:
        """Embed each row's block, its anchor and then mask tokens: i32[R] -> f32[R, block, E]."""
        spec, params = self.spec, self.variables["params"]
        token_ids = jnp.full((len(anchors), spec.num_tokens), spec.mask_id).at[:, 0].set(anchors)
        rows = look_up(params["table"], token_ids.ravel()).astype(jnp.float32)
        rows = rows.reshape(*token_ids.shape, -1)
        if MASK_EMBEDDING in params:
            rows = rows.at[:, 1:].set(params[MASK_EMBEDDING])
        return rows * spec.embedding_scale

    def scores(self, hidden: Array) -> BlockScores:
        """Apply the output head to the drafts' hidden states, f32[R, K, E]."""
        spec, params, flat = self.spec, self.variables["params"], jax.lax.collapse(hidden, 0, 2)
        logits = head_logits(self.ops, params["head"], flat, spec.logit_scale, spec.logit_cap)
        scores = BlockScores(logits)
        if spec.selector:
            columns = best_columns(self.ops, logits, spec.selector.num_candidates)
            token_ids = head_token_ids(params)
            candidates = columns if token_ids is None else token_ids[0, columns]
            codes = (
                params["successors"][candidates] * self.selector(flat).astype(jnp.float32)[:, None]
            )
            scores = BlockScores(jnp.take_along_axis(logits, columns, axis=1), candidates, codes)
        return jax.tree.map(lambda x: x.reshape(*hidden.shape[:2], *x.shape[1:]), scores)

    def logits_after(self, scores: BlockScores, previous: Array) -> DraftLogits:
        """A draft's logits, from its scores, [R, ...], and each chain's last token, i32[R, C]."""
        params, logits = self.variables["params"], scores.logits[:, None]
        if scores.successors is not None:
            codes = params["predecessors"][previous]
            logits += (codes[:, :, None] * scores.successors[:, None]).sum(axis=3)
            return DraftLogits(logits, scores.candidates)
        if self.spec.markov_rank:
            bias = self.markov_out(params["markov_in"][previous.ravel()])
            logits += bias.reshape(*previous.shape, -1)
        return DraftLogits(logits, head_token_ids(params))

    def confidence_logits(self, hidden: Array, previous: Array) -> Array:
        """The log-odds that each draft is right, given that the earlier ones are.

        hidden: f32[R, K, E]; previous: i32[R, K] -> f32[R, K].
        """
        if self.spec.confidence_reads_markov:
            codes = self.variables["params"]["markov_in"][previous]
            hidden = jnp.concatenate([hidden, codes], axis=2)
        logits = self.confidence(hidden.reshape(previous.size, -1))
        return logits.astype(jnp.float32).reshape(previous.shape)


def _project(params: Any, x: Array) -> Any:
    return Linear(parent=None).apply({"params": params}, x)


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that all layers share one trace
def _store(ops: Operations, eps: float, context: Context, write_at: Array, pool: Array) -> Array:
    return rope_store(ops, 0, eps)(*context, write_at, pool)[1]
