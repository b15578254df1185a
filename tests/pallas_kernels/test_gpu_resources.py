"""Every kernel compiles for three generations of cards, within their registers."""

import functools

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import (
    DeltaTokens,
    PackedRows,
    PagedRows,
    StateRows,
    delta_step,
    packed_attention,
    paged_attention,
)
from pallas_kernels.cutoff import find_cutoff
from pallas_kernels.grouped import grouped_matmul
from pallas_kernels.norm import add_norm
from pallas_kernels.prefill_gpu import prefill_tile
from pallas_kernels.quantised_gpu import quantised_matmul
from pallas_kernels.rope_gpu import rope_store
from pallas_kernels.rope_xla import HeadNorms, Rotation
from tests.helpers.absent_cards import (
    CARDS,
    compile_for,
    mesh_of,
    needs_gpu_compiler,
    num_bytes,
    shape_on,
    spilled_bytes,
)
from tests.helpers.quantised import random_matrix

pytestmark = needs_gpu_compiler


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "has_mask"),
    [
        (8, 8, 32, "bfloat16", True),
        (9, 3, 64, "bfloat16", False),
        (32, 32, 128, "bfloat16", False),
        (32, 8, 128, "bfloat16", True),
        (16, 4, 256, "bfloat16", True),
        (32, 8, 128, "float32", True),
    ],
)
@pytest.mark.sweep
def test_the_kernel_fits_the_registers(tmp_path, card, heads, kv_heads, head_dim, dtype, has_mask):
    mesh = mesh_of(CARDS[card])
    per_row = shape_on(mesh, (256,))
    mask = shape_on(mesh, (512, 32), bool) if has_mask else None
    rows = PagedRows(per_row, per_row, per_row, shape_on(mesh, (256, 512)), mask)
    queries = shape_on(mesh, (512, heads, head_dim), dtype)
    pool = shape_on(mesh, (2, kv_heads, 4096, 16, head_dim), dtype)
    tiles = [None, prefill_tile("{0.major}.{0.minor}".format(CARDS[card]), head_dim)]

    @jax.jit
    def attend(*inputs):
        return [paged_attention(*inputs, prefill_tile=t) for t in tiles[: 1 + (dtype != "float32")]]

    compile_for(mesh, attend, queries, pool, rows, dump_to=tmp_path)
    spills = spilled_bytes(tmp_path, "paged_attention|merge_splits|prefill_attention")
    assert spills == [0] * (4 if dtype == "float32" else 5)  # two launches, each with its merge


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "causal"),
    [
        (12, 12, 64, "bfloat16", False),
        (16, 16, 72, "bfloat16", False),
        (16, 4, 256, "bfloat16", False),
        (16, 4, 256, "bfloat16", True),
        (8, 2, 256, "float32", False),
    ],
)
@pytest.mark.sweep
def test_the_packed_kernel_fits_the_registers_and_needs_no_scores_in_memory(
    tmp_path, card, heads, kv_heads, head_dim, dtype, causal
):
    mesh = mesh_of(CARDS[card])
    queries, keys = (shape_on(mesh, (32_768, n, head_dim), dtype) for n in (heads, kv_heads))
    rows = PackedRows(*[shape_on(mesh, (256,))] * 2)
    attend = jax.jit(functools.partial(packed_attention, causal=causal))
    program = compile_for(mesh, attend, queries, keys, keys, rows, dump_to=tmp_path)
    assert spilled_bytes(tmp_path, "packed_attention") == [0]
    assert program.memory_analysis().temp_size_in_bytes < 1.1 * num_bytes(queries)


@pytest.mark.parametrize("card", CARDS)
def test_an_fp8_pool_is_read_and_written_within_the_registers(tmp_path, card):
    shape = functools.partial(shape_on, mesh := mesh_of(CARDS[card]))
    rows = PagedRows(*[shape((256,))] * 3, shape((256, 512)), shape((512, 32), bool))
    rotation = Rotation(*[shape((512, 64), "float32")] * 2)
    tile = prefill_tile("{0.major}.{0.minor}".format(CARDS[card]), 128)

    @jax.jit
    def attend(qkv, rotation, write_at, pool, rows):
        queries, pool = rope_store(qkv, HeadNorms(), rotation, write_at, pool, group=4, eps=1e-6)
        return paged_attention(queries, pool, rows, prefill_tile=tile)

    inputs = shape((512, 8, 6, 128), "bfloat16"), rotation, shape((512,))
    compile_for(
        mesh, attend, *inputs, shape((2, 8, 4096, 16, 128), "uint8"), rows, dump_to=tmp_path
    )
    assert spilled_bytes(tmp_path, "rope_store|paged_attention|prefill_attention") == [0] * 3


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.sweep
def test_the_quantised_matmul_fits_the_registers_and_widens_nothing_in_memory(tmp_path, card):
    shape = functools.partial(shape_on, mesh := mesh_of(CARDS[card]))
    cases = [(form, 8, "bfloat16") for form in ("int4 by 128", "Q8_0", "Q5_K", "Q6_K")]
    cases += [("fp8 by 128", count, "bfloat16") for count in (1, 64, 256)]
    cases += [("Q4_K", 256, "bfloat16"), ("Q6_K", 256, "bfloat16"), ("Q4_0", 8, "float32")]
    inputs = [
        (
            shape((count, 2560), dtype),
            jax.tree.map(
                lambda x: shape((6144, x.shape[1]), x.dtype), random_matrix(form, 1, 2560)
            ),
        )
        for form, count, dtype in cases
    ]
    run_all = jax.jit(lambda inputs: [quantised_matmul(*each) for each in inputs])
    program = compile_for(mesh, run_all, inputs, dump_to=tmp_path)
    *others, most = sorted(spilled_bytes(tmp_path, "quantised_matmul"))
    assert others == [0] * (len(cases) - 1)
    assert most <= {"A100": 168, "L4": 180, "H100": 0}[card]
    assert program.memory_analysis().temp_size_in_bytes < 6144 * 2560


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.sweep
def test_windows_sinks_wide_heads_and_groups_fit_the_registers(tmp_path, card):
    shape = functools.partial(shape_on, mesh := mesh_of(CARDS[card]))
    rows = PagedRows(*[shape((256,))] * 3, shape((256, 512)))
    capability = "{0.major}.{0.minor}".format(CARDS[card])
    heads = [
        (
            shape((512, count, size), "bfloat16"),
            shape((2, kv, 4096, 16, size), "bfloat16"),
            shape((count,), "float32"),
        )
        for count, kv, size in [(64, 8, 64), (16, 2, 512)]
    ]
    packed = jax.tree.map(
        lambda x: shape((32, 5760, x.shape[1]), x.dtype), random_matrix("MXFP4", 1, 2880)
    )
    stacks = [
        (shape((n, 2880), "bfloat16"), own)
        for n in (4, 8192)
        for own in (packed, shape((32, 5760, 2880), "bfloat16"))
    ]

    @jax.jit
    def run_all(heads, rows, first_seen, stacks, sizes):
        tiles = [prefill_tile(capability, queries.shape[2]) for queries, _, _ in heads]
        return [grouped_matmul(*each, sizes) for each in stacks], [
            paged_attention(
                queries, pool, rows, prefill_tile=tile, first_seen=first_seen, sinks=sinks
            )
            for (queries, pool, sinks), tile in zip(heads, tiles, strict=True)
        ]

    compile_for(mesh, run_all, heads, rows, shape((512,)), stacks, shape((32,)), dump_to=tmp_path)
    assert spilled_bytes(tmp_path, "grouped_matmul") == [0] * 4
    assert max(spilled_bytes(tmp_path, "paged_attention|prefill_attention")) <= 4 * (card == "L4")


@pytest.mark.parametrize("card", CARDS)
def test_the_delta_kernel_fits_the_registers_and_works_in_place(tmp_path, card):
    mesh = mesh_of(CARDS[card])
    dims = [(16, 128), (16, 128), (16, 2, 128), (16, 2), (16, 2)]
    tokens = DeltaTokens(*(shape_on(mesh, (64, *each), "float32") for each in dims))
    states = shape_on(mesh, (256, 16, 2, 128, 128), "float32")
    rows, step = StateRows(*[shape_on(mesh, (64,))] * 3), jax.jit(delta_step, donate_argnums=1)
    program = compile_for(mesh, step, tokens, states, rows, dump_to=tmp_path)
    assert spilled_bytes(tmp_path, "delta_step") == [0]
    assert program.memory_analysis().temp_size_in_bytes < num_bytes(states) / 256


@pytest.mark.parametrize("card", CARDS)
def test_the_fused_kernels_fit_the_registers(tmp_path, card):
    shape = functools.partial(shape_on, mesh := mesh_of(CARDS[card]))

    def norm(width):
        arrays = (
            shape((64, width), "float32"),
            shape((64, width), "bfloat16"),
            shape((width,), "bfloat16"),
        )
        return functools.partial(add_norm, eps=1e-6, dtype=jnp.bfloat16), arrays

    def store(group, head_dim, pairs):
        qkv, pool = (
            shape(dims, "bfloat16")
            for dims in [(64, 4, group + 2, head_dim), (2, 4, 99, 16, head_dim)]
        )
        norms = HeadNorms(*[shape((head_dim,), "bfloat16")] * 2)
        rotation = Rotation(*[shape((64, pairs), "float32")] * 2)
        return functools.partial(rope_store, group=group, eps=1e-6), (
            qkv,
            norms,
            rotation,
            shape((64,)),
            pool,
        )

    def cutoff(length, by_mass):
        arrays = shape((8, length), "float32"), shape((8,), "float32"), shape((8,), bool)
        return functools.partial(find_cutoff, by_mass=by_mass), arrays

    cases = [norm(576), norm(2560), norm(16_384), store(4, 128, 64), store(0, 128, 64)]
    cases += [store(7, 80, 40), store(16, 256, 32), cutoff(9496, False), cutoff(16_384, True)]
    kernels, inputs = zip(*cases, cutoff(248_320, True), strict=True)
    run_all = jax.jit(lambda inputs: [run(*own) for run, own in zip(kernels, inputs, strict=True)])
    compile_for(mesh, run_all, inputs, dump_to=tmp_path)
    assert spilled_bytes(tmp_path, "add_norm|rope_store|find_cutoff") == [0] * len(kernels)
