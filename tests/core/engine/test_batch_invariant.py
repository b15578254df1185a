"""--batch-invariant gives a GPU's kernels the CPU's promise. With no card they are interpreted."""

import jax
import pytest

from jaxserve.cli.main import main
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from tests.helpers.exact import (
    check_adapters,
    check_crowd,
    check_retriever,
    each_alone,
    events,
    jobs_for,
    seeded_prompts,
)
from tests.helpers.families import PROMPTS, stored
from tests.helpers.llms import assert_close
from tests.helpers.retrieval import write_retriever
from tests.helpers.serving import TINY, generate, need_native_kernels, running, start_engine
from tests.helpers.training import write_trained

FLAGS = {"batch_invariant": True, "attention_backend": "pallas"}
# Mosaic's interpreter is too slow for whole replies. tests/pallas_kernels has its kernels.
on_triton = pytest.mark.triton


@on_triton
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt_oss", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),  # experts, windows and sinks
        ("olmo2", {"quantization": "int4", "tensor_parallel_size": min(jax.device_count(), 4)}),
    ],
)
def test_alone_in_a_crowd_as_drafts_and_as_a_prompt(tmp_path, name, options):
    model, jobs = write_trained(name, tmp_path), jobs_for(seeded_prompts(name, (17, 24)), 6)
    jobs.append(([5] * 9, jobs[0][1] | {"logit_bias": {5: 100}}))  # whose n-gram drafts are right
    drafting = {"draft": "ngram", "adaptive_speculation": False, "num_speculative_tokens": 3}
    with running(model, max_model_len=48, **FLAGS | drafting | options) as engine:
        runner = engine.core.engine.runner
        assert runner.limits.num_chains == 1
        runner.token_buckets.lengths = [1, 32]
        check_crowd(engine, jobs, each_alone(engine, jobs))
        assert all(events(engine)[way] for way in ("cached tokens", "accepted drafts"))


@on_triton
def test_its_own_norms_and_matmuls_match_transformers(tmp_path):
    with running(write_trained("gemma4", tmp_path), max_num_batched_tokens=8, **FLAGS) as engine:
        got = generate(engine, PROMPTS[1], max_tokens=0, prompt_logprobs=0).prompt_logprobs.values
    assert_close(got, stored("gemma4")["replies"][1]["logprobs"][: len(got)])


@on_triton
def test_with_any_neighbours_adapters(tmp_path):
    check_adapters("qwen2", write_trained("qwen2", tmp_path), 2, max_num_batched_tokens=8, **FLAGS)


@on_triton
def test_embeddings(tmp_path):
    check_retriever("bert", write_retriever("bert", tmp_path / "bert"), "float32", **FLAGS)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen3_5", {}, "Gated DeltaNet"),
        ("llama", {"draft": "ngram", "hedge": 2}, "--hedge"),
        ("llama", {"fused_kernels": False}, "--no-fused-kernels"),
        ("llama", {"attention_backend": "xla"}, "XLA's kernels"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(tmp_path, name, options, cause):
    with pytest.raises(StartError, match=f"--batch-invariant.*{cause}"):
        start_engine(write_trained(name, tmp_path), **FLAGS | options)


def test_the_native_kernels_already_keep_it_with_hedges_and_hybrids(tmp_path):
    need_native_kernels()
    options = {"batch_invariant": True, "draft": "ngram", "hedge": 2}
    with running(write_trained("qwen3_5", tmp_path), **options) as engine:
        assert engine.limits.num_chains == 3


def test_vllms_variable_turns_it_on_and_the_flag_overrides_that(monkeypatch, tmp_path, capsys):
    assert not EngineConfig().batch_invariant
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert EngineConfig().batch_invariant
    (tmp_path / "in").write_text('{"prompt": "a"}')
    command = [
        "batch",
        "-i",
        str(tmp_path / "in"),
        "-o",
        str(tmp_path / "out"),
        "--model",
        str(TINY),
    ]
    command += ["--attention-backend=xla", "--kv-cache-tokens=16", "--max-model-len=32"]
    for flags, cause in [([], "--batch-invariant"), (["--no-batch-invariant"], "--max-model-len")]:
        assert (main(command + flags), cause in capsys.readouterr().err) == (1, True)
