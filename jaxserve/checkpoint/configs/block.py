"""A DFlash or DSpark drafter's config.json, read into a record and checked against its target."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.checkpoint.configs.decoder import FULL, SLIDING, read_kinds, with_attention
from jaxserve.checkpoint.configs.families import qwen3
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_group,
    read_list,
    read_number,
    refuse_others,
)
from jaxserve.checkpoint.configs.records import Architecture, BlockConvolution
from jaxserve.errors import StartError

MAX_BLOCK_TOKENS = 256
MAX_CANDIDATES = 128  # ranking them takes memory that is quadratic in their number
MASK_FILE, MASK_EMBEDDING = "mask_embedding.pt", "mask_embedding"
_CAP = "final_logit_softcapping"
# Keys of other drafters, with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_swa_attention_sink_bias": (False,),
    "is_neox_style": (True,),
    "logit_scale": (1,),
    "projector_type": ("dflash", "dflash2", "dspark"),
    "speculators_model_type": ("dflash", "dflash2", "dspark"),
    "use_aux_hidden_state": (True,),
}
# What vLLM's speculators takes for keys that are absent.
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {"sample_from_anchor": False},
    "dflash2": {"sample_from_anchor": False, "sliding_window_non_causal": True}
    | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
    "dspark": {"sample_from_anchor": True, "markov_rank": 256}
    | {"enable_confidence_head": True, "confidence_head_with_markov": True},
}


@dataclass(frozen=True)
class Selector:
    """DFlash 2's head, which ranks each draft's best tokens by how they follow the one before."""

    rank: int
    num_candidates: int


@dataclass(frozen=True)
class BlockArchitecture:
    layers: Architecture
    num_tokens: int  # in a block
    # Anchor-first: every token of the block predicts the next. Anchor-drop: each mask predicts
    # itself. Reading one as the other gives no error, only drafts that are never right.
    is_anchor_first: bool
    mask_id: int
    taps: tuple[int, ...]  # target layers whose output is read; -1 is the embedding
    markov_rank: int
    has_confidence_head: bool
    confidence_reads_markov: bool
    head_vocab_size: int  # of its own head, or 0 if it uses the target's
    # It borrows the target's tables, but none of the factors that the target puts on them.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    selector: Selector | None = None

    @property
    def max_drafts(self) -> int:
        return self.num_tokens if self.is_anchor_first else self.num_tokens - 1


def is_block_drafter(config: Mapping[str, Any]) -> bool:
    names = str(config.get("architectures"))
    has_drafter_keys = config.keys() & {"dflash_config", "transformer_layer_config"}
    return "DFlash" in names or "DSpark" in names or bool(has_drafter_keys)


def read_block_architecture(config: Mapping[str, Any], target: Architecture) -> BlockArchitecture:
    """Read any of three schemas: flat, nested in `dflash_config`, or vLLM's speculators'."""
    has_anchors = config.get("num_anchors") is not None  # when nested, it is only for training
    config = _flattened(config)
    refuse_others(config, _NEUTRAL)
    if "Gemma" in (names := str(config.get("architectures"))):
        raise StartError(
            f"architectures = {names:.80} is not supported; its layers are not Qwen3's"
        )
    if not 2 <= read_count(config, "block_size") <= MAX_BLOCK_TOKENS:
        raise StartError(f"block_size must be from 2 to {MAX_BLOCK_TOKENS}")
    layers = _read_layers(config)
    _check_fit(config, layers, target)
    mask_id = config.get("mask_token_id")
    if not isinstance(mask_id, int) or not 0 <= mask_id < target.vocab_size:
        raise StartError(f"mask_token_id {mask_id} is not in the vocabulary of {target.vocab_size}")
    markov_rank = read_count(config, "markov_rank") if config.get("markov_rank") else 0
    if markov_rank and config.get("markov_head_type", "vanilla") != "vanilla":
        raise StartError(f"markov_head_type {config['markov_head_type']} is not supported")
    is_anchor_first = config.get("sample_from_anchor")
    if is_anchor_first is None:
        is_anchor_first = has_anchors or markov_rank or "DSpark" in str(config.get("architectures"))
    refuse_others(config, {"shift_label": (bool(is_anchor_first),)})
    vocab_size = read_count(config, "draft_vocab_size", target.vocab_size)
    has_head = vocab_size != target.vocab_size or config.get("has_own_lm_head")
    selector = _read_selector(config, vocab_size)
    if selector and markov_rank:
        raise StartError("a drafter with both selector_rank and markov_rank is not supported")
    return BlockArchitecture(
        selector=selector,
        head_vocab_size=vocab_size if has_head else 0,
        layers=layers,
        num_tokens=read_count(config, "block_size"),
        is_anchor_first=bool(is_anchor_first),
        mask_id=mask_id,
        taps=_taps(config, layers.num_layers, target.num_layers),
        markov_rank=markov_rank,
        has_confidence_head=bool(config.get("enable_confidence_head")),
        confidence_reads_markov=bool(markov_rank and config.get("confidence_head_with_markov")),
        embedding_scale=read_number(config, "input_embedding_scale", 1),
        logit_scale=read_number(config, "output_multiplier", 1),
        logit_cap=read_number(config, _CAP) if config.get(_CAP) else None,
    )


def read_mask_id(config: Config) -> Any:
    return _flattened(config).get("mask_token_id")


def _flattened(config: Config) -> Config:
    """The config in the flat schema, whichever it came in."""
    if "transformer_layer_config" not in config:
        return {**config, **read_group(config, "dflash_config")}
    inputs = read_list(config, "aux_hidden_state_layer_ids", None, int)  # each a layer's input
    return {
        **_SPECULATORS_DEFAULTS.get(str(config.get("speculators_model_type")), {}),
        **read_group(config, "transformer_layer_config"),
        **config,
        "target_layer_ids": [layer - 1 for layer in inputs],
    }


def _read_layers(config: Config) -> Architecture:
    """The drafter's layers. By default, only those listed as sliding are causal within a block."""
    arch = qwen3.read({**config, "layer_types": None, "use_sliding_window": False})
    kinds = read_kinds(config, SLIDING, lambda _: False)
    if not {*kinds} <= {FULL, SLIDING}:
        refuse_others(config, {"layer_types": ()})
    all_slide = config.get("use_swa") and SLIDING not in kinds
    causal_flags = [config[key] for key in ("is_causal", "causal") if config.get(key) is not None]
    slides_causally = not config.get("sliding_window_non_causal")
    key = "swa_window_size" if "swa_window_size" in config else "sliding_window"
    layers = [
        with_attention(
            layer,
            window=read_count(config, key) if all_slide or kind == SLIDING else None,
            is_causal=bool(causal_flags[0])
            if causal_flags
            else kind == SLIDING and slides_causally,
        )
        for layer, kind in zip(arch.layers, kinds, strict=True)
    ]
    convolution = _read_convolution(config, arch.hidden_size)
    return replace(arch, layers=tuple(replace(each, convolution=convolution) for each in layers))


def _read_convolution(config: Config, hidden_size: int) -> BlockConvolution | None:
    if not config.get("conv_kernel_size"):
        return None
    keys = "conv_kernel_size", "conv_group_size", "block_size"
    convolution = BlockConvolution(*(read_count(config, key) for key in keys))
    if hidden_size % convolution.group_width:
        raise StartError(f"conv_group_size must divide hidden_size, {hidden_size}")
    return convolution


def _read_selector(config: Config, vocab_size: int) -> Selector | None:
    if not config.get("selector_rank"):
        return None
    selector = Selector(read_count(config, "selector_rank"), read_count(config, "selector_top_k"))
    if selector.num_candidates > min(vocab_size, MAX_CANDIDATES):
        raise StartError(f"selector_top_k must be at most {min(vocab_size, MAX_CANDIDATES)}")
    return selector


def _check_fit(config: Config, layers: Architecture, target: Architecture) -> None:
    check_equal("hidden_size", layers.hidden_size, target.hidden_size)
    check_equal("vocab_size", layers.vocab_size, target.vocab_size)
    depth = read_count(config, "num_target_layers", target.num_layers)
    check_equal("num_target_layers", depth, target.num_layers)


def check_equal(key: str, drafter_value: int, target_value: int) -> None:
    if drafter_value != target_value:
        raise StartError(f"{key} is {drafter_value}, but the target's is {target_value}")


def _taps(config: Mapping[str, Any], num_layers: int, target_layers: int) -> tuple[int, ...]:
    taps = config.get("target_layer_ids")
    if taps is None:  # the published default: evenly spaced, clear of both ends
        spacing = (target_layers - 4) / max(num_layers - 1, 1)
        taps = [round(1 + index * spacing) for index in range(num_layers)]
        taps = taps if num_layers > 1 else [target_layers // 2]
    return checked_taps("target_layer_ids", taps, target_layers)


def checked_taps(key: str, taps: Any, target_layers: int) -> tuple[int, ...]:
    in_range = isinstance(taps, list) and all(
        type(tap) is int and -1 <= tap < target_layers for tap in taps
    )
    if not taps or not in_range or taps != sorted(set(taps)):
        raise StartError(f"{key} {taps} must rise, within {target_layers} target layers")
    return tuple(taps)
