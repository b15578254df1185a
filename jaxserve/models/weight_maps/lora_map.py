"""Lay a LoRA adapter's factors out as the model's matrices are, for the engine and for `Model`."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.models.weight_maps.weight import Arrange, Weight
from jaxserve.ops.lora import LowRank

RANK_STEP = 4  # the native kernel takes this many ranks at a time
_NESTING = re.compile(r"^((model|language_model|text_model)\.)+")


def module_name(name: str) -> str:
    """A module's name without the prefixes in which checkpoints and model classes differ."""
    return _NESTING.sub("", name.removesuffix(".weight"))


class LoraTarget(NamedTuple):
    """A matrix of the model that adapters can change. It may join several checkpoint modules."""

    modules: dict[str, tuple[int, ...]]  # the shape of each module that is joined in it
    order: np.ndarray  # for each output, its place among those of the modules, end to end
    runs: tuple[tuple[int, int], ...]  # as in LowRank

    @classmethod
    def of(cls, weight: Weight) -> "LoraTarget":
        modules = {module_name(name): shape for name, shape in weight.sources.items()}
        widths = tuple(width for width, _ in modules.values())
        return cls(modules, *_output_order(weight.arrange, widths))

    def lay_out(self, factors: Mapping[str, Any], max_rank: int, xp: Any = np) -> LowRank:
        """Join its modules' factors, with zeros for those that have none.

        `factors` has for each module `down`, f32[rank, in], and `up`, f32[out, rank]. `xp` is numpy
        or jax.numpy.
        """
        max_rank, downs, ups, ranks = -(-max_rank // RANK_STEP) * RANK_STEP, [], [], []
        for module, (width, depth) in self.modules.items():
            blank = np.zeros((0, depth), np.float32), np.zeros((width, 0), np.float32)
            down, up, *_ = factors.get(module, blank)
            downs.append(xp.pad(down, [(0, max_rank - len(down)), (0, 0)]))
            ups.append(xp.pad(up, [(0, 0), (0, max_rank - len(down))]))
            ranks.append(len(down))
        up = xp.concatenate(ups)[self.order].T
        return LowRank(xp.stack(downs), up, np.array(ranks, np.int32), self.runs)


@functools.lru_cache(64)
def _output_order(
    arrange: Arrange, widths: tuple[int, ...]
) -> tuple[np.ndarray, tuple[tuple[int, int], ...]]:
    """A target's `order` and `runs`, found by passing row numbers through `arrange`."""
    ends = np.cumsum(widths)
    numbers = np.split(np.arange(ends[-1], dtype=np.int32)[:, None], ends[:-1])
    with jax.ensure_compile_time_eval():  # `Model` asks while it is being traced
        order = np.asarray(jax.jit(arrange)(*numbers)).flatten()
    parts = np.searchsorted(ends, order, side="right")
    lasts = np.flatnonzero(np.diff(parts, append=-1))
    return order, tuple(zip((lasts + 1).tolist(), parts[lasts].tolist(), strict=True))
