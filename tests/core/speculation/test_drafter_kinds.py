"""MTP, DFlash 2, Gemma's assistants and EAGLE-3. A mistake in one would only lower acceptance."""

import contextlib
import functools
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.source import Source
from jaxserve.errors import StartError
from jaxserve.offline.convert import convert
from tests.helpers.drafters import (
    CASES,
    FOLDER,
    NUM_DRAFTS,
    NUM_OUTPUT,
    PROMPTS,
    case,
    drafter_tensor,
    write_pair,
)
from tests.helpers.families import write_family
from tests.helpers.media_cases import image_url, pixels
from tests.helpers.random_qwen3_5 import write_qwen3_5
from tests.helpers.serving import (
    OWN_TOLERANCE,
    TINY,
    Served,
    assert_same_reply,
    edited_copy,
    generate,
    generate_together,
    mixed_jobs,
    running,
    speculation_counts,
    start_engine,
)
from tests.helpers.speculating import cached_kv, recorded_picks, recorded_rounds

SCRATCH = tempfile.TemporaryDirectory()
SIZES = {"max_num_batched_tokens": 16, "max_num_seqs": 3, "max_model_len": 192}
ALWAYS = {"adaptive_speculation": False, "num_speculative_tokens": NUM_DRAFTS}
ONE_OF_EACH = ["mtp", "mtp-deepseek", "dflash2", "assistant", "eagle3.1"]
# The noise outweighs the logits, so even a random drafter is often right.
HOT = {"temperature": 2, "seed": 1, "ignore_eos": True, "logprobs": 1}


def hot(name):
    """tiny-qwen3 is too sure of itself for that, so it is also held to tokens that EAGLE has."""
    token_ids = (drafter_tensor("d2t", [200], 576) + np.arange(200))[:3].tolist()
    return HOT | {"logit_bias": dict.fromkeys(token_ids, 100)} if "eagle" in name else HOT


@functools.cache
def pair(name):
    return write_pair(case(name), Path(SCRATCH.name) / name)


def drafting(name, **options):
    model, draft = pair(name)
    return running(**{"model": model, "draft": draft, "hedge": 2} | SIZES | ALWAYS | options)


@pytest.fixture(scope="module")
def engines():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(drafting(name, kv_cache_tokens=192)))


def assert_drafts_match(engine, name, atol=2e-3):
    """Each prompt cold, and then with its first pages in the cache. -> the cached tokens."""
    num_cached = 0
    for prompt, wanted in [*zip(PROMPTS, case(name)["replies"], strict=True)] * 2:
        with recorded_picks(engine) as rounds:
            reply = generate(engine, prompt, max_tokens=NUM_OUTPUT, ignore_eos=True)
        assert reply.token_ids == wanted["output_ids"]
        assert len(rounds) > NUM_OUTPUT // 2  # nearly all of them follow a rejection
        for position, picks in rounds:
            reference = wanted["rounds"][position - len(prompt)]
            assert picks.token_id[0].tolist() == reference["drafts"]
            np.testing.assert_allclose(picks.logit[0], reference["logits"], atol=atol)
        num_cached += reply.num_cached_tokens
    return num_cached


@pytest.mark.parametrize("name", CASES)
def test_drafts_match_the_reference_cold_after_rejections_and_after_a_prefix_hit(engines, name):
    assert assert_drafts_match(engines(name), name) == 32


def test_an_mtp_head_is_read_from_the_gguf_file_that_llama_cpp_wrote():
    """Here --draft names the model again, as vLLM's users may."""
    with drafting("mtp", model=FOLDER / "mtp.gguf", draft=str(FOLDER / "mtp.gguf")) as engine:
        assert_drafts_match(engine, "mtp")


@pytest.mark.parametrize("name", ["assistant-centroids", "eagle3"])
def test_a_converted_drafter_drafts_the_same(tmp_path, name):
    convert(Source(pair(name)[1]), tmp_path / "converted")
    with drafting(name, draft=str(tmp_path / "converted")) as engine:
        assert_drafts_match(engine, name)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_two_devices_draft_the_same(name):
    with drafting(name, tensor_parallel_size=2, max_num_batched_tokens=8) as engine:
        assert_drafts_match(engine, name)


def one_draft(load, gains, *_):
    """Of the lead alone, so that no hedge wins."""
    return np.broadcast_to(np.arange(gains.shape[1]) == 0, gains.shape[:2]).astype(int)


@pytest.mark.parametrize("name", ["mtp", "assistant", "eagle3.1"])
def test_drafts_do_not_depend_on_which_earlier_ones_were_kept(engines, name):
    engine, job = engines(name), hot(name) | {"max_tokens": 150}
    with recorded_picks(engine) as hedged, recorded_rounds(engine) as rounds:
        generate(engine, PROMPTS[0], **job)
    assert any(result.winner for _, result in rounds)
    assert any(len(result.token_ids) > 2 for _, result in rounds)
    policy = engine.core.engine.speculator.policy
    with mock.patch.object(policy, "select", one_draft), recorded_picks(engine) as single:
        generate(engine, PROMPTS[0], **job)
    runs = dict(hedged), dict(single)
    shared = runs[0].keys() & runs[1].keys()
    assert len(shared) > 20
    for position in shared:
        got, wanted = (run[position].logit[0] for run in runs)
        np.testing.assert_allclose(got, wanted, atol=OWN_TOLERANCE, rtol=0)


def test_a_page_that_is_shared_within_one_step_gives_the_drafter_the_same_kv():
    def drafter_kv(engine, prompts):
        generate_together(engine, [(prompt, {"max_tokens": 1}) for prompt in prompts])
        return cached_kv(engine, engine.core.engine.runner, prompts[-1], layers=slice(-1, None))

    first, second = PROMPTS[1][:17], PROMPTS[1][:16] + PROMPTS[1][20:37]
    with drafting("eagle3", max_num_batched_tokens=64) as engine:
        shared = drafter_kv(engine, [first, second])
        engine.core.engine.between_steps(engine.core.engine.clear_cache).result()
        np.testing.assert_allclose(shared, drafter_kv(engine, [second]), atol=OWN_TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_crowd_with_every_option_and_a_grammar_gets_the_plain_replies(engines, name):
    jobs = [
        (ids[:80], params | {"max_tokens": min(params["max_tokens"], 60)})
        for ids, params in mixed_jobs(8)
    ]
    jobs += [(prompt, hot(name) | {"max_tokens": 90, "stop_token_ids": [13]}) for prompt in PROMPTS]
    regex = HOT | {"structured_outputs": {"regex": "[a-m ]{40}"}, "ignore_eos": False}

    def replies(engine):
        with Served(engine) as server:
            text = server.complete(PROMPTS[0], max_tokens=50, **regex)["choices"][0]["text"]
            server.engine = None  # so that it is not closed
        return text, generate_together(engine, jobs)

    with running(pair(name)[0], **SIZES) as plain:
        wanted_text, wanted = replies(plain)
    engine, before = engines(name), speculation_counts(engines(name))
    text, got = replies(engine)
    assert (text, len(text)) == (wanted_text, 40)
    for reply, plain_reply in zip(got, wanted, strict=True):
        assert_same_reply(reply, plain_reply)
    assert (speculation_counts(engine) - before)["num_accepted_tokens"] > 0


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_quantised_target_with_an_fp8_cache_gives_its_plain_reply(name):
    options = {"dtype": "auto", "quantization": "int8", "kv_cache_dtype": "fp8"} | SIZES
    options |= {"max_num_batched_tokens": 8}
    with running(pair(name)[0], **options) as plain:
        wanted = generate(plain, PROMPTS[0], max_tokens=150, **hot(name))
    with drafting(name, **options) as engine:
        assert_same_reply(generate(engine, PROMPTS[0], max_tokens=150, **hot(name)), wanted)
        assert speculation_counts(engine)["num_accepted_tokens"] > 0


def test_after_an_image_an_mtp_head_drafts_at_the_positions_that_it_follows_at(tmp_path):
    """So the KV that drafting writes for the newest token is what the target's step writes."""
    written = []

    def launch(plan):
        before = np.array(runner.state.pools[-1])
        step = usual_launch(plan)
        if plan.drafts:
            position, page = int(runner.slots.length[0]), core.scheduler.slots.sequences[0].pages
            at = np.s_[:, :, page[position // 16], position % 16]
            written.append((before[at], np.asarray(runner.state.pools[-1])[at]))
        return step

    options = {"load_format": "dummy", "hedge": 0, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    with Served(start_engine(write_qwen3_5(tmp_path), draft="mtp", **ALWAYS | options)) as server:
        core = server.engine.core.engine
        runner, usual_launch = core.runner, core.runner.launch
        part = {"type": "image_url", "image_url": {"url": image_url(pixels(160, 160))}}
        with mock.patch.object(runner, "launch", launch):
            server.chat([{"role": "user", "content": [part]}], max_tokens=6, ignore_eos=True)
        assert core.scheduler.slots.position_shift[0] < 0
    np.testing.assert_allclose(*written[0], atol=1e-4)


def test_a_model_without_an_mtp_head_is_refused(tmp_path):
    bare = write_family("qwen3_5_moe", tmp_path / "bare")
    for model, cause in [
        (TINY, "has no MTP head"),
        (bare, "saved without its MTP head"),
        (
            edited_copy(bare, tmp_path / "deep", mtp_num_hidden_layers=2),
            "mtp_num_hidden_layers = 2",
        ),
        (
            edited_copy(TINY, tmp_path / "other", num_nextn_predict_layers=1),
            "MTP head of qwen3 is not",
        ),
    ]:
        with pytest.raises(StartError, match=f"^--draft mtp: .*{cause}"):
            start_engine(model, draft="mtp")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("eagle3", {"eagle_config": {}}, r"layer_ids \[1, 1, 0\] must rise"),
        ("eagle3", {"model_type": "deepseek_v3"}, "model_type = deepseek_v3"),
        ("eagle3", {"vocab_size": 600}, "vocab_size is 600"),
        ("eagle3.1", {"fc_norm": False, "norm_before_fc": True}, "input_norm.weight is missing"),
        ("assistant", {"backbone_hidden_size": 48}, "backbone_hidden_size is 48"),
        ("assistant-centroids", {"num_centroids": 7}, "num_centroids must divide"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tmp_path, name, changes, cause):
    model, draft = pair(name)
    with pytest.raises(StartError, match=f"^--draft .*{cause}"):
        start_engine(model, draft=str(edited_copy(draft, tmp_path, **changes)))


def test_qwen3_nexts_head_loads_under_the_names_that_qwen3_5_kept(tmp_path):
    path = write_family("qwen3_next", tmp_path) / "model.safetensors"
    tensors = load_file(path)
    layer = next(name.partition("self_attn")[0] for name in tensors if "self_attn" in name)
    norm = tensors["model.norm.weight"]
    head = {k.replace(layer, "mtp.layers.0."): v for k, v in tensors.items() if k.startswith(layer)}
    head |= {
        f"mtp.{x}.weight": norm for x in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    head["mtp.fc.weight"] = np.eye(len(norm), 2 * len(norm), dtype=norm.dtype)
    save_file(tensors | head, path)
    with running(tmp_path, draft="mtp", adaptive_speculation=False) as engine:
        reply = generate(engine, [5, 6, 7], max_tokens=9, ignore_eos=True)
        assert (len(reply.token_ids), speculation_counts(engine)["num_drafts"] > 0) == (9, True)
