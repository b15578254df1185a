"""What XLA's GPU compiler can tell without a card: legality, spills, copies and memory."""

import dataclasses
import functools
import importlib.util
import math
import re

import jax
import jax.numpy as jnp
import pytest

from jaxserve.architectures.block import read_block_architecture
from jaxserve.architectures.families import read_architecture
from jaxserve.config import Limits
from jaxserve.loading.capacity import DECISION_WINDOW, GPU_STEP, token_bytes, working_bytes
from jaxserve.models.attention import AttentionBackend, PackedView
from jaxserve.models.block_drafter import BlockLayers, WithBlockDrafter
from jaxserve.models.decoder import Decoder, DecoderLayer
from jaxserve.models.rope import Rotation
from jaxserve.models.weight_map import block_weights, decoder_weights
from jaxserve.runtime.batch import BatchShape, NodesShape
from jaxserve.runtime.masks import open_masks
from jaxserve.runtime.programs import Programs, jit_stage
from jaxserve.runtime.state import model_state_shapes, slot_shapes
from jaxserve.speculation.block import jit_draft
from pallas_kernels import (
    DeltaTokens,
    PackedRows,
    PagedRows,
    StateRows,
    delta_step,
    packed_attention,
    paged_attention,
)
from tests.helpers.absent_cards import (
    CARDS,
    compile_for,
    mesh_of,
    param_shapes,
    shape_on,
    spilled_bytes,
)

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the gpu-compiler extra"
)

QWEN3_4B_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
QWEN3_4B = read_architecture(QWEN3_4B_CONFIG)
SHALLOW = dataclasses.replace(QWEN3_4B, num_layers=4)  # where depth adds only compile time
DSPARK = {
    "num_hidden_layers": 2,
    "num_target_layers": 4,
    "target_layer_ids": [0, 2],
    "block_size": 7,
    "mask_token_id": 151_669,
    "markov_rank": 256,
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
QWEN3_5_4B = read_architecture(
    {
        "architectures": ["Qwen3_5ForCausalLM"],
        "vocab_size": 248_320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 2,  # of 32; one of each kind
        "full_attention_interval": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    }
)
LIMITS = Limits(40_960, *GPU_STEP, num_pages=4096)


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
def test_the_kernel_fits_the_registers(tmp_path, card, heads, kv_heads, head_dim, dtype, has_mask):
    mesh = mesh_of(CARDS[card])
    per_row = shape_on(mesh, (256,))
    mask = shape_on(mesh, (512, 32), bool) if has_mask else None
    rows = PagedRows(per_row, per_row, per_row, shape_on(mesh, (256, 512)), mask)
    queries = shape_on(mesh, (512, heads, head_dim), dtype)
    pool = shape_on(mesh, (2, kv_heads, 4096, 16, head_dim), dtype)
    compile_for(mesh, paged_attention, queries, pool, rows, dump_to=tmp_path)
    assert spilled_bytes(tmp_path, "paged_attention") == [0, 0]  # the narrow and wide launches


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
def test_the_delta_kernel_fits_the_registers_and_works_in_place(tmp_path, card):
    mesh = mesh_of(CARDS[card])
    dims = [(16, 128), (16, 128), (16, 2, 128), (16, 2), (16, 2)]
    tokens = DeltaTokens(*(shape_on(mesh, (64, *each), "float32") for each in dims))
    states = shape_on(mesh, (256, 16, 2, 128, 128), "float32")
    rows, step = StateRows(*[shape_on(mesh, (64,))] * 3), jax.jit(delta_step, donate_argnums=1)
    program = compile_for(mesh, step, tokens, states, rows, dump_to=tmp_path)
    assert spilled_bytes(tmp_path, "delta_step") == [0]
    assert program.memory_analysis().temp_size_in_bytes < num_bytes(states) / 256


def zeros_like_upload(mesh, shape):
    return shape_on(mesh, shape.pack([]).shape)


def compile_step(mesh, model, params, limits, num_tokens, dump):
    """Compiles forward, head and verify, and checks what they must all keep."""
    state = model_state_shapes(model, limits, jnp.bfloat16)
    slots, programs = slot_shapes(QWEN3_4B.vocab_size, limits, mesh), Programs(state)
    batch = BatchShape(num_tokens, limits)
    nodes = NodesShape(min(num_tokens, limits.max_nodes), limits)
    inputs = slots.last_token, slots.is_done, zeros_like_upload(mesh, batch)
    packed = zeros_like_upload(mesh, nodes)
    logits = shape_on(mesh, (nodes.num_nodes, QWEN3_4B.vocab_size), jnp.float32)
    masks = open_masks(nodes, QWEN3_4B.vocab_size)
    masks = jax.tree.map(lambda array: shape_on(mesh, array.shape, array.dtype), masks)
    step = [
        compile_for(mesh, programs.forward, model, batch, params, state, *inputs, dump_to=dump),
        compile_for(mesh, programs.head, model, nodes, params, state.hidden, packed),
    ]
    if num_tokens in (1, 512):  # it is slow to compile, and alike on every card
        inputs = nodes, logits, slots, packed, masks
        step.append(compile_for(mesh, programs.verify, *inputs, dump_to=dump))
    for name in ("forward", "verify")[: len(step) - 1]:  # the head between them is two kernels
        (thunks,) = dump.glob(f"*jit_{name}.thunk_sequence_after_thunk_passes.txt")
        assert re.findall(r"^\d+: (\w+)", thunks.read_text(), re.M) == ["kCommandBuffer"]
    for sort in re.findall(r" sort\(.*", step[-1].as_text()):
        assert re.search(r'op_name="[^"]*/cond/[^"]*/logprobs/', sort)
    assert set(spilled_bytes(dump, "paged_attention")) == {0}
    assert_in_place(step[0], state)
    temporary = max(program.memory_analysis().temp_size_in_bytes for program in step)
    if num_tokens <= 64:  # too little room for one layer's pool, or for the tied table
        assert temporary < num_bytes(state.pools[0])
    if num_tokens == 1:  # nor for the smallest of a layer's weights
        assert step[0].memory_analysis().temp_size_in_bytes < 2 * 2560 * 4096
    assert num_bytes([slots, state.hidden, logits]) + temporary < working_bytes(QWEN3_4B, limits)
    return programs, state, slots


def assert_in_place(program, state):
    pool_shape = ",".join(map(str, state.pools[0].shape))
    assert not re.search(rf"\[{pool_shape}\]\S* (copy|transpose)\(", program.as_text())
    assert program.memory_analysis().alias_size_in_bytes >= num_bytes(state.pools)


@pytest.mark.parametrize(
    ("card", "num_tokens"), [("A100", 64), ("L4", 8), ("H100", 1), ("H100", GPU_STEP[1])]
)
def test_a_qwen3_4b_step_works_in_place(tmp_path, card, num_tokens):
    mesh = mesh_of(CARDS[card])
    arch = QWEN3_4B if num_tokens == 1 else SHALLOW
    model = Decoder(arch, AttentionBackend("pallas", mesh))
    params = param_shapes(decoder_weights(arch), mesh)
    compile_step(mesh, model, params, LIMITS, num_tokens, tmp_path)


def test_two_h100s_hold_half_each_and_gather_no_weights_or_kv():
    mesh = mesh_of(CARDS["H100"], 2)
    model = Decoder(SHALLOW, AttentionBackend("pallas", mesh))
    params = param_shapes(decoder_weights(SHALLOW), mesh)
    state, batch = model_state_shapes(model, LIMITS, jnp.bfloat16), BatchShape(8, LIMITS)
    inputs = shape_on(mesh, (256,)), shape_on(mesh, (256,), bool), zeros_like_upload(mesh, batch)
    program = compile_for(mesh, Programs(state).forward, model, batch, params, state, *inputs)
    memory = program.memory_analysis()
    assert memory.argument_size_in_bytes < 0.51 * num_bytes([params, state])
    assert memory.temp_size_in_bytes < 2**23
    assert "all-reduce" in program.as_text()


def test_a_hedged_dspark_round_works_in_place(tmp_path):
    mesh, limits = mesh_of(CARDS["H100"]), dataclasses.replace(LIMITS, max_drafts=7, num_chains=4)
    backend = AttentionBackend("pallas", mesh)
    block = read_block_architecture(QWEN3_4B_CONFIG | DSPARK, SHALLOW)
    model = WithBlockDrafter(Decoder(SHALLOW, backend), BlockLayers(block, backend))
    params = {
        "target": param_shapes(decoder_weights(SHALLOW), mesh),
        "drafter": param_shapes(block_weights(block), mesh),
    }
    programs, state, slots = compile_step(mesh, model, params, limits, 512, tmp_path)
    assert_in_place(compile_for(mesh, programs.move, state, shape_on(mesh, (2, 32))), state)
    batch, jitted = BatchShape(128 * 7, limits), jit_draft(programs)
    packed, dump = zeros_like_upload(mesh, batch), tmp_path / "draft"
    drafting = compile_for(mesh, jitted, model, batch, params, state, slots, packed, dump_to=dump)
    assert set(spilled_bytes(dump, "paged_attention")) == {0}
    assert_in_place(drafting, state)
    assert drafting.memory_analysis().temp_size_in_bytes < working_bytes(QWEN3_4B, limits)


def test_a_hedged_qwen3_5_4b_round_copies_no_state():
    mesh = mesh_of(CARDS["H100"])
    limits = Limits(40_960, 64, 2048, 4096, max_drafts=7, num_chains=4, num_states=256)
    model = Decoder(QWEN3_5_4B, AttentionBackend("pallas", mesh))
    params = param_shapes(decoder_weights(QWEN3_5_4B), mesh)
    state = model_state_shapes(model, limits, jnp.bfloat16)
    programs, batch = Programs(state), BatchShape(64, limits)
    inputs = shape_on(mesh, (64,)), shape_on(mesh, (64,), bool), zeros_like_upload(mesh, batch)
    for program in (
        compile_for(mesh, programs.forward, model, batch, params, state, *inputs),
        compile_for(mesh, programs.fold, state, shape_on(mesh, (16, 11))),
    ):
        memory = program.memory_analysis()
        assert memory.alias_size_in_bytes >= num_bytes(state.pools)
        assert memory.temp_size_in_bytes < num_bytes(state.pools[0].states) / 2


@pytest.mark.parametrize("index", [0, 1], ids=["recurrent", "attention"])
def test_a_qwen3_5_4b_decision_layer_fits_the_memory_that_is_set_aside(index):
    mesh, arch, length = mesh_of(CARDS["H100"]), QWEN3_5_4B, DECISION_WINDOW
    layer = DecoderLayer(arch, AttentionBackend("pallas", mesh), arch.is_recurrent(index))
    params = param_shapes(decoder_weights(arch), mesh)[f"layers_{index}"]
    x = shape_on(mesh, (length, arch.hidden_size), "float32")
    rotation = Rotation(*[shape_on(mesh, (length, 32), "float32")] * 2)
    view = PackedView(PackedRows(*[shape_on(mesh, (256,))] * 2))
    memory = compile_for(mesh, jit_stage(layer, mesh).jitted, params, x, rotation, None, view)
    assert memory.memory_analysis().temp_size_in_bytes + 2 * num_bytes(x) < length * token_bytes(
        arch
    )


def num_bytes(shapes):
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
