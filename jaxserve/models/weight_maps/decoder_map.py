"""The weight maps of decoders and block drafters, and the check for tensors that they miss."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.checkpoint.configs.block import MASK_EMBEDDING, BlockArchitecture
from jaxserve.checkpoint.configs.records import Architecture, Attention, LayerSpec
from jaxserve.checkpoint.quantisation.kv_scales import KV_SCALE
from jaxserve.checkpoint.tensors import TOWERS, Named, Tensors
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.mixer_map import attention_weights, context_weights, delta_weights
from jaxserve.models.weight_maps.mlp_map import experts_weights, mlp_weights
from jaxserve.models.weight_maps.weight import Weight, norm, projection, within

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
_NEVER_USED = re.compile(
    rf"^mtp\.|^(model\.)?({TOWERS})\.|rotary_emb\.\w+$|^t2d$|^verifier_|position_ids$|^pooler\."
    rf"|{KV_SCALE.pattern}"
)
_LAYER = re.compile(r"(.*\.)?layers?\.\d+\.")
_SHARED_KV = re.compile(r"self_attn\.[kv]_(proj|norm)\.weight$")  # Gemma 4 stores unused ones

logger = logging.getLogger(__name__)


def find_prefix(tensors: Named, *choices: str) -> str:
    """The first of `choices` that starts a tensor's name, or else the last of them.

    Exports nest the same tensors under different prefixes.
    """
    names = tensors.names()
    return next(
        (prefix for prefix in choices if any(n.startswith(prefix) for n in names)), choices[-1]
    )


def decoder_weights(arch: Architecture, tensors: Named) -> Iterator[Weight]:
    source = embedding_name(tensors) if arch.tied_head else head_name(tensors)
    yield Weight("head", {source: (arch.vocab_size, arch.hidden_size)}, split_axis=0)
    yield from backbone_weights(arch, tensors, has_embedding=not arch.tied_head)


def backbone_weights(
    arch: Architecture, tensors: Named, *, has_embedding: bool
) -> Iterator[Weight]:
    """A decoder's weights without its output head."""
    hidden, prefix, names = arch.hidden_size, text_prefix(tensors), tensors.names()
    if has_embedding:
        yield Weight("embedding", {prefix + EMBEDDING: (arch.vocab_size, hidden)}, split_axis=0)
    if arch.per_layer_vocab_size:
        yield from within("per_layer", prefix, _per_layer_input_weights(arch))
    yield norm("norm", f"{prefix}norm", hidden, arch.zero_centred_norms)
    for index, spec in enumerate(arch.layers):
        joined = f"{prefix}layers.{index}.{arch.names.experts}.gate_up_proj"
        layer = _layer_weights(arch, spec, bool({f"{joined}.weight", f"{joined}.bias"} & names))
        yield from within(f"layers_{index}/", f"{prefix}layers.{index}.", layer)


def kv_scale_weights(arch: Architecture, tensors: Named) -> Iterator[Weight]:
    """The scales of an fp8 KV cache. A layer that reads another's KV takes that layer's scales."""
    prefix, names = text_prefix(tensors), tensors.names()
    for index, layer in enumerate(arch.layers):
        if not layer.attention:
            continue
        owner = index if layer.attention.kv_layer is None else layer.attention.kv_layer
        for part in ("k_scale", "v_scale"):
            if (name := f"{prefix}layers.{owner}.self_attn.{part}") in names:
                yield Weight(f"layers_{index}/attention/{part}", {name: (1,)}, is_exact=True)


def block_weights(block: BlockArchitecture, tensors: Named) -> Iterator[Weight]:
    arch, rank, hidden = block.layers, block.markov_rank, block.layers.hidden_size
    yield Weight("fc/weight", {"fc.weight": (hidden, len(block.taps) * hidden)})
    yield from (norm(name, name, hidden) for name in ("hidden_norm", "norm"))
    for index, (spec, attention) in enumerate(zip(arch.layers, arch.attentions, strict=True)):
        yield from within(f"layers_{index}/", f"layers.{index}.", _layer_weights(arch, spec))
        context = context_weights(f"context_{index}", hidden, attention)
        yield from within("", f"layers.{index}.self_attn.", context)
    if MASK_EMBEDDING in tensors.names():
        yield Weight(MASK_EMBEDDING, {MASK_EMBEDDING: (hidden,)}, is_exact=True)
    if block.head_vocab_size:
        yield Weight("head", {HEAD: (block.head_vocab_size, hidden)})
    if (num_outputs := block.head_vocab_size or arch.vocab_size) != arch.vocab_size:
        yield Weight("token_ids", {"d2t": (num_outputs,)}, _from_offsets, is_exact=True)
    if rank:
        yield Weight("markov_in", {"markov_head.markov_w1.weight": (arch.vocab_size, rank)})
        yield Weight("markov_out/weight", {"markov_head.markov_w2.weight": (num_outputs, rank)})
    if block.has_confidence_head:
        width = hidden + rank * block.confidence_reads_markov
        yield from projection("confidence", width, {"confidence_head.proj": 1}, None, True)


def settle_tying(arch: Architecture, tensors: Tensors) -> Architecture:
    """Untie the head if the checkpoint stores one unlike the embedding, as transformers does."""
    if not arch.tied_head or head_name(tensors) not in tensors.names():
        return arch
    table = (arch.vocab_size, arch.hidden_size)
    (head, head_tree), (embedding, embedding_tree) = (
        jax.tree.flatten(tensors.read(name, table))
        for name in (head_name(tensors), embedding_name(tensors))
    )
    same = [head_tree] == [embedding_tree] and all(map(np.array_equal, head, embedding))
    return dataclasses.replace(arch, tied_head=same)


def unused_tensors(weights: Iterable[Weight], tensors: Named) -> set[str]:
    copies = [head_name(tensors), EMBEDDING]  # a tied table's copy, or a drafter's of its target's
    unused = tensors.names().difference(copies, *(weight.sources for weight in weights))
    return {name for name in unused if not _NEVER_USED.search(name)}


def check_unused_tensors(weights: Sequence[Weight], tensors: Tensors) -> None:
    """Refuse a tensor that lies in one of the model's layers or modules, and that nothing reads.

    Others belong to something that we do not run, such as a value head or a layer for drafts.
    """
    shapes = {name: shape for weight in weights for name, shape in weight.sources.items()}
    modules = {name.rpartition(".")[0] for name in (*shapes, head_name(tensors))} - {""}
    layers = {match[0] for name in shapes if (match := _LAYER.match(name))}
    inside, others = (*layers, *(f"{module}." for module in modules)), []
    for name in sorted(unused_tensors(weights, tensors)):
        matrix = shapes.get(f"{name.removesuffix('.bias')}.weight")
        if not name.startswith(inside):
            others.append(name)
        elif matrix and not np.any(tensors.read(name, matrix[:-1] or matrix)):
            continue  # GPTQ's first exporter gave every matrix a bias of zeros
        elif not _SHARED_KV.search(name):
            raise StartError(
                f"tensor {name} would change the result, but config.json has no use for it"
            )
    if others:
        logger.info("Leaving out %d tensors beside the model, such as %s", len(others), others[0])


def text_prefix(tensors: Named) -> str:
    nested = "model.language_model.", "language_model.model.", "language_model."
    is_bare = any(
        name.startswith(("embed_tokens.", "layers.", "norm.")) for name in tensors.names()
    )
    return "" if is_bare else find_prefix(tensors, *nested, "model.")


def embedding_name(tensors: Named) -> str:
    return text_prefix(tensors) + EMBEDDING


def head_name(tensors: Named) -> str:
    return find_prefix(tensors, f"language_model.{HEAD}", HEAD)


def _layer_weights(
    arch: Architecture, spec: LayerSpec, has_joined_experts: bool = False
) -> Iterator[Weight]:
    hidden, names = arch.hidden_size, arch.names
    if isinstance(spec.mixer, Attention):
        yield from within("attention/", "self_attn.", attention_weights(arch, spec.mixer))
    else:
        yield from within("delta/", "linear_attn.", delta_weights(spec.mixer, hidden))
    if spec.mlp:
        yield from within("mlp/", f"{names.mlp}.", mlp_weights(arch, spec.mlp))
    if spec.experts:
        yield from experts_weights(arch, spec.experts, has_joined_experts)
    norms = ["attention_norm", "mlp_norm"] * spec.norms_inputs
    for path in norms + ["attention_output_norm", "mlp_output_norm"] * spec.norms_outputs:
        yield norm(path, getattr(names, path), hidden, arch.zero_centred_norms)
    if spec.per_layer_width:
        yield from projection(
            "per_layer_gate", hidden, {"per_layer_input_gate": spec.per_layer_width}, None
        )
        yield from projection(
            "per_layer_out", spec.per_layer_width, {"per_layer_projection": hidden}, None
        )
        yield norm("per_layer_norm", "post_per_layer_input_norm", hidden)
    if spec.scales_stream:
        yield Weight("stream_scale", {"layer_scalar": (1,)}, is_exact=True)


def _per_layer_input_weights(arch: Architecture) -> Iterator[Weight]:
    width = arch.layers[0].per_layer_width
    table = {"embed_tokens_per_layer.weight": (arch.per_layer_vocab_size, arch.num_layers * width)}
    yield Weight("/embedding", {**table}, split_axis=0)
    widths = {"per_layer_model_projection": arch.num_layers * width}
    yield from projection("", arch.hidden_size, widths, None)
    yield norm("/norm", "per_layer_projection_norm", width)


def _from_offsets(offsets: Array) -> Array:
    """Target token ids from `d2t`, which stores each as an offset from the drafter's id."""
    return offsets + jnp.arange(len(offsets))
