"""KV that comes back from the host or the disk gives the bits that computing it again does."""

import asyncio
import contextlib
import errno
import random
import stat
import threading
from pathlib import Path
from unittest import mock

import pytest

from jaxserve import LoRARequest, Model, SamplingParams
from jaxserve.checkpoint.fingerprint import fingerprint
from jaxserve.checkpoint.source import Source
from jaxserve.core.kv_store import identity, store
from jaxserve.core.kv_store.tiers import DiskTier, HostTier
from jaxserve.frontend.client.base import Caller, current_caller
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from tests.helpers import drafters
from tests.helpers.adapters import matrix_shapes, random_adapter
from tests.helpers.families import write_family
from tests.helpers.llms import client_of, shaken, start
from tests.helpers.serving import (
    TINY,
    assert_idle,
    assert_same_reply,
    generate,
    metric,
    running,
    speculation_counts,
    wait_until,
    wait_until_stored,
)
from tests.helpers.speculating import blurred_target, draft_flag

PROMPT, OTHER = (random.Random(seed).choices(range(1, 540), k=150) for seed in range(2))
ASKED = {"max_tokens": 30, "ignore_eos": True, "logprobs": 3}
SMALL = {"max_model_len": 256, "kv_cache_tokens": 256, "max_num_batched_tokens": 16}
DRAFTING = {"adaptive_speculation": False, "num_speculative_tokens": 3, "hedge": 1}


def with_chain_drafter(name):
    def options(folder):
        model, draft = drafters.write_pair(drafters.case(name), folder)
        return DRAFTING | {"model": model, "draft": draft, "language_model_only": True}

    return options


KINDS = {
    "plain": lambda _: {},
    "fp8 beside a block drafter": lambda _: (
        DRAFTING | {"draft": draft_flag("tiny-dspark"), "kv_cache_dtype": "fp8"}
    ),
    "draft model": lambda _: DRAFTING | {"draft": draft_flag("model")},
    "windows in bfloat16": lambda at: {"model": write_family("gemma3", at), "dtype": "bfloat16"},
    "only windows": lambda at: {"model": write_family("mistral", at)},
    "recurrent states and MTP": with_chain_drafter("mtp"),
    "two devices": lambda _: {"tensor_parallel_size": 2},
}


@contextlib.contextmanager
def on_disk(folder, **options):
    with running(**SMALL | {"kv_cache_dir": str(folder / "cache")} | options) as engine:
        yield engine


def files_in(folder):
    return sorted((folder / "cache").rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def evict(engine):
    wait_until_stored(engine)
    engine.core.engine.between_steps(engine.core.engine.clear_cache).result()


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_restart_a_prompt_and_its_next_turn_hit_with_the_same_bits(tmp_path, kind):
    options, answers = KINDS[kind](tmp_path), []
    for _ in range(2):
        with on_disk(tmp_path, **options) as engine:
            first = generate(engine, PROMPT, **ASKED)
            counts = speculation_counts(engine)
            if answers:
                evict(engine)
            salt = {} if answers else {"prompt_logprobs": 0}  # which reads no cache
            second = generate(engine, [*PROMPT, *first.token_ids, 7], **ASKED | salt)
            answers.append((first, second, counts))
    (cold, cold_turn, cold_counts), (warm, warm_turn, warm_counts) = answers
    assert [each.num_cached_tokens for each in (cold, cold_turn, warm)] == [0, 0, 144]
    assert warm_turn.num_cached_tokens == 176
    assert_same_reply(warm, cold)
    assert (warm_turn.token_ids, warm_turn.logprobs.values) == (
        cold_turn.token_ids,
        pytest.approx(cold_turn.logprobs.values, abs=1e-4 * (kind == "two devices")),
    )
    accepted = [counts["num_accepted_tokens"] for counts in (warm_counts, cold_counts)]
    # A draft model's KV is not stored, so it drafts only once it has caught up.
    assert accepted[0] > 0 if kind == "draft model" else accepted[0] == accepted[1]


@pytest.mark.parametrize("kind", ["windows in bfloat16", "recurrent states and MTP"])
def test_the_place_where_two_prompts_part_is_stored_too(tmp_path, kind):
    with running(**SMALL | KINDS[kind](tmp_path), kv_offloading_size=0.01) as engine:
        hits = []
        for ending in (OTHER[:70], OTHER[70:], OTHER[9:80]):
            hits.append(generate(engine, PROMPT[:100] + ending, max_tokens=1).num_cached_tokens)
            evict(engine)
    assert (hits[0], hits[2]) == (0, 96)


def test_the_host_keeps_what_the_pool_evicts_until_the_weights_change():
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=2, n=2)
    with start(**SMALL, kv_offloading_size=0.01) as llm:

        def ask():
            llm.generate([OTHER, OTHER[::-1]], params, use_tqdm=False)
            wait_until_stored(client_of(llm))
            return llm.generate(PROMPT, params, use_tqdm=False)[0]

        cold, warm = ask(), ask()
        assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 144)
        assert [x.logprobs for x in warm.outputs] == [x.logprobs for x in cold.outputs]
        assert metric(client_of(llm), "external_prefix_cache_hits_total") >= 144
        llm.update_weights(shaken(Model.load(TINY)[1]))
        assert (ask().num_cached_tokens, ask().num_cached_tokens) == (0, 144)


def test_a_pages_name_covers_all_that_its_bits_depend_on(tmp_path):
    def hits(**options):
        with on_disk(tmp_path, **options) as engine:
            return generate(engine, PROMPT, max_tokens=1).num_cached_tokens

    assert (hits(), hits(max_num_seqs=2, served_model_name="other", draft="ngram")) == (0, 144)
    changes = [{"model": blurred_target()}, {"dtype": "bfloat16"}, {"quantization": "int8"}]
    changes += [{"native_kernels": False}]
    assert [hits(**each) for each in changes] == [0] * len(changes)
    with mock.patch.object(identity, "_code_digest", return_value="other kernels"):
        assert hits() == 0


def test_the_fingerprint_covers_shards_wherever_the_index_puts_them(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "shards/a.bin"}}')
    (tmp_path / "shards").mkdir()
    prints = []
    for content in "ab":
        (tmp_path / "shards" / "a.bin").write_text(content)
        prints.append(fingerprint(Source(str(tmp_path))))
    assert prints[0] != prints[1]


def test_adapters_salts_and_keys_keep_apart_across_a_restart(tmp_path):
    made = [random_adapter(matrix_shapes(TINY), seed=seed) for seed in range(3)]
    loras = [LoRARequest(str(i), peft_config=c, lora_tensors=t) for i, (c, t) in enumerate(made)]
    options, found = SMALL | {"enable_lora": True, "kv_cache_dir": tmp_path}, []
    for order, salt in ((loras[:2], "a"), (loras[::-1], "b")):  # an adapter's id follows the order
        with start(**options) as llm:
            asked = [{"lora_request": each} for each in order] + [{"cache_salt": salt}, {}]
            found.append([llm.generate(PROMPT, **each)[0].num_cached_tokens for each in asked])
    assert found == [[0, 0, 0, 0], [0, 144, 144, 0, 144]]


def test_a_key_finds_only_its_own_pages_on_the_disk(tmp_path):
    with on_disk(tmp_path) as engine:
        found = []
        for owner in (b"a", b"b", b"a"):
            token = current_caller.set(Caller("label", owner))
            found.append(generate(engine, PROMPT, max_tokens=1).num_cached_tokens)
            current_caller.reset(token)
            evict(engine)
    assert found == [0, 0, 144]


DAMAGES = {
    "cut short": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path, other: path.write_bytes(b""),
    "not numbers": lambda path, other: path.write_bytes(
        path.read_bytes()[:100].ljust(path.stat().st_size, b"\xff")
    ),
    "another page's": lambda path, other: path.write_bytes(other.read_bytes()),
    "another format": lambda path, other: path.write_bytes(b"jxskv002" + path.read_bytes()[8:]),
    "gone": lambda path, other: path.unlink(),
}


def test_a_torn_or_foreign_file_is_a_miss_and_is_written_again(tmp_path):
    with on_disk(tmp_path) as engine:
        wanted = generate(engine, PROMPT, **ASKED)
        for name, damage in DAMAGES.items():
            evict(engine)
            damage(*files_in(tmp_path)[3:5])
            assert_same_reply(got := generate(engine, PROMPT, **ASKED), wanted)
            assert got.num_cached_tokens == 48, name
        evict(engine)
        assert generate(engine, PROMPT, **ASKED).num_cached_tokens == 144


def test_the_folder_is_private_and_bounded_and_keeps_the_start_of_a_prefix(tmp_path):
    (folder := tmp_path / "cache" / "kv-1").mkdir(parents=True, mode=0o777)
    (folder / "notes.txt").write_text("not the cache's")
    with on_disk(tmp_path) as engine:
        generate(engine, OTHER, max_tokens=1)
    bound = 6.5 * files_in(tmp_path)[0].stat().st_size
    with on_disk(tmp_path, kv_cache_dir_size=bound / 2**30) as engine:
        generate(engine, PROMPT, max_tokens=1)
        evict(engine)
        assert sum(path.stat().st_size for path in files_in(tmp_path)) <= bound
        assert generate(engine, PROMPT, max_tokens=1).num_cached_tokens == 80
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, files_in(tmp_path)[0])]
    assert (modes, (folder / "notes.txt").exists()) == ([0o700, 0o600], True)


def test_a_full_disk_costs_only_the_cache(tmp_path, tiny, caplog):
    full = OSError(errno.ENOSPC, "No space left on device")
    wanted = generate(tiny.engine, PROMPT, **ASKED)
    with (
        tiny.unaudited(),
        on_disk(tmp_path) as engine,
        mock.patch.object(Path, "replace", side_effect=full),
    ):
        for _ in range(2):
            assert_same_reply(generate(engine, PROMPT, **ASKED), wanted)
            evict(engine)
    assert (caplog.text.count("No space left"), [*tmp_path.glob("cache/*/*")]) == (1, [])


@contextlib.contextmanager
def stalled(tier, method):
    """-> an event that is set once a thread is stuck in that method."""
    entered, freed, usual = threading.Event(), threading.Event(), getattr(tier, method)

    def wait_first(*args):
        entered.set()
        freed.wait(120)
        return usual(*args)

    with mock.patch.object(tier, method, wait_first):
        try:
            yield entered
        finally:
            freed.set()


def test_steps_go_on_while_the_disk_is_stuck_and_a_restore_can_be_left(tmp_path):
    with on_disk(tmp_path, kv_cache_tokens=512) as engine:
        with stalled(DiskTier, "write") as is_writing:
            wanted = generate(engine, PROMPT, **ASKED)
            assert is_writing.is_set()
        evict(engine)
        with stalled(DiskTier, "read") as is_reading:
            requests = RequestBuilder(engine).prepare([PROMPT], SamplingParams(n=2))
            request_ids = engine.submit(requests, lambda _: None)
            wait_until(is_reading.is_set)
            engine.abort(request_ids[1:])
            assert len(generate(engine, OTHER, **ASKED).token_ids) == 30
            engine.abort(request_ids)
            assert_idle(engine)
        assert_same_reply(generate(engine, PROMPT, **ASKED), wanted)


def test_restores_from_a_stuck_disk_hold_up_no_other_and_are_given_up(tmp_path, monkeypatch):
    with on_disk(tmp_path, kv_cache_tokens=512) as engine:
        wanted = generate(engine, PROMPT, **ASKED)
        evict(engine)
        with stalled(DiskTier, "read") as is_reading:
            monkeypatch.setattr(store, "MAX_READ_SECONDS", 1000)
            requests = RequestBuilder(engine).prepare([PROMPT], SamplingParams(n=2))
            request_ids = engine.submit(requests, lambda _: None)
            wait_until(is_reading.is_set)
            assert len(generate(engine, OTHER, **ASKED).token_ids) == 30
            engine.abort(request_ids)
            assert_idle(engine)
            monkeypatch.setattr(store, "MAX_READ_SECONDS", 0.1)
            assert_same_reply(got := generate(engine, PROMPT, **ASKED), wanted)
            assert got.num_cached_tokens == 0


def test_a_sleep_in_the_middle_of_a_restore_loses_nothing():
    async def ask_and_sleep(engine, is_reading):
        asking = asyncio.create_task(asyncio.to_thread(generate, engine, PROMPT, **ASKED))
        await asyncio.to_thread(is_reading.wait)
        engine.core.sleep(1)
        return asking

    async def run(engine):
        with stalled(HostTier, "read") as is_reading:
            asking = await ask_and_sleep(engine, is_reading)
        engine.core.wake_up()
        return await asking

    with running(**SMALL, kv_offloading_size=0.01) as engine:
        wanted = generate(engine, PROMPT, **ASKED)
        evict(engine)
        assert_same_reply(asyncio.run(run(engine)), wanted)
