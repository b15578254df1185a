"""Say whether a model loads and what memory it takes, by laying it out as a start would."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from jaxserve.checkpoint.checkpoint import Checkpoint, read_checkpoint
from jaxserve.checkpoint.configs.families import family_of
from jaxserve.checkpoint.converted import WEIGHTS_FOLDER
from jaxserve.checkpoint.hollow import hollow_copy
from jaxserve.checkpoint.source import INDEX_FILE, Source, files_in, read_config
from jaxserve.config import CHOICES, PAGE_TOKENS, EngineConfig, Limits
from jaxserve.core.loading import capacity
from jaxserve.core.loading.devices import memory_share
from jaxserve.core.loading.loader import build_worker
from jaxserve.core.loading.placement import Placement
from jaxserve.core.runtime.model_state import pool_shapes
from jaxserve.errors import StartError

AMPLE_ROOM = 64 * capacity.GIB
_WEIGHTS = ["*.safetensors", INDEX_FILE, f"{WEIGHTS_FOLDER}/*"]
_PURPOSES = {"generate": "generates", "embed": "embeds", "score": "reranks", "decide": "decides"}


class Report(NamedTuple):
    lines: dict[str, str]  # by their labels
    can_serve: bool


class _Scales(Placement):
    """Weighs a model, and has room for it whatever its size."""

    weight_bytes = 0

    def room_beside(self, weights: Any) -> int:
        self.weight_bytes = capacity.weight_bytes(weights, self.mesh)
        return AMPLE_ROOM


class _Layout:
    """A model in shapes, with its limits on this machine or the reason why it does not fit."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.placement = scales = _Scales(config)
        self.checkpoint, _, worker = build_worker(scales, checkpoint)
        self.free = capacity.free_bytes(scales.mesh.devices.flat[0], memory_share(config))
        self.limits: Limits | None = None
        self.shortage = "the weights alone are too large"
        if (room := self.free - scales.weight_bytes) > 0:
            try:
                self.limits = worker.limits_within(room)
            except StartError as error:
                self.shortage = str(error)


def inspect_model(config: EngineConfig) -> Report:
    """Read the small files and the weights' headers. With no weights, config.json decides."""
    named = Source(config.model, config.revision, tokenizer=config.tokenizer)
    remote = named.remote_weights()
    if not any(file.name.endswith(".gguf") for file in remote) and not named.gguf_file:
        named.original_settings_folder()  # a model that cannot be found is an error, not a report
    shown = named.model
    try:
        with hollow_copy(named) as source:
            shown = source.model
            return _report(config, source)
    except StartError as error:
        return Report({"Loads": f"no: {error}".replace(shown, named.model)}, False)
    except ConnectionError as error:
        raise StartError(str(error)) from error


def _report(config: EngineConfig, source: Source) -> Report:
    checkpoint = read_checkpoint(source, config.task, has_tower=not config.language_model_only)
    verdict, scheme = "yes", checkpoint.arch.quantisation
    kind, note = config.quantization or (scheme and (scheme.kind or scheme.layout)), ""
    if not (source.gguf_file or files_in(checkpoint.folder, _WEIGHTS)):
        verdict = "config.json is supported, but there are no safetensors or GGUF files to check"
        config = replace(config, load_format="dummy")
        if scheme and scheme.bits:
            nearest = scheme.kind if scheme.kind in CHOICES["quantization"] else None
            config = replace(config, quantization=nearest or f"int{max(scheme.bits)}")
            note = "about " if len(set(scheme.bits)) == 1 else "at most about "
    layout = _Layout(config, checkpoint)
    checkpoint, arch, mesh = layout.checkpoint, checkpoint.arch, layout.placement.mesh
    purpose = _PURPOSES[checkpoint.task] + ", and reads images" * bool(checkpoint.vision)
    weights = note + _size(layout.placement.weight_bytes)
    device = mesh.devices.flat[0]
    each = " on each device" * (mesh.size > 1 and device.platform != "cpu")
    lines = {
        "Model": f"{family_of(read_config(checkpoint.folder))}, {arch.num_layers} layers, "
        f"up to {arch.max_positions:,} tokens; it {purpose}",
        "Loads": verdict,
        "Weights": weights + each + (f", in {kind}" if kind else ""),
        "KV cache": "; ".join(_cache_sizes(layout)) or "none",
        "Machine": f"{mesh.size} x {device.device_kind}, with {_size(layout.free)}{each}",
        "Fits": _fit(layout),
    }
    if not (layout.limits or kind):
        lines["Fits"] += "".join(_smaller(config, checkpoint))
    return Report(lines, bool(layout.limits) and verdict == "yes")


def _cache_sizes(layout: _Layout) -> Iterator[str]:
    if layout.checkpoint.is_pooling:
        return
    placement = layout.placement
    arch = placement.replicate_kv_heads(layout.checkpoint.arch)
    one_of_each = Limits(1, 1, 1, num_pages=1, num_states=1)
    pools = pool_shapes(
        arch, one_of_each, placement.dtype, placement.config.kv_cache_dtype == "fp8"
    )
    sizes = Counter[str]()
    for layer, pool in zip(arch.layers, pools, strict=True):
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(pool))
        if not layer.attention:
            sizes["a request, for recurrent states"] += size
        elif window := layer.attention.window:
            sizes[f"a token of the last {window:,}, in sliding layers"] += size // PAGE_TOKENS
        else:
            sizes["a token"] += size // PAGE_TOKENS
    yield from (f"{_size(sizes[unit])} {unit}" for unit in sorted(sizes, key=len) if sizes[unit])


def _fit(layout: _Layout) -> str:
    if not (limits := layout.limits):
        return f"no: {layout.shortage}"
    if layout.checkpoint.is_pooling:
        return f"yes, with texts of up to {limits.max_model_len:,} tokens"
    return (
        f"yes, with a window of {limits.max_model_len:,} tokens, {limits.max_num_seqs} requests at "
        f"once and a KV cache of {limits.kv_cache_tokens:,} tokens"
    )


def _smaller(config: EngineConfig, checkpoint: Checkpoint) -> Iterator[str]:
    """What quantising would bring, as far as the first type that fits."""
    for kind in ("int8", "int4"):
        with contextlib.suppress(StartError):
            layout = _Layout(replace(config, quantization=kind), checkpoint)
            verdict = "fit" if layout.limits else "do not fit"
            size = _size(layout.placement.weight_bytes)
            yield f". With --quantization {kind} the weights take {size}, and {verdict}"
            if layout.limits:
                return


def _size(num_bytes: int) -> str:
    power = min(max((num_bytes.bit_length() - 1) // 10, 1), 3)
    return f"{num_bytes / 1024**power:,.1f} {'KMG'[power - 1]}iB"
