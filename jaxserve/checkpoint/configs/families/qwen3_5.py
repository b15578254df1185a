"""Qwen3.5: gated attention layers among Gated DeltaNet layers."""

from dataclasses import replace

from jaxserve.checkpoint.configs.decoder import (
    RECURRENT,
    read_attention,
    read_conv_tokens,
    read_decoder,
    read_head_dim,
    read_kinds,
    read_mlp,
)
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    refuse_others,
    with_defaults,
)
from jaxserve.checkpoint.configs.records import Architecture, DeltaNet, Experts, LayerSpec, Mlp
from jaxserve.checkpoint.configs.rope import read_rope, read_sections
from jaxserve.errors import StartError


def read(config: Config) -> Architecture:
    return read_hybrid(config, read_mlp(with_defaults(config)), None)


def read_hybrid(
    config: Config, mlp: Mlp, experts: Experts | None, *, has_axes: bool = True
) -> Architecture:
    """Read Qwen3.5's layers, with this MLP and these experts in each.

    `layer_types` wins over `full_attention_interval`, which is stale in a pruned model.
    """
    config = with_defaults(config, partial_rotary_factor=0.25, head_dim=256)
    rope = read_rope(config, read_head_dim(config), may_be_partial=True)
    rope = replace(rope, sections=read_sections(config, [11, 11, 10]) if has_axes else ())
    attention = read_attention(config, rope=rope, qk_norm="each head", is_gated=True)
    delta, interval = _read_delta_net(config), read_count(config, "full_attention_interval", 4)
    kinds = read_kinds(config, RECURRENT, lambda index: (index + 1) % interval)
    layers = [LayerSpec(delta if kind == RECURRENT else attention, mlp, experts) for kind in kinds]
    refuse_others(config, {"attn_output_gate": (True,), "hidden_act": ("silu", "swish")})
    return read_decoder({**config, "attn_output_gate": None}, layers, zero_centred_norms=True)


def _read_delta_net(config: Config) -> DeltaNet:
    num_key_heads = read_count(config, "linear_num_key_heads", 16)
    group, rest = divmod(read_count(config, "linear_num_value_heads", 32), num_key_heads)
    if rest:
        raise StartError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    return DeltaNet(
        num_key_heads=num_key_heads,
        group=group,
        key_dim=read_count(config, "linear_key_head_dim", 128),
        value_dim=read_count(config, "linear_value_head_dim", 128),
        conv_tokens=read_conv_tokens(config, "linear_conv_kernel_dim", 4),
    )
