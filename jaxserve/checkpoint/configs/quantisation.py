"""Read a config's `quantization_config`, except for what the tensors' shapes already tell."""

import re
from collections.abc import Callable, Collection
from typing import Any

from jaxserve.checkpoint.configs.fields import Config, read_count, read_group
from jaxserve.checkpoint.configs.records import ModuleRule, Quantisation
from jaxserve.errors import StartError

KEY = "quantization_config"
# The files in which some tools describe their format in place of config.json, with that format.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# AutoRound writes the tensors of other formats.
_AUTO_ROUND_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_MODELOPT_KINDS = {
    **dict.fromkeys(["fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "w8a16_fp8"], "fp8"),
    **dict.fromkeys(["nvfp4", "w4a16_nvfp4"], "nvfp4"),
}
_FP4_FORMATS = {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}


def read_quantisation(config: Config) -> Quantisation | None:
    settings = read_group(config, KEY) or read_group(config, "compression_config")
    if not settings:
        return None
    if settings.get("quant_method") == "gguf":  # only a config that we made from such a file
        return Quantisation("gguf", tuple(settings.get("bits") or ()))
    if not settings.get("quant_method") and settings.keys() & {"quant_algo", "quantization"}:
        return _modelopt(settings)  # its older releases do not name themselves
    return _READERS[_choice(settings, "quant_method", *_READERS, required=True)](settings)


def _choice(settings: Config, key: str, *choices: Any, required: bool = False) -> Any:
    """The value of `key`, lower-cased, which must be one of `choices`. The first is the default."""
    value = settings.get(key)
    if value is None and not required:
        return choices[0]
    if (plain := value.lower() if isinstance(value, str) else value) not in choices:
        hint = f"; use {' or '.join(map(str, choices))}" if choices[0] is not None else ""
        raise StartError(f"{KEY} has {key} = {value!s:.80}, which is not supported{hint}")
    return plain


def _refuse_any(settings: Config, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            _choice(settings, key, None)


def _read_block(settings: Config, key: str) -> tuple[int, int] | None:
    block = settings.get(key)
    if block is None:
        return None
    if not (isinstance(block, list) and [*map(type, block)] == [int, int] and min(block) > 0):
        raise StartError(f"config.json: {KEY} has {key} = {block!s:.80}; it must be two counts")
    return block[0], block[1]


def _read_group_size(settings: Config) -> int | None:
    """The inputs that share a scale, or None for the whole row, which configs write as -1."""
    return None if settings.get("group_size") in (None, -1) else read_count(settings, "group_size")


def _fp8(settings: Config) -> Quantisation:
    _choice(settings, "fmt", "e4m3", "float8_e4m3fn")
    _choice(settings, "scale_fmt", "float", "ue8m0")  # powers of two, which may be in float32
    _choice(settings, "activation_scheme", "dynamic", "static")
    _choice(settings, "expert_dtype", "fp8")
    return Quantisation("fp8", (8,), block=_read_block(settings, "weight_block_size"), kind="fp8")


def _modelopt(settings: Config) -> Quantisation:
    """NVIDIA's ModelOpt. With no `quant_algo`, only the KV cache was calibrated."""
    settings = read_group(settings, "quantization") or settings
    if settings.get("quant_algo") is None and not settings.get("config_groups"):
        return Quantisation("fp8", ())
    algorithms = [
        _choice(settings, "quant_algo", *_MODELOPT_KINDS, "mixed_precision", required=True)
    ]
    if algorithms == ["mixed_precision"]:
        layers = read_group(settings, "quantized_layers")
        algorithms = [
            _choice(read_group(layers, name), "quant_algo", *_MODELOPT_KINDS, required=True)
            for name in layers
        ]
    kinds = {_MODELOPT_KINDS[name] for name in algorithms}
    bits = tuple(sorted({8 if kind == "fp8" else 4 for kind in kinds}))
    block = (128, 128) if "fp8_pb_wo" in algorithms else None
    return Quantisation("fp8", bits, block=block, kind=_only(kinds))


def _compressed(settings: Config) -> Quantisation:
    formats = (
        "pack-quantized",
        "float-quantized",
        "int-quantized",
        "naive-quantized",
        *_FP4_FORMATS,
    )
    _refuse_any(settings, "transform_config")
    if read_group(settings, "sparsity_config").get("format") != "dense":  # which only counts zeros
        _refuse_any(settings, "sparsity_config")
    listed = read_group(settings, "config_groups")
    groups = [group for name in listed if (group := read_group(listed, name)).get("weights")]
    if groups or not settings.get("kv_cache_scheme"):  # else only the KV cache was calibrated
        _choice(settings, "format", *formats, "mixed-precision")
        _choice(settings, "quantization_status", "compressed", "frozen")
    bits, kinds, blocks, sizes = set(), set(), set(), set()
    for group in groups:
        weights = read_group(group, "weights")
        layout = _choice(group, "format", settings.get("format"), *formats)
        if not settings.get("kv_cache_scheme"):  # which older releases also write in this form
            _refuse_any(group, "output_activations")
        if layout in _FP4_FORMATS:
            _choice(weights, "strategy", "tensor_group", "group")
            bits.add(_choice(weights, "num_bits", 4))
            kinds.add(_FP4_FORMATS[layout])
            continue
        _choice(weights, "strategy", "tensor", "channel", "group", "block")
        is_int = _choice(weights, "type", "int", "float") == "int"
        widths = (8, 4) if is_int and layout == "pack-quantized" else (8,)
        bits.add(width := _choice(weights, "num_bits", *widths))
        kinds.add(f"int{width}" if is_int else "fp8")
        blocks.add(_read_block(weights, "block_structure"))
        sizes.add(_read_group_size(weights))
    if len(blocks := blocks - {None}) > 1:
        raise StartError(f"config.json: {KEY} has more than one block_structure")
    size, block = _only(sizes - {None}), _only(blocks)
    return Quantisation("compressed-tensors", tuple(sorted(bits)), size, block, _only(kinds))


def _only(values: Collection[Any]) -> Any:
    """The single value, or None if there are none or several."""
    return next(iter(values)) if len(values) == 1 else None


def _awq(settings: Config) -> Quantisation:
    settings = {
        "bits": settings.get("w_bit"),
        "group_size": settings.get("q_group_size"),
        **settings,
    }
    _choice(settings, "version", "gemm")
    _choice(settings, "format", "gemm")
    _choice(settings, "bits", 4, required=True)
    return Quantisation("awq", (4,), _read_group_size(settings), kind="int4")


def _gptq(settings: Config) -> Quantisation:
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    layout, dynamic = _choice(settings, key, "gptq", "gptq_v2"), read_group(settings, "dynamic")
    _choice(settings, "pack_dtype", "int32")
    _refuse_any(settings, "is_marlin_format", "rotation", "adapter")
    overrides = {
        pattern.removeprefix("+:"): read_group(dynamic, pattern)
        for pattern in dynamic
        if not pattern.startswith("-:")  # those modules have no codes
    }
    return _packed_integers(layout, settings, overrides)


def _auto_round(settings: Config) -> Quantisation:
    """Intel's AutoRound. A key of its `extra_config` is a module's name, or a pattern."""
    is_awq = "awq" in str(settings.get("backend"))  # which is what older releases have
    settings = {"packing_format": "auto_round:awq" if is_awq else None, **settings}
    layout = _AUTO_ROUND_LAYOUTS[_choice(settings, "packing_format", *_AUTO_ROUND_LAYOUTS)]
    _refuse_any(settings, "rotation_config", "hadamard_config", "transform_config")
    extra, overrides = read_group(settings, "extra_config"), {}
    for name in extra:
        if (override := read_group(extra, name)).get("bits") not in (16, 32):
            is_pattern = re.search(r"[*+?^$|()\[\\]", name)
            overrides[f".*(?:{name})" if is_pattern else rf"(.*\.)?{re.escape(name)}$"] = override
    for module_settings in (settings, *overrides.values()):
        _choice(module_settings, "data_type", "int", "int_sym", "int_asym")
    return _packed_integers(layout, settings, overrides)


def _packed_integers(layout: str, settings: Config, overrides: dict[str, Any]) -> Quantisation:
    """The scheme of an AWQ or GPTQ layout, whose codes are packed into 32-bit words.

    `overrides` has settings for the modules whose names match each pattern from their start.
    """
    widths, bits, rules = (4,) if layout == "awq" else (4, 8), set(), []
    listed: list[tuple[str, Any]] = [*overrides.items(), ("", {})]
    for pattern, override in listed:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise StartError(f"{KEY} has the bad pattern {pattern:.80}: {error}") from error
        module_settings = {**settings, **override}
        bits.add(_choice(module_settings, "bits", *widths, required=True))
        is_symmetric = bool(_choice(module_settings, "sym", False, True)) and layout != "awq"
        rules.append(ModuleRule(pattern, is_symmetric, _read_group_size(module_settings)))
    return Quantisation(
        layout,
        tuple(sorted(bits)),
        _read_group_size(settings),
        kind=_only([f"int{width}" for width in bits]),
        rules=tuple(rules),
    )


_READERS: dict[str, Callable[[Config], Quantisation]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "auto_round": _auto_round,
    "intel/auto-round": _auto_round,
    "modelopt": _modelopt,
    "fbgemm_fp8": _fp8,
    "mxfp4": lambda _: Quantisation("mxfp4", (4,)),
}
