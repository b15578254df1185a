"""Read a config's `quantization_config`. What the tensors' own shapes tell is left to them."""

from collections.abc import Callable
from typing import Any

from jaxserve.architectures.fields import Config, read_count, read_group
from jaxserve.architectures.records import Quantisation
from jaxserve.errors import StartError

KEY = "quantization_config"


def read_quantisation(config: Config) -> Quantisation | None:
    settings = read_group(config, KEY) or read_group(config, "compression_config")
    if not settings:
        return None
    if settings.get("quant_method") == "gguf":  # only a config that we made from such a file
        return Quantisation("gguf", tuple(settings.get("bits") or ()))
    return _READERS[_choice(settings, "quant_method", *_READERS, required=True)](settings)


def _choice(settings: Config, key: str, *choices: Any, required: bool = False) -> Any:
    """The first choice is the default."""
    value = settings.get(key)
    if value is None and not required:
        return choices[0]
    if (plain := value.lower() if isinstance(value, str) else value) not in choices:
        known = f"; use {' or '.join(map(str, choices))}" if choices[0] is not None else ""
        raise StartError(
            f"config.json: {KEY} has {key} = {value!s:.80}, which is not supported{known}"
        )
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
    """-1 is the whole row."""
    return None if settings.get("group_size") in (None, -1) else read_count(settings, "group_size")


def _fp8(settings: Config) -> Quantisation:
    _choice(settings, "fmt", "e4m3")
    _choice(settings, "scale_fmt", "float")
    _choice(settings, "activation_scheme", "dynamic", "static")
    _choice(settings, "expert_dtype", "fp8")
    _refuse_any(settings, "kv_cache_scheme")
    return Quantisation("fp8", (8,), block=_read_block(settings, "weight_block_size"))


def _compressed(settings: Config) -> Quantisation:
    formats = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
    _choice(settings, "format", *formats, "mixed-precision")
    _choice(settings, "quantization_status", "compressed", "frozen")
    _refuse_any(settings, "transform_config", "kv_cache_scheme")
    if read_group(settings, "sparsity_config").get("format") != "dense":  # which only counts zeros
        _refuse_any(settings, "sparsity_config")
    groups, bits, blocks, sizes = read_group(settings, "config_groups"), set(), set(), set()
    for name in groups:
        group = read_group(groups, name)
        weights = read_group(group, "weights")
        layout = _choice(group, "format", settings.get("format"), *formats)
        _refuse_any(group, "output_activations")
        _choice(weights, "strategy", "tensor", "channel", "group", "block")
        is_int = _choice(weights, "type", "int", "float") == "int"
        widths = (8, 4) if is_int and layout == "pack-quantized" else (8,)
        bits.add(_choice(weights, "num_bits", *widths))
        blocks.add(_read_block(weights, "block_structure"))
        sizes.add(_read_group_size(weights))
    if len(blocks := blocks - {None}) > 1:
        raise StartError(f"config.json: {KEY} has more than one block_structure")
    size = sizes.pop() if len(sizes := sizes - {None}) == 1 else None
    return Quantisation("compressed-tensors", tuple(sorted(bits)), size, next(iter(blocks), None))


def _awq(settings: Config) -> Quantisation:
    settings = {
        "bits": settings.get("w_bit"),
        "group_size": settings.get("q_group_size"),
        **settings,
    }
    _choice(settings, "version", "gemm")
    _choice(settings, "format", "gemm")
    return Quantisation(
        "awq", (_choice(settings, "bits", 4, required=True),), _read_group_size(settings)
    )


def _gptq(settings: Config) -> Quantisation:
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    layout, dynamic = _choice(settings, key, "gptq", "gptq_v2"), read_group(settings, "dynamic")
    _choice(settings, "pack_dtype", "int32")
    _refuse_any(settings, "is_marlin_format", "rotation", "adapter")
    bits = {_choice(settings, "bits", 4, 8, required=True)}
    for pattern in dynamic:
        if "bits" in (override := read_group(dynamic, pattern)):
            bits.add(_choice(override, "bits", 4, 8))
    return Quantisation(layout, tuple(sorted(bits)), _read_group_size(settings))


_READERS: dict[str, Callable[[Config], Quantisation]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda _: Quantisation("mxfp4", (4,)),
}
