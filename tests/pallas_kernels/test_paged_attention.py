"""The kernel and its reference answer to a dense float64 softmax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.cpu.calls import paged_attention_native
from pallas_kernels import PagedRows, paged_attention, paged_attention_xla
from pallas_kernels.paged.rows import Extras
from pallas_kernels.paged.splits import TileShape, plan_launches
from tests.helpers.kernels import ATTENTION_TOLERANCE, WAYS
from tests.helpers.serving import need_native_kernels

PAGE = 16
DECODE = [(1, 1), (1, 16), (1, 17), (0, 0), (1, 300), (1, 129)]  # (queries, context) of each row
MIXED = [(1, 200), (70, 70), (0, 0), (3, 40), (37, 290), (1, 5)]


@pytest.fixture(
    params=["xla", "native", *WAYS]
    + [pytest.param(f"large-{way.values[0]}", marks=way.marks) for way in WAYS]
)
def attend(request):
    if request.param == "native":
        need_native_kernels()
        return jax.jit(paged_attention_native, static_argnames="value_dim")
    if request.param == "xla":
        return paged_attention_xla
    # The defaults merge in a kernel and have smaller wide tiles, so these are the other two paths.
    options = {"prefill_tile": (128, 32, 4, 3), "fused_merge": False}
    backend, _, card = request.param.removeprefix("large-").partition("-")
    options = options if request.param.startswith("large") else {}
    return functools.partial(paged_attention, backend=backend, interpret=not card, **options)


def make_case(lengths, heads=4, kv_heads=2, head_dim=32, dtype="float32", padding=3):
    """Shuffled pages, NaN wherever a row has no business, and wild unused table entries."""
    rng = np.random.default_rng(0)
    query_len, context_len = np.array(lengths, np.int32).T
    pages_in_row = -(-context_len // PAGE)
    free = list(rng.permutation(pages_in_row.sum() + 2))
    pool = np.full((2, kv_heads, len(free), PAGE, head_dim), np.nan, np.float32)
    table = np.full((len(lengths), pages_in_row.max() + 1), 9999, np.int32)
    for row, length in enumerate(context_len):
        table[row, : pages_in_row[row]] = [free.pop() for _ in range(pages_in_row[row])]
        at = np.arange(length)
        fill = rng.normal(size=(2, kv_heads, length, head_dim))
        pool[:, :, table[row, at // PAGE], at % PAGE] = fill
    queries = 2 * rng.normal(size=(query_len.sum() + padding, heads, head_dim))
    rows = PagedRows(
        np.cumsum(query_len, dtype=np.int32) - query_len, query_len, context_len, table
    )
    return jnp.asarray(queries, dtype), jnp.asarray(pool, dtype), rows


def dense(queries, pool, rows, first_seen=None, sinks=None, num_ahead=None, value_dim=None):
    queries, pool = np.asarray(queries).astype(float), np.asarray(pool).astype(float)
    out = np.zeros_like(queries)
    for start, count, length, pages in zip(*rows[:4], strict=True):
        at = np.arange(length)
        context = pool[:, :, pages[at // PAGE], at % PAGE][[0, -1]]
        keys, values = np.repeat(context, queries.shape[1] // pool.shape[1], axis=1)
        for i in range(count):
            seen = at <= length - count + i + (0 if num_ahead is None else num_ahead[start + i])
            if rows.tail_mask is not None:
                width = min(count, rows.tail_mask.shape[1])
                seen[length - count :][:width] = rows.tail_mask[start + i, :width]
            if first_seen is not None:
                seen &= at >= first_seen[start + i]
            if seen.any():
                scores = np.einsum("hd,hkd->hk", queries[start + i], keys[:, seen])
                weights = np.exp(scores / np.sqrt(queries.shape[2]))
                sunk = 0 if sinks is None else np.exp(sinks)[:, None]
                weights /= weights.sum(axis=1, keepdims=True) + sunk
                out[start + i] = np.einsum("hk,hkd->hd", weights, values[:, seen])
    return out[:, :, :value_dim]


def check(attend, queries, pool, rows, **extras):
    options = getattr(attend, "keywords", {})
    if options.get("backend") == "mosaic" and not options["interpret"] and pool.dtype == "float32":
        queries, pool = queries.astype("bfloat16"), pool.astype("bfloat16")  # or XLA would run
    out = attend(queries, pool, rows, **extras)
    assert out.dtype == queries.dtype
    error = np.abs(np.asarray(out).astype(float) - dense(queries, pool, rows, **extras)).max()
    assert error < ATTENTION_TOLERANCE[queries.dtype.name]


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "head_dim", "dtype"),
    [
        (DECODE, 4, 4, 32, "float32"),
        (DECODE, 8, 2, 128, "bfloat16"),
        # A mixed step has rows of one query too, so it launches both kinds of tile.
        (MIXED, 9, 3, 64, "float32"),
        (MIXED, 7, 1, 80, "float32"),
        (MIXED, 20, 1, 32, "bfloat16"),
        (MIXED, 4, 1, 256, "bfloat16"),
    ],
    ids=lambda value: "decode" if value is DECODE else "mixed" if value is MIXED else None,
)
def test_matches_dense_attention(attend, lengths, heads, kv_heads, head_dim, dtype):
    check(attend, *make_case(lengths, heads, kv_heads, head_dim, dtype))


@pytest.mark.parametrize(
    ("lengths", "window", "head_dim"), [(DECODE, 20, 512), ([*MIXED, (200, 700)], 150, 32)]
)
def test_a_window_reads_no_page_before_it_and_sinks_take_their_share(
    attend, lengths, window, head_dim
):
    queries, pool, rows = make_case(lengths, head_dim=head_dim)
    pool, first_seen = np.array(pool), np.zeros(len(queries), np.int32)
    for start, count, length, pages in zip(*rows[:4], strict=True):
        first_seen[start : start + count] = np.arange(length - count, length) + 1 - window
        pool[:, :, pages[: max(length - count + 1 - window, 0) // PAGE]] = np.nan
    check(attend, queries, pool, rows, first_seen=first_seen, sinks=np.float32([4, -9, 0, 30]))


def test_the_tokens_of_an_image_see_one_another_across_tiles(attend):
    queries, pool, rows = make_case([(1, 40), (150, 190), (5, 5)])
    num_ahead = np.zeros(len(queries), np.int32)
    for start, end in [(4, 140), (142, 151), (152, 155)]:
        num_ahead[start:end] = np.arange(end - start)[::-1]
    first_seen = np.arange(len(queries), dtype=np.int32) * (np.arange(len(queries)) < 151) - 30
    check(attend, queries, pool, rows, num_ahead=num_ahead, first_seen=first_seen)


@pytest.mark.parametrize(
    ("lengths", "heads"), [(DECODE, 20), (MIXED[1:4], 4)], ids=["decode", "mixed"]
)
def test_all_heads_share_a_latent_whose_front_is_the_value(attend, lengths, heads):
    queries, pool, rows = make_case(lengths, heads, kv_heads=1, head_dim=192)
    check(attend, queries, pool[:1], rows, value_dim=128)


def test_one_long_request_is_split_and_merged(attend):
    check(attend, *make_case([(1, 20_000)], heads=2, kv_heads=1, padding=0))


def test_a_small_step_may_hold_rows_of_several_tiles(attend):
    check(attend, *make_case([(21, 150), (1, 3), (9, 9)]))


@pytest.mark.parametrize("lengths", [[(13, 135), (8, 8), (1, 50)], MIXED], ids=["small", "mixed"])
@pytest.mark.parametrize("kind", ["random", "noncausal"])
def test_the_tail_mask_decides_what_the_tail_sees(attend, lengths, kind):
    queries, pool, rows = make_case(lengths)
    mask = np.random.default_rng(1).random((len(queries), 24)) < (0.5 if kind == "random" else 2)
    masked = rows._replace(tail_mask=mask)
    assert np.abs(dense(queries, pool, masked) - dense(queries, pool, rows)).max() > 0.1
    check(attend, queries, pool, masked)


def test_blocks_between_the_tail_mask_and_the_diagonal_are_seen_whole(attend):
    queries, pool, rows = make_case([(200, 250), (130, 130)])
    mask = np.random.default_rng(1).random((len(queries), 40)) < 0.5
    check(attend, queries, pool, rows._replace(tail_mask=mask))


@functools.partial(jax.jit, static_argnums=1)
def plan_splits(rows, num_tokens):
    queries, pool = (
        jax.ShapeDtypeStruct(s, "f2") for s in [(num_tokens, 32, 128), (2, 8, 9, 16, 128)]
    )
    shapes = TileShape(16, 64, 4, 2), TileShape(128, 64, 8, 3)
    return [launch.splits for launch in plan_launches(queries, pool, rows, Extras(), shapes)]


def planned(lengths, num_tokens, num_rows):
    """Qwen3-4B's narrow and wide launch for those rows -> the keys in each of their used splits."""
    query_len, context_len = np.pad(np.int32(lengths).T, [(0, 0), (0, num_rows - len(lengths))])
    table = np.zeros((num_rows, 40_960 // PAGE), np.int32)
    rows = PagedRows(query_len.cumsum() - query_len, query_len, context_len, table)
    return [
        (splits.end_key - splits.first_key)[splits.tile.num_tokens > 0].tolist()
        for splits in jax.device_get(plan_splits(rows, num_tokens))
    ]


def test_a_short_turn_after_a_long_prefix_fills_the_card_and_a_fresh_prompt_is_not_split():
    _, wide = planned([(100, 32_768)], 128, 128)
    assert len(wide) * 8 >= 256
    assert max(wide) <= 32_768 / 7
    assert len(planned([(2048, 2048)], 2048, 256)[1]) == 2048 // 32


def test_a_long_row_gets_the_programs_that_its_short_neighbours_leave():
    (narrow,) = planned([(1, 32_768)] + [(1, 100)] * 15, 16, 16)
    assert max(narrow) <= 32_768 / 32


def test_drafted_rows_keep_narrow_tiles_in_a_large_step():
    narrow, wide = planned([(8, 500)] * 16, 128, 128)
    assert (sum(narrow), wide) == (16 * (496 + 500), [])


def test_any_step_fits_its_lists_of_splits():
    rng = np.random.default_rng(0)
    for _ in range(20):
        query_len = rng.multinomial(256, rng.dirichlet([0.3] * 16))
        context_len = query_len + rng.integers(0, 200, 16) ** 2
        narrow, wide = planned([*zip(query_len, context_len, strict=True)], 256, 16)
        ends = [
            min(first + size, count) + length - count
            for count, length in zip(query_len, context_len, strict=True)
            for size in [4 if count <= 16 else 32]
            for first in range(0, count, size)
        ]
        assert sum(narrow + wide) == sum(ends)


def test_a_prompt_after_a_long_prefix_is_split_and_merged(attend):
    queries, pool, rows = make_case([(66, 1400)], heads=1, kv_heads=1)
    first_seen = np.arange(1400 - 66, 1403, dtype=np.int32) - 1200
    mask = np.random.default_rng(1).random((len(queries), 24)) < 0.5
    extras = {"first_seen": first_seen, "sinks": np.float32([4])}
    check(attend, queries, pool, rows._replace(tail_mask=mask), **extras)


def test_a_query_that_sees_nothing_gives_zeros(attend):
    queries, pool, rows = make_case([(4, 4)])
    assert not attend(queries, pool, rows._replace(tail_mask=np.zeros((7, 4), bool))).any()


def test_mismatched_inputs_are_named(attend, request):
    queries, pool, rows = make_case(DECODE)
    with pytest.raises(ValueError, match="3 heads do not divide among 2"):
        attend(queries[:, :3], pool, rows)
    if "native" not in request.node.name:  # whose queries are float32 beside any pool
        with pytest.raises(ValueError, match="pool is bfloat16"):
            attend(queries, pool.astype("bfloat16"), rows)
