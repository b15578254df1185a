"""Every family against the float32 logprobs of transformers."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.source import Source
from jaxserve.config import EngineConfig, Limits
from jaxserve.core.loading.capacity import count_pages
from jaxserve.offline.convert import convert
from tests.helpers.families import FAMILIES, FOLDER, NUM_OUTPUT, PROMPTS, stored, write_family
from tests.helpers.kernels import of_backend
from tests.helpers.quantised import float_copy
from tests.helpers.serving import assert_same_reply, generate, generate_together, metric, running
from tests.helpers.training import write_blurred

SCORED = {"max_tokens": NUM_OUTPUT, "ignore_eos": True, "logprobs": 0}
SMALL = {"max_model_len": 160, "max_num_seqs": 4}
# An engine whose steps hold 8 tokens has one bucket, so it compiles the model once.
ONE_BUCKET = SMALL | {"max_num_batched_tokens": 8}
DRAFTING = {"adaptive_speculation": False, "num_speculative_tokens": 4, "hedge": 2}


def check(engine, name, *, copies=1, atol=1e-4, prompt_logprobs=0):
    """All prompts at once. Steps are short, so they are chunked, and decode in a crowd."""
    jobs = [(prompt, SCORED | {"prompt_logprobs": prompt_logprobs}) for prompt in PROMPTS] * copies
    replies = generate_together(engine, jobs)
    for reply, wanted in zip(replies, stored(name)["replies"] * copies, strict=True):
        logprobs = [*reply.prompt_logprobs.values, *reply.logprobs.values]
        np.testing.assert_allclose(
            logprobs, wanted["logprobs"][-len(logprobs) :], atol=atol, rtol=0
        )
        assert reply.token_ids == wanted["output_ids"]
    return replies


@pytest.mark.parametrize("name", FAMILIES)
def test_it_matches_in_a_crowd_and_from_the_cache(tmp_path, name, caplog):
    with running(write_family(name, tmp_path), **SMALL) as engine:
        check(engine, name)
        assert check(engine, name, prompt_logprobs=None)[0].num_cached_tokens == 96
    assert "no use for" not in caplog.text


@pytest.mark.parametrize(
    ("name", "options"),
    [
        of_backend("triton", "gemma4", {"attention_backend": "pallas"}),
        of_backend("triton", "gpt_oss-mxfp4", {"attention_backend": "pallas"}),
        ("gpt_oss-mxfp4", {"tensor_parallel_size": 2}),
        ("gemma4-experts", {"tensor_parallel_size": 2}),
        ("qwen3_moe", {"tensor_parallel_size": 4}),  # which does not divide its experts
        ("olmo2", {"tensor_parallel_size": 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_other_kernels_and_meshes_match(tmp_path, name, options):
    with running(write_family(name, tmp_path), **ONE_BUCKET | options) as engine:
        check(engine, name)
        if options.get("tensor_parallel_size") == 2:
            experts = engine.core.engine.runner.params["layers_0"]["experts"]["down"]["matrices"]
            for array in jax.tree.leaves(experts):
                assert len(array.addressable_data(0)) == len(array) // 2


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.gguf")))
def test_the_file_that_llama_cpp_writes_matches(name, caplog):
    with running(FOLDER / f"{name}.gguf", **ONE_BUCKET) as engine:
        check(engine, name)
    assert "no use for" not in caplog.text


def test_preemption_and_hedges_hold_where_longrope_changes_every_key(tmp_path):
    model = write_family("phi3", tmp_path / "target")
    draft = write_blurred("phi3", tmp_path / "draft")
    sampled = {"temperature": 1.5, "max_tokens": 90, "ignore_eos": True, "logprobs": 0}
    jobs = [(PROMPTS[seed % 2 + 1], sampled | {"seed": seed}) for seed in range(8)]
    with running(model, **ONE_BUCKET) as engine:
        alone = [generate(engine, prompt, **params) for prompt, params in jobs]
    with running(model, draft=draft, kv_cache_tokens=176, **SMALL | DRAFTING) as engine:
        for got, wanted in zip(generate_together(engine, jobs), alone, strict=True):
            assert_same_reply(got, wanted)
        assert metric(engine, "num_preemptions_total")
        assert metric(engine, "spec_decode_hedge_wins_total")


def test_a_windowed_layer_holds_pages_only_for_its_window(tmp_path):
    with running(write_family("gemma3-multimodal", tmp_path), max_num_seqs=1) as engine:
        sliding, full = engine.core.engine.runner.state.pools
        with_room = engine.core.engine.scheduler.windows.pool
        launch, held = engine.core.engine.runner.launch, []
        engine.core.engine.runner.launch = lambda plan: (
            held.append(with_room.num_pages - with_room.num_free) or launch(plan)
        )
        assert (
            len(generate(engine, PROMPTS[0] * 4, max_tokens=100, ignore_eos=True).token_ids) == 100
        )
    assert max(held) <= 5  # of the sequence's 32
    assert sliding.shape[2] == with_room.num_pages <= full.shape[2]


@pytest.mark.parametrize(("name", "kind"), [("qwen3_moe", "int4"), ("gpt_oss-mxfp4", None)])
def test_experts_stay_quantised_and_survive_conversion(tmp_path, name, kind):
    converted = tmp_path / "converted"
    convert(Source(str(write_family(name, tmp_path / "source"))), converted, kind)
    logprobs, sizes = [], []
    for model in (converted, float_copy(converted, tmp_path / "floats")):
        with running(model, **ONE_BUCKET) as engine:
            logprobs.append(
                generate(engine, PROMPTS[0], max_tokens=0, prompt_logprobs=0).prompt_logprobs.values
            )
            experts = engine.core.engine.runner.params["layers_0"]["experts"]["gate_up"]["matrices"]
            sizes.append(sum(array.nbytes for array in jax.tree.leaves(experts)))
    np.testing.assert_allclose(*logprobs, atol=1e-4)
    assert sizes[0] < sizes[1] / 5


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_experts_load_stacked_or_apart(tmp_path, name):
    path = write_family(name, tmp_path) / "model.safetensors"
    tensors = load_file(path)
    for stem in {
        key.partition(".experts.")[0] + ".experts" for key in tensors if ".experts." in key
    }:
        gate, up, down = (
            np.stack([tensors.pop(f"{stem}.{index}.{part}_proj.weight") for index in range(6)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": np.hstack([gate, up]), f"{stem}.down_proj": down}
    save_file(tensors, path)
    with running(tmp_path, **ONE_BUCKET) as engine:
        check(engine, name)


def test_a_stacked_head_for_drafts_does_not_make_the_layers_stacked(tmp_path):
    path = write_family("qwen3_moe", tmp_path) / "model.safetensors"
    save_file(load_file(path) | {"mtp.layers.0.mlp.experts.gate_up_proj": np.ones(1, "f4")}, path)
    with running(tmp_path, **ONE_BUCKET) as engine:
        check(engine, "qwen3_moe")


@pytest.mark.parametrize(
    ("flags", "budget", "room"),
    [({}, 13, 13), ({"kv_cache_tokens": 65_536}, 13, 13), ({"max_model_len": 65_536}, 2, 20)],
)
def test_a_large_gemma_gets_long_requests_and_several_windows(flags, budget, room):
    limits, sizes = Limits(65_536, 32, 2048, 0, sliding_window=1024), (1_310_720, 13_107_200)
    counts = count_pages(EngineConfig(**flags), limits, budget << 30, room << 30, *sizes)
    assert np.dot(counts, sizes) <= room << 30
    assert counts[0] == 4096 or (counts[0] > 4096 and not flags)
    assert counts[1] >= 4 * 64
