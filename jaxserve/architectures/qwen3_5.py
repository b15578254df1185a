"""Qwen3.5: gated attention layers among Gated DeltaNet layers."""

from dataclasses import replace

from jaxserve.architectures.decoder import ATTENTION, RECURRENT, read_decoder
from jaxserve.architectures.fields import Config, read_count, read_group
from jaxserve.architectures.records import Architecture, DeltaNet
from jaxserve.errors import StartError


def read(config: Config) -> Architecture:
    config = {"partial_rotary_factor": 0.25, **read_group(config, "text_config"), **config}
    arch = read_decoder(config, default_head_dim=256, is_hybrid=True)
    delta = _read_delta_net(config, arch.num_layers)
    return replace(arch, qk_norm=True, gated_attention=True, zero_centred_norms=True, delta=delta)


def _read_delta_net(config: Config, num_layers: int) -> DeltaNet | None:
    """A pruned model keeps an interval that no longer holds, so `layer_types` wins."""
    interval = read_count(config, "full_attention_interval", 4)
    regular = [RECURRENT if (index + 1) % interval else ATTENTION for index in range(num_layers)]
    kinds = config.get("layer_types") or regular
    if len(kinds) != num_layers:
        raise StartError(f"config.json: layer_types has {len(kinds)} of {num_layers} layers")
    num_key_heads = read_count(config, "linear_num_key_heads", 16)
    group, rest = divmod(read_count(config, "linear_num_value_heads", 32), num_key_heads)
    if rest:
        raise StartError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    delta = DeltaNet(
        layers=tuple(index for index, kind in enumerate(kinds) if kind == RECURRENT),
        num_key_heads=num_key_heads,
        group=group,
        key_dim=read_count(config, "linear_key_head_dim", 128),
        value_dim=read_count(config, "linear_value_head_dim", 128),
        conv_tokens=read_count(config, "linear_conv_kernel_dim", 4),
    )
    return delta if delta.layers else None
