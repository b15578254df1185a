"""What XLA's GPU compiler can tell of an engine's programs: graphs, kernels, copies and memory."""

import contextlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jaxserve.checkpoint.configs.families import read_architecture
from jaxserve.checkpoint.quantisation.repacking import describe_rows
from jaxserve.checkpoint.tensors import DummyTensors
from jaxserve.cli.bench import shapes
from jaxserve.cli.bench.shapes import QWEN3_4B, dspark_for
from jaxserve.core.loading.capacity import DECISION_WINDOW, token_bytes, working_bytes
from jaxserve.core.runtime.compiling.compiler import GPU_OPTIONS
from jaxserve.errors import StartError
from jaxserve.models.decoder import DecoderLayer, LayerContext
from jaxserve.models.layers import Stream
from jaxserve.models.views import PackedView
from pallas_kernels import PackedRows
from pallas_kernels.backends import choose_backend
from pallas_kernels.rope.reference import Rotation
from tests import gpu_report
from tests.helpers.absent_cards import (
    compile_for,
    needs_gpu_compiler,
    num_bytes,
    shape_on,
    spilled_bytes,
    trace_engine,
)
from tests.helpers.compiled_kernels import KERNEL_NAMES, in_process_of, stop_processes
from tests.helpers.kernels import EACH_BACKEND
from tests.helpers.published_shapes import PUBLISHED, shallow
from tests.helpers.quantised import random_matrix

pytestmark = needs_gpu_compiler

SHALLOW = QWEN3_4B | {"num_hidden_layers": 4}  # where depth adds only compile time
DSPARK = dspark_for(SHALLOW)
QWEN3_5_4B = shapes.QWEN3_5_4B | {"num_hidden_layers": 2, "full_attention_interval": 2}
STAGES = "Embedding", "PlainBlock", "Block", "Merger"  # of vision towers
POOL = {"kv_cache_tokens": 65_536}
CUBLAS_WORKSPACE = 2**22


def of_length(*lengths):
    """Leaves out the other buckets' trials."""
    return lambda shape: not shape.buckets or shape.buckets.lengths[shape.bucket] in lengths


def build(programs, folder, name, length=None, kind=None):
    (program,) = (p for p in programs if (p.name, p.length, p.kind) == (name, length, kind))
    return program.compile(folder / f"{name}{length}")


def temporary_bytes(built):
    return built.executable.memory_analysis().temp_size_in_bytes


def assert_one_graph_in_place(built, state):
    text = built.executable.as_text()
    for dims in {pool.shape for pool in state.pools if hasattr(pool, "shape")}:
        assert not re.search(rf"\[{','.join(map(str, dims))}\]\S* (copy|transpose)\(", text)
    assert built.executable.memory_analysis().alias_size_in_bytes >= num_bytes(state.pools)
    assert built.outside_graphs == []
    assert not any(spilled_bytes(built.dump, KERNEL_NAMES))  # this sees only Triton's kernels


@pytest.fixture(scope="module")
def qwen3_4b(tmp_path_factory):
    """At full depth. The sampler is lowered for every bucket, and the model for three."""

    def is_wanted(shape):
        is_forward = shape.buckets and shape.buckets.lengths[-1] == 2048
        return not is_forward or of_length(1, 64, 2048)(shape)

    folder = tmp_path_factory.mktemp("h100")
    worker, programs = trace_engine(folder, QWEN3_4B, is_wanted=is_wanted)
    return worker.runner, programs, gpu_report.compile_some(programs, folder)


def test_the_report_holds(qwen3_4b):
    _, programs, built = qwen3_4b
    figures = gpu_report.report(programs, built)
    assert 10 <= figures.pop("kernels_per_layer") <= 11  # four of them are matmuls
    names = "vocabulary_sorts", "thunks_outside_graphs", "fresh_forward_arguments"
    assert [figures[name] for name in names] == [0, 0, 0]
    assert {"verify", "find_cutoffs", "sample", "logprobs", "score"} <= {key[0] for key in built}


def test_no_buffer_needs_an_allocator_that_only_a_global_flag_sets_up(qwen3_4b):
    (assignment,) = qwen3_4b[2]["forward", None, 1].dump.glob("*-buffer-assignment.txt")
    assert "preallocated-temp" in assignment.read_text()
    assert "color 2" not in assignment.read_text()


def test_no_program_of_a_step_branches_or_loops(qwen3_4b):
    for built in qwen3_4b[2].values():
        assert not re.search(r" (conditional|while|sort)\(", built.executable.as_text())


@pytest.mark.parametrize("rank", [jnp.sort, jnp.argsort, lambda x: jax.lax.top_k(x, 20)[0]])
def test_the_report_sees_a_sort_in_a_branch(rank):
    def branch(logits):
        return jax.lax.cond(logits[0] > 0, lambda: rank(logits)[0] * 1.0, lambda: 0.0)

    assert gpu_report.count_sorts(jax.jit(branch).lower(jnp.zeros(999))) == 1


def test_a_qwen3_4b_step_works_in_place(qwen3_4b):
    runner, _, built = qwen3_4b
    for length in (1, 64, 2048):
        assert_one_graph_in_place(built["forward", None, length], runner.state)
    assert built["forward", None, 2048].num_calls("prefill_attention") == 36
    for length, most in [(64, 11), (2048, 12.5)]:  # no layer moves its queries, or plans anew
        assert built["forward", None, length].num_kernels <= most * 36
    assert temporary_bytes(built["forward", None, 1]) < 2 * 2560 * 4096  # the smallest matrix
    assert temporary_bytes(built["head", None, 8]) < 2**26  # a tenth of the tied table
    held = num_bytes([runner.slots, runner.state.hidden, runner.logits, runner.logits])
    most = max(map(temporary_bytes, built.values()))
    assert held + most < working_bytes(runner.model.arch, runner.limits)


@pytest.mark.parametrize(("card", "length"), [("A100", 128), ("L4", 8)])
def test_other_cards_get_the_same_step(tmp_path, card, length):
    if choose_backend() == "triton":
        return check_step_on(tmp_path, card, length)
    try:  # Mosaic compiles for one kind of card in a process, and this one's is the H100
        in_process_of("mosaic", card, check_step_on, tmp_path, card, length)
    finally:
        stop_processes()


def check_step_on(tmp_path, card, length):
    worker, programs = trace_engine(tmp_path, SHALLOW, card, is_wanted=of_length(length), **POOL)
    assert_one_graph_in_place(build(programs, tmp_path, "forward", length), worker.runner.state)


@pytest.mark.parametrize(("kind", "size"), [("fp8", 1), ("int4", 2)])
def test_a_quantised_step_is_one_graph_and_widens_no_matrix(tmp_path, kind, size):
    flags = {"quantization": kind, "kv_cache_dtype": "fp8", "tensor_parallel_size": size}
    shape = QWEN3_4B | {"num_hidden_layers": 2}
    worker, programs = trace_engine(tmp_path, shape, is_wanted=of_length(1, 8), **flags | POOL)
    built = build(programs, tmp_path, "forward", worker.runner.token_buckets.pad(1))
    assert built.num_calls("quantised_matmul") >= 8
    assert temporary_bytes(built) < 2560 * 4096 // 2  # the smallest matrix, as it is quantised
    if size == 1:
        assert_one_graph_in_place(built, worker.runner.state)
    else:
        assert "all-gather" not in built.executable.as_text()


@pytest.mark.parametrize(
    "name", ["Gemma-4-26B-A4B", "gpt-oss-20b", "DeepSeek-V3", "LFM2-8B-A1B", "Qwen3-VL-30B-A3B"]
)
def test_a_step_of_each_kind_of_layer_is_one_graph_and_copies_no_weights(tmp_path, name):
    """`python -m tests.checks.shapes_report` has every family, its prefill and its vision tower."""
    check_shape(tmp_path, shallow(name), 1)


def check_shape(folder, config, *lengths, has_tower=False):
    """-> for each length, the step's kernels and its temporary bytes."""

    def is_wanted(shape):
        return of_length(*lengths)(shape) if shape.buckets else has_tower

    with mxfp4_dummies() if "quantization_config" in config else contextlib.nullcontext():
        worker, programs = trace_engine(folder, config, is_wanted=is_wanted, max_model_len=32_768)
    runner, arch, figures = worker.runner, worker.runner.model.arch, {}
    last = runner.params[f"layers_{arch.num_layers - 1}"]
    down = num_bytes(last["experts"]["down"]) / 16 if arch.expert_layers else num_bytes(last) / 8
    for at, program in enumerate(p for p in programs if p.name == "forward"):
        built = program.compile(folder / f"forward{at}")
        assert_one_graph_in_place(built, runner.state)
        assert built.num_calls("grouped_matmul") >= 2 * len(arch.expert_layers)
        figures[program.length] = built.num_kernels, temporary_bytes(built)
        allowed = max(down, CUBLAS_WORKSPACE) + program.length * token_bytes(arch)
        assert temporary_bytes(built) < allowed
    for at, program in enumerate({p.name: p for p in programs if p.name in STAGES}.values()):
        assert program.compile(folder / f"tower{at}").outside_graphs == []  # at its largest
    assert figures
    return figures


def mxfp4_dummies(describe=DummyTensors.describe):
    def describe_quantised(tensors, name, shape):
        if len(shape) < 3:
            return describe(tensors, name, shape)
        return describe_rows(lambda _: random_matrix("MXFP4", 1, shape[2]), shape)

    return mock.patch.object(DummyTensors, "describe", describe_quantised)


def test_the_flags_turn_every_fast_path_off(tmp_path):
    flags = [
        "fused_kernels",
        "cublas_matmuls",
        "large_prefill_tiles",
        "chunked_top_k",
        "graph_reuse",
    ]
    flags = dict.fromkeys(flags, False)
    _, programs = trace_engine(tmp_path, SHALLOW, is_wanted=of_length(128), **flags | POOL)
    assert not any(
        p.options != GPU_OPTIONS or p.name == "stage" or gpu_report.count_sorts(p.lowered)
        for p in programs
    )
    built = [build(programs, tmp_path, *key) for key in [("forward", 128), ("logprobs", 8)]]
    used = {
        name for name in KERNEL_NAMES.split("|") for program in built if program.num_calls(name)
    }
    assert used - {"prefill_attention"} == {"paged_attention"}


def test_lora_adds_no_second_graph_and_no_copy_of_the_pools(tmp_path):
    options = {"is_wanted": of_length(8), "enable_lora": True, "max_loras": 4}
    worker, programs = trace_engine(tmp_path, SHALLOW, **options | POOL)
    assert_one_graph_in_place(build(programs, tmp_path, "forward", 8), worker.runner.state)


def test_two_h100s_hold_half_each_and_gather_no_weights_or_kv(tmp_path):
    options = {"is_wanted": of_length(1, 8), "tensor_parallel_size": 2}
    worker, programs = trace_engine(tmp_path, SHALLOW, **options | POOL)
    runner = worker.runner
    built = build(programs, tmp_path, "forward", runner.token_buckets.pad(1))
    memory = built.executable.memory_analysis()
    assert memory.argument_size_in_bytes < 0.51 * num_bytes([runner.params, runner.state])
    assert memory.temp_size_in_bytes < 2**23
    assert "all-reduce" in built.executable.as_text()
    assert built.num_calls("add_norm") > built.num_calls("rope_store") > 0


def test_a_hedged_dspark_round_works_in_place(tmp_path):
    wanted = of_length(128, 512)
    worker, programs = trace_engine(tmp_path, SHALLOW, draft=DSPARK, is_wanted=wanted, **POOL)
    runner = worker.runner
    assert not any(gpu_report.count_sorts(program.lowered) for program in programs)
    for name, length in [("forward", 512), ("keep", None)]:
        assert_one_graph_in_place(build(programs, tmp_path, name, length), runner.state)
    own_pools = runner.state._replace(pools=runner.state.pools[runner.model.arch.num_layers :])
    assert_one_graph_in_place(build(programs, tmp_path, "run_blocks", 128), own_pools)
    for key in [("verify", 512), ("draft", 128, False)]:
        built = build(programs, tmp_path, *key)
        assert built.outside_graphs == []
        assert temporary_bytes(built) < working_bytes(runner.model.arch, runner.limits)


def test_an_mtp_round_loops_inside_its_graph_and_copies_no_pool(tmp_path):
    options = {"draft": "mtp", "max_num_seqs": 8, "is_wanted": of_length(8), **POOL}
    worker, programs = trace_engine(tmp_path, QWEN3_5_4B, **options)
    state = worker.runner.state
    assert not any(gpu_report.count_sorts(program.lowered) for program in programs)
    forward = build(programs, tmp_path, "forward", 8)
    assert_one_graph_in_place(
        forward, state._replace(pools=[*state.pools, state.target_states.by_page])
    )
    assert forward.num_calls("paged_attention") <= 1  # the head only writes its KV there
    loop = build(programs, tmp_path, "draft_chain", 8, False)
    assert_one_graph_in_place(loop, state._replace(pools=state.pools[-1:]))


@pytest.fixture(scope="module")
def qwen3_5_4b(tmp_path_factory):
    options = {"draft": "ngram", "num_speculative_tokens": 7, "max_num_seqs": 64, **POOL}
    return trace_engine(
        tmp_path_factory.mktemp("h100"), QWEN3_5_4B, is_wanted=of_length(64), **options
    )


def test_a_hedged_qwen3_5_4b_round_copies_no_state_and_loops_inside_its_graph(tmp_path, qwen3_5_4b):
    worker, programs = qwen3_5_4b
    state = worker.runner.state
    for key in [("forward", 64), ("keep",)]:
        built = build(programs, tmp_path, *key)
        assert_one_graph_in_place(built, state)
        assert temporary_bytes(built) < num_bytes(state.pools[0].states) / 2


def test_a_hybrid_prefill_has_no_loop_and_few_kernels(tmp_path):
    worker, programs = trace_engine(tmp_path, QWEN3_5_4B, is_wanted=of_length(2048), **POOL)
    built, cache = build(programs, tmp_path, "forward", 2048), worker.runner.state.pools[0]
    assert_one_graph_in_place(built, worker.runner.state)
    text = built.executable.as_text()
    assert " while(" not in text
    assert (built.num_calls("delta_spans"), built.num_kernels < 100) == (1, True)
    for dims in (cache.states.shape, cache.windows.shape):
        assert not re.search(rf"\[{','.join(map(str, dims))}\]\S* (copy|transpose)\(", text)


QWEN3_0_6B = QWEN3_4B | {"hidden_size": 1024, "num_hidden_layers": 28, "num_attention_heads": 16}


def fp8_pool_gib(folder, backend, **flags):
    flags |= {"kv_cache_dtype": "fp8", "gpu_kernels": backend, "is_wanted": lambda shape: False}
    worker, _ = trace_engine(folder, QWEN3_0_6B, **flags)
    return num_bytes(worker.runner.state.pools[0]) / 2**30


@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_an_fp8_pool_is_no_larger_than_its_kernels_can_address(tmp_path, backend):
    """On an H100 this model has room for 2.4 GiB a layer."""
    size = fp8_pool_gib(tmp_path, backend)
    assert size == 2 if backend == "triton" else size > 2.3


@pytest.mark.triton
def test_a_pool_or_weights_that_triton_cannot_address_are_refused_by_name(tmp_path):
    with pytest.raises(
        StartError, match="lower --kv-cache-tokens to 1048576, or use --gpu-kernels"
    ):
        fp8_pool_gib(tmp_path / "pool", "triton", kv_cache_tokens=1_100_000)
    experts = {"num_hidden_layers": 1, "num_experts": 512, "moe_intermediate_size": 1536}
    flags = {"quantization": "fp8", "gpu_kernels": "triton", "is_wanted": of_length(1)}
    with pytest.raises(StartError, match=r"grouped_matmul cannot address .* --gpu-kernels mosaic"):
        trace_engine(tmp_path / "experts", PUBLISHED["Qwen3-30B-A3B"] | experts, **flags | POOL)


@pytest.mark.parametrize("index", [0, 1], ids=["recurrent", "attention"])
def test_a_qwen3_5_4b_decision_layer_fits_the_memory_that_is_set_aside(qwen3_5_4b, index):
    runner, arch, length = qwen3_5_4b[0].runner, read_architecture(QWEN3_5_4B), DECISION_WINDOW
    mesh, layer = runner.ops.mesh, DecoderLayer(arch.layers[index], arch.norm_eps, runner.ops)
    stream = Stream(*(shape_on(mesh, (length, arch.hidden_size), t) for t in ("f4", "bfloat16")))
    rotation = Rotation(*[shape_on(mesh, (length, 32), "float32")] * 2)
    view = PackedView(PackedRows(*[shape_on(mesh, (256,))] * 2))
    params = {"params": runner.params[f"layers_{index}"]}
    memory = compile_for(
        mesh, jax.jit(layer.apply), params, stream, None, LayerContext(view, rotation, None, None)
    ).memory_analysis()
    assert memory.temp_size_in_bytes + 2 * num_bytes(stream) < length * token_bytes(arch)
