"""`Model`: a checkpoint's text model, as a differentiable function of its parameters."""

import dataclasses
import functools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.folders import check_unused
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.source import Source
from jaxserve.checkpoint.weight_tree import WeightTree
from jaxserve.config import DEFAULT_MODEL
from jaxserve.errors import StartError
from jaxserve.models.decoder import Decoder
from jaxserve.models.weight_maps.decoder_map import (
    check_unused_tensors,
    decoder_weights,
    head_name,
    settle_tying,
)
from jaxserve.ops.cpu import library
from jaxserve.ops.differentiable import grouped_matmul
from jaxserve.ops.jax_settings import default_jax_settings
from jaxserve.ops.matrices import Dense
from jaxserve.ops.operations import Operations
from jaxserve.training.exact import exact_operations
from jaxserve.training.files import Remainder, read_floats, read_remainder, write_checkpoint
from jaxserve.training.logprobs import token_logprobs


@dataclass(frozen=True)
class Model:
    """A text model without its weights. It can be closed over, or be a static argument."""

    _remainder: Remainder = field(compare=False, repr=False)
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
        checkpoint = read_checkpoint(source)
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
            return cls(read_remainder(source, arch, tensors), arch, jnp.dtype(dtype)), params

    def logprobs(
        self,
        params: Any,
        token_ids: ArrayLike,
        *,
        attention_mask: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        remat: bool = False,
    ) -> Array:
        """i32[B, T] -> f32[B, T - 1]: the logprob of each token after the first.

        `attention_mask` is 1 at tokens and 0 at padding, which may lie anywhere, is not seen, and
        scores 0. `temperature` is one number or one for each row. With `remat`, a gradient keeps
        only each layer's input, and runs the layer again.
        """
        token_ids, mask, temperature = self._checked(token_ids, attention_mask, temperature)
        arrays = self._arrays(params)
        if _is_on_one_cpu(token_ids, *arrays.values()) and library.load():
            ops = exact_operations(self.dtype)
        else:
            ops = Operations(None, self.dtype, Dense, grouped_matmul=grouped_matmul)
        ops = dataclasses.replace(ops, rematerialises=remat)
        inputs = arrays, token_ids, mask, temperature
        return _on_any_mesh(
            functools.partial(token_logprobs, Decoder(self._arch, ops, parent=None)), *inputs
        )

    def save(self, params: Any, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint for jaxserve and transformers, in the dtypes of `params`.

        The folder must be new or empty. Tensors that are not trained, such as a vision tower, are
        as in the checkpoint that was loaded.
        """
        output, arrays = Path(folder).expanduser().resolve(), self._arrays(params)
        try:
            check_unused(output, "the folder")
            write_checkpoint(output, self._remainder, self._arch, arrays)
        except StartError as error:
            raise OSError(str(error)) from None

    def _arrays(self, params: Any) -> dict[str, Any]:
        """The caller's parameters by name.

        One that the model lacks is refused, since it would get no gradient and not be saved.
        """
        tree, arrays = WeightTree(params, self._arch.names.alternates_gates), dict[str, Any]()
        if self._arch.tied_head and head_name(tree) in tree.names():
            raise ValueError(f"this model has no {head_name(tree)}: its head is its embedding")
        for weight in decoder_weights(self._arch, tree):
            for source in weight.sources.items():
                arrays |= zip(tree.layout(*source).shapes, tree.pieces(*source).arrays, strict=True)
        if others := sorted(tree.arrays.keys() - arrays.keys()):
            more = f" or {len(others) - 1} more" if others[1:] else ""
            raise ValueError(
                f"this model has no tensor {others[0]}{more}; merge an adapter into the "
                "parameters, and keep other modules in a tree of their own"
            )
        return arrays

    def _checked(self, token_ids: Any, mask: Any, temperature: Any) -> tuple[Any, Any, Any]:
        """Validate the inputs. Under a trace only shapes can be, and a bad value gives NaN."""
        token_ids, temperature = _array(token_ids), _array(temperature).astype(np.float32)
        shape, vocab_size = token_ids.shape, self._arch.vocab_size
        if len(shape) != 2 or shape[0] < 1 or shape[1] < 2 or token_ids.dtype.kind not in "iu":
            raise ValueError(
                f"token_ids must be integers [B, 2 or more], not {token_ids.dtype}{list(shape)}"
            )
        if shape[1] > self._arch.max_positions:
            raise ValueError(
                f"token_ids has {shape[1]} positions; the limit is {self._arch.max_positions}"
            )
        mask = np.ones(shape, bool) if mask is None else _array(mask)
        if mask.shape != shape:
            raise ValueError(f"attention_mask has shape {list(mask.shape)}, not {list(shape)}")
        if _is_readable(mask) and (others := np.setdiff1d(np.asarray(mask), [0, 1])).size:
            raise ValueError(
                f"attention_mask must hold only 0 and 1, not {others[0]}; "
                "packing is not supported, so give each document a row of its own"
            )
        is_real = mask.astype(bool)
        if temperature.shape not in ((), shape[:1]):
            raise ValueError(f"temperature must be one number or {shape[0]} of them")
        if _is_readable(temperature) and not (np.asarray(temperature) > 0).all():
            raise ValueError("temperature must be above 0")
        if (
            _are_on_host(token_ids, is_real)
            and (is_real & ((token_ids < 0) | (token_ids >= vocab_size))).any()
        ):
            raise ValueError(f"token_ids must be from 0 to {vocab_size - 1}, but for padding")
        return token_ids, mask, temperature


def _array(value: Any) -> Any:
    return value if isinstance(value, Array) else np.asarray(value)


def _is_readable(array: Any) -> bool:
    """Whether this process can read its values."""
    return not isinstance(array, Tracer) and getattr(array, "is_fully_addressable", True)


def _are_on_host(*arrays: Any) -> bool:
    return not any(isinstance(array, Array) for array in arrays)


def _meshes(*arrays: Any) -> list[Any]:
    """The mesh of the caller's context, and that of each array."""
    return [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]


def _is_on_one_cpu(*arrays: Any) -> bool:
    """Whether the native kernels, which serve one device, can take these arrays."""
    return jax.default_backend() == "cpu" and all(mesh.size <= 1 for mesh in _meshes(*arrays))


def _on_any_mesh(function: Any, arrays: Any, token_ids: Any, *rest: Any) -> Array:
    """Call `function`, leaving any explicit mesh axes to XLA, since the layers name no axis."""
    meshes = _meshes(token_ids, *arrays.values())
    if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        by_row = NamedSharding(mesh, PartitionSpec(jax.typeof(token_ids).sharding.spec[0], None))
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=by_row)
    return function(arrays, token_ids, *rest)
