"""The weight map of a decoder, and the check for tensors that a map misses."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxserve.checkpoint.configs.records import Architecture, LayerSpec
from jaxserve.checkpoint.quantisation.kv_scales import KV_SCALE
from jaxserve.checkpoint.tensors import TOWERS, Named, Tensors
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.mixer_map import mixer_weights
from jaxserve.models.weight_maps.mlp_map import experts_weights, mlp_weights
from jaxserve.models.weight_maps.weight import Weight, norm, projection, within

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
_NEVER_USED = re.compile(
    rf"^mtp\.|^(model\.)?({TOWERS})\.|rotary_emb\.\w+$|^t2d$|^verifier_|position_ids$|^pooler\."
    rf"|{KV_SCALE.pattern}|layers\.\d+\.(embed_tokens|shared_head\.head)\."  # an MTP head's copies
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
    hidden, prefix = arch.hidden_size, text_prefix(tensors)
    if has_embedding:
        yield Weight("embedding", {prefix + EMBEDDING: (arch.vocab_size, hidden)}, split_axis=0)
    if arch.per_layer_vocab_size:
        yield from within("per_layer", prefix, _per_layer_input_weights(arch))
    yield norm("norm", prefix + arch.names.final_norm, hidden, arch.zero_centred_norms)
    for index in range(arch.num_layers):
        yield from layer_weights(arch, index, f"{prefix}layers.{index}.", tensors)


def layer_weights(arch: Architecture, index: int, prefix: str, tensors: Named) -> Iterator[Weight]:
    """The weights of one layer, whose tensors' names start with `prefix`."""
    spec, joined = arch.layers[index], f"{prefix}{arch.names.experts}.gate_up_proj"
    is_joined = spec.experts and {f"{joined}.weight", f"{joined}.bias"} & tensors.names()
    return within(f"layers_{index}/", prefix, _layer_weights(arch, spec, bool(is_joined)))


def kv_scale_weights(arch: Architecture, tensors: Named) -> Iterator[Weight]:
    """The scales of an fp8 KV cache. A layer that reads another's KV takes that layer's scales."""
    prefix, names = text_prefix(tensors), tensors.names()
    for index, layer in enumerate(arch.layers):
        if not layer.attention or layer.attention.latent:
            continue
        owner = index if layer.attention.kv_layer is None else layer.attention.kv_layer
        for part in ("k_scale", "v_scale"):
            if (name := f"{prefix}layers.{owner}.self_attn.{part}") in names:
                yield Weight(f"layers_{index}/attention/{part}", {name: (1,)}, is_exact=True)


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
    nested = (
        "model.language_model.",
        "model.text_model.",
        "language_model.model.",
        "language_model.",
    )
    is_bare = any(
        name.startswith(("embed_tokens.", "layers.", "norm.")) for name in tensors.names()
    )
    return "" if is_bare else find_prefix(tensors, *nested, "model.")


def embedding_name(tensors: Named) -> str:
    return text_prefix(tensors) + EMBEDDING


def head_name(tensors: Named) -> str:
    return find_prefix(tensors, f"language_model.{HEAD}", HEAD)


def _layer_weights(
    arch: Architecture, spec: LayerSpec, has_joined_experts: bool
) -> Iterator[Weight]:
    hidden, names = arch.hidden_size, arch.names
    yield from mixer_weights(arch, spec.mixer)
    if spec.mlp:
        yield from within("mlp/", f"{names.mlp_of(spec)}.", mlp_weights(arch, spec.mlp))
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
    if spec.convolution:
        num_taps, num_groups = spec.convolution.num_taps, hidden // spec.convolution.group_width
        for name in ("attention_conv", "mlp_conv"):
            yield Weight(f"{name}/base", {f"{name}.base_kernel": (2, num_taps, hidden)})
            widths = {f"{name}.kernel_projection": 2 * num_taps * num_groups}
            yield from projection(f"{name}/projection", hidden, widths, None)


def _per_layer_input_weights(arch: Architecture) -> Iterator[Weight]:
    width = arch.layers[0].per_layer_width
    table = {"embed_tokens_per_layer.weight": (arch.per_layer_vocab_size, arch.num_layers * width)}
    yield Weight("/embedding", {**table}, split_axis=0)
    widths = {"per_layer_model_projection": arch.num_layers * width}
    yield from projection("", arch.hidden_size, widths, None)
    yield norm("/norm", "per_layer_projection_norm", width)
