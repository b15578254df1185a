"""MXFP4, in which gpt-oss's experts are published: 32 four-bit floats share a power of two."""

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
from pallas_kernels.matmul.quantised import RUN, Quantised


def halved_powers(exponents: np.ndarray) -> np.ndarray:
    """Scales from u8 exponents: 2 ** (exponent - 128), in bfloat16.

    That is half of MXFP4's scale, since our codes stand for twice their value.
    """
    bits = (np.maximum(exponents, 1).astype(np.uint16) - 1) << 7
    return np.where(exponents == 255, np.uint16(0x7FC0), bits).view(jax.numpy.bfloat16)  # NaN


class Mxfp4Tensors:
    """Wraps stored tensors, to offer NAME_blocks and NAME_scales as one tensor, NAME.weight."""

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

        def make(rows: slice) -> Quantised:
            codes = np.stack([blocks[rows] & 15, blocks[rows] >> 4], axis=-1)
            return pack("fp4", codes.reshape(-1, shape[-1]), scale=halved_powers(scales[rows]))

        return make
