"""MTP heads, EAGLE-3 and Gemma 4's assistants: layers that draft one token in each pass.

A pass reads a token and the *state* before it. For the newest token that state is the target's, and
for a draft it is the one that the last pass gave. The pass for the token at position p keeps its KV
at p, so a page of it depends on no later token, and the prefix cache can share it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.chain import Assistant, ChainArchitecture, Eagle, Mtp
from jaxserve.checkpoint.configs.records import LayerSpec
from jaxserve.models.decoder import Inputs, first_inputs, head_logits, run_layers
from jaxserve.models.drafters.head import DraftLogits, best_columns, head_token_ids
from jaxserve.models.layers import AddNorm, RMSNorm
from jaxserve.models.views import CacheView, StepView
from jaxserve.ops.matrices import Linear, look_up
from jaxserve.ops.operations import Operations


class Pass(NamedTuple):
    """The result of one pass over T tokens."""

    hidden: Array  # f32[T, E], which the output head reads
    state: Array  # f32[T, state_width], for the next pass
    pools: list[Any]


class ChainLayers(nn.Module):
    """A drafter of any of the three kinds.

    Its parameters include the target's `head` and `table`, unless it has its own.
    """

    spec: ChainArchitecture
    ops: Operations

    def embed(self, token_ids: Array) -> Array:
        rows = look_up(self.variables["params"]["table"], token_ids).astype(jnp.float32)
        return rows * jnp.asarray(
            self.spec.embedding_scale, self.ops.dtype
        )  # rounded, as in `embed`

    def target_state(self, hidden: Array, taps: Sequence[Array]) -> Array:
        """What it reads of the target: the final hidden states, or EAGLE's mix of the taps."""
        eagle, params = self.spec.kind, self.variables["params"]
        if not isinstance(eagle, Eagle):
            return hidden

        def norm(name: str, x: Array) -> Array:
            return self.ops.rms_norm(x, params[name]["scale"], eps=self.spec.layers.norm_eps)

        if eagle.norms_each_tap:
            taps = [norm(f"tap_norm_{index}", tap) for index, tap in enumerate(taps)]
        joined = jnp.concatenate(taps, axis=1)
        joined = norm("taps_norm", joined) if eagle.norms_all_taps else joined
        return params["fc"]["weight"].product(joined)

    @nn.compact
    def __call__(
        self,
        embedded: Array,
        state: Array,
        positions: Array,
        view: StepView,
        pools: list[Any],
        target_pools: Sequence[Any] = (),
    ) -> Pass:
        """One pass. embedded: [T, E]; positions: i32[T], or i32[3, T] for M-RoPE."""
        arch, kind, params = self.spec.layers, self.spec.kind, self.variables["params"]
        inputs = self._inputs(embedded, state, positions)
        views = [self._view_of(layer, view) for layer in arch.layers]
        streams, pools, _ = run_layers(arch, self.ops, params, inputs, pools, views, target_pools)
        state, hidden = AddNorm(arch.norm_eps, self.ops, name="norm")(streams[-1], jnp.float32)
        if isinstance(kind, Assistant):
            state = Linear(name="state_out")(hidden).astype(jnp.float32)
        elif isinstance(kind, Mtp) or kind.passes_normed:
            state = hidden
        return Pass(hidden, state, pools)

    def logits(self, hidden: Array) -> DraftLogits:
        spec, params = self.spec, self.variables["params"]
        if not (isinstance(spec.kind, Assistant) and spec.kind.num_centroids):
            logits = head_logits(self.ops, params["head"], hidden, spec.logit_scale, None)
            return DraftLogits(logits[:, None], head_token_ids(params))
        nearness = params["centroids"]["weight"].product(hidden, jnp.float32)
        clusters = best_columns(self.ops, nearness, spec.kind.num_chosen_centroids)
        token_ids = params["cluster_ids"][clusters].astype(jnp.int32).reshape(len(hidden), -1)
        rows = look_up(params["output"]["embedding"], token_ids.ravel())
        logits = (rows.reshape(*token_ids.shape, -1) * hidden[:, None]).sum(axis=2)
        return DraftLogits(logits[:, None], token_ids)

    def _inputs(self, embedded: Array, state: Array, positions: Array) -> Inputs:
        """Join each token's embedding to the state before it."""
        arch, kind = self.spec.layers, self.spec.kind
        parts = [embedded, state]
        if not isinstance(kind, Assistant):
            names = "embedding_norm", "state_norm"
            norms = (RMSNorm(arch.norm_eps, self.ops, name=name) for name in names)
            parts = [norm(part) for norm, part in zip(norms, parts, strict=True)]
        joined = jnp.concatenate(parts, axis=1, dtype=jnp.float32)
        if not isinstance(kind, Eagle):
            return first_inputs(arch, self.ops, Linear(name="fc")(joined), positions)
        inputs = first_inputs(arch, self.ops, parts[1] if kind.norms_residual else state, positions)
        return inputs._replace(first_attention_input=joined)

    def _view_of(self, layer: LayerSpec, step: StepView) -> CacheView:
        if not self.spec.has_kv:  # it reads the target's, which ends before the newest token
            view = step.of(layer)
            context_len = view.rows.context_len - view.rows.query_len
            return view._replace(rows=view.rows._replace(context_len=context_len))
        view = step._replace(windowed=None).of(layer)
        first = jnp.minimum(step.positions, 1)  # token 0 has no state before it, so it is not seen
        seen = first if view.first_seen is None else jnp.maximum(view.first_seen, first)
        return view._replace(first_seen=seen)
