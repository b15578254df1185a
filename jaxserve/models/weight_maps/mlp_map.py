"""The weights of a layer's MLP and of its experts."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture, Experts, Mlp, Names
from jaxserve.checkpoint.tensors import Shape
from jaxserve.models.weight_maps.weight import Weight, norm, projection, within
from jaxserve.ops.operations import bind


def mlp_weights(arch: Architecture, mlp: Mlp) -> Iterator[Weight]:
    hidden, names = arch.hidden_size, arch.names
    widths = _gate_up_widths(names, mlp.width, names.gate_up)
    yield from projection("gate_up", hidden, widths, 1, mlp.has_bias, _side_by_side)
    yield from projection("down", mlp.width, {names.down: hidden}, -1, mlp.has_bias)


def experts_weights(arch: Architecture, spec: Experts, is_joined: bool) -> Iterator[Weight]:
    """The router and the experts. `is_joined` says that one tensor holds their gates and ups."""
    hidden, names = arch.hidden_size, arch.names
    yield from projection(
        "experts/router", hidden, {names.router: spec.count}, None, spec.mlp.has_bias
    )
    yield from within("experts/", f"{names.experts}.", _expert_matrices(arch, spec, is_joined))
    if spec.gates_dense:
        yield from projection("dense_gate", hidden, {f"{names.shared_expert}_gate": 1}, None)
    if spec.sigmoid and spec.sigmoid.has_bias:
        yield Weight("experts/choice_bias", {names.router_bias: (spec.count,)}, is_exact=True)
    if spec.is_separate_branch:
        yield Weight("experts/scales", {"router.per_expert_scale": (spec.count,)}, is_exact=True)
        yield Weight(
            "router_norm/scale", {"router.scale": (hidden,)}, _divide_by_root_width, is_exact=True
        )
        yield norm("experts_norm", "pre_feedforward_layernorm_2", hidden)
        yield norm("dense_output_norm", "post_feedforward_layernorm_1", hidden)
        yield norm("experts_output_norm", "post_feedforward_layernorm_2", hidden)


def _expert_matrices(arch: Architecture, spec: Experts, is_joined: bool) -> Iterator[Weight]:
    hidden, width, names = arch.hidden_size, spec.mlp.width, arch.names
    ups = _gate_up_widths(names, width, "gate_up_proj" if is_joined else names.gate_up)
    gates_first = bind(_gates_first, is_joined and arch.names.alternates_gates)
    for path, widths, depth, arrange in (
        ("gate_up", ups, hidden, gates_first),
        ("down", {"down_proj" if is_joined else names.down: hidden}, width, jnp.asarray),
    ):
        sources: dict[str, Shape] = {
            f"{k}.weight": (spec.count, n, depth) for k, n in widths.items()
        }
        yield Weight(f"{path}/matrices", sources, arrange, 0)
        if spec.mlp.has_bias:
            sources = {f"{name}.bias": (spec.count, n) for name, n in widths.items()}
            yield Weight(f"{path}/bias", sources, arrange, 0)


def _gate_up_widths(names: Names, width: int, joined: str | None) -> dict[str, int]:
    return {joined: 2 * width} if joined else {names.gate: width, names.up: width}


def _side_by_side(*parts: Array) -> Array:
    """Stack the gate and up projections, which come as one tensor or two -> [2, width, ...]."""
    return jnp.concatenate(parts).reshape(2, -1, *parts[0].shape[1:])


def _gates_first(alternates: bool, *parts: Array) -> Array:
    """Put each expert's gates before its ups, undoing any interleaving -> [N, 2 * width, ...]."""
    return jnp.concatenate([parts[0][:, ::2], parts[0][:, 1::2]] if alternates else parts, axis=1)


def _divide_by_root_width(scale: Array) -> Array:
    return scale.astype(jnp.float32) * len(scale) ** -0.5
