"""Map a GGUF file's tensors to transformers' names, and undo the exporter's rearrangements."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxserve.checkpoint.configs.records import Architecture, DeltaNet, LayerSpec
from jaxserve.errors import StartError

_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_IN_ANY_LAYER = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_MTP = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_WHOLE_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*)", re.DOTALL)


class View(NamedTuple):
    """How to make one of transformers' tensors from one of the file's."""

    rows: np.ndarray | None = None  # the stored row for each of ours
    change: Callable[[np.ndarray], np.ndarray] | None = None
    order: np.ndarray | None = None  # the input that each column stands for, as in `Reordered`
    lost_axis: int | None = None  # of length 1, which the file leaves out


def views_of(
    stored: str, shape: tuple[int, ...], arch: Architecture, has_adjacent_pairs: bool
) -> Iterator[tuple[str, View]]:
    """The name and the View of each tensor that the file's tensor `stored` holds."""
    layer, rest = _NAME.findall(stored)[0]
    module, _, part = rest.partition(".")
    index, is_head = int(layer or 0), int(layer or 0) >= arch.num_layers  # which is for drafts
    is_mtp = index == arch.num_layers and bool(arch.delta and arch.attentions)
    if stored.startswith("rope_f") or (is_head and not is_mtp):
        return
    if is_mtp:
        spec, prefix = next(each for each in arch.layers if each.attention), "mtp."
        names = {stem: f"layers.0.{name}" for stem, name in _layer_names(arch, spec).items()} | _MTP
        module, _, part = rest.rpartition(".")
        if module not in names:  # only --draft mtp would mind
            yield prefix + rest, View()
            return
    else:
        spec = arch.layers[index]
        prefix, names = (
            (f"model.layers.{layer}.", _layer_names(arch, spec)) if layer else ("", _OUTER)
        )
    if layer and rest in _WHOLE_NAMES:
        yield prefix + _WHOLE_NAMES[rest], View()
    elif module in names and part in ("weight", "bias"):
        view = View()
        if has_adjacent_pairs and spec.attention and module in ("attn_q", "attn_k"):
            size = spec.attention.head_dim
            view = View(_swapped(shape[0] // size, size // 2, 2, 1))
        elif arch.zero_centred_norms and module.endswith("norm"):
            view = View(change=lambda scale: scale - 1)
        elif module == "ffn_gate_inp_shexp" and len(shape) == 1:
            view = View(lost_axis=0)
        yield f"{prefix}{names[module]}.{part}", view
    elif arch.delta and layer and (views := _delta_views(arch.delta).get(rest)):
        yield from ((f"{prefix}linear_attn.{name}", view) for name, view in views.items())
    else:
        raise StartError(f"tensor {stored} is not supported")


def _layer_names(arch: Architecture, spec: LayerSpec) -> dict[str, str]:
    hf_names = arch.names
    names = _IN_ANY_LAYER | {"attn_norm": hf_names.attention_norm, "ffn_norm": hf_names.mlp_norm}
    for part in ("gate", "up", "down"):
        names[f"ffn_{part}"] = names[f"ffn_{part}_shexp"] = (
            f"{hf_names.mlp_of(spec)}.{getattr(hf_names, part)}"
        )
    if spec.experts:
        parts = "gate", "up", "gate_up", "down"
        names |= {f"ffn_{part}_exps": f"{hf_names.experts}.{part}_proj" for part in parts}
        names |= {
            "ffn_gate_inp": hf_names.router,
            "ffn_gate_inp_shexp": f"{hf_names.shared_expert}_gate",
        }
    if hf_names.qkv:
        names |= {
            "attn_qkv": f"self_attn.{hf_names.qkv}",
            "ffn_up": f"{hf_names.mlp}.{hf_names.gate_up}",
        }
    return names


def _swapped(*dims: int) -> np.ndarray:
    """The indices of an array of four axes, with the middle two exchanged."""
    return np.arange(np.prod(dims)).reshape(dims).swapaxes(1, 2).ravel()


def _delta_views(delta: DeltaNet) -> dict[str, dict[str, View]]:
    """The views of a Gated DeltaNet layer's tensors, by their names in the file.

    The file takes one value head from each key head in turn, and may fuse two matrices.
    """
    heads, values = (_swapped(1, delta.group, delta.num_key_heads, n) for n in (1, delta.value_dim))
    keys = 2 * delta.num_key_heads * delta.key_dim
    mixed = np.concatenate([np.arange(keys), keys + values])
    qkv, beta = {"in_proj_qkv.weight": View(mixed)}, {"in_proj_b.weight": View(heads)}
    return {
        "attn_qkv.weight": qkv,
        "attn_gate.weight": {"in_proj_z.weight": View(values)},
        "attn_qkv_gate.weight": qkv | {"in_proj_z.weight": View(len(mixed) + values)},
        "ssm_beta.weight": beta,
        "ssm_alpha.weight": {"in_proj_a.weight": View(heads)},
        "ssm_beta_alpha.weight": beta | {"in_proj_a.weight": View(len(heads) + heads)},
        "ssm_out.weight": {"out_proj.weight": View(order=np.argsort(values).astype(np.int32))},
        "ssm_conv1d.weight": {"conv1d.weight": View(mixed, lost_axis=1)},
        "ssm_norm.weight": {"norm.weight": View()},
        "ssm_a": {"A_log": View(heads, lambda rate: np.log(-rate))},
        "ssm_dt.bias": {"dt_bias": View(heads)},
    }
