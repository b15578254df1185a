"""The weight maps of drafters."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.block import MASK_EMBEDDING, BlockArchitecture
from jaxserve.checkpoint.configs.chain import Assistant, ChainArchitecture, Eagle, Mtp
from jaxserve.checkpoint.configs.drafters import DrafterArchitecture
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.tensors import Named, Shape
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.decoder_map import (
    EMBEDDING,
    HEAD,
    find_prefix,
    layer_weights,
    text_prefix,
)
from jaxserve.models.weight_maps.mixer_map import context_weights
from jaxserve.models.weight_maps.weight import Weight, norm, projection, reshaped, within

MTP = "mtp."
# The matrix that joins a token to a state, and the norms of the token, the state and the output.
_QWEN_MTP = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
_DEEPSEEK_MTP = "eh_proj", "enorm", "hnorm", "shared_head.norm"
MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"


def drafter_weights(spec: DrafterArchitecture, tensors: Named) -> Iterator[Weight]:
    if isinstance(spec, BlockArchitecture):
        return block_weights(spec, tensors)
    if isinstance(spec.kind, Eagle):
        return _eagle_weights(spec, spec.kind, tensors)
    if isinstance(spec.kind, Assistant):
        return _assistant_weights(spec, spec.kind, tensors)
    return _mtp_weights(spec.layers, spec.kind, tensors)


def block_weights(block: BlockArchitecture, tensors: Named) -> Iterator[Weight]:
    arch, rank, hidden = block.layers, block.markov_rank, block.layers.hidden_size
    yield Weight("fc/weight", {"fc.weight": (hidden, len(block.taps) * hidden)})
    yield from (norm(name, name, hidden) for name in ("hidden_norm", "norm"))
    for index, attention in enumerate(arch.attentions):
        yield from layer_weights(arch, index, f"layers.{index}.", tensors)
        context = context_weights(f"context_{index}", hidden, attention)
        yield from within("", f"layers.{index}.self_attn.", context)
    if MASK_EMBEDDING in tensors.names():
        yield Weight(MASK_EMBEDDING, {MASK_EMBEDDING: (hidden,)}, is_exact=True)
    if block.head_vocab_size:
        yield from _head_weights(arch, block.head_vocab_size)
    if rank:
        num_outputs = block.head_vocab_size or arch.vocab_size
        yield Weight("markov_in", {MARKOV_IN: (arch.vocab_size, rank)})
        yield Weight("markov_out/weight", {MARKOV_OUT: (num_outputs, rank)})
    if block.has_confidence_head:
        width = hidden + rank * block.confidence_reads_markov
        yield from projection("confidence", width, {"confidence_head.proj": 1}, None, True)
    if block.selector:
        widths = {"candidate_selector.hidden_projection": block.selector.rank}
        yield from projection("selector", hidden, widths, None)
        for role in ("predecessor", "successor"):
            name = f"candidate_selector.{role}_codebook"
            name = find_prefix(tensors, f"{name}.weight", name)
            yield Weight(f"{role}s", {name: (arch.vocab_size, block.selector.rank)})


def _mtp_weights(arch: Architecture, mtp: Mtp, tensors: Named) -> Iterator[Weight]:
    hidden, prefix, layer, names = arch.hidden_size, MTP, f"{MTP}layers.0.", _QWEN_MTP
    if mtp.stored_layer is not None:
        prefix = layer = f"{text_prefix(tensors)}layers.{mtp.stored_layer}."
        names = _DEEPSEEK_MTP
    if tensors.names() and not any(name.startswith(prefix) for name in tensors.names()):
        raise StartError("this checkpoint was saved without its MTP head")
    joining, *norms = (prefix + name for name in names)
    yield from projection("fc", 2 * hidden, {joining: hidden}, None)
    for path, name in zip(("embedding_norm", "state_norm", "norm"), norms, strict=True):
        yield norm(path, name, hidden, arch.zero_centred_norms)
    yield from layer_weights(arch, 0, layer, tensors)


def _eagle_weights(spec: ChainArchitecture, eagle: Eagle, tensors: Named) -> Iterator[Weight]:
    arch, hidden = spec.layers, spec.layers.hidden_size
    first, taps_width = (
        find_prefix(tensors, "midlayer.", "layers.0."),
        len(spec.taps) * eagle.target_hidden_size,
    )
    yield from projection("fc", taps_width, {"fc": hidden}, None)
    if eagle.norms_all_taps:
        yield norm("taps_norm", "input_norm", taps_width)
    for index in range(len(spec.taps) * eagle.norms_each_tap):
        yield norm(f"tap_norm_{index}", f"fc_norm.{index}", eagle.target_hidden_size)
    yield norm("state_norm", f"{first}hidden_norm", hidden)
    for weight in layer_weights(arch, 0, first, tensors):
        if weight.path == "layers_0/attention_norm/scale":
            weight = weight._replace(path="embedding_norm/scale")
        elif weight.path == "layers_0/attention/qkv/weight":  # it reads the token and the state
            wide: dict[str, Shape] = {
                k: (rows, 2 * hidden) for k, (rows, _) in weight.sources.items()
            }
            weight = weight._replace(sources=wide)
        yield weight
    for index in range(1, arch.num_layers):
        yield from layer_weights(arch, index, f"layers.{index}.", tensors)
    yield norm("norm", "norm", hidden)
    is_narrower = hidden != eagle.target_hidden_size
    if is_narrower or EMBEDDING in tensors.names():
        yield Weight("embedding", {EMBEDDING: (arch.vocab_size, hidden)}, split_axis=0)
    if is_narrower or HEAD in tensors.names() or eagle.head_vocab_size != arch.vocab_size:
        yield from _head_weights(arch, eagle.head_vocab_size)


def _assistant_weights(
    spec: ChainArchitecture, assistant: Assistant, tensors: Named
) -> Iterator[Weight]:
    arch, hidden = spec.layers, spec.layers.hidden_size
    yield from projection("fc", 2 * spec.state_width, {"pre_projection": hidden}, None)
    yield from projection("state_out", hidden, {"post_projection": spec.state_width}, None)
    for index in range(arch.num_layers):
        yield from layer_weights(arch, index, f"model.layers.{index}.", tensors)
    yield norm("norm", "model.norm", hidden)
    head: dict[str, Shape] = {
        f"model.{EMBEDDING}" if arch.tied_head else HEAD: (arch.vocab_size, hidden)
    }
    yield Weight("output/embedding" if assistant.num_centroids else "head", head, split_axis=0)
    if count := assistant.num_centroids:
        yield from projection("centroids", hidden, {"masked_embedding.centroids": count}, None)
        order: dict[str, Shape] = {"masked_embedding.token_ordering": (arch.vocab_size,)}
        yield Weight("cluster_ids", order, reshaped(count, -1), is_exact=True)


def _head_weights(arch: Architecture, num_outputs: int) -> Iterator[Weight]:
    yield Weight("head", {HEAD: (num_outputs, arch.hidden_size)})
    if num_outputs != arch.vocab_size:
        yield Weight("token_ids", {"d2t": (num_outputs,)}, _from_offsets, is_exact=True)


def _from_offsets(offsets: Array) -> Array:
    """Target token ids from `d2t`, which stores each as an offset from the drafter's id."""
    return offsets + jnp.arange(len(offsets))
