"""A GGUF file's tensors under the names, and in the order, that transformers has them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import numpy as np

from jaxserve.architectures.families import read_architecture
from jaxserve.architectures.records import Architecture, DeltaNet
from jaxserve.errors import StartError
from jaxserve.weights.gguf.blocks import UNPACKERS
from jaxserve.weights.gguf.header import FLOATS, HEADER_FILE, Entry
from jaxserve.weights.packing import Reordered, describe_rows, gather_rows, stand_in
from jaxserve.weights.source import read_json
from jaxserve.weights.tensors import Shape, check_shape, read_array

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    **dict.fromkeys(["ffn_norm", "post_attention_norm"], "post_attention_layernorm"),
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*)", re.DOTALL)


class _View(NamedTuple):
    """How one of our tensors is had from one of the file's."""

    rows: np.ndarray | None = None  # the stored row for each of ours
    change: Callable[[np.ndarray], np.ndarray] | None = None
    order: np.ndarray | None = None
    is_conv: bool = False  # stored without its middle axis


class GgufTensors:
    def __init__(self, folder: Path) -> None:
        """`folder` is what `settings_folder` made of the file."""
        config = read_json(folder / "config.json")
        arch, is_llama = read_architecture(config), config["model_type"] == "llama"
        self._views: dict[str, tuple[str, Entry, _View]] = {}
        for stored, fields in read_json(folder / HEADER_FILE).items():
            entry = Entry(*fields)
            self._path = entry.path
            for name, view in _views(stored, entry.shape[0], arch, is_llama):
                if view.rows is not None and view.rows.max() >= entry.shape[0]:
                    raise StartError(f"tensor {stored} has fewer rows than the file's keys imply")
                self._views[name] = stored, entry, view

    def names(self) -> set[str]:
        return set(self._views)

    def shape(self, name: str) -> Shape:
        _, entry, view = self._views[name]
        length, *rest = entry.shape
        return (length if view.rows is None else len(view.rows), *[1] * view.is_conv, *rest)

    def describe(self, name: str, shape: Shape) -> Any:
        _, entry, view = self._checked(name, shape)
        if entry.type in FLOATS:
            dtype = np.float32 if view.change else _stored_shape(entry).dtype
            tensor = jax.ShapeDtypeStruct(shape, dtype)
        else:
            raw = stand_in(_stored_shape(entry))
            tensor = describe_rows(lambda rows: UNPACKERS[entry.type](raw[rows]), shape[0])
        return (
            tensor
            if view.order is None
            else Reordered(tensor, jax.ShapeDtypeStruct(shape[1:], np.int32))
        )

    def read(self, name: str, shape: Shape) -> Any:
        stored, entry, view = self._checked(name, shape)
        raw = read_array(stored, Path(entry.path), entry.offset, _stored_shape(entry))
        raw = raw if view.rows is None else raw[view.rows]
        if entry.type in FLOATS:
            tensor = (view.change(raw.astype(np.float32)) if view.change else raw).reshape(shape)
        else:
            tensor = gather_rows(lambda rows: UNPACKERS[entry.type](raw[rows]), *shape)
        return tensor if view.order is None else Reordered(tensor, view.order)

    def _checked(self, name: str, shape: Shape) -> tuple[str, Entry, _View]:
        check_shape(name, self.shape(name) if name in self._views else None, shape, self._path)
        stored, entry, _ = self._views[name]
        if entry.type not in FLOATS and len(shape) != 2:
            raise StartError(f"tensor {stored} is {entry.type}, but only a matrix may be")
        return self._views[name]


def _stored_shape(entry: Entry) -> jax.ShapeDtypeStruct:
    if entry.type in FLOATS:
        return jax.ShapeDtypeStruct(entry.shape, np.dtype(FLOATS[entry.type]))
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.type]]
    return jax.ShapeDtypeStruct((entry.shape[0], entry.shape[1] // num_values, num_bytes), np.uint8)


def _views(
    stored: str, length: int, arch: Architecture, is_llama: bool
) -> Iterator[tuple[str, _View]]:
    layer, rest = _NAME.findall(stored)[0]
    module, _, part = rest.partition(".")
    if stored == "rope_freqs.weight" or int(layer or 0) >= arch.num_layers:  # or a head for drafts
        return
    prefix, names = (f"model.layers.{layer}.", _IN_LAYER) if layer else ("", _OUTER)
    if module in names and part in ("weight", "bias"):
        view = _View()
        if is_llama and module in ("attn_q", "attn_k"):  # a pair that turns together is adjacent
            view = _View(_swapped(length // arch.head_dim, arch.head_dim // 2, 2, 1))
        elif arch.zero_centred_norms and module.endswith("norm"):
            view = _View(change=lambda scale: scale - 1)
        yield f"{prefix}{names[module]}.{part}", view
    elif arch.delta and layer and (views := _delta_views(arch.delta).get(rest)):
        yield from ((f"{prefix}linear_attn.{name}", view) for name, view in views.items())
    else:
        raise StartError(f"tensor {stored} is not supported")


def _swapped(*dims: int) -> np.ndarray:
    """The indices of an array of four axes, with the middle two exchanged."""
    return np.arange(np.prod(dims)).reshape(dims).swapaxes(1, 2).ravel()


def _delta_views(delta: DeltaNet) -> dict[str, dict[str, _View]]:
    """The file takes one value head from each key head in turn, and may join two matrices."""
    heads, values = (_swapped(1, delta.group, delta.num_key_heads, n) for n in (1, delta.value_dim))
    keys = 2 * delta.num_key_heads * delta.key_dim
    mixed = np.concatenate([np.arange(keys), keys + values])
    qkv, beta = {"in_proj_qkv.weight": _View(mixed)}, {"in_proj_b.weight": _View(heads)}
    return {
        "attn_qkv.weight": qkv,
        "attn_gate.weight": {"in_proj_z.weight": _View(values)},
        "attn_qkv_gate.weight": qkv | {"in_proj_z.weight": _View(len(mixed) + values)},
        "ssm_beta.weight": beta,
        "ssm_alpha.weight": {"in_proj_a.weight": _View(heads)},
        "ssm_beta_alpha.weight": beta | {"in_proj_a.weight": _View(len(heads) + heads)},
        "ssm_out.weight": {"out_proj.weight": _View(order=np.argsort(values).astype(np.int32))},
        "ssm_conv1d.weight": {"conv1d.weight": _View(mixed, is_conv=True)},
        "ssm_norm.weight": {"norm.weight": _View()},
        "ssm_a": {"A_log": _View(heads, lambda rate: np.log(-rate))},
        "ssm_dt.bias": {"dt_bias": _View(heads)},
    }
