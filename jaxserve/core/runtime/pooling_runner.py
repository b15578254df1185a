"""A decision or retrieval model on the device: whole prompts in, one row of numbers out for each.

Layers of one kind share a program, and a pass calls it once for each. Nothing is decoded, so the
calls cost little beside their work. Compiling one layer is cheap, so passes are padded to 128, 192,
256, 384 tokens and so on.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.config import Limits
from jaxserve.core.runtime.compiling.compiler import Call, Compiler, Stage
from jaxserve.core.runtime.compiling.transfers import NO_TOKEN
from jaxserve.core.runtime.compiling.warmup import WarmupShape
from jaxserve.core.runtime.vision_encoder import Span, VisionEncoder
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.models.decoder import DecoderLayer
from jaxserve.models.encoders import ENCODERS
from jaxserve.models.readout import PromptEmbedding, Readout
from jaxserve.models.views import PackedView
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.operations import Operations
from jaxserve.request import PoolingPrompt
from pallas_kernels import PackedRows


class PoolingRunner:
    def __init__(
        self,
        compiler: Compiler,
        arch: Architecture,
        ops: Operations,
        limits: Limits,
        encoder: VisionEncoder | None,
        readout: Readout,
        *,
        is_causal: bool,
    ) -> None:
        self.compiler = compiler
        self.ops = ops
        self.params: Params = {}
        self.limits = limits
        self.encoder = encoder
        self._arch = arch
        self._is_causal = is_causal
        longest = max(limits.max_model_len, limits.max_num_batched_tokens)
        self._buckets = Buckets(longest, 128, halves=True)
        stage = functools.partial(Stage, compiler)
        kind = arch.bert and ENCODERS[arch.bert.kind]
        embedding, layer = (kind.Embedding, kind.Layer) if kind else (PromptEmbedding, DecoderLayer)
        self._embed, self._read = stage(embedding(arch, ops)), stage(readout)
        self._layers = {spec: stage(layer(spec, arch.norm_eps, ops)) for spec in {*arch.layers}}

    def launch(self, prompts: Sequence[PoolingPrompt]) -> jax.Array:
        """Launch a pass without waiting. Returns f32[max rows, outputs], a row for each prompt."""
        num_tokens = self._buckets.pad(sum(len(prompt.token_ids) for prompt in prompts))
        return self._run(operator.call, prompts, num_tokens)

    def warmup_shapes(self) -> Iterator[WarmupShape]:
        for length in self._buckets.lengths:
            yield WarmupShape(functools.partial(self._run, Stage.compile_only, [], length))
        if self.encoder:
            yield from self.encoder.warmup_shapes()

    def _run(self, call: Call, prompts: Sequence[PoolingPrompt], num_tokens: int) -> Any:
        token_ids, positions, types = np.zeros((3, num_tokens), np.int32)
        token_ids[:] = NO_TOKEN
        starts, lengths = np.zeros((2, self.limits.max_num_seqs), np.int32)
        first = 0
        for row, prompt in enumerate(prompts):
            tokens = slice(first, first + len(prompt.token_ids))
            token_ids[tokens], positions[tokens] = (
                prompt.token_ids,
                np.arange(len(prompt.token_ids)),
            )
            types[tokens.stop - prompt.num_second : tokens.stop] = 1
            starts[row], lengths[row], first = first, len(prompt.token_ids), tokens.stop
        spans = [Span(prompt.images, 0, len(prompt.token_ids)) for prompt in prompts]
        images = self.encoder.inputs(spans, num_tokens) if self.encoder else None
        rows = PackedRows(*map(self.compiler.upload, (starts, lengths)))
        params, view = self.params, PackedView(rows, self._is_causal)

        if self._arch.bert:
            x, by_rope = call(self._embed, params["embedding"], token_ids, positions, types)
            for index, spec in enumerate(self._arch.layers):
                placed = by_rope[self._arch.ropes.index(self._arch.attentions[index].rope)]
                x = call(self._layers[spec], params[f"layers_{index}"], x, placed, view)
        else:
            inputs = call(
                self._embed, {"embedding": params["embedding"]}, token_ids, positions, images
            )
            x = inputs.stream
            for index, spec in enumerate(self._arch.layers):
                context = inputs.context(self._arch, index, view)
                x, *_ = call(self._layers[spec], params[f"layers_{index}"], x, None, context)
        readout_params = {
            name: part for name, part in params.items() if not name.startswith(("embed", "layers_"))
        }
        return call(self._read, readout_params, x, rows)
