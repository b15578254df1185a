"""Quantised models in the engine: the answers of their own values, with every other feature."""

import json
import threading

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, SamplingParams
from jaxserve.checkpoint.quantisation.rounding import quantise
from jaxserve.checkpoint.source import Source
from jaxserve.checkpoint.tensors import SafetensorsFolder
from jaxserve.core.loading import params
from jaxserve.offline.convert import convert
from pallas_kernels.backends import installed_backends
from tests.checkpoint.test_published import write_published
from tests.helpers.kernels import PALLAS
from tests.helpers.quantised import float_copy, read_values, values_of, write_gguf
from tests.helpers.quantised_models import WRITERS
from tests.helpers.serving import (
    COUNT,
    OPTIONS,
    TINY,
    Served,
    assert_same_reply,
    few_programs,
    generate,
    generate_together,
    metric,
    mixed_jobs,
    running,
    speculation_counts,
    start_engine,
)
from tests.helpers.speculating import draft_flag

ONE_SHAPE = {"max_num_batched_tokens": 8, "max_num_seqs": 2}
DRAFTING = {"adaptive_speculation": False, "num_speculative_tokens": 3, "hedge": 1}
PROMPT = list(range(3, 540, 17))


def logprobs(model, **options):
    with running(model, **ONE_SHAPE | options) as engine:
        reply = generate(engine, PROMPT, max_tokens=0, prompt_logprobs=0)
    return np.array([entry.logprob for entry in reply.prompt_logprobs])


def num_bytes(tree):
    return sum(array.nbytes for array in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", WRITERS)
def test_every_path_computes_with_the_stored_values(tmp_path, name):
    model = WRITERS[name](tmp_path / "quantised")
    wanted = logprobs(float_copy(model, tmp_path / "floats"))
    split = {"tensor_parallel_size": min(jax.device_count(), 2 if name == "fp8" else 4)}
    is_interpreted = name == "k types" and "triton" in installed_backends()
    for options in ({}, split | {"attention_backend": "pallas" if is_interpreted else "xla"}):
        np.testing.assert_allclose(logprobs(model, **options), wanted, atol=1e-3)
    assert np.abs(logprobs(model, dtype="auto") - wanted).mean() < 0.25  # a wrong model: over 1


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.006), ("int4", 0.09), ("fp8", 0.03)])
def test_rounding_is_as_fine_as_the_bits_allow(kind, bound):
    values = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
    values[0], values[1, :32], values[2] = 0, 3, np.abs(values[2]) / 8
    got = values_of(quantise(kind, values))
    assert not got[0].any()
    assert np.linalg.norm(got - values) < bound * np.linalg.norm(values)


@pytest.mark.parametrize(("kind", "share"), [("int8", 0.56), ("int4", 0.4), ("fp8", 0.56)])
def test_what_is_quantised_on_loading_stays_quantised_and_can_be_stored(tmp_path, kind, share):
    with running(quantization=kind, dtype="auto", **ONE_SHAPE) as engine:
        reply = generate(engine, COUNT["prompt_ids"], logprobs=0)
        held = num_bytes(engine.core.engine.runner.params)
    assert reply.token_ids == COUNT["output_ids"]
    assert held < share * (TINY / "model.safetensors").stat().st_size
    convert(Source(str(TINY)), tmp_path, kind)
    assert json.loads((tmp_path / "jaxserve.json").read_bytes())["format_version"] == 2
    with running(tmp_path, dtype="auto", **ONE_SHAPE) as engine:
        assert generate(engine, COUNT["prompt_ids"], logprobs=0).logprobs == reply.logprobs


def test_a_published_format_is_converted_whole_and_is_rounded_again_only_to_fewer_bits(tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    for index, (form, kind, is_same) in enumerate(
        [("gptq-4-desc-act", None, True), ("awq", "int8", True), ("gptq-8", "int4", False)]
    ):
        model = write_published(form, tmp_path / form)
        convert(Source(str(model)), tmp_path / str(index), kind)
        error = np.abs(read_values(tmp_path / str(index))[name] - read_values(model)[name]).max()
        assert (error == 0, error < 0.05) == (is_same, True)


def test_speculation_caching_and_devices_change_nothing():
    jobs = [(prompt, options | {"prompt_logprobs": None}) for prompt, options in mixed_jobs(4)]
    jobs += [([5] * 40, {"logit_bias": {5: 100}, "logprobs": 1, "max_tokens": 20})]
    options = ONE_SHAPE | {"quantization": "int4"}
    with running(**options, enable_prefix_caching=False) as engine:
        wanted = generate_together(engine, jobs)
    size = min(jax.device_count(), 2)
    with running(
        **options | DRAFTING, draft=draft_flag("tiny-dspark"), tensor_parallel_size=size
    ) as engine:
        for _ in range(2):
            for got, reply in zip(generate_together(engine, jobs), wanted, strict=True):
                assert_same_reply(got, reply, atol=1e-3)
        assert speculation_counts(engine)["num_accepted_tokens"] > 0
        assert metric(engine, "prefix_cache_hits_total") > 0
        leaves = jax.tree.leaves(engine.core.engine.runner.params)
        shard_bytes = sum(array.addressable_shards[0].data.nbytes for array in leaves)
        assert shard_bytes < (1 / size + 0.15) * num_bytes(leaves)


@pytest.mark.parametrize("backend", ["auto", PALLAS])
def test_an_fp8_pool_has_a_byte_for_each_value_under_hedged_drafts(backend):
    options = ONE_SHAPE | DRAFTING | {"draft": draft_flag("tiny-dspark"), "kv_cache_tokens": 512}
    with running(kv_cache_dtype="fp8", attention_backend=backend, **options) as engine:
        assert generate(engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]
        assert speculation_counts(engine)["num_accepted_tokens"] > 0
        pools = engine.core.engine.runner.state.pools
        assert num_bytes(pools) == sum(pool.size for pool in pools)


def test_twice_the_tokens_fit_in_fp8(monkeypatch):
    monkeypatch.setattr("jaxserve.core.loading.capacity.MAX_CPU_POOL_BYTES", 2**20)
    if jax.default_backend() != "cpu":
        pytest.skip("a card's pool is sized from its free memory")
    counts = []
    for kind in ("auto", "fp8"):
        with running(dtype="bfloat16", kv_cache_dtype=kind, max_num_seqs=32) as engine:
            counts.append(engine.limits.num_pages)
    assert counts[1] // 2 == counts[0]


def test_a_swap_to_a_gguf_file_and_new_weights_that_are_quantised_too(tmp_path):
    with Served(start_engine(**ONE_SHAPE), enable_admin=True) as served, few_programs():
        path = write_gguf(TINY, tmp_path / "a.gguf")
        served.json("/v1/models/load", {"model": str(path)})
        text = served.complete(COUNT["prompt_ids"], max_tokens=200)["choices"][0]["text"]
        assert text + "<|im_end|>" == COUNT["text"]
    options = OPTIONS | ONE_SHAPE | {"quantization": "int4"}
    with few_programs(), LLM(str(TINY), **options) as llm:

        def total_logprob():
            greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
            return llm.generate([COUNT["prompt_ids"]], greedy)[0].outputs[0].cumulative_logprob

        before, tensors = total_logprob(), load_file(TINY / "model.safetensors")
        llm.update_weights({name: -array for name, array in tensors.items()})
        assert total_logprob() != before
        llm.update_weights(tensors)
        assert total_logprob() == before


def test_threads_wait_so_that_few_tensors_are_held_at_once(monkeypatch):
    monkeypatch.setattr(params, "MAX_LOADING_VALUES", 1)
    monkeypatch.setattr("jaxserve.core.loading.model_worker.startup_threads", lambda _: 4)
    one_at_a_time, read = threading.Lock(), SafetensorsFolder.read_raw

    def alone(*arguments):
        assert one_at_a_time.acquire(blocking=False)
        threading.Event().wait(0.01)
        one_at_a_time.release()
        return read(*arguments)

    monkeypatch.setattr(SafetensorsFolder, "read_raw", alone)
    assert np.isfinite(logprobs(TINY)).all()
