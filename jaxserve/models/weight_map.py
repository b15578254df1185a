"""From a checkpoint's tensors to a model's parameter tree."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxserve.architecture import Architecture
from jaxserve.block_architecture import BlockArchitecture
from jaxserve.sharding import place
from jaxserve.weights.tensors import Shape, Tensors

logger = logging.getLogger(__name__)

Params = dict[str, Any]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Weight(NamedTuple):
    """One parameter, and the tensors that it is made from."""

    path: str
    sources: dict[str, Shape]
    arrange: Callable[..., np.ndarray] = np.asarray
    split_axis: int | None = None


def decoder_weights(arch: Architecture) -> Iterator[Weight]:
    table, vector = (arch.vocab_size, arch.hidden_size), (arch.hidden_size,)
    yield Weight("head", {EMBEDDING if arch.tied_head else HEAD: table}, np.transpose)
    if not arch.tied_head:
        yield Weight("embedding", {EMBEDDING: table})
    yield Weight("norm/scale", {"model.norm.weight": vector})
    for index in range(arch.num_layers):
        yield from _within(f"layers_{index}/", f"model.layers.{index}.", _layer_weights(arch))


def block_weights(block: BlockArchitecture) -> Iterator[Weight]:
    arch, rank = block.layers, block.markov_rank
    hidden, kv_width = arch.hidden_size, arch.num_kv_heads * arch.head_dim
    yield Weight("fc/kernel", {"fc.weight": (hidden, len(block.taps) * hidden)}, np.transpose)
    for name in ("hidden_norm", "norm"):
        yield Weight(f"{name}/scale", {f"{name}.weight": (hidden,)})
    fuse = functools.partial(_by_kv_head, arch)
    for index in range(arch.num_layers):
        yield from _within(f"layers_{index}/", f"layers.{index}.", _layer_weights(arch))
        source = f"layers.{index}.self_attn."
        kv = {f"{source}k_proj": kv_width, f"{source}v_proj": kv_width}
        yield from _projection(f"context_{index}", hidden, kv, fuse, 1, arch.qkv_bias)
        yield Weight(f"context_norm_{index}/scale", {f"{source}k_norm.weight": (arch.head_dim,)})
    if rank:
        table = (arch.vocab_size, rank)
        yield Weight("markov_in", {"markov_head.markov_w1.weight": table})
        yield Weight("markov_out/kernel", {"markov_head.markov_w2.weight": table}, np.transpose)
    if block.has_confidence_head:
        row = (1, hidden + rank * block.confidence_reads_markov)
        yield Weight("confidence/kernel", {"confidence_head.proj.weight": row}, np.transpose)
        yield Weight("confidence/bias", {"confidence_head.proj.bias": (1,)})


def _within(path: str, source: str, weights: Iterable[Weight]) -> Iterator[Weight]:
    for weight in weights:
        sources = {source + name: dims for name, dims in weight.sources.items()}
        yield weight._replace(path=path + weight.path, sources=sources)


def _by_kv_head(arch: Architecture, *parts: np.ndarray) -> np.ndarray:
    shape = (*parts[0].shape[:-1], arch.num_kv_heads, -1, arch.head_dim)
    return np.concatenate([part.reshape(shape) for part in parts], axis=-2)


def _layer_weights(arch: Architecture) -> Iterator[Weight]:
    hidden, width, head_dim = arch.hidden_size, arch.intermediate_size, arch.head_dim
    q_width, kv_width = arch.num_heads * head_dim, arch.num_kv_heads * head_dim
    by_kv_head = functools.partial(_by_kv_head, arch)

    def side_by_side(*parts: np.ndarray) -> np.ndarray:
        return np.stack(parts, axis=-2)

    qkv = {"self_attn.q_proj": q_width, "self_attn.k_proj": kv_width, "self_attn.v_proj": kv_width}
    out, down = {"self_attn.o_proj": hidden}, {"mlp.down_proj": hidden}
    gate_up = {"mlp.gate_proj": width, "mlp.up_proj": width}
    yield from _projection("attention/qkv", hidden, qkv, by_kv_head, 1, arch.qkv_bias)
    yield from _projection("attention/out", q_width, out, np.asarray, 0, arch.output_bias)
    yield from _projection("mlp/gate_up", hidden, gate_up, side_by_side, 2, arch.mlp_bias)
    yield from _projection("mlp/down", width, down, np.asarray, 0, arch.mlp_bias)
    yield Weight("attention_norm/scale", {"input_layernorm.weight": (hidden,)})
    yield Weight("mlp_norm/scale", {"post_attention_layernorm.weight": (hidden,)})
    if arch.qk_norm:
        for name in ("q_norm", "k_norm"):
            yield Weight(f"attention/{name}/scale", {f"self_attn.{name}.weight": (head_dim,)})


def _projection(
    path: str,
    in_width: int,
    out_widths: dict[str, int],
    fuse: Callable[..., np.ndarray],
    split_axis: int,
    has_bias: bool,
) -> Iterator[Weight]:
    """Checkpoints store [out, in]. `fuse` joins parts that have `out` as their last axis."""
    kernels: dict[str, Shape] = {f"{name}.weight": (n, in_width) for name, n in out_widths.items()}
    yield Weight(f"{path}/kernel", kernels, lambda *parts: fuse(*(p.T for p in parts)), split_axis)
    if has_bias:
        biases: dict[str, Shape] = {f"{name}.bias": (n,) for name, n in out_widths.items()}
        yield Weight(f"{path}/bias", biases, fuse, split_axis - 1 if split_axis else None)


def settle_tying(arch: Architecture, tensors: Tensors) -> Architecture:
    """Like transformers, use a stored head that differs from the embedding, tied or not."""
    if not arch.tied_head or HEAD not in tensors.names():
        return arch
    table = (arch.vocab_size, arch.hidden_size)
    same = np.array_equal(tensors.read(HEAD, table), tensors.read(EMBEDDING, table))
    return dataclasses.replace(arch, tied_head=same)


def load_params(weights: list[Weight], tensors: Tensors, dtype: DTypeLike, mesh: Mesh) -> Params:
    """Places one parameter at a time, so the host never holds the whole model."""
    copies = [HEAD, "embed_tokens.weight"]  # of a tied table, or in a drafter of its target's
    unused = tensors.names().difference(copies, *(weight.sources for weight in weights))
    if unused := {name for name in unused if not name.endswith("rotary_emb.inv_freq")}:
        logger.warning(
            "config.json has no use for %d tensors, such as %s", len(unused), min(unused)
        )
    params = {}
    for weight in tqdm(weights, desc="Loading weights", leave=False, disable=None):
        array = weight.arrange(*(tensors.read(*source) for source in weight.sources.items()))
        params[weight.path] = place(array.astype(dtype, order="C"), mesh, weight.split_axis)
    return traverse_util.unflatten_dict(params, sep="/")
