"""Give Tunix's parameters, and the LoRA factors of Qwix, a checkpoint's names and shapes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.checkpoint.weight_tree import named_arrays
from jaxserve.request import LoRARequest

_LAYER = re.compile(r"(layers\.\d+\.)?(.*)")
_LORA = re.compile(r"(.*)_lora_[ab]")
_TOWERS = "vision_encoder.", "audio_encoder.", "embedder.mm_", "embedder.audio_"


class _Projection(NamedTuple):
    """A matrix of Tunix's. Its other axes are outputs, the first of which may stack modules."""

    modules: list[str]
    input_axes: tuple[int, ...] = (0,)


def _attention(letters: str, *input_axes: int) -> _Projection:
    return _Projection([f"self_attn.{letter}_proj" for letter in letters], input_axes)


# Names are those within a layer, or else within the model.
_PROJECTIONS = {
    **{f"attn.{letter}_proj.w": _attention(letter, 0) for letter in "qkv"},
    **{f"attn.{letters}_einsum.w": _attention(letters, 1) for letters in ("q", "k")},
    **{f"attn.{letters}_einsum.w": _attention(letters, 2) for letters in ("kv", "qkv")},
    **dict.fromkeys(["attn.o_proj.w", "attn.attn_vec_einsum.w"], _attention("o", 0, 1)),
    **{
        f"{module}.kernel": _Projection([module])
        for module in (
            *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "linear_attn.out_proj"),
            *(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")),
        )
    },
    "mlp.router.kernel": _Projection(["mlp.gate"]),
    "moe.router_logits": _Projection(["router.proj"]),
    "per_layer_input_gate.w": _Projection(["per_layer_input_gate"]),
    "per_layer_projection.w": _Projection(["per_layer_projection"]),
    "embedder.per_layer_model_projection.w": _Projection(["per_layer_model_projection"]),
    "lm_head.w": _Projection(["lm_head"]),
}
_RENAMED = {
    "embedder.input_embedding": "embed_tokens.weight",
    "embedder.per_layer_input_embedding": "embed_tokens_per_layer.weight",
    "embedder.per_layer_projection_norm.scale": "per_layer_projection_norm.weight",
    **dict.fromkeys(["final_norm.w", "final_norm.scale"], "norm.weight"),
    **dict.fromkeys(["input_layernorm.w", "pre_attention_norm.scale"], "input_layernorm.weight"),
    "post_attention_layernorm.w": "post_attention_layernorm.weight",
    "post_attention_norm.scale": "post_attention_layernorm.weight",
    "pre_ffw_norm.scale": "pre_feedforward_layernorm.weight",
    "post_ffw_norm.scale": "post_feedforward_layernorm.weight",
    "dense_post_ffw_norm.scale": "post_feedforward_layernorm_1.weight",
    "moe_pre_ffw_norm.scale": "pre_feedforward_layernorm_2.weight",
    "moe_post_ffw_norm.scale": "post_feedforward_layernorm_2.weight",
    "post_per_layer_input_norm.scale": "post_per_layer_input_norm.weight",
    **dict.fromkeys(["attn.q_norm.w", "attn._query_norm.scale"], "self_attn.q_norm.weight"),
    **dict.fromkeys(["attn.k_norm.w", "attn._key_norm.scale"], "self_attn.k_norm.weight"),
    **{f"attn.{letter}_bias": f"self_attn.{letter}_proj.bias" for letter in "qkv"},
    **{name: name for name in ("linear_attn.dt_bias", "linear_attn.A_log")},
    "linear_attn.norm.w": "linear_attn.norm.weight",
    "moe.per_expert_scale": "router.per_expert_scale",
    "moe.router_scale": "router.scale",
    "skip_scale": "layer_scalar",
}
_RESHAPED: dict[str, tuple[str, Callable[[Array], Array]]] = {
    **{
        f"mlp.{part}_proj": (f"mlp.experts.{part}_proj.weight", jnp.matrix_transpose)
        for part in ("gate", "up", "down")
    },
    "moe.linear": ("experts.down_proj", jnp.matrix_transpose),
    "moe.gating_einsum": ("experts.gate_up_proj", lambda x: x.reshape(len(x), -1, x.shape[-1])),
    "linear_attn.conv1d.kernel": ("linear_attn.conv1d.weight", jnp.transpose),
}


def unused_modules(actor: Any) -> tuple[str, ...]:
    """How the names start of any towers, and of the keys in layers that read another's KV."""
    owners = enumerate(getattr(actor, "kv_cache_sharing_patterns", ()))
    borrowers = [f"layers.{index}.attn." for index, owner in owners if owner != index]
    keys = "_key_norm.", "kv_einsum.", "k_einsum."
    return *_TOWERS, *(attention + name for attention in borrowers for name in keys)


def split_factors(state: Any, unused: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
    """A state's parameters that are in use, by name: the model's own, and its LoRA factors."""
    arrays = named_arrays(nnx.filter_state(state, nnx.Param))
    text = {name: array for name, array in arrays.items() if not name.startswith(unused)}
    factors = {name: array for name, array in text.items() if _LORA.fullmatch(name)}
    return {name: text[name] for name in text.keys() - factors.keys()}, factors


@jax.jit
def checkpoint_tensors(arrays: dict[str, Array]) -> dict[str, Array]:
    tensors = {}
    for name, array in arrays.items():
        layer, inner = _split(name)
        if inner in _PROJECTIONS:
            modules, axes = _PROJECTIONS[inner]
            depth = math.prod(array.shape[axis] for axis in axes)
            matrices = jnp.moveaxis(array, axes, range(-len(axes), 0)).reshape(
                len(modules), -1, depth
            )
            for module, matrix in zip(modules, matrices, strict=True):
                tensors[f"{_full_name(layer, module)}.weight"] = matrix
        elif inner in _RESHAPED:
            tensors[_full_name(layer, _RESHAPED[inner][0])] = _RESHAPED[inner][1](array)
        elif inner in _RENAMED:
            tensors[_full_name(layer, _RENAMED[inner])] = array
        else:
            raise ValueError(f"the actor's parameter {name} has no place in jaxserve's model")
    return tensors


def max_rank(factors: Mapping[str, Array]) -> int:
    return max(array.shape[-1] for name, array in factors.items() if name.endswith("_a"))


def lora_alphas(actor: Any, factors: Mapping[str, Array], alpha: float | None) -> dict[str, float]:
    """The alpha of each adapted matrix: `alpha`, or else that of the Qwix rule that adapted it."""
    rules = getattr(getattr(actor, "_qwix_provider", None), "_rules", ())
    alphas = {}
    for name in (name.removesuffix("_lora_a") for name in factors if name.endswith("_a")):
        path = name.rpartition(".")[0].replace(".", "/")
        found = (getattr(r, "alpha", None) for r in rules if re.fullmatch(r.module_path, path))
        if (value := next(found, None) if alpha is None else alpha) is None:
            remedy = "use functools.partial(Rollout, lora_alpha=...)"
            raise ValueError(f"the LoRA alpha of the actor's {name} is not known; {remedy}")
        alphas[name] = float(value)
    return alphas


def lora_request(factors: dict[str, Array], alphas: dict[str, float]) -> LoRARequest:
    """The factors as an adapter. Merged into bfloat16 weights, small ones would be rounded away."""
    rank = max_rank(factors)
    config = {"r": rank, "lora_alpha": rank}
    return LoRARequest("actor", lora_tensors=_peft_tensors(factors, alphas), peft_config=config)


@jax.jit
def _peft_tensors(factors: dict[str, Array], alphas: dict[str, Array]) -> dict[str, Array]:
    """PEFT's tensors, all of one rank, and with their scales multiplied in."""
    most = max_rank(factors)
    return dict(pair for name in alphas for pair in _peft_pairs(name, factors, alphas[name], most))


def _peft_pairs(
    name: str, factors: dict[str, Array], alpha: Array, most: int
) -> Iterator[tuple[str, Array]]:
    """Qwix's A has the input axes and then the rank, and its B the rank and the outputs."""
    layer, inner = _split(name)
    if inner not in _PROJECTIONS:
        raise ValueError(f"the actor has LoRA on {name}, which jaxserve cannot adapt")
    first, second = (factors[f"{name}_lora_{letter}"].astype(jnp.float32) for letter in "ab")
    modules, rank = _PROJECTIONS[inner].modules, first.shape[-1]
    down = jnp.pad(first.reshape(-1, rank).T, [(0, most - rank), (0, 0)])
    ups = second.reshape(rank, len(modules), -1).transpose(1, 2, 0) * (alpha / rank)
    for module, up in zip(modules, ups, strict=True):
        yield f"{_full_name(layer, module)}.lora_A.weight", down
        yield f"{_full_name(layer, module)}.lora_B.weight", jnp.pad(up, [(0, 0), (0, most - rank)])


def _split(name: str) -> tuple[str, str]:
    """A name's layer, as in "layers.3.", or "", and the rest."""
    match = _LAYER.fullmatch(name)
    assert match
    return match[1] or "", match[2]


def _full_name(layer: str, name: str) -> str:
    return name if name == "lm_head" else f"model.{layer}{name}"
