"""A model on the device, with its weights and its KV pools."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import Limits
from jaxserve.core.runtime import model_programs
from jaxserve.core.runtime.adapter_bank import AdapterBank
from jaxserve.core.runtime.compiling.compiler import Compiler, Program
from jaxserve.core.runtime.compiling.transfers import Staging
from jaxserve.core.runtime.model_state import SlotView, allocator, model_state_shapes
from jaxserve.core.runtime.sampler.sampler_runner import UploadedNodes
from jaxserve.core.runtime.step_inputs import BatchShape, NodesShape, Scratch
from jaxserve.core.runtime.vision_encoder import Span, VisionEncoder
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.core.scheduling.plan import Plan
from jaxserve.core.scheduling.slots import Slots
from jaxserve.models.drafters.served import Model
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.matrices import Dense, Transposed
from jaxserve.ops.operations import Operations
from jaxserve.ops.sharding import shape_on


class ModelRunner:
    """Launches a model's forward pass and head, and holds its weights, KV pools and logits.

    It starts with shapes in place of its arrays, which is enough to compile its programs.
    """

    def __init__(
        self,
        compiler: Compiler,
        model: Model,
        limits: Limits,
        encoder: VisionEncoder | None = None,
        bank: AdapterBank | None = None,
    ) -> None:
        self.compiler = compiler
        self.bank = bank
        self.encoder = encoder
        self.model = model
        self.params = {}
        self.limits = limits
        self.ops = ops = model.ops
        self.nodes_shape = NodesShape(limits)
        self.token_buckets, self.node_buckets = _buckets(ops, limits)
        logits = shape_on(ops.mesh, (limits.max_nodes, model.arch.vocab_size), jnp.float32)
        self.state, self.logits = self._shapes = model_state_shapes(model, limits), logits
        self.state_shardings = jax.tree.map(lambda shape: shape.sharding, self.state)
        self._zeros = allocator(compiler.hosts, self._shapes)
        self._scratch = Scratch()
        self._batches, self._nodes = Staging(compiler), Staging(compiler)
        self._forward = Program(
            compiler, model_programs.forward, model, donate=(0,), outputs=self.state_shardings
        )
        self._head = Program(compiler, model_programs.head, model, self.nodes_shape, donate=(0,))

    @property
    def params(self) -> Params:
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        self._params, self._flat_params = params, model_programs.FlatParams.of(params)
        if "drafter" in params:  # its programs get no others, since each argument costs host time
            self.drafter_params = model_programs.FlatParams.of(self.model.drafter_params(params))

    @property
    def head_inputs(self) -> model_programs.HeadInputs:
        params = {"head": self.params["head"]}
        bank = self.bank and {"head": self.bank.params["head"]}
        return model_programs.HeadInputs(params, self.state.hidden, self.state.adapter, bank)

    def allocate(self) -> None:
        self.state, self.logits = self._zeros()

    def release(self) -> None:
        """Free all but the weights."""
        self.state, self.logits = self._shapes

    def forward(
        self, plan: Plan, slots: SlotView, at_least: int = 0, columns: Slots | None = None
    ) -> Array:
        """Launch the model on a plan. Returns the hidden states, valid until the next call.

        `at_least` pads to a larger bucket, for warm-up. `columns`, the scheduler's slots, is needed
        by a model that reads images or has adapters.
        """
        shape = BatchShape(self.token_buckets.pad(max(plan.num_tokens, at_least)), self.limits)
        images = None
        if self.encoder and columns:
            spans = [
                Span(prefill.sequence.request.images, prefill.start, prefill.num_tokens)
                for prefill in plan.prefills
            ]
            leading = columns.position_shift[plan.decodes].repeat(plan.decode_tokens)
            images = self.encoder.inputs(spans, shape.num_tokens, leading)
        packed = self._batches.put(
            shape.pack(plan, self._scratch, columns.lora_slot if columns else None)
        )
        bank = self.bank and self.bank.params
        inputs = self.state, self._flat_params, slots, packed, images, bank
        self.state = self._forward(shape, *inputs)
        return self.state.hidden

    def head(self, plan: Plan, at_least: int = 0, wants: np.ndarray | None = None) -> UploadedNodes:
        """Fill `logits` for the nodes of the plan of the last forward."""
        packed, num_wanting = self.nodes_shape.pack(plan, self._scratch, wants)
        count = self.node_buckets.pad(max(plan.num_nodes, at_least))
        staged = self._nodes.put(packed)
        self.logits = self._head(count, self.logits, self.head_inputs, staged)
        return UploadedNodes(staged, count, num_wanting)


def _buckets(ops: Operations, limits: Limits) -> tuple[Buckets, Buckets]:
    """The buckets for a step's tokens, and those for its nodes."""
    most = limits.max_num_batched_tokens
    if ops.matrix is Dense:
        # XLA pads 2 to 7 rows for cuBLAS, in kernels of their own. For one node it widens the head.
        # To look up a single token in a sharded embedding, it would gather the whole table.
        return Buckets(most, 8, also=int(ops.mesh.size == 1)), Buckets(limits.max_nodes, 8)
    # XLA:CPU multiplies a single bfloat16 row by first widening every weight.
    smallest = 2 if ops.matrix is Transposed and ops.dtype == jnp.bfloat16 else 1
    elastic = ops.matrix.SKIPS_PADDING
    return Buckets(most, smallest, elastic=elastic), Buckets(
        limits.max_nodes, smallest, elastic=elastic
    )
