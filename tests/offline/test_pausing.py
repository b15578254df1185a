"""Pausing an `LLM`, and updating its weights while requests are in flight."""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import Model, SamplingParams
from jaxserve.core.loading import model_worker
from jaxserve.core.runtime.compiling.warmup import num_compilations
from tests.helpers.families import PROMPTS
from tests.helpers.llms import ONE_BUCKET, PROMPT, client_of, interrupted, shaken, start
from tests.helpers.serving import TINY, assert_idle, edited_copy, exactly, few_programs, wait_until
from tests.helpers.training import write_trained

LONG = SamplingParams(max_tokens=60, seed=1, ignore_eos=True, logprobs=0, flat_logprobs=True)


@functools.cache
def reference():
    return Model.load(TINY)


@pytest.fixture(scope="module")
def shared_llm():
    with start(warm=True, draft="ngram", adaptive_speculation=False) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    shared_llm.update_weights(reference()[1], version=0)
    yield shared_llm
    shared_llm.resume_generation()
    assert_idle(client_of(shared_llm))


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def choices(llm, prompts=PROMPT, params=LONG, **fields):
    results = llm.generate(prompts, params, use_tqdm=False, **fields)
    return [choice for result in results for choice in result.outputs]


def paused_at(llm, num_steps, mode, threads, call):
    """Start `call`, and pause during that step. Returns its future, and the steps launched."""
    pause = functools.partial(llm.pause_generation, mode=mode)
    with interrupted(client_of(llm).core.engine, num_steps, pause) as (pausing, plans):
        running = threads.submit(call)
        pausing.result(60)
    assert llm.is_paused()
    return running, len(plans)


def test_keep_stops_within_a_step_and_changes_no_reply(llm, threads):
    (wanted,) = choices(llm)
    running, num_steps = paused_at(llm, 5, "keep", threads, lambda: choices(llm))
    later = threads.submit(choices, llm)
    scheduler = client_of(llm).core.engine.scheduler
    wait_until(lambda: scheduler.waiting)
    assert (num_steps, running.done(), later.done(), scheduler.num_running) == (5, False, False, 1)
    with interrupted(client_of(llm).core.engine, 0, None) as (_, plans):
        llm.resume_generation()
        for (choice,) in (running.result(60), later.result(60)):
            assert choice.token_ids == wanted.token_ids
            assert choice.logprobs.logprobs == exactly(wanted.logprobs.logprobs)
    assert sum(len(plan.admitted) for plan in plans) == 1  # the first went on with its KV


def check_update_in_flight(llm, model, old, threads, prompt, num_steps):
    new, (before,) = shaken(old), choices(llm, prompt)
    llm.update_weights(old, version=0)
    running, _ = paused_at(llm, num_steps, "keep", threads, lambda: choices(llm, prompt))
    assert llm.update_weights(new, version=7) == 7
    llm.resume_generation()
    (choice,) = running.result(60)
    count = choice.weight_versions.count(0)
    assert choice.weight_versions == [0] * count + [7] * (LONG.max_tokens - count)
    assert choice.token_ids[:count] == before.token_ids[:count]
    assert choice.logprobs.logprobs[count] != before.logprobs.logprobs[count]

    # Its pages hold old KV, or KV that was computed from old KV.
    whole = prompt + choice.token_ids
    first, second = (llm.generate(whole, LONG, use_tqdm=False)[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens > 0) == (0, True)
    (fresh,) = second.outputs
    wanted = np.asarray(model.logprobs(new, [whole + fresh.token_ids]))[0, len(whole) - 1 :]
    assert fresh.logprobs.logprobs == exactly(wanted)
    assert_idle(client_of(llm))
    return count


@pytest.mark.parametrize(("prompt", "num_steps"), [(PROMPT, 12), (PROMPTS[0], 2)])
def test_an_update_does_not_wait_and_no_later_request_finds_old_kv(llm, threads, prompt, num_steps):
    count = check_update_in_flight(llm, *reference(), threads, prompt, num_steps)
    assert (count > 0) == (prompt is PROMPT)  # the other was still in its prompt


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_nor_old_windows_or_recurrent_states(tmp_path, threads, name):
    model, params = Model.load(folder := write_trained(name, tmp_path))
    with start(folder, language_model_only=True, **ONE_BUCKET) as llm:
        assert check_update_in_flight(llm, model, params, threads, PROMPTS[2], 15)


@pytest.mark.parametrize("cause", ["sleep", "short memory"])
def test_kept_requests_outlive_the_loss_of_their_kv(llm, threads, cause):
    (wanted,), params = choices(llm), reference()[1]
    running, _ = paused_at(llm, 5, "keep", threads, lambda: choices(llm))
    if cause == "sleep":
        llm.sleep(2)
        llm.resume_generation()
        llm.update_weights(params)
        assert not running.done()
        llm.wake_up()
    else:
        with mock.patch.object(model_worker, "free_bytes", return_value=0):
            llm.update_weights(params)
        llm.resume_generation()
    (choice,) = running.result(60)
    assert (choice.token_ids, {*choice.weight_versions}) == (wanted.token_ids, {0, 1})


def test_and_weights_of_a_wider_type(threads):
    model, params = reference()
    with start(dtype="auto", **ONE_BUCKET) as llm, few_programs():
        running, _ = paused_at(llm, 9, "keep", threads, lambda: choices(llm))
        llm.update_weights(params := shaken(params))
        llm.resume_generation()
        (choice,) = running.result(60)
    wanted = np.asarray(model.logprobs(params, [PROMPT + choice.token_ids]))[0, -20:]
    assert choice.logprobs.logprobs[-20:] == pytest.approx(wanted, abs=0.05)


def test_wait_lets_a_whole_call_end_first(llm, threads):
    engine = client_of(llm).core.engine
    with interrupted(engine, 2, lambda: threads.submit(llm.pause_generation, mode="wait")) as (
        started,
        _,
    ):
        running = threads.submit(choices, llm, [PROMPT] * 20)
        started.result(60).result(60)
    assert engine.is_paused
    assert [choice.finish_reason for choice in running.result(60)] == ["length"] * 20


def test_abort_returns_what_each_reply_has_even_of_prompts_not_yet_sent(llm, threads):
    plain = SamplingParams(temperature=0, max_tokens=60)
    (whole,) = choices(llm, params=plain)
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=0, stop=[whole.text + "!"])
    running, _ = paused_at(llm, 12, "abort", threads, lambda: choices(llm, [PROMPT] * 40, params))
    aborted = running.result(60)
    assert [choice.finish_reason for choice in aborted] == ["abort"] * 40
    longest = max(aborted, key=lambda choice: len(choice.token_ids))
    assert 0 < len(longest.token_ids) == len(longest.logprobs) == len(longest.weight_versions)
    assert longest.token_ids == whole.token_ids[: len(longest.token_ids)]
    # All of it was being held back as the start of the stop string.
    assert longest.text == llm.get_tokenizer().decode(longest.token_ids, skip_special_tokens=True)
    assert (aborted[-1].token_ids, aborted[-1].text) == ([], "")
    llm.resume_generation()
    assert choices(llm, params=plain)[0].text == whole.text


@pytest.mark.parametrize("num_steps", [1, 6, 12, 13, 14, 15, 16])
def test_abort_ends_compressed_reasoning_in_a_chunk_or_a_note(llm, threads, num_steps):
    def chat():
        messages = [{"role": "user", "content": "Count from 3 to 29."}]
        settings = {"chunk_tokens": 8, "note_tokens": 8}
        params = SamplingParams(temperature=1.5, max_tokens=200, seed=0, logit_bias={544: -100})
        return llm.chat(messages, params, use_tqdm=False, reasoning_compression=settings)

    running, _ = paused_at(llm, num_steps, "abort", threads, chat)
    (choice,) = running.result(60)[0].outputs
    assert (choice.finish_reason, len(choice.weight_versions)) == ("abort", len(choice.token_ids))


def test_versions_count_up_unless_given_and_a_refused_update_keeps_them(llm):
    params, name = reference()[1], "model.norm.weight"
    assert (llm.update_weights(params), llm.update_weights(params, version=np.int64(40))) == (1, 40)
    with pytest.raises(ValueError, match="NaN"):
        llm.update_weights({name: params[name] * jnp.nan}, version=50)
    assert {*choices(llm)[0].weight_versions} == {40}
    with pytest.raises(ValueError, match="mode: must be one of abort, wait, keep"):
        llm.pause_generation(mode="freeze")
    assert not llm.is_paused()


def test_weights_come_from_a_folder_with_no_compile(llm, tmp_path):
    model, params = reference()
    model.save(params := shaken(params), tmp_path / "step")
    before = num_compilations()
    llm.update_weights(tmp_path / "step", version=3)
    (choice,) = choices(llm)
    assert num_compilations() == before
    wanted = np.asarray(model.logprobs(params, [PROMPT + choice.token_ids]))[0, len(PROMPT) - 1 :]
    assert choice.logprobs.logprobs == exactly(wanted)

    other = edited_copy(tmp_path / "step", tmp_path / "other", rms_norm_eps=0.1)
    (tmp_path / "step" / "model.safetensors").write_bytes(b"torn")
    causes = {
        other: "in its norm_eps",
        tmp_path / "step": "model.safetensors",
        tmp_path / "no": "not a folder",
    }
    for folder, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            llm.update_weights(folder)
    assert choices(llm)[0].weight_versions == choice.weight_versions
