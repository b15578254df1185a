"""Four-bit floats. In MXFP4, 32 share a power of two. In NVFP4, 16 share an e4m3 scale."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxserve.checkpoint.quantisation.repacking import (
    MakeRows,
    describe_rows,
    gather_rows,
    in_rows,
    pack,
    zero_arrays,
)
from jaxserve.checkpoint.tensors import Shape, StoredTensors, check_shape
from jaxserve.errors import StartError
from pallas_kernels.matmul.quantised import RUN, Quantised, dequantise


def halved_powers(exponents: np.ndarray) -> np.ndarray:
    """Scales from u8 exponents: 2 ** (exponent - 128), in bfloat16.

    That is half of MXFP4's scale, since our codes stand for twice their value.
    """
    bits = (np.maximum(exponents, 1).astype(np.uint16) - 1) << 7
    return np.where(exponents == 255, np.uint16(0x7FC0), bits).view(jax.numpy.bfloat16)  # NaN


def mxfp4_rows(pairs: np.ndarray, exponents: np.ndarray) -> Quantised:
    """pairs: u8[n, in / 2], with the first of each two low; exponents: u8[n, in / 32]."""
    return pack("fp4", _unpaired(pairs), scale=halved_powers(exponents))


def nvfp4_rows(
    pairs: np.ndarray, steps: np.ndarray, scale: np.ndarray, *, divides: bool
) -> Quantised | np.ndarray:
    """steps: e4m3[n, in / 16]. `scale` is the whole matrix's, and multiplies or `divides` them.

    A matrix that no kernel takes is widened to floats.
    """
    codes, kind = _unpaired(pairs), "nvfp4_divided" if divides else "nvfp4"
    scales = np.full((len(pairs), 1), scale.item() * (2 if divides else 0.5), np.float32)
    if not (depth := codes.shape[1]) % RUN:
        return pack(kind, codes, scale=scales, step=steps.view(np.uint8))
    codes, steps = np.tile(codes, 2), np.tile(steps.view(np.uint8), 2)
    return np.asarray(dequantise(pack(kind, codes, scale=scales, step=steps)))[:, :depth]


def _unpaired(pairs: np.ndarray) -> np.ndarray:
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)


class Mxfp4Tensors:
    """Wraps gpt-oss's tensors, to offer NAME_blocks and NAME_scales as one, NAME.weight."""

    def __init__(self, stored: StoredTensors) -> None:
        self._stored = stored
        stems = [
            name.removesuffix("_blocks") for name in stored.names() if name.endswith("_blocks")
        ]
        self._stems = {f"{stem}.weight": stem for stem in stems}

    def names(self) -> set[str]:
        parts = {f"{stem}_{part}" for stem in self._stems.values() for part in ("blocks", "scales")}
        return self._stored.names() - parts | self._stems.keys()

    def shape(self, name: str) -> Shape:
        if name not in self._stems:
            return self._stored.shape(name)
        *out, num_runs = self._stored.shape(f"{self._stems[name]}_scales")
        return *out, num_runs * RUN

    def describe(self, name: str, shape: Shape) -> Any:
        if name not in self._stems:
            return self._stored.describe(name, shape)
        return describe_rows(
            self._maker(
                name, shape, lambda raw_name: zero_arrays(self._stored.raw_shape(raw_name))
            ),
            shape,
        )

    def read(self, name: str, shape: Shape) -> Any:
        if name not in self._stems:
            return self._stored.read(name, shape)
        return gather_rows(self._maker(name, shape, self._stored.read_raw), shape)

    def _maker(self, name: str, shape: Shape, read: Callable[[str], np.ndarray]) -> MakeRows:
        def take(part: str, *last: int) -> np.ndarray:
            stored = self._stored.raw_shape(raw_name := f"{self._stems[name]}_{part}")
            check_shape(raw_name, stored.shape, (*shape[:-1], shape[-1] // RUN, *last), "")
            if stored.dtype != np.uint8:
                raise StartError(f"tensor {raw_name} is {stored.dtype}, not uint8")
            return in_rows(read(raw_name), shape)

        blocks, scales = take("blocks", RUN // 2), take("scales")
        return lambda rows: mxfp4_rows(blocks[rows], scales[rows])
