"""How a parameter is made from a checkpoint's tensors. The weight maps are lists of these."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.tensors import Shape
from jaxserve.ops.operations import bind

Params = dict[str, Any]
Arrange = Callable[..., Array]


class Weight(NamedTuple):
    """One parameter, and the tensors that it is made from."""

    # Its last part says how it is held: "weight" and "head" as a Matrix, "embedding" as a table,
    # "matrices" as ExpertWeights, "head_matrices" as ExpertWeights that are never quantised, and
    # any other as an array.
    path: str
    sources: dict[str, Shape]
    # Makes the parameter from its sources, on the device. Weights that are alike must share one
    # function object, so that they share a compiled program.
    arrange: Arrange = jnp.asarray
    split_axis: int | None = None
    is_exact: bool = False  # kept in float32, whatever the model's dtype


def reshaped(*shape: int) -> Arrange:
    return bind(jnp.reshape, shape=shape)


def within(path: str, source: str, weights: Iterable[Weight]) -> Iterator[Weight]:
    """Prefix the weights' parameter paths with `path`, and their tensors' names with `source`."""
    for weight in weights:
        sources = {source + name: dims for name, dims in weight.sources.items()}
        yield weight._replace(path=path + weight.path, sources=sources)


def projection(
    path: str,
    in_width: int,
    out_widths: dict[str, int],
    split_axis: int | None,
    has_bias: bool = False,
    fuse: Arrange = jnp.asarray,
) -> Iterator[Weight]:
    """The matrix and any bias of a linear layer, from one or more of a checkpoint's projections.

    `fuse` joins their matrices, or their biases, along the first axis. A `split_axis` of -1 is the
    input's axis.
    """
    matrices: dict[str, Shape] = {f"{name}.weight": (n, in_width) for name, n in out_widths.items()}
    yield Weight(f"{path}/weight", matrices, fuse, split_axis)
    if has_bias:
        biases: dict[str, Shape] = {f"{name}.bias": (n,) for name, n in out_widths.items()}
        yield Weight(f"{path}/bias", biases, fuse, None if split_axis == -1 else split_axis)


def norm(path: str, source: str, width: int, is_zero_centred: bool = False) -> Weight:
    sources: dict[str, Shape] = {f"{source}.weight": (width,)}
    if is_zero_centred:
        return Weight(f"{path}/scale", sources, _plus_one, is_exact=True)
    return Weight(f"{path}/scale", sources)


def layer_norm(path: str, source: str, width: int) -> Iterator[Weight]:
    yield norm(path, source, width)
    yield Weight(f"{path}/bias", {f"{source}.bias": (width,)})


def thirds_by_head(num_heads: int, *parts: Array) -> Array:
    """Queries, keys and values, in one array or three -> [heads, 3, head size, ...]."""
    return jnp.concatenate(parts).reshape(3, num_heads, -1, *parts[0].shape[1:]).swapaxes(0, 1)


def _plus_one(scale: Array) -> Array:
    return 1 + scale.astype(jnp.float32)
