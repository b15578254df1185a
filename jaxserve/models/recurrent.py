"""What recurrent layers share: their cache, and a causal convolution over a batch's rows.

Prompts and decodes advance the cache in their step. Drafts only read it: what they would do to it
is left pending, and `keep_drafts` folds in those that were accepted.

Axes: J groups of channels, which a mesh splits, C channels of a group, W tokens of the
convolution, N states.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxserve.checkpoint.configs.records import DeltaNet, ShortConv
from jaxserve.config import NO_STATE
from jaxserve.models.views import PaddedView
from jaxserve.ops.operations import Operations
from pallas_kernels import PackedRows
from pallas_kernels.delta.reference import Updates


class RecurrentCache(NamedTuple):
    """What a recurrent layer keeps between steps, in place of a KV pool."""

    states: Any  # f32[N, J, G, K, V] under the delta rule, and otherwise None
    windows: Array  # [N, J, W-1, C], the last inputs of the convolution
    pending: Any  # with drafts, by token: the convolution's inputs, and any Updates


class RecurrentRows(NamedTuple):
    """Each row's tokens, and the states that it reads and writes. Fields are i32[R].

    Prompts run in order, so one may read the snapshot of an earlier one.
    """

    start: Array
    length: Array  # 0 for a row that must do nothing
    is_decode: Array  # bool
    read: Array
    write: Array
    snapshot: Array  # gets the state after `snapshot_after` tokens
    snapshot_after: Array
    sees: Array | None  # bool[T, longest draft row]: which tokens of its row each token sees


def cache_shapes(
    mixer: DeltaNet | ShortConv, num_states: int, num_pending: int, dtype: DTypeLike
) -> Any:
    """A RecurrentCache of shapes."""
    num_groups = mixer.num_key_heads if isinstance(mixer, DeltaNet) else mixer.num_parts

    def shape(count: int, *dims: int, dtype: DTypeLike = jnp.float32) -> Any:
        return jax.ShapeDtypeStruct((count, num_groups, *dims), dtype)

    states = updates = None
    if isinstance(mixer, DeltaNet):
        group, key_dim, value_dim = mixer.group, mixer.key_dim, mixer.value_dim
        states, by_token = (
            shape(num_states, group, key_dim, value_dim),
            [(key_dim,), (group, value_dim), (group,)],
        )
        updates = Updates._make(shape(num_pending, *dims) for dims in by_token)
    pending = shape(num_pending, mixer.conv_width, dtype=dtype), updates
    windows = shape(num_states, mixer.conv_tokens - 1, mixer.conv_width, dtype=dtype)
    return RecurrentCache(states, windows, pending if num_pending else None)


def convolve_rows(
    ops: Operations,
    inputs: Array,
    weights: Array,
    cache: RecurrentCache | None,
    rows: RecurrentRows | PackedRows,
) -> tuple[Array, RecurrentCache | None]:
    """inputs: [T, J, C]; weights: [W, J, C] -> f32[T, J, C], and the cache with its new windows.

    Packed rows have no cache, and start from zeros.
    """
    token, num_lags = jnp.arange(len(inputs)), len(weights) - 1
    row = ((token[:, None] >= rows.start) & (token[:, None] < rows.start + rows.length)).argmax(1)
    start, offset = rows.start[row], token - rows.start[row]
    if isinstance(rows, PackedRows):
        lags = range(num_lags, -1, -1)
        taps = [take(inputs, index_if(offset >= lag, token - lag)) for lag in lags]
        return ops.convolve(taps, weights), None
    assert cache

    def history(windows: Array, read: Array, start: Array, offset: Array) -> Array:
        """The inputs at `offset` from rows' starts. A negative offset reads the stored window."""
        at = read[:, None], jnp.arange(windows.shape[1]), (offset + num_lags)[:, None]
        return jnp.where(offset[:, None, None] < 0, take(windows, at), take(inputs, start + offset))

    def stored(windows: Array, count: Array, at: Array) -> Array:
        """Store each row's window, as it is after `count` of its tokens, in the state `at`."""
        lags = range(num_lags, 0, -1)
        last = [history(windows, rows.read, rows.start, count - lag) for lag in lags]
        return put(windows, index_if(is_used, at), jnp.stack(last, axis=2))

    is_step = (rows.length == 1) & rows.is_decode
    is_used = is_step | ((rows.length > 0) & ~rows.is_decode)
    # Snapshots come first, since a prompt may start from one of this step. That prompt's own
    # snapshot lies a page or more further on, so it holds nothing of the window that was read.
    windows = stored(cache.windows, jnp.where(is_step, 1, rows.snapshot_after), rows.snapshot)
    parent, pending, taps = offset - 1, cache.pending, [inputs]
    if rows.sees is not None:  # a hedge's first token follows one further back in its row
        seen = jnp.arange(rows.sees.shape[1])
        in_chain = jnp.where(rows.sees & (seen < offset[:, None]), seen, -1).max(axis=1)
        parent = jnp.where(rows.is_decode[row], in_chain, parent)
        pending = pending[0].at[: len(inputs)].set(inputs[: len(pending[0])]), pending[1]
    for _ in range(num_lags):
        offset = jnp.where(offset < 0, offset - 1, take(parent, start + offset))
        taps.insert(0, history(windows, rows.read[row], start, offset))
    windows = stored(windows, rows.length, rows.write)
    return ops.convolve(taps, weights), RecurrentCache(cache.states, windows, pending)


def convolve_padded(ops: Operations, inputs: Array, weights: Array, view: PaddedView) -> Array:
    """`convolve_rows` for padded sequences, in a form that has a gradient."""
    by_row = view.by_sequence(inputs)
    history = jnp.pad(by_row, [(0, 0), (len(weights) - 1, 0), (0, 0), (0, 0)])
    lags = [history[:, lag : lag + by_row.shape[1]] for lag in range(len(weights))]
    taps = [lagged.reshape(inputs.shape) for lagged in lags]
    if view.offsets is not None:  # a tap before its document's start reads zeros
        position = view.positions[:, None, None]
        taps = [jnp.where(position >= len(taps) - 1 - at, tap, 0) for at, tap in enumerate(taps)]
    return ops.convolve(taps, weights)


def keep_drafts(ops: Operations, cache: RecurrentCache, folds: Array) -> RecurrentCache:
    """Fold the pending updates of accepted drafts into the states.

    folds: i32[B, 3 + tokens]. Each entry holds the state to read, the state to write, the number of
    accepted tokens, and their indices in `cache.pending`.
    """

    def fold(entry: Array) -> tuple[Array | None, Array]:
        (read, _, count), path = entry[:3], entry[3:]
        (state, window), (inputs, updates) = take(cache[:2], read), take(cache.pending, path)
        history = jnp.concatenate([window, inputs.swapaxes(0, 1)], axis=1)
        window = lax.dynamic_slice_in_dim(history, count, window.shape[1], axis=1)
        return updates and ops.delta_fold(state, updates, count), window

    states, windows = put(cache[:2], folds[:, 1], jax.vmap(fold)(folds))
    return RecurrentCache(states, windows, cache.pending)


def index_if(is_used: Array, index: Array) -> Array:
    return jnp.where(is_used, index, NO_STATE)


def take(tree: Any, at: Any) -> Any:
    return jax.tree.map(lambda field: field.at[at].get(mode="fill", fill_value=0), tree)


def put(tree: Any, at: Array, values: Any) -> Any:
    return jax.tree.map(lambda field, value: field.at[at].set(value, mode="drop"), tree, values)
