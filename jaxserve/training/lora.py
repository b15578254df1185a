"""`Lora`: an adapter's parameters, which train beside a frozen model and save as PEFT's."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from safetensors.numpy import save_file

from jaxserve.checkpoint.folders import new_folder
from jaxserve.checkpoint.peft import CONFIG_FILE, WEIGHTS_FILE
from jaxserve.models.weight_maps.lora_map import LoraTarget, module_name
from jaxserve.models.weight_maps.weight import Weight
from jaxserve.ops.lora import LowRank
from jaxserve.request import LoRARequest
from jaxserve.training.gathering import save_gathered

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
_ROUTERS = "/router/weight", "/dense_gate/weight"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lora:
    """A LoRA adapter as a pytree, whose leaves are its `tensors` under PEFT's names."""

    tensors: dict[str, Any]
    rank: int = field(metadata={"static": True})
    alpha: float = field(metadata={"static": True})
    base_model: str | None = field(default=None, metadata={"static": True})

    @classmethod
    def start(
        cls,
        key: Array,
        weights: Iterable[Weight],
        rank: int,
        alpha: float,
        target_modules: Sequence[str] | None,
    ) -> Self:
        """An adapter that changes nothing yet. As in PEFT, A is uniform and B is zero."""
        shapes = {
            name.removesuffix(".weight"): shape
            for weight in _adaptable(weights)
            if target_modules is not None or not weight.path.endswith(_ROUTERS)
            for name, shape in weight.sources.items()
        }
        if target_modules is not None:
            shapes = {name: shapes[name] for name in _matching(shapes, target_modules)}
        tensors = {}
        for index, (module, (width, depth)) in enumerate(shapes.items()):
            bound = 1 / math.sqrt(depth)
            tensors[_PREFIX + module + _DOWN] = jax.random.uniform(
                jax.random.fold_in(key, index), (rank, depth), jnp.float32, -bound, bound
            )
            tensors[_PREFIX + module + _UP] = jnp.zeros((width, rank), jnp.float32)
        return cls(tensors, rank, alpha)

    @property
    def peft_config(self) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": self._modules,
        }

    def request(self, name: str = "lora") -> LoRARequest:
        """The `lora_request` with which an `LLM` generates from these values."""
        return LoRARequest(name, lora_tensors=self.tensors, peft_config=self.peft_config)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter for jaxserve and PEFT. The folder must be new or empty."""
        files = {CONFIG_FILE: json.dumps(self.peft_config, indent=2).encode()}

        def write(output: Any, arrays: Iterator[tuple[str, np.ndarray]]) -> None:
            with new_folder(output, files) as scratch:
                save_file(dict(arrays), scratch / WEIGHTS_FILE, {"format": "pt"})

        save_gathered(folder, self.tensors, write)

    def check_fits(self, weights: Iterable[Weight]) -> None:
        """Raise a ValueError unless each tensor belongs to one of these weights."""
        wanted: dict[str, tuple[int, int]] = {}
        for weight in _adaptable(weights):
            for name, (width, depth) in weight.sources.items():
                module = _PREFIX + name.removesuffix(".weight")
                wanted |= {module + _DOWN: (self.rank, depth), module + _UP: (width, self.rank)}
        for name, array in self.tensors.items():
            if wanted.get(name) != np.shape(array):
                raise ValueError(f"the adapter's tensor {name} does not fit this model")

    def bank(self, weights: Iterable[Weight]) -> dict[str, LowRank]:
        """The adapter as the engine holds it in a LoRA slot, for the matrices that it changes."""
        scale, factors, bank = np.float32(self.alpha / self.rank), {}, {}
        for module in self._modules:
            down, up = (self.tensors[_PREFIX + module + end] for end in (_DOWN, _UP))
            factors[module_name(module)] = down.astype(jnp.float32), up.astype(jnp.float32) * scale
        for weight in _adaptable(weights):
            if factors.keys() & map(module_name, weight.sources):
                laid_out = LoraTarget.of(weight).lay_out(factors, self.rank, jnp)
                bank[weight.path] = jax.tree.map(lambda array: array[None], laid_out)
        return bank

    @property
    def _modules(self) -> list[str]:
        downs = (name for name in self.tensors if name.endswith(_DOWN))
        return sorted(name.removeprefix(_PREFIX).removesuffix(_DOWN) for name in downs)


def _adaptable(weights: Iterable[Weight]) -> list[Weight]:
    """The layers' matrices, but for those of routed experts."""
    return [w for w in weights if w.path.startswith("layers_") and w.path.endswith("/weight")]


def _matching(modules: Iterable[str], targets: Sequence[str]) -> list[str]:
    """The modules whose names are or end in one of `targets`. Each target must match some."""
    modules, targets = [*modules], [targets] if isinstance(targets, str) else targets
    kinds = ", ".join(sorted({module.rpartition(".")[2] for module in modules}))
    if not targets:
        raise ValueError(f"target_modules is empty; this model can adapt {kinds}")
    for target in targets:
        if not any(f".{module}".endswith(f".{target}") for module in modules):
            raise ValueError(f"target_modules has {target!r}, but this model can adapt {kinds}")
    ends = tuple(f".{target}" for target in targets)
    return [module for module in modules if f".{module}".endswith(ends)]
