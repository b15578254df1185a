"""Quantise a model's matrices as they are read, by rounding each value to the nearest code."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.checkpoint.configs.records import Quantisation
from jaxserve.checkpoint.quantisation.repacking import (
    E4M3,
    MakeRows,
    Reordered,
    describe_rows,
    gather_rows,
    in_rows,
    pack,
    zero_arrays,
)
from jaxserve.checkpoint.tensors import IN_TOWER, Shape, Tensors
from pallas_kernels import fp8
from pallas_kernels.matmul.quantised import BITS, RUN, Quantised, dequantise

_PROJECTION = re.compile(
    r"layers\.\d+\..*((?<!kv_b)_proj|in_proj_(qkv|z|qkvz)|with_mqa|put_linear|\.w[123])\.weight$"
)
_TABLE = re.compile(r"(embed_tokens(_per_layer)?|lm_head)\.weight$")
_dequantise = jax.jit(dequantise)


class QuantisingTensors:
    """Wraps tensors, to quantise the matrices to `kind` as they are read.

    Embedding tables and the head get int8 whatever is asked. A vision tower, recurrent gates and
    MLA's expansion are left alone.
    """

    def __init__(self, tensors: Tensors, kind: str) -> None:
        self._tensors, self._kind = tensors, kind

    def names(self) -> set[str]:
        return self._tensors.names()

    def describe(self, name: str, shape: Shape) -> Any:
        source = self._tensors.describe(name, shape)
        if not (kind := self._kind_for(name, shape, source)):
            return source
        floats = zero_arrays(jax.ShapeDtypeStruct(shape, np.float32))
        return _like(source, describe_rows(_maker(kind, in_rows(floats, shape)), shape))

    def read(self, name: str, shape: Shape) -> Any:
        source = self._tensors.read(name, shape)
        if not (kind := self._kind_for(name, shape, source)):
            return source
        return _like(source, gather_rows(_maker(kind, in_rows(_matrix(source), shape)), shape))

    def _kind_for(self, name: str, shape: Shape, source: Any) -> str | None:
        """The kind to quantise to, or None. A matrix with no more bits than that stays."""
        kind, matrix = kind_for(name, shape, self._kind), _matrix(source)
        return (
            None if kind and isinstance(matrix, Quantised) and matrix.bits <= BITS[kind] else kind
        )


def rounds(asked: str | None, published: Quantisation | None) -> bool:
    """Whether `--quantization` changes the checkpoint.

    A flag that names the checkpoint's own format leaves it as it is, floats included.
    """
    return bool(asked) and asked != (published and published.kind)


def kind_for(name: str, shape: Shape, asked: str | None) -> str | None:
    """What a tensor of floats becomes under `--quantization`."""
    if not asked or len(shape) < 2 or shape[-1] % RUN or IN_TOWER.search(name):
        return None
    return "int8" if _TABLE.search(name) else asked if _PROJECTION.search(name) else None


def _matrix(source: Any) -> Any:
    return source.matrix if isinstance(source, Reordered) else source


def _like(source: Any, matrix: Any) -> Any:
    return source._replace(matrix=matrix) if isinstance(source, Reordered) else matrix


def _maker(kind: str, source: Any) -> MakeRows:
    def make(rows: slice) -> Quantised:
        part = jax.tree.map(lambda array: array[rows], source)
        return quantise(
            kind, np.asarray(_dequantise(part) if isinstance(part, Quantised) else part)
        )

    return make


@np.errstate(invalid="ignore", over="ignore")  # a NaN or an infinity spoils its scale
def quantise(kind: str, values: Any) -> Quantised:
    """Quantise [n, in] to fp8 with a scale for each row, or to integers with one for each run.

    It gives the same codes on the host, for a NumPy array, as in a program.
    """
    xp: Any = np if isinstance(values, np.ndarray) else jnp
    values = values.astype(np.float32)

    def barrier(array: Any) -> Any:
        """Stop XLA from skipping a rounding, or multiplying by a reciprocal where we divide."""
        return array if xp is np else jax.lax.optimization_barrier(array)

    def divide(array: Any, divisor: Any) -> Any:
        divisor = xp.where(divisor == 0, 1, divisor).astype(np.float32)
        return array / barrier(xp.broadcast_to(divisor, array.shape))

    if kind == "fp8":
        scale = divide(abs(values).max(axis=1, keepdims=True), fp8.LARGEST)
        steps = divide(values, scale).clip(-fp8.LARGEST, fp8.LARGEST)
        codes: Any = steps.astype(E4M3).view(np.uint8) if xp is np else fp8.narrow(steps)
        return pack(kind, codes, scale=scale)
    runs = values.reshape(len(values), -1, RUN)
    lanes = xp.moveaxis(runs, 2, 0).copy()  # NumPy reduces a short last axis slowly
    low, high = lanes.min(axis=0, initial=0), lanes.max(axis=0, initial=0)
    span = divide(xp.maximum(high, -low), 127) if kind == "int8" else divide(high - low, 15)
    scale = barrier(span.astype(np.float16))
    zero = None if kind == "int8" else xp.rint(divide(-low, scale)).clip(0, 15).astype(np.uint8)
    steps = xp.rint(divide(runs, scale[:, :, None])) + (128 if zero is None else zero[:, :, None])
    codes = steps.clip(0, (1 << BITS[kind]) - 1).astype(np.uint8).reshape(values.shape)
    return pack(kind, codes, scale=scale, zero=zero)
