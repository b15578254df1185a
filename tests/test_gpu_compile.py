"""What XLA's GPU compiler can tell without a card: legality, spills, copies and memory."""

import importlib.util
import math
import re

import jax
import jax.numpy as jnp
import pytest

from jaxserve.architecture import read_architecture
from jaxserve.config import Limits
from jaxserve.models.attention import AttentionBackend
from jaxserve.models.decoder import Decoder
from jaxserve.runtime.batch import BatchShape
from jaxserve.runtime.capacity import GPU_STEP, working_bytes
from jaxserve.runtime.programs import Programs
from jaxserve.runtime.state import state_shapes
from pallas_kernels import PagedRows, paged_attention
from tests.absent_cards import CARDS, compile_for, mesh_of, param_shapes, shape_on, spilled_bytes

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the gpu-compiler extra"
)

QWEN3_4B = read_architecture(
    {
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
)
LIMITS = Limits(40_960, *GPU_STEP, num_pages=4096)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "has_mask"),
    [
        (8, 8, 32, "bfloat16", True),
        (9, 3, 64, "bfloat16", False),
        (32, 8, 128, "bfloat16", False),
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


@pytest.mark.parametrize(
    ("card", "num_tokens"), [("A100", 64), ("L4", 8), ("H100", 1), ("H100", GPU_STEP[1])]
)
def test_a_qwen3_4b_step_works_in_place(tmp_path, card, num_tokens):
    mesh = mesh_of(CARDS[card])
    model = Decoder(QWEN3_4B, AttentionBackend("pallas", mesh))
    params = param_shapes(QWEN3_4B, mesh)
    state, slots = shapes = state_shapes(QWEN3_4B, LIMITS, jnp.bfloat16, mesh)
    programs, batch = Programs(shapes), BatchShape.of(num_tokens, LIMITS)
    num_rows = min(num_tokens, LIMITS.max_num_seqs)
    packed, picks = shape_on(mesh, (batch.num_words,)), shape_on(mesh, (2, LIMITS.max_num_seqs))
    logits = shape_on(mesh, (num_rows, QWEN3_4B.vocab_size), jnp.float32)

    step = [
        compile_for(
            mesh, programs.forward, model, batch, params, state, slots, packed, dump_to=tmp_path
        ),
        compile_for(mesh, programs.head, model, num_rows, params, state.hidden, picks),
        compile_for(mesh, programs.sample, logits, slots, picks),
    ]

    assert set(spilled_bytes(tmp_path, "paged_attention")) == {0}
    pool_shape = ",".join(map(str, state.pools[0].shape))
    assert not re.search(rf"\[{pool_shape}\]\S* (copy|transpose)\(", step[0].as_text())
    assert step[0].memory_analysis().alias_size_in_bytes >= num_bytes(state.pools)
    temporary = max(program.memory_analysis().temp_size_in_bytes for program in step)
    if num_tokens <= 64:  # too little room for one layer's pool, or for the tied table
        assert temporary < num_bytes(state.pools[0])
    held = num_bytes([slots, state.hidden, logits])
    assert held + temporary < working_bytes(QWEN3_4B, *GPU_STEP)


def num_bytes(shapes):
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
