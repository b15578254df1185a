"""Every form of the gated delta rule answers to the plain recurrence in float64."""

import functools

import jax
import numpy as np
import pytest

from jaxserve.ops.cpu import delta as native
from pallas_kernels import DeltaTokens, StateRows
from pallas_kernels.delta.reference import Spans
from tests.helpers.kernels import WAYS, kernel
from tests.helpers.serving import need_native_kernels
from tests.helpers.slots import PLAIN

J, G, K, V = 2, 3, 24, 40
close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=0)


def implementation(name, way):
    if way == "native":
        need_native_kernels()
        return jax.jit(getattr(native, f"{name}_native"))
    return jax.jit(getattr(PLAIN, name)) if way == "xla" else kernel(name, way)


def make_case(num_tokens, num_states=1):
    rng = np.random.default_rng(0)
    queries, keys = rng.normal(size=(2, num_tokens, J, K))
    queries, keys = (x / np.linalg.norm(x, axis=2, keepdims=True) for x in (queries, keys))
    gates = rng.random((2, num_tokens, J, G))
    tokens = queries, keys, rng.normal(size=(num_tokens, J, G, V)), -(gates[0] ** 4), gates[1]
    states = rng.normal(size=(num_states, J, G, K, V)).astype(np.float32)
    return DeltaTokens(*(field.astype(np.float32) for field in tokens)), states


def recur(tokens, path, state):
    """-> the last token's output, and the state after it."""
    for query, key, value, log_decay, strength in zip(*(x[path] for x in tokens), strict=True):
        state = state * np.exp(log_decay.astype(float))[..., None, None]
        correction = strength[..., None] * (value - np.einsum("jgkv,jk->jgv", state, key))
        state = state + np.einsum("jk,jgv->jgkv", key, correction)
        out = np.einsum("jgkv,jk->jgv", state, query)
    return out, state


@pytest.mark.parametrize("way", ["xla", "native", *WAYS])
def test_a_step_reads_and_writes_the_states_that_it_names(way):
    step = implementation("delta_step", way)
    tokens, states = make_case(4, num_states=6)
    rows = StateRows(*np.array([[3, 3, 6], [0, 6, 5], [6, 1, 2], [0, 4, 6]], np.int32).T)
    out, new = step(tokens, states, rows)
    wanted = states.copy()
    for row, start in [(0, states[3]), (2, 0 * states[0]), (3, states[0])]:
        wanted_out, wanted[rows.write[row]] = recur(tokens, [row], start)
        close(out[row], wanted_out)
    wanted[2] = wanted[1]
    close(new, wanted)
    assert not out[1].any()


@pytest.mark.parametrize("way", ["xla", "native", *WAYS])
def test_spans_run_in_order_and_one_may_start_from_the_state_of_another(way):
    run = implementation("delta_spans", way)
    count = 70 if way == "xla" else 7  # only the reference has chunks
    tokens, states = make_case(count + 6, num_states=5)
    tokens, states = jax.tree.map(lambda x: x[:, :1], (tokens, states))
    tokens.keys[count + 2] = np.nan  # it is in no span
    # Start, length, read and write: a span, padding, a copy, a sequel, and one from nothing.
    table = [[2, count, 0, 1], [0, 0, 2, 5], [0, 0, 1, 2], [0, 2, 2, 3], [count + 3, 3, 5, 5]]
    out, new = run(tokens, states, Spans(*np.array(table, np.int32).T))
    first, wanted = [*range(2, 2 + count)], states.copy()
    wanted[1] = wanted[2] = recur(tokens, first, states[0])[1]
    wanted[3] = recur(tokens, [*first, 0, 1], states[0])[1]
    close(new, wanted)
    for path, start in [(first[:3], states[0]), ([*first, 0, 1], states[0]), ([-3, -2, -1], 0)]:
        close(out[path[-1]], recur(tokens, path, start + 0 * states[0])[0])
    assert not out[count + 2].any()


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("way", ["xla", "native"])
def test_a_chunk_follows_the_recurrence_even_when_keys_repeat(way, repeats):
    chunk, fold = (implementation(name, way) for name in ("delta_chunk", "delta_fold"))
    tokens, (state,) = make_case(61)
    if repeats:
        tokens.keys[:], tokens.strength[:], tokens.log_decay[:] = tokens.keys[0], 0.99, 0
    out, updates = chunk(tokens, np.tri(61, dtype=bool), state)
    for count in (1, 30, 61):
        wanted_out, wanted_state = recur(tokens, np.arange(count), state)
        close(out[count - 1], wanted_out)
        close(fold(state, updates, count), wanted_state)


@pytest.mark.parametrize("way", ["xla", "native"])
def test_each_branch_of_a_tree_sees_only_its_own_past(way):
    chunk, fold = (implementation(name, way) for name in ("delta_chunk", "delta_fold"))
    tokens, (state,) = make_case(61)
    tokens.keys[3] = np.nan
    paths = [[0]]
    for parent in [0, 1, 2, 3, 1, 5, 0, 7, *range(8, 60)]:
        paths.append([*paths[parent], len(paths)])
    sees = np.array([np.isin(np.arange(61), path) for path in paths])
    out, updates = chunk(tokens, sees, state)
    for path in paths[:10]:
        wanted_out, wanted_state = recur(tokens, path, state)
        along = updates._make(field[np.resize(path, 61)] for field in updates)
        close(out[path[-1]], wanted_out)  # NaN where the recurrence has it, and nowhere else
        close(fold(state, along, len(path)), wanted_state)
