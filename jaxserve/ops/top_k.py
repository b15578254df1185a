"""Find the best tokens of a vocabulary, exactly and with no sort.

A card runs a large sort outside its CUDA graph, and the host then waits for it on every step.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxserve.ops.operations import Operations
from pallas_kernels.cutoff.reference import distance


def find_cutoff(
    ops: Operations, values: Array, target: Array, is_wanted: Array, *, by_mass: bool = False
) -> Array:
    """Run `ops.find_cutoff` on every device of the mesh."""
    find = ops.on_shards(functools.partial(ops.find_cutoff, by_mass=by_mass))
    return find(values, target.astype(jnp.float32), is_wanted)


def candidates(
    ops: Operations, values: Array, count: int, *, are_logprobs: bool = False
) -> tuple[Array, Array]:
    """The values and ids of a subset of each row's tokens that includes its `count` best.

    values: f32[R, V]. The subset is the `count` chunks with the best maxima, in order of id. Ties
    go to the lower id.
    """
    (num_rows, vocab_size), width = values.shape, ops.chunk_tokens
    if vocab_size <= count * width:
        return values, jnp.broadcast_to(jnp.arange(vocab_size), values.shape)
    padded = jnp.pad(values, [(0, 0), (0, -vocab_size % width)], constant_values=-jnp.inf)
    chunks = padded.reshape(num_rows, -1, width)
    maxima = chunks.max(axis=2)
    if not are_logprobs:  # rounding makes ties here, but only those that the sampler sees as well
        maxima -= maxima.max(axis=1, keepdims=True)
    best = _best_places(ops, maxima, count)
    ids = best[:, :, None] * width + jnp.arange(width)
    picked = chunks.at[jnp.arange(num_rows)[:, None], best].get(mode="clip")
    return picked.reshape(num_rows, -1), ids.reshape(num_rows, -1)


def top_logprobs(ops: Operations, logprobs: Array, count: int) -> tuple[Array, Array]:
    """Each row's `count` best logprobs and their ids, as `lax.top_k` gives them.

    In place of a sort, each candidate's rank is the number of those that beat it.
    """
    values, ids = candidates(ops, logprobs, count, are_logprobs=True)
    place, this, other = jnp.arange(values.shape[1]), values[:, :, None], values[:, None]
    rank = ((other > this) | ((other == this) & (place < place[:, None]))).sum(axis=2)
    order = _places_by_rank(rank, count)
    return jnp.take_along_axis(values, order, axis=1), jnp.take_along_axis(ids, order, axis=1)


def _best_places(ops: Operations, values: Array, count: int) -> Array:
    """The indices of each row's `count` best, rising: f32[R, n], at most 0 -> i32[R, count]."""
    everyone = jnp.ones(len(values), bool)
    cutoff = find_cutoff(ops, values, jnp.full(len(values), count), everyone)[:, None]
    kinds = jnp.stack([distance(values) < cutoff, distance(values) == cutoff])
    num_better, num_tied = jnp.cumsum(kinds, axis=2)
    room = count - num_better[:, -1:]
    is_taken = kinds[0] | (kinds[1] & (num_tied <= room))
    rank = num_better + jnp.minimum(num_tied, room) - 1
    return _places_by_rank(jnp.where(is_taken, rank, count), count)


def _places_by_rank(rank: Array, count: int) -> Array:
    """The index at which each rank below `count` is found: i32[R, n] -> i32[R, count]."""
    row, place = jnp.indices(rank.shape, sparse=True)
    return jnp.zeros((len(rank), count), jnp.int32).at[row, rank].set(place, mode="drop")
