"""The Gated DeltaNet layer, and how its convolution and state pass through a batch's rows.

The convolution runs once for all tokens. Prompts then go through their states as spans, and decodes
in one step. Drafts only read the state: what they would do to it is left pending, and `keep_drafts`
folds in those that were accepted.

Axes: J key heads, G value heads for each, K and V their sizes, C channels of a key head, W tokens
of the convolution, N states.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxserve.checkpoint.configs.records import DeltaNet
from jaxserve.config import NO_STATE
from jaxserve.models.layers import RMSNorm
from jaxserve.models.views import POOL_HEAD_AXIS, PackedView, PaddedView
from jaxserve.ops.matrices import Linear, rounded
from jaxserve.ops.operations import Operations
from pallas_kernels import DeltaTokens, PackedRows, StateRows
from pallas_kernels.delta.reference import Spans, Updates


class DeltaInputs(NamedTuple):
    """A layer's projected tokens, from which the delta rule's inputs are made."""

    mixed: Array  # [T, J, C], queries, keys and values before the convolution
    log_decay: Array  # f32[T, J, G]
    strength: Array  # f32[T, J, G]


class DeltaCache(NamedTuple):
    """What a recurrent layer keeps between steps, in place of a KV pool."""

    states: Array  # f32[N, J, G, K, V]
    windows: Array  # [N, J, W-1, C], the last inputs of the convolution
    pending: tuple[Array, Updates] | None  # `mixed` and the update of draft rows, by token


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


class GatedDeltaNet(nn.Module):
    """Linear attention: a short causal convolution, the gated delta rule, and a gated norm."""

    spec: DeltaNet
    eps: float
    ops: Operations

    @nn.compact
    def __call__(
        self, x: Array, cache: DeltaCache | None, view: Any
    ) -> tuple[Array, DeltaCache | None]:
        """x: [T, E] -> [T, E], new cache. The view is packed, padded, or one with a cache."""
        delta, ops, zeros = self.spec, self.ops, nn.initializers.zeros
        heads, group = delta.num_key_heads, delta.group
        # All that belongs to a key head lies together, so one split over J shards the layer.
        num_values = group * delta.value_dim
        projected = Linear(name="in")(x)
        mixed, rest = jnp.split(projected, [delta.conv_width], axis=2)
        gate, strength, step = jnp.split(
            rest.astype(jnp.float32), [num_values, num_values + group], axis=2
        )
        rate = ops.activate(self.param("A_log", zeros, (heads, group)), function="exp")
        step += self.param("dt_bias", zeros, (heads, group))
        log_decay = ops.activate(step, -rate, function="softplus")
        # The convolution's inputs are rounded as those in a stored window are.
        mixed, strength = rounded(mixed, ops.dtype), ops.activate(strength, function="sigmoid")
        inputs = DeltaInputs(mixed, log_decay, strength)
        conv = self.param("conv", zeros, (delta.conv_tokens, heads, delta.conv_width))
        if isinstance(view, PaddedView):
            out = run_padded(delta, ops, inputs, conv, view)
        else:
            rows = view.rows if isinstance(view, PackedView) else view.recurrent
            out, cache = run_rows(delta, ops, inputs, conv, cache, rows)
        normed = RMSNorm(self.eps, ops, name="norm")(out)
        out = ops.activate(gate.reshape(out.shape), normed, function="silu")
        return Linear(name="out")(out.reshape(len(x), -1)), cache


def cache_shapes(
    delta: DeltaNet, num_states: int, num_pending: int, dtype: DTypeLike, heads: int = 0
) -> Any:
    """A DeltaCache of shapes. `heads` overrides the number of key heads, for one shard."""

    def shape(count: int, *dims: int, dtype: DTypeLike = jnp.float32) -> Any:
        return jax.ShapeDtypeStruct((count, heads or delta.num_key_heads, *dims), dtype)

    group, key_dim, value_dim = delta.group, delta.key_dim, delta.value_dim
    updates = [shape(num_pending, *dims) for dims in [(key_dim,), (group, value_dim), (group,)]]
    pending = shape(num_pending, delta.conv_width, dtype=dtype), Updates(*updates)
    return DeltaCache(
        shape(num_states, group, key_dim, value_dim),
        shape(num_states, delta.conv_tokens - 1, delta.conv_width, dtype=dtype),
        pending if num_pending else None,
    )


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that all layers share one trace
def run_rows(
    delta: DeltaNet,
    ops: Operations,
    inputs: DeltaInputs,
    conv: Array,
    cache: DeltaCache | None,
    rows: RecurrentRows | PackedRows,
) -> tuple[Array, DeltaCache | None]:
    """Run the convolution and the delta rule over a batch's rows.

    conv: [W, J, C] -> f32[T, J, G, V], and the new cache. Packed rows start from a zero state.
    """

    def on_shard(inputs: DeltaInputs, conv: Array, cache: Any, rows: Any) -> tuple[Array, Any]:
        run = _LayerPass(delta, ops, inputs, conv)
        if isinstance(rows, PackedRows):
            shapes = cache_shapes(delta, 1, 0, inputs.mixed.dtype, conv.shape[1])
            unused, nowhere = jax.tree.map(jnp.zeros_like, shapes), jnp.full_like(rows[0], NO_STATE)
            tokens = run.convolve(unused.windows, *rows, nowhere)
            return ops.delta_spans(tokens, unused.states, Spans(*rows, nowhere, nowhere))[0], None
        out, cache = run.prompts_and_decodes(cache, rows)
        if rows.sees is not None:
            out, cache = run.drafts(out, cache, rows)
        return out, cache

    heads = POOL_HEAD_AXIS
    return ops.on_shards(on_shard, (heads, heads, heads, None), heads)(inputs, conv, cache, rows)


def run_padded(
    delta: DeltaNet, ops: Operations, inputs: DeltaInputs, conv: Array, view: PaddedView
) -> Array:
    """`run_rows` for padded sequences, in a form that has a gradient."""
    mixed = view.by_sequence(inputs.mixed)
    history = jnp.pad(mixed, [(0, 0), (len(conv) - 1, 0), (0, 0), (0, 0)])
    lags = [history[:, lag : lag + mixed.shape[1]] for lag in range(len(conv))]
    taps = [lagged.reshape(inputs.mixed.shape) for lagged in lags]
    if view.offsets is not None:  # a tap before its document's start reads zeros
        position = view.positions[:, None, None]
        taps = [jnp.where(position >= len(taps) - 1 - at, tap, 0) for at, tap in enumerate(taps)]
    tokens = _LayerPass(delta, ops, inputs, conv).tokens(taps, inputs)
    out = ops.delta_padded(jax.tree.map(view.by_sequence, tokens), view.offsets)
    return out.reshape(tokens.values.shape)


def keep_drafts(ops: Operations, cache: DeltaCache, folds: Array) -> DeltaCache:
    """Fold the pending updates of accepted drafts into the states.

    folds: i32[B, 3 + tokens]. Each entry holds the state to read, the state to write, the number of
    accepted tokens, and their indices in `cache.pending`.
    """

    def fold(entry: Array) -> tuple[Array, Array]:
        (read, _, count), path = entry[:3], entry[3:]
        state, window = _load(cache, read)
        mixed, updates = _take(cache.pending, path)
        window = _slide_window(window, mixed, count).swapaxes(0, 1)
        return ops.delta_fold(state, updates, count), window

    states, windows = _put(cache[:2], folds[:, 1], jax.vmap(fold)(folds))
    return DeltaCache(states, windows, cache.pending)


def _prompt_spans(rows: RecurrentRows) -> Spans:
    """Split each prompt row into a span up to its snapshot, if it has one, and a span after it."""
    is_prompt = (rows.length > 0) & ~rows.is_decode
    is_cut = is_prompt & (rows.snapshot != NO_STATE)
    cut, snapshot = jnp.where(is_cut, rows.snapshot_after, 0), _index_if(is_cut, rows.snapshot)
    before = Spans(rows.start, cut, rows.read, snapshot)
    rest, read = jnp.where(is_prompt, rows.length - cut, 0), jnp.where(is_cut, snapshot, rows.read)
    after = Spans(rows.start + cut, rest, read, _index_if(is_prompt, rows.write))
    return jax.tree.map(lambda *pair: jnp.stack(pair, axis=1).ravel(), before, after)


class _LayerPass(NamedTuple):
    """One layer's inputs, with a method for each kind of row that computes f32[T, J, G, V]."""

    delta: DeltaNet
    ops: Operations
    inputs: DeltaInputs
    conv: Array

    def prompts_and_decodes(
        self, cache: DeltaCache, rows: RecurrentRows
    ) -> tuple[Array, DeltaCache]:
        is_step = (rows.length == 1) & rows.is_decode
        is_used = is_step | ((rows.length > 0) & ~rows.is_decode)
        # Snapshots come first, since a prompt may start from one of this step. That prompt's own
        # snapshot lies a page or more further on, so it holds nothing of the window that was read.
        count = jnp.where(is_step, 1, rows.snapshot_after)
        windows = self._store_windows(cache.windows, rows, count, _index_if(is_used, rows.snapshot))
        tokens = self.convolve(windows, rows.start, rows.length, rows.read)
        windows = self._store_windows(windows, rows, rows.length, _index_if(is_used, rows.write))

        out, states = self.ops.delta_spans(tokens, cache.states, _prompt_spans(rows))
        at = _index_if(is_step, rows.start)
        uses = StateRows(*_index_if(is_step, jnp.stack([rows.read, rows.write, rows.snapshot])))
        new, states = self.ops.delta_step(_take(tokens, at), states, uses)
        return out.at[at].set(new, mode="drop"), DeltaCache(states, windows, cache.pending)

    def convolve(self, windows: Array, start: Array, length: Array, read: Array) -> DeltaTokens:
        """Convolve all tokens, each row continuing from the window in its state `read`.

        start, length, read: i32[R].
        """
        token = jnp.arange(len(self.inputs.mixed))
        row = ((token[:, None] >= start) & (token[:, None] < start + length)).argmax(axis=1)
        offset = token - start[row]
        lags = reversed(range(1, len(self.conv)))
        taps = [self._history(windows, read[row], start[row], offset - lag) for lag in lags]
        return self.tokens([*taps, self.inputs.mixed], self.inputs)

    def _store_windows(self, windows: Array, rows: RecurrentRows, count: Array, at: Array) -> Array:
        """Store each row's window, as it is after `count` of its tokens, in the state `at`."""
        lags = reversed(range(1, len(self.conv)))
        last = [self._history(windows, rows.read, rows.start, count - lag) for lag in lags]
        return _put(windows, at, jnp.stack(last, axis=2))

    def _history(self, windows: Array, read: Array, start: Array, offset: Array) -> Array:
        """The convolution's input at `offset` from each row's start -> [n, J, C].

        A negative offset reads the row's stored window.
        """
        heads, place = jnp.arange(windows.shape[1]), offset + windows.shape[2]
        earlier = _take(windows, (read[:, None], heads, place[:, None]))
        return jnp.where(
            offset[:, None, None] < 0, earlier, _take(self.inputs.mixed, start + offset)
        )

    def drafts(
        self, out: Array, cache: DeltaCache, rows: RecurrentRows
    ) -> tuple[Array, DeltaCache]:
        """Add the draft rows' outputs to `out`, a few rows at a time, and change no state."""
        is_used, num_rows = (rows.length > 1) & rows.is_decode, len(rows.length)
        at_once = min(self.ops.draft_rows_at_once, num_rows)
        (order,) = jnp.nonzero(is_used, size=num_rows + at_once, fill_value=num_rows)

        def run_group(group: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            members = lax.dynamic_slice_in_dim(order, group * at_once, at_once)
            results = jax.vmap(functools.partial(self._run_draft_row, cache, rows))(members)
            return tuple(map(_put, carry, *results))

        num_groups = -(-is_used.sum() // at_once)
        out, pending = lax.fori_loop(0, num_groups, run_group, (out, cache.pending))
        return out, cache._replace(pending=pending)

    def _run_draft_row(self, cache: DeltaCache, rows: RecurrentRows, row: Array) -> tuple[Any, Any]:
        """Run one row of drafts. Return where its output and pending updates go, and those two."""
        assert rows.sees is not None
        offsets = jnp.arange(min(rows.sees.shape))
        is_in_row = offsets < _take(rows.length, row)
        at = jnp.where(is_in_row, rows.start[row] + offsets, NO_STATE)
        inputs, sees = _take(self.inputs, at), _take(rows.sees, at)[:, : len(offsets)]
        state, window = _load(cache, rows.read[row])
        parent = jnp.where(sees & (offsets < offsets[:, None]), offsets, -1).max(axis=1)
        back = len(window) + jnp.concatenate([jnp.arange(-len(window), 0) - 1, parent])
        lags = [len(window) + offsets]
        for _ in range(len(window)):
            lags.insert(0, back[lags[0]])
        history = jnp.concatenate([window, inputs.mixed])
        tokens = self.tokens([history[lag] for lag in lags], inputs)
        new, updates = self.ops.delta_chunk(tokens, sees, state)
        return (at, at), (new, (inputs.mixed, updates))

    def tokens(self, taps: Any, inputs: DeltaInputs) -> DeltaTokens:
        """Apply the convolution, and split its result into unit queries, unit keys and values.

        taps: W arrays [T, J, C], what the convolution reads for each token, oldest first.
        """
        key_dim, ops = self.delta.key_dim, self.ops
        mixed = ops.activate(ops.convolve(taps, self.conv), function="silu")
        queries, keys, values = jnp.split(mixed, [key_dim, 2 * key_dim], axis=2)

        def with_length(x: Array, length: float) -> Array:
            scale = jnp.full(key_dim, length * key_dim**-0.5, jnp.float32)
            return ops.rms_norm(x, scale, eps=1e-6 / key_dim)

        queries, keys = with_length(queries, key_dim**-0.5), with_length(keys, 1)
        return DeltaTokens(queries, keys, values.reshape(*inputs.strength.shape, -1), *inputs[1:])


def _index_if(is_used: Array, index: Array) -> Array:
    return jnp.where(is_used, index, NO_STATE)


def _take(tree: Any, at: Any) -> Any:
    return jax.tree.map(lambda field: field.at[at].get(mode="fill", fill_value=0), tree)


def _put(tree: Any, at: Array, values: Any) -> Any:
    return jax.tree.map(lambda field, value: field.at[at].set(value, mode="drop"), tree, values)


def _load(cache: DeltaCache, index: Array) -> tuple[Array, Array]:
    """The state at `index`, and its convolution window as [W-1, J, C]."""
    state, window = _take(cache[:2], index)
    return state, window.swapaxes(0, 1)


def _slide_window(window: Array, mixed: Array, count: Array) -> Array:
    return lax.dynamic_slice_in_dim(jnp.concatenate([window, mixed]), count, len(window))
