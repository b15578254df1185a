"""`Model`: a checkpoint's text model, as a differentiable function of its parameters."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.source import Source
from jaxserve.checkpoint.weight_tree import WeightTree
from jaxserve.config import DEFAULT_MODEL
from jaxserve.core.loading.params import read_floats
from jaxserve.errors import StartError
from jaxserve.models.decoder import Decoder
from jaxserve.models.weight_maps.decoder_map import (
    check_unused_tensors,
    decoder_weights,
    head_name,
    settle_tying,
)
from jaxserve.models.weight_maps.weight import Weight
from jaxserve.ops.cpu import library
from jaxserve.ops.differentiable import grouped_matmul
from jaxserve.ops.jax_settings import default_jax_settings
from jaxserve.ops.matrices import Dense
from jaxserve.ops.operations import Operations
from jaxserve.training.exact import exact_operations
from jaxserve.training.files import Remainder, read_remainder, write_checkpoint
from jaxserve.training.forward import head_logits, hidden_states, token_logprobs
from jaxserve.training.gathering import save_gathered
from jaxserve.training.inputs import as_array, checked_rows, checked_temperature
from jaxserve.training.lora import Lora


@dataclass(frozen=True)
class Model:
    """A text model without its weights. It can be closed over, or be a static argument."""

    _remainder: Remainder = field(compare=False, repr=False)
    _weights: Sequence[Weight] = field(compare=False, repr=False)
    _name: str = field(compare=False)
    _arch: Architecture
    dtype: np.dtype  # of the computation, whatever the parameters' dtype

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        dtype: DTypeLike = "float32",
        revision: str | None = None,
    ) -> tuple[Self, dict[str, Array]]:
        """Load a hub id or a folder. Return the model, and its parameters by checkpoint name."""
        if not any(dtype == each for each in ("float32", "bfloat16", jnp.float32, jnp.bfloat16)):
            raise ValueError(f"dtype must be float32 or bfloat16, not {dtype}")
        source = Source(os.fspath(model), revision, "the model")
        checkpoint = read_checkpoint(source, has_tower=False)
        arch = checkpoint.arch
        if arch.bert or checkpoint.decision:
            raise StartError(f"{model} predicts no tokens, so it has no logprobs")
        if source.gguf_file:
            raise StartError(f"{model} is a GGUF file; train the checkpoint that it was made from")
        tensors = open_tensors(source.weights_folder())
        arch, params = settle_tying(arch, tensors), {}
        check_unused_tensors(weights := [*decoder_weights(arch, tensors)], tensors)
        for weight in weights:
            for name_and_shape in weight.sources.items():
                with default_jax_settings():
                    arrays = read_floats(arch, tensors, *name_and_shape)
                for name, array in arrays.items():
                    params[name] = jax.device_put(
                        array.astype(np.float32 if weight.is_exact else dtype, order="C")
                    )
        with default_jax_settings():
            return cls(
                read_remainder(source, arch, tensors), weights, source.model, arch, jnp.dtype(dtype)
            ), params

    def forward(
        self,
        params: Any,
        token_ids: ArrayLike,
        *,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
        lora: Lora | None = None,
        remat: bool = False,
    ) -> Array:
        """i32[B, T] -> f32[B, T, E]: each token's hidden state after the final norm.

        `attention_mask` is 1 at tokens and 0 at padding, which may lie anywhere, is not seen, and
        gives zeros. In `segment_ids`, each run of one number is a document, and 0 is padding.
        `routed_experts`, [B, T, layers, K], replaces the routers' choices where it is not negative.
        With `remat`, a gradient keeps only each layer's input, and runs the layer again.
        """
        rows = checked_rows(self._arch, 1, token_ids, attention_mask, segment_ids, routed_experts)
        arrays = self._arrays(params, lora)
        run = functools.partial(hidden_states, self._decoder(remat, arrays, rows, lora))
        return _on_any_mesh(run, rows.token_ids, arrays, rows, lora)

    def logits(self, params: Any, inputs: ArrayLike, **options: Any) -> Array:
        """The logits after each token, f32[B, T, V].

        `inputs` are token ids, with the `options` of `forward`, or the states that it returned.
        """
        hidden, width = as_array(inputs), self._arch.hidden_size
        if not jnp.issubdtype(hidden.dtype, jnp.floating):
            hidden = self.forward(params, hidden, **options)
        elif options or hidden.ndim < 2 or hidden.shape[-1] != width:
            raise ValueError(f"hidden states must have the shape [B, ..., {width}], and no options")
        arrays = self._arrays(params)
        run = functools.partial(head_logits, self._decoder(False, arrays, hidden))
        return _on_any_mesh(run, hidden, arrays, hidden)

    def logprobs(
        self,
        params: Any,
        token_ids: ArrayLike,
        *,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
        lora: Lora | None = None,
        remat: bool = False,
        temperature: ArrayLike = 1.0,
        return_entropy: bool = False,
    ) -> Any:
        """i32[B, T] -> f32[B, T - 1]: the logprob of each token after the first.

        Padding and each document's first token get 0. `temperature` is one number or one for each
        row. With `return_entropy` it returns a pair, whose second array has the entropy of each
        token's distribution. The other keywords are those of `forward`.
        """
        rows = checked_rows(self._arch, 2, token_ids, attention_mask, segment_ids, routed_experts)
        temperature = checked_temperature(temperature, len(rows.token_ids))
        arrays = self._arrays(params, lora)
        decoder = self._decoder(remat, arrays, rows, lora)
        run = functools.partial(token_logprobs, decoder, bool(return_entropy))
        results = _on_any_mesh(run, rows.token_ids, arrays, rows, lora, temperature)
        return tuple(results) if return_entropy else results[0]

    def init_lora(
        self,
        key: Array,
        *,
        rank: int = 8,
        alpha: float | None = None,
        target_modules: Sequence[str] | None = None,
    ) -> Lora:
        """A new LoRA adapter, whose update is scaled by `alpha / rank`, or by 1 with no `alpha`.

        It adapts all projections of the layers but routers and routed experts, or else those whose
        names end in one of `target_modules`.
        """
        if not isinstance(rank, Integral) or rank < 1:
            raise ValueError(f"rank must be a whole number of at least 1, not {rank!r}")
        if not math.isfinite(alpha := float(rank if alpha is None else alpha)):
            raise ValueError(f"alpha must be finite, not {alpha}")
        lora = Lora.start(key, self._weights, int(rank), alpha, target_modules)
        return dataclasses.replace(lora, base_model=self._name)

    def save(self, params: Any, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint for jaxserve and transformers, in the dtypes of `params`.

        The folder must be new or empty. Tensors that are not trained, such as a vision tower, are
        as in the checkpoint that was loaded. If `params` are sharded over several processes, all
        must call this, and the first writes.
        """
        arrays = self._arrays(params)
        dtype = max(arrays.values(), key=np.size).dtype.name
        write = functools.partial(write_checkpoint, self._remainder, self._arch, dtype)
        save_gathered(folder, arrays, write)

    def _decoder(self, remat: bool, *inputs: Any) -> Decoder:
        if _is_on_one_cpu(inputs) and library.load():
            ops = exact_operations(self.dtype)
        else:
            ops = Operations(None, self.dtype, Dense, grouped_matmul=grouped_matmul)
        return Decoder(self._arch, dataclasses.replace(ops, rematerialises=remat), parent=None)

    def _arrays(self, params: Any, lora: Lora | None = None) -> dict[str, Any]:
        """The caller's parameters by name.

        One that the model lacks is refused, since it would get no gradient and not be saved.
        """
        if lora is not None:
            if not isinstance(lora, Lora):
                raise TypeError(
                    f"lora must come from init_lora, and not be a {type(lora).__name__}"
                )
            lora.check_fits(self._weights)
        tree, arrays = WeightTree(params, self._arch.names.alternates_gates), dict[str, Any]()
        if self._arch.tied_head and head_name(tree) in tree.names():
            raise ValueError(f"this model has no {head_name(tree)}: its head is its embedding")
        for weight in decoder_weights(self._arch, tree):
            for source in weight.sources.items():
                arrays |= zip(tree.layout(*source).shapes, tree.pieces(*source).arrays, strict=True)
        if others := sorted(tree.arrays.keys() - arrays.keys()):
            more = f" or {len(others) - 1} more" if others[1:] else ""
            raise ValueError(
                f"this model has no tensor {others[0]}{more}; give an adapter as `lora`, "
                "and keep other modules in a tree of their own"
            )
        return arrays


def _meshes(tree: Any) -> list[Any]:
    """The mesh of the caller's context, and that of each array."""
    of_arrays = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree))
    return [jax.sharding.get_abstract_mesh(), *of_arrays]


def _is_on_one_cpu(tree: Any) -> bool:
    """Whether the native kernels, which serve one device, can take these arrays."""
    return jax.default_backend() == "cpu" and all(mesh.size <= 1 for mesh in _meshes(tree))


def _on_any_mesh(function: Any, batch: Any, *inputs: Any) -> Any:
    """Call `function`, leaving any explicit mesh axes to XLA, since the layers name no axis.

    Its results are then sharded as the rows of `batch` are.
    """
    if mesh := next((mesh for mesh in _meshes(inputs) if mesh.explicit_axes), None):
        by_row = NamedSharding(mesh, PartitionSpec(jax.typeof(batch).sharding.spec[0]))
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=by_row)
    return function(*inputs)
