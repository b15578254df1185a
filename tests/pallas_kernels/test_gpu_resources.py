"""Every kernel compiles for each generation of cards, within its registers and shared memory.

A compile takes seconds, so each kernel's shapes are shared out among the cards. The shapes that
need the most shared memory go to the L4, which has the least.
"""

import re

import jax
import pytest

from pallas_kernels import DeltaTokens, PackedRows, PagedRows, StateRows
from pallas_kernels.backends import load_kernel
from pallas_kernels.delta.reference import Spans
from pallas_kernels.limits import OperandSizeError
from pallas_kernels.rope.reference import HeadNorms, Rotation
from tests.helpers.absent_cards import CARDS, needs_gpu_compiler, num_bytes
from tests.helpers.compiled_kernels import array, compile_kernel, stop_processes
from tests.helpers.kernels import EACH_BACKEND, of_backend
from tests.helpers.quantised import random_matrix

pytestmark = needs_gpu_compiler

BF16, F32 = "bfloat16", "float32"
CARDS_OF = {"triton": ["A100", "L4", "H100"], "mosaic": [*CARDS]}


def on_cards(names, *cases):
    """Parametrise by backend, card and `names`. A case is its cards, and then its values."""
    params = [
        of_backend(backend, backend, card, *values)
        for cards, *values in cases
        for backend in CARDS_OF
        for card in cards.split()
        if card in CARDS_OF[backend]
    ]
    return pytest.mark.parametrize(("backend", "card", *names), params)


@pytest.fixture(scope="module", autouse=True)
def processes():
    yield
    stop_processes()


def assert_no_spills(compiled, most=0):
    assert compiled.spills
    assert max(compiled.spills) <= most


def paged_inputs(heads, kv_heads, head_dim, dtype=BF16, pool_dtype=None, pages=4096, mask=True):
    tail_mask = array(512, 32, dtype=bool) if mask else None
    return (
        array(512, heads, head_dim, dtype=dtype),
        array(2, kv_heads, pages, 16, head_dim, dtype=pool_dtype or dtype),
        PagedRows(*[array(256)] * 3, array(256, 512), tail_mask),
    )


def large_tile(backend, card, head_dim):
    return load_kernel("prefill_tile", backend)("{0.major}.{0.minor}".format(CARDS[card]), head_dim)


def quantised_matrix(form, *out, depth=2560):
    matrix = random_matrix(form, 1, depth)
    return jax.tree.map(lambda field: array(*out, field.shape[1], dtype=field.dtype), matrix)


def rope_inputs(group, head_dim, pairs, pool_dtype=BF16, pages=99):
    return (
        array(64, 4, group + 2, head_dim, dtype=BF16),
        HeadNorms(*[array(head_dim, dtype=BF16)] * 2),
        Rotation(*[array(64, pairs, dtype=F32)] * 2),
        array(64),
        array(2, 4, pages, 16, head_dim, dtype=pool_dtype),
    )


@on_cards(
    ("heads", "kv_heads", "head_dim", "pool_dtype", "has_mask", "has_large_tile"),
    ("A100", 8, 8, 32, BF16, True, True),
    ("H100", 9, 3, 64, BF16, False, True),
    ("L4 B200", 32, 32, 80, BF16, False, True),
    ("A100", 32, 32, 128, BF16, False, False),
    ("H100 B200", 32, 8, 128, BF16, True, True),
    ("L4", 32, 8, 128, "uint8", True, True),
    ("H100", 32, 8, 128, "uint8", True, False),
    ("L4 H100", 16, 4, 256, BF16, True, True),  # Hopper has a tile of its own for these heads
    ("L4 B200", 16, 4, 256, BF16, False, False),
)
def test_paged_attention(
    backend, card, heads, kv_heads, head_dim, pool_dtype, has_mask, has_large_tile
):
    inputs = paged_inputs(heads, kv_heads, head_dim, pool_dtype=pool_dtype, mask=has_mask)
    tile = large_tile(backend, card, head_dim) if has_large_tile else None
    compiled = compile_kernel(backend, card, "paged_attention", *inputs, prefill_tile=tile)
    assert_no_spills(compiled)
    assert compiled.temporary_bytes < 2**30 // 2


@on_cards(("heads", "kv_heads", "head_dim"), ("A100 B200", 64, 8, 64), ("L4 H100", 16, 2, 512))
def test_windows_sinks_and_wide_heads(backend, card, heads, kv_heads, head_dim):
    inputs = paged_inputs(heads, kv_heads, head_dim, mask=False)
    extras = {"first_seen": array(512), "sinks": array(heads, dtype=F32)}
    tile = large_tile(backend, card, head_dim)
    compiled = compile_kernel(
        backend, card, "paged_attention", *inputs, prefill_tile=tile, **extras
    )
    assert_no_spills(compiled, 4 * ((backend, card) == ("triton", "L4")))


@on_cards(("heads", "pool_dtype"), ("H100 B200", 16, BF16), ("A100", 20, "uint8"), ("L4", 20, BF16))
def test_latents(backend, card, heads, pool_dtype):
    queries, _, rows = paged_inputs(heads, 1, 576, mask=False)
    pool, tile = array(1, 1, 4096, 16, 576, dtype=pool_dtype), large_tile(backend, card, 576)
    options = {"prefill_tile": tile, "value_dim": 512}
    assert_no_spills(
        compile_kernel(backend, card, "paged_attention", queries, pool, rows, **options)
    )


@on_cards((), ["H100"])
def test_images_that_see_ahead_and_an_encoders_window(backend, card):
    options = {"num_ahead": array(512), "prefill_tile": large_tile(backend, card, 256)}
    inputs = paged_inputs(16, 8, 256, mask=False)
    assert_no_spills(compile_kernel(backend, card, "paged_attention", *inputs, **options))
    inputs = *[array(8192, 12, 64, dtype=BF16)] * 3, PackedRows(array(256), array(256))
    assert_no_spills(compile_kernel(backend, card, "packed_attention", *inputs, window=65))


@on_cards(
    ("heads", "kv_heads", "head_dim", "causal"),
    ("A100", 12, 12, 64, False),
    ("H100 B200", 16, 16, 72, False),
    ("L4 H100", 16, 4, 256, True),
)
def test_packed_attention_needs_no_scores_in_memory(
    backend, card, heads, kv_heads, head_dim, causal
):
    queries, keys = (array(32_768, count, head_dim, dtype=BF16) for count in (heads, kv_heads))
    inputs = queries, keys, keys, PackedRows(array(256), array(256))
    compiled = compile_kernel(backend, card, "packed_attention", *inputs, causal=causal)
    assert_no_spills(compiled)
    copies = {"triton": 1.1, "mosaic": 6}[backend]  # Mosaic lays its inputs out anew
    assert compiled.temporary_bytes < copies * num_bytes(queries)


@on_cards((), ["L4"])  # no tensor cores are used, so every card gets the same tiles
def test_float32_has_kernels_in_triton_and_goes_to_the_references_in_mosaic(backend, card):
    packed = [array(4096, count, 256, dtype=F32) for count in (8, 2, 2)]
    for name, inputs in [
        ("paged_attention", paged_inputs(32, 8, 128, F32)),
        ("packed_attention", [*packed, PackedRows(array(256), array(256))]),
        ("quantised_matmul", [array(8, 2560, dtype=F32), quantised_matrix("Q4_0", 6144)]),
    ]:
        assert set(compile_kernel(backend, card, name, *inputs).spills) == (
            {0} if backend == "triton" else set()
        )


@on_cards(
    ("form", "count"),
    ("H100", "int4 by 128", 8),
    ("A100", "Q8_0", 8),
    ("L4", "Q5_K", 8),
    ("H100 B200", "Q6_K", 8),
    ("L4", "fp8 by 128", 1),
    ("A100 B200", "fp8 by 128", 64),
    ("H100", "fp8 by 128", 256),
    ("A100 L4 H100 B200", "Q4_K", 256),  # with one more stage, it spills
    ("L4", "Q6_K", 256),
    ("H100 B200", "nvfp4", 8),
    ("A100", "nvfp4_divided", 256),
)
def test_the_quantised_matmul_widens_nothing_in_memory(backend, card, form, count):
    inputs = array(count, 2560, dtype=BF16), quantised_matrix(form, 6144)
    compiled = compile_kernel(backend, card, "quantised_matmul", *inputs)
    assert_no_spills(compiled)
    assert compiled.temporary_bytes < 6144 * 2560 // 2


@pytest.mark.mosaic
@pytest.mark.parametrize("card", ["A100", "H100"])
@pytest.mark.parametrize(("width", "depth"), [(49_155, 2048), (37_984, 2560), (4096, 1376)])
def test_a_matrix_that_fills_no_whole_tiles_is_not_copied(card, width, depth):
    inputs = array(8, depth, dtype=BF16), quantised_matrix("Q4_0", width, depth=depth)
    compiled = compile_kernel("mosaic", card, "quantised_matmul", *inputs)
    assert_no_spills(compiled)
    assert compiled.temporary_bytes < num_bytes(inputs[1]) / 4


@pytest.mark.parametrize("backend", EACH_BACKEND)
@pytest.mark.parametrize("form", ["fp8 by 128", "Q8_0", "int4 by 128", "MXFP4", "Q6_K", "IQ4_XS"])
def test_weights_and_activations_are_fetched_ahead_and_not_a_byte_at_a_time(backend, form):
    inputs = array(16, 2560, dtype=BF16), quantised_matrix(form, 6144)
    ptx = compile_kernel(backend, "A100", "quantised_matmul", *inputs).ptx
    assert "cp.async" in ptx
    narrow = re.findall(r"\bld(?:\.global)?(?:\.nc)?\.[bus](?:8|16)\b", ptx)
    assert len(narrow) <= 32  # the factors; a step has 64 weights for each thread


@on_cards(
    ("count", "form"),
    ("H100", 1, None),
    ("L4 H100", 512, None),
    ("A100 B200", 512, "Q4_K"),
)
def test_the_invariant_matmul_keeps_no_splits_for_a_prompt(backend, card, count, form):
    matrix = quantised_matrix(form, 2560, depth=4096) if form else array(2560, 4096, dtype=BF16)
    inputs = array(count, 4096, dtype=BF16), matrix
    compiled = compile_kernel(backend, card, "invariant_matmul", *inputs)
    assert_no_spills(compiled)
    assert compiled.temporary_bytes < 2**20 + 4 * 512 * 2560  # one result of the prompt


@on_cards(("heads", "kv_heads", "head_dim"), ("H100", 32, 8, 128), ("L4", 16, 4, 256))
def test_attention_in_splits_of_a_fixed_size(backend, card, heads, kv_heads, head_dim):
    inputs = paged_inputs(heads, kv_heads, head_dim, mask=False)
    assert_no_spills(compile_kernel(backend, card, "paged_attention", *inputs, split_keys=2048))


@on_cards(
    ("count", "form"),
    ("A100", 4, None),
    ("L4 B200", 8192, None),
    ("L4", 4, "MXFP4"),
    ("H100", 8192, "MXFP4"),
)
def test_the_grouped_matmul(backend, card, count, form):
    experts = (
        quantised_matrix(form, 32, 5760, depth=2880) if form else array(32, 5760, 2880, dtype=BF16)
    )
    inputs = array(count, 2880, dtype=BF16), experts, array(32)
    assert_no_spills(compile_kernel(backend, card, "grouped_matmul", *inputs))


@on_cards((), ["A100 L4 H100 B200"])
def test_the_delta_kernels_work_in_place(backend, card):
    dims = [(16, 128), (16, 128), (16, 2, 128), (16, 2), (16, 2)]
    tokens = DeltaTokens(*(array(64, *shape, dtype=F32) for shape in dims))
    states = array(256, 16, 2, 128, 128, dtype=F32)
    for name, rows in [
        ("delta_step", StateRows(*[array(64)] * 3)),
        ("delta_spans", Spans(*[array(128)] * 4)),
    ]:
        compiled = compile_kernel(backend, card, name, tokens, states, rows, donate=[1])
        assert compiled.spills == [0]
        assert compiled.temporary_bytes < num_bytes(states) / 256


@on_cards(["width"], ("A100", 576), ("H100 B200", 2880), ("L4", 16_384))
def test_add_norm(backend, card, width):
    inputs = array(64, width, dtype=F32), array(64, width, dtype=BF16), array(width, dtype=BF16)
    assert_no_spills(compile_kernel(backend, card, "add_norm", *inputs, eps=1e-6, dtype=BF16))


@on_cards(
    ("group", "head_dim", "pairs", "pool_dtype"),
    ("H100", 4, 128, 64, "uint8"),
    ("L4 B200", 0, 128, 64, BF16),
    ("A100", 7, 80, 40, BF16),
    ("L4", 16, 256, 32, BF16),
)
def test_rope_store(backend, card, group, head_dim, pairs, pool_dtype):
    inputs = rope_inputs(group, head_dim, pairs, pool_dtype)
    assert_no_spills(compile_kernel(backend, card, "rope_store", *inputs, group=group, eps=1e-6))


@on_cards(
    ("length", "by_mass"), ("L4 B200", 16_384, False), ("A100", 8192, True), ("H100", 248_320, True)
)
def test_find_cutoff(backend, card, length, by_mass):
    inputs = array(8, length, dtype=F32), array(8, dtype=F32), array(8, dtype=bool)
    assert_no_spills(compile_kernel(backend, card, "find_cutoff", *inputs, by_mass=by_mass))


def operands_of(gib):
    """Each kernel that can meet a large array of bytes, with one of that size."""
    pages, outputs = int(gib * 2**30) // (2 * 4 * 16 * 128), int(gib * 2**30) // 4096 // 512 * 512
    tokens = array(8, 4096, dtype=BF16)
    return {
        "rope_store": (rope_inputs(4, 128, 64, "uint8", pages), {"group": 4, "eps": 1e-6}),
        "paged_attention": (paged_inputs(16, 4, 128, pool_dtype="uint8", pages=pages), {}),
        "quantised_matmul": ((tokens, quantised_matrix("Q8_0", outputs, depth=4096)), {}),
        "grouped_matmul": (
            (tokens, quantised_matrix("Q8_0", 8, outputs // 8, depth=4096), array(8)),
            {},
        ),
    }


@pytest.mark.triton
@pytest.mark.parametrize("name", operands_of(1))
def test_triton_refuses_the_arrays_that_its_offsets_would_wrap_in(name):
    def trace(gib):
        inputs, options = operands_of(gib)[name]
        jax.eval_shape(lambda *arrays: load_kernel(name, "triton")(*arrays, **options), *inputs)

    for gib in (2.01, 4):
        with pytest.raises(OperandSizeError, match=f"{name} cannot address"):
            trace(gib)
    trace(2)
    trace(4.01)


@pytest.mark.parametrize(
    ("backend", "gib"), [of_backend("triton", "triton", 12), of_backend("mosaic", "mosaic", 2.5)]
)
@pytest.mark.parametrize("name", ["rope_store", "paged_attention"])
def test_offsets_into_a_large_pool_are_worked_out_in_64_bits(backend, gib, name):
    """Triton's pool is so large that the compiler cannot prove a head's offset to fit 32."""
    inputs, options = operands_of(gib)[name]
    ptx = compile_kernel(backend, "A100", name, *inputs, **options).ptx
    head_stride = int(gib * 2**30) // (2 * 4)
    products = re.findall(rf"((?:mul|mad)\.\S+) .*\b{head_stride}\b", ptx)
    assert products
    assert all("wide" in opcode or "64" in opcode for opcode in products)
