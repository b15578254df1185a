"""The model that an engine serves: a decoder, and any drafter that follows each of its steps."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.models.decoder import Decoder, ImageEmbeddings
from jaxserve.models.drafters.block import BlockLayers
from jaxserve.models.drafters.chain import ChainLayers
from jaxserve.models.drafters.states import TargetStates
from jaxserve.models.views import StepView
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.operations import Operations


@dataclass(frozen=True)
class Model:
    """The drafter's parameters lie under "drafter", and its KV pools follow the target's."""

    target: Decoder
    drafter: BlockLayers | ChainLayers | None = None

    @property
    def arch(self) -> Architecture:
        return self.target.arch

    @property
    def ops(self) -> Operations:
        return self.target.ops

    def forward(
        self,
        params: Params,
        token_ids: Array,
        pools: list[Any],
        states: TargetStates | None,
        view: StepView,
        images: ImageEmbeddings | None,
    ) -> tuple[Array, list[Any], TargetStates | None, Array | None]:
        """Run the target, and bring the drafter's KV up to date with its tokens.

        Returns the final hidden states, f32[T, E], the new pools and states, and the target's
        routed experts.
        """
        target, split = self.target.bind({"params": params}), self.arch.num_layers
        streams, target_pools, routing = target.residual_streams(
            token_ids, pools[:split], view, images
        )
        hidden, draft_pools = target.hidden_states(streams[-1]), pools[split:]
        if not self.drafter:
            return hidden, target_pools, None, routing
        drafter = self.drafter.bind({"params": self.drafter_params(params)})
        taps = [streams[layer + 1].total for layer in drafter.spec.taps]
        if isinstance(drafter, BlockLayers):
            draft_pools = drafter.store_context(jnp.concatenate(taps, axis=1), view, draft_pools)
            return hidden, target_pools + draft_pools, None, routing
        assert states
        states, before = states.after(view, drafter.target_state(hidden, taps))
        embedded, positions = drafter.embed(token_ids), view.positions
        if images and drafter.spec.sees_images:
            embedded, positions = streams[0].residual, positions + images.places[:3]
        if drafter.spec.has_kv:  # only the KV is kept, so XLA drops the last attention and MLP
            draft_pools = drafter(embedded, before, positions, view, draft_pools).pools
        return hidden, target_pools + draft_pools, states, routing

    def logits(self, params: Params, hidden: Array) -> Any:
        return self.target.apply({"params": params}, hidden, method="logits")

    def drafter_params(self, params: Params) -> Params:
        """The drafter's parameters, with those that it borrows from the target."""
        assert self.drafter
        table = params["head" if self.arch.tied_head else "embedding"]
        own = params["drafter"]
        merged = {"head": params["head"], "table": own.get("embedding", table)} | own
        for index, attention in enumerate(self.drafter.spec.layers.attentions):
            if attention.kv_layer is not None:  # an fp8 pool's scales go with it
                owner = params[f"layers_{attention.kv_layer}"]["attention"]
                scales = {name: owner[name] for name in ("k_scale", "v_scale") if name in owner}
                layer = own[f"layers_{index}"]
                merged[f"layers_{index}"] = layer | {"attention": layer["attention"] | scales}
        merged.pop("embedding", None)
        return merged
