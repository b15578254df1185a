"""On a CPU, a token's id and logprobs have the same bits however the engine comes to them."""

import os
import subprocess
import sys

import pytest

from tests.helpers.exact import (
    check_adapters,
    check_crowd,
    check_model,
    check_retriever,
    each_alone,
    events,
    jobs_for,
    seeded_prompts,
)
from tests.helpers.quantised_models import WRITERS
from tests.helpers.retrieval import write_retriever
from tests.helpers.serving import ROOT, need_native_kernels, running
from tests.helpers.training import TRAINED, write_blurred, write_trained

ALONE = {"max_num_seqs": 1, "max_num_batched_tokens": 128, "enable_prefix_caching": False}
CROWD = {"max_num_seqs": 5, "max_num_batched_tokens": 32, "kv_cache_tokens": 176}
CROWD |= {"adaptive_speculation": False, "num_speculative_tokens": 4, "hedge": 2}
PRECISIONS = [
    {"dtype": "auto"},
    {"dtype": "bfloat16"},
    {"dtype": "float32"},
    {"dtype": "auto", "quantization": "int4", "kv_cache_dtype": "fp8"},
    {"dtype": "bfloat16", "quantization": "int8"},
    {"dtype": "auto", "quantization": "fp8"},
]
# Every family is here, so a new one cannot be left out. They take the precisions in turn.
CASES = [(name, PRECISIONS[at % len(PRECISIONS)]) for at, name in enumerate(TRAINED)]


@pytest.fixture(autouse=True)
def native():
    need_native_kernels()


def check_engines(model, draft, seed, **precision):
    """-> the jobs, what each gives alone, and the ways that the crowd has taken."""
    jobs = jobs_for(seeded_prompts(seed), 28)
    if seed != "phi3":  # whose short prompts would cross LongRoPE's threshold
        # Each ends at six pages, so no two fit the crowd's pool.
        jobs = [(ids, params | {"max_tokens": 96 - len(ids)}) for ids, params in jobs]
    with running(model, max_model_len=128, **ALONE | precision) as engine:
        engine.core.engine.runner.token_buckets.lengths = [1, 128]
        alone = each_alone(engine, jobs)
    with running(model, max_model_len=128, draft=draft, **CROWD | precision) as engine:
        check_crowd(engine, jobs, alone)
        return jobs, alone, events(engine)


@pytest.mark.parametrize(
    ("name", "precision"), CASES, ids=[f"{name} {' '.join(x.values())}" for name, x in CASES]
)
def test_every_family_alone_in_a_crowd_as_drafts_as_a_prompt_and_in_a_trainer(
    tmp_path, name, precision
):
    model, draft = write_trained(name, tmp_path / "model"), write_blurred(name, tmp_path / "draft")
    jobs, alone, counts = check_engines(model, draft, name, **precision)
    assert all(counts.values()), counts
    if precision.keys() == {"dtype"} and "mxfp4" not in name:  # `Model` holds no quantised weights
        check_model(model, precision["dtype"], jobs, alone)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_trainer_has_the_same_bits_under_a_gradient(tmp_path, dtype):
    model, jobs = write_trained("qwen3_5_moe", tmp_path), jobs_for(seeded_prompts(0), 8)
    with running(model, dtype=dtype, max_num_batched_tokens=8) as engine:
        alone = each_alone(engine, jobs)
    check_model(model, dtype, jobs, alone, under_gradient=True)


@pytest.mark.parametrize("name", WRITERS)
def test_every_stored_type_of_quantisation(tmp_path, name):
    check_engines(WRITERS[name](tmp_path / "model"), "ngram", name, dtype="auto")


@pytest.mark.parametrize(("name", "dtype"), [("llama", "auto"), ("qwen3_5_moe", "bfloat16")])
def test_with_any_neighbours_adapters(tmp_path, name, dtype):
    check_adapters(name, write_trained(name, tmp_path), 12, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "dtype"), [("bert", "auto"), ("bert-scorer", "bfloat16"), ("qwen3-embedding", "auto")]
)
def test_embeddings_and_scores(tmp_path, name, dtype):
    check_retriever(name, write_retriever(name, tmp_path / name), dtype)


def digest_of_check(model, precision, **variables):
    """Run the long check briefly, in a process with these variables."""
    command = [sys.executable, "-m", "tests.checks.exact_bits", model, "--tokens=1000"]
    options = {"cwd": ROOT, "env": os.environ | variables, "capture_output": True, "text": True}
    done = subprocess.run([*command, "--only", precision], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.partition("digest ")[2].split()[0]


def test_any_number_of_threads_and_any_optimisation_by_xla(tmp_path):
    """The other tests turn XLA's optimiser off, and it is what would fuse a product and a sum."""
    model = write_trained("gemma4-experts", tmp_path)
    optimised = digest_of_check(model, "auto", OMP_NUM_THREADS="1", XLA_FLAGS="")
    assert optimised == digest_of_check(model, "auto", OMP_NUM_THREADS="2")


def test_a_hybrid_in_bfloat16_with_xlas_optimiser(tmp_path):
    assert digest_of_check(write_trained("qwen3_5_moe", tmp_path), "bfloat16", XLA_FLAGS="")
