"""The adapters on the device. LoRA slots have a fixed size, so adding one compiles nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.core.runtime.compiling.compiler import Compiler, Program
from jaxserve.core.runtime.model_state import allocator
from jaxserve.ops.lora import LowRank, add_low_rank_native
from jaxserve.ops.operations import Operations
from jaxserve.ops.sharding import shape_on

Arrays = dict[str, LowRank]


def install(_: None, bank: Arrays, lora_slot: Array, adapter: Arrays) -> Arrays:
    return jax.tree.map(
        lambda slots, new: slots.at[lora_slot].set(new.astype(slots.dtype)), bank, adapter
    )


class AdapterBank:
    """The arrays of all LoRA slots, whole on every device. They are shapes until allocated."""

    def __init__(self, compiler: Compiler, ops: Operations, count: int, blank: Arrays) -> None:
        floats = jnp.float32 if ops.add_low_rank is add_low_rank_native else ops.dtype

        def shape(array: np.ndarray) -> Any:
            return shape_on(
                ops.mesh,
                (count, *array.shape),
                floats if array.dtype == np.float32 else array.dtype,
            )

        self.params, self._blank = jax.tree.map(shape, blank), blank
        self._zeros = allocator(compiler.hosts, self.params)
        self._install = Program(compiler, install, donate=(0,), is_graph=False)

    def allocate(self) -> None:
        self.params = self._zeros()

    def prepare(self) -> None:
        self._install.prepare(None, self.params, np.int32(0), self._blank)

    def install(self, lora_slot: int, adapter: Arrays) -> None:
        """Copy an adapter into a LoRA slot. Steps already launched still see the old one."""
        self.params = self._install(None, self.params, np.int32(lora_slot), adapter)
