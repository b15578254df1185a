"""The quantised formats of safetensors checkpoints: FP8, FP4, compressed-tensors, AWQ and GPTQ.

A module is quantised if it has a format's tensors, whatever the config lists. It is then offered
as one tensor, `weight`. Scales for activations are left out, since we do not round those to 8 bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxserve.checkpoint.configs.records import Quantisation
from jaxserve.checkpoint.quantisation.fp4 import mxfp4_rows, nvfp4_rows
from jaxserve.checkpoint.quantisation.kv_scales import is_for_activations
from jaxserve.checkpoint.quantisation.repacking import (
    E4M3,
    MakeRows,
    Reordered,
    describe_rows,
    gather_rows,
    pack_groups,
    zero_arrays,
)
from jaxserve.checkpoint.tensors import Shape, StoredTensors, check_shape
from jaxserve.errors import StartError
from pallas_kernels.fp8 import NAN_CODE

_SCALES = ("weight_scale_inv", "weight_scale", "scales")
_GLOBAL_SCALES = "weight_scale_2", "weight_global_scale"  # the first multiplies, the other divides
_PARTS = {
    *_SCALES,
    *_GLOBAL_SCALES,
    "input_global_scale",
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("qweight", "qzeros", "g_idx", "input_scale", "input_zero_point", "activation_scale"),
}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies
_FLOATS = ("float16", "bfloat16", "float32")

Read = Callable[[str], np.ndarray]


class PublishedTensors:
    """Wraps stored tensors, to offer the parts of each quantised module as one `weight`."""

    def __init__(self, stored: StoredTensors, scheme: Quantisation) -> None:
        self._stored, self._scheme = stored, scheme
        split = [name.rpartition(".") for name in stored.names()]
        self._modules = {module for module, _, part in split if part in _SCALES}
        for module, _, part in split:
            is_supported = (
                part in _PARTS or part == "bias" or is_for_activations(f"{module}.{part}")
            )
            if module in self._modules and not is_supported:
                raise StartError(f"tensor {module}.{part} is not supported in a quantised module")
        self._names = {
            f"{module}.weight"
            if module in self._modules and part in _PARTS
            else module + dot + part
            for module, dot, part in split
        }

    def names(self) -> set[str]:
        return set(self._names)

    def shape(self, name: str) -> Shape:
        module = self._module(name, self._stored.read_raw)
        return module.shape if module else self._stored.shape(name)

    def describe(self, name: str, shape: Shape) -> Any:
        module = self._module(name, lambda raw_name: zero_arrays(self._stored.raw_shape(raw_name)))
        if not module:
            return self._stored.describe(name, shape)
        check_shape(name, module.shape, shape, "")
        matrix = describe_rows(module.maker(), shape)
        return (
            matrix
            if module.order is None
            else Reordered(matrix, jax.ShapeDtypeStruct(shape[1:], np.int32))
        )

    def read(self, name: str, shape: Shape) -> Any:
        module = self._module(name, self._stored.read_raw)
        if not module:
            return self._stored.read(name, shape)
        check_shape(name, module.shape, shape, "")
        matrix = gather_rows(module.maker(), shape)
        return matrix if module.order is None else Reordered(matrix, module.order)

    def _module(self, name: str, read: Read) -> "_Module | None":
        module = name.removesuffix(".weight")
        return (
            _Module(module, self._stored, self._scheme, read) if module in self._modules else None
        )


class _Module:
    """One quantised matrix. Every tensor's shape and type is checked as it is taken."""

    def __init__(self, name: str, stored: StoredTensors, scheme: Quantisation, read: Read) -> None:
        self._name, self._stored, self._scheme, self._read = name, stored, scheme, read
        self._parts = {part for part in _PARTS if f"{name}.{part}" in stored.shapes}

    @functools.cached_property
    def shape(self) -> Shape:
        if self._fp4_part:
            width, num_pairs = self._dims(self._fp4_part)
            return width, 2 * num_pairs
        if "weight_packed" in self._parts:
            return tuple(self._read_values("weight_shape", (2,), "int32", "int64").tolist())
        if "qweight" not in self._parts:
            return self._dims("weight")
        (length, _), width = self._dims("qweight"), self._dims("scales")[1]
        if self._scheme.layout == "awq":
            return width, length
        return width, length * max(width // self._dims("qzeros")[1], 1)

    @functools.cached_property
    def order(self) -> np.ndarray | None:
        """The order of inputs that brings each group together, if `desc_act` scattered them."""
        for part in self._parts & {"g_idx", "weight_g_idx"}:
            groups = self._read_values(part, self.shape[1:], "int32", "int64")
            order = np.argsort(groups, kind="stable").astype(np.int32)
            if (groups[order] != np.arange(len(order)) // self._group).any():
                raise StartError(
                    f"tensor {self._name}.{part} does not make groups of {self._group}"
                )
            return order if (np.diff(groups) < 0).any() else None
        return None

    def maker(self) -> MakeRows:
        """A function from a slice of rows to those rows of the matrix."""
        if self._fp4_part:
            return self._fp4_rows(self._fp4_part)
        for part in self._parts.intersection(_GLOBAL_SCALES):
            raise StartError(f"tensor {self._name}.{part} is supported only with four-bit floats")
        is_words = "qweight" in self._parts
        if is_words != self._scheme.layout.startswith(("awq", "gptq")):
            raise StartError(f"the tensors of {self._name} are not those of {self._scheme.layout}")
        kind, codes, scale, zero = (
            self._awq_or_gptq_rows() if is_words else self._fp8_or_compressed_rows()
        )
        columns, group = slice(None) if self.order is None else self.order, self._group

        def make(rows: slice) -> Any:
            return pack_groups(
                kind, codes(rows)[:, columns], group, scale(rows), zero and zero(rows)
            )

        return make

    @functools.cached_property
    def _fp4_part(self) -> str | None:
        """The part that holds pairs of four-bit floats, if any does."""
        for part in self._parts & {"weight", "weight_packed"}:
            if self._stored.raw_shape(f"{self._name}.{part}").dtype == np.uint8:
                return part
        return None

    def _fp4_rows(self, part: str) -> MakeRows:
        (width, depth), scale_part = self.shape, {*_GLOBAL_SCALES} & self._parts
        if 4 not in self._scheme.bits or depth % (16 if scale_part else 32):
            raise StartError(f"the tensors of {self._name} are not those that config.json says")
        for other in self._parts & {"weight_zero_point", "weight_g_idx"}:
            raise StartError(f"tensor {self._name}.{other} is not supported with four-bit floats")
        pairs = self._take(part, (width, depth // 2), "uint8")
        if not scale_part:
            exponents = self._take("weight_scale", (width, depth // 32), "uint8")
            return lambda rows: mxfp4_rows(pairs[rows], exponents[rows])
        steps = self._take("weight_scale", (width, depth // 16), E4M3.name)
        if steps.strides[0] and steps.view(np.uint8).max() >= NAN_CODE:  # not if only described
            raise StartError(f"tensor {self._name}.weight_scale holds a NaN or a negative number")
        dims = (1,) * len(self._stored.shape(f"{self._name}.{min(scale_part)}"))
        scale = self._read_values(min(scale_part), dims, *_FLOATS)
        divides = "weight_global_scale" in scale_part
        return lambda rows: nvfp4_rows(pairs[rows], steps[rows], scale, divides=divides)

    @functools.cached_property
    def _group(self) -> int:
        """The group size: the config's, which may leave a short last group, or else the scales'."""
        depth, count, scheme = self.shape[1], self._num_groups, self._scheme
        listed = scheme.rule_for(self._name).group
        for size in (scheme.block and scheme.block[1], listed, max(depth // count, 1)):
            if size and -(-depth // size) == count:
                return size
        raise StartError(f"the {depth} inputs of {self._name} do not make {count} groups")

    @functools.cached_property
    def _num_groups(self) -> int:
        dims = self._factor_dims(self._scale_part)
        return max(1 if len(dims) < 2 else dims[0] if self._scale_part == "scales" else dims[1], 1)

    @property
    def _scale_part(self) -> str:
        return next(part for part in _SCALES if part in self._parts)

    def _awq_or_gptq_rows(self) -> tuple[str, MakeRows, MakeRows, MakeRows | None]:
        """The kind, and readers of rows of codes, scales and zeros. Outputs are the last axis."""
        (width, depth), layout = self.shape, self._scheme.layout
        bits = self._bits(self._dims("qzeros")[1], width)
        is_awq, packed_width = layout == "awq", width * bits // 32
        dims = (depth, packed_width) if is_awq else (depth * bits // 32, width)
        words = self._take("qweight", dims, "int32")
        zeros = self._take("qzeros", (self._num_groups, packed_width), "int32")
        scales = self._take("scales", (self._num_groups, width), *_FLOATS)

        def codes(rows: slice) -> np.ndarray:
            return (
                _unpack_outputs(words, rows, bits, is_awq)
                if is_awq
                else _unpack_words(words[:, rows].T, bits)
            )

        def zero(rows: slice) -> np.ndarray:
            stored = _unpack_outputs(zeros, rows, bits, is_awq)
            return (stored + np.uint8(layout == "gptq")) & ((1 << bits) - 1)  # v1 stores one less

        # Symmetric files disagree on whether to store one less, whichever version they claim.
        is_symmetric = self._scheme.rule_for(self._name).is_symmetric
        return f"int{bits}", codes, lambda rows: scales[:, rows].T, None if is_symmetric else zero

    def _fp8_or_compressed_rows(self) -> tuple[str, MakeRows, MakeRows, MakeRows | None]:
        """The kind, and readers of rows of codes, scales and zeros. Outputs are the first axis."""
        (width, depth), count = self.shape, self._num_groups
        scale, has_zero = (
            self._by_row(self._scale_part, *_FLOATS),
            "weight_zero_point" in self._parts,
        )
        if "weight_packed" in self._parts:
            bits = self._bits(self._dims("weight_packed")[1], depth)
            words = self._take("weight_packed", (width, -(-depth * bits // 32)), "int32")
            dims = (-(-width * bits // 32), count)
            zeros: Any = self._take("weight_zero_point", dims, "int32") if has_zero else None
            zero = (lambda rows: _unpack_outputs(zeros.T, rows, bits)) if has_zero else None
            return (
                f"int{bits}",
                lambda rows: _unpack_words(words[rows], bits)[:, :depth],
                scale,
                zero,
            )
        weight = self._take("weight", self.shape, "int8", E4M3.name)
        if weight.dtype == E4M3:  # it is symmetric, even where zeros are stored
            return "fp8", lambda rows: weight[rows].view(np.uint8), scale, None
        signed: Any = self._by_row("weight_zero_point", "int8") if has_zero else None
        zero = (lambda rows: signed(rows).view(np.uint8) ^ 128) if has_zero else None
        return "int8", lambda rows: weight[rows].view(np.uint8) ^ 128, scale, zero

    def _by_row(self, part: str, *dtypes: str) -> MakeRows:
        """A reader of rows of a factor, which is stored per tensor, per output or per block."""
        width, dims = self.shape[0], self._factor_dims(part)
        count, block = dims[0] if dims else 1, self._scheme.block
        span = 1 if count == width else width if count == 1 or not block else block[0]
        wanted = (-(-width // span), self._num_groups)
        check_shape(f"{self._name}.{part}", dims, wanted[: len(dims)], "")
        stored = self._stored.shape(f"{self._name}.{part}")
        factor = self._take(part, stored, *dtypes).reshape(wanted)
        return lambda rows: factor[np.arange(rows.start, rows.stop) // span]

    def _factor_dims(self, part: str) -> Shape:
        """A factor's shape, without the 1s of ModelOpt's [outputs, 1, inputs, 1]."""
        dims = self._stored.shape(f"{self._name}.{part}")
        return dims[::2] if len(dims) == 4 and dims[1::2] == (1, 1) else dims

    def _bits(self, num_words: int, num_values: int) -> int:
        for bits in self._scheme.bits:
            if -(-num_values * bits // 32) == num_words:
                return bits
        raise StartError(f"the tensors of {self._name} do not have the bits that config.json says")

    def _dims(self, part: str) -> Shape:
        dims = self._stored.shape(f"{self._name}.{part}")
        if len(dims) != 2 or not all(dims):
            raise StartError(f"tensor {self._name}.{part} has shape {list(dims)}, not a matrix's")
        return dims

    def _take(self, part: str, shape: Shape, *dtypes: str) -> np.ndarray:
        return self._read(self._checked(part, shape, dtypes))

    def _read_values(self, part: str, shape: Shape, *dtypes: str) -> np.ndarray:
        """Read a small tensor whose values are needed even to describe the matrix."""
        return self._stored.read_raw(self._checked(part, shape, dtypes))

    def _checked(self, part: str, shape: Shape, dtypes: tuple[str, ...]) -> str:
        name = f"{self._name}.{part}"
        stored = self._stored.raw_shape(name)
        check_shape(name, stored.shape, shape, "")
        if stored.dtype.name not in dtypes:
            raise StartError(f"tensor {name} is {stored.dtype}, not {' or '.join(dtypes)}")
        return name


def _unpack_words(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpack codes from words, lowest bits first: i32[n, w] -> u8[n, 32 * w / bits]."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1)


def _unpack_outputs(words: np.ndarray, rows: slice, bits: int, is_awq: bool = False) -> np.ndarray:
    """Unpack `rows` from words that pack the outputs: i32[n, words] -> u8[rows, n]."""
    fields = _unpack_words(words[:, rows.start * bits // 32 : -(-rows.stop * bits // 32)], bits)
    if is_awq:
        fields = fields.reshape(len(words), -1, 8)[:, :, _AWQ_NIBBLES].reshape(len(words), -1)
    return np.ascontiguousarray(fields[:, : rows.stop - rows.start].T)
