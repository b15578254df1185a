"""The engine inside a trainer's program: it sleeps, and keeps out of that program's way."""

import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxserve import Model, SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.core.loading import capacity, devices
from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.core.runtime.model_runner import ModelRunner
from jaxserve.errors import EngineError, StartError
from tests.helpers.llms import (
    GREEDY,
    ONE_BUCKET,
    PROMPT,
    device_bytes,
    prompt_logprobs,
    start,
)
from tests.helpers.serving import (
    COUNT,
    TINY,
    Served,
    exactly,
    need_native_kernels,
    start_engine,
)
from tests.helpers.speculating import draft_flag


def greedy_ids(llm):
    return llm.generate(PROMPT * 2, GREEDY)[0].outputs[0].token_ids


@pytest.mark.parametrize("draft", [None, "tiny-dspark"])
def test_sleep_frees_the_device_and_waking_compiles_nothing(draft):
    empty = device_bytes()
    with start(warm=True, draft=draft and draft_flag(draft), **ONE_BUCKET) as llm:
        wanted, awake, before = greedy_ids(llm), device_bytes(), num_compilations()
        weights = jax.tree.leaves(llm._host.service.client.core.engine.runner.params)
        weights = sum(x.nbytes for x in weights if x.nbytes > 8192)
        for levels, left in (([1], weights), ([2], 0), ([1, 2, 2], 0)):
            for level in levels:
                llm.sleep(level)
            assert (device_bytes() - empty, llm.is_sleeping()) == (left, True)
            with pytest.raises(EngineError, match="asleep"):
                llm.generate("a")
            llm.wake_up()
            llm.wake_up()
            assert greedy_ids(llm) == wanted
        assert (num_compilations(), device_bytes()) == (before, awake)
        with pytest.raises(ValueError, match="1 or 2"):
            llm.sleep(3)


def test_weights_can_change_during_sleep_and_a_failed_waking_can_be_tried_again():
    model, params = Model.load(TINY)
    part = {name: x * 1.1 for name, x in params.items() if "v_proj" in name}
    with start(**ONE_BUCKET) as llm:
        llm.sleep(2)
        asleep = device_bytes()
        llm.update_weights(part)
        assert device_bytes() == asleep
        with (
            mock.patch.object(ModelRunner, "allocate", side_effect=MemoryError),
            pytest.raises(EngineError, match="too little memory"),
        ):
            llm.wake_up()
        assert llm.is_sleeping()
        llm.wake_up()
        assert prompt_logprobs(llm) == exactly(
            np.asarray(model.logprobs(params | part, [PROMPT])[0])
        )


def test_the_admin_routes_sleep_and_wake(tmp_path):
    with Served(start_engine()) as served:
        assert served.send("/sleep", {})[0] == 404
    with Served(start_engine(), enable_admin=True) as served:
        assert served.send("/sleep?level=3", b"")[0] == 400
        assert (
            served.json("/sleep?level=2", b"")
            == served.json("/is_sleeping")
            == {"is_sleeping": True}
        )
        for path, body in (
            ("/health", None),
            ("/v1/completions", {"prompt": "a"}),
            ("/v1/models/load", {"model": str(TINY)}),
        ):
            status, text = served.send(path, body)
            assert (status, "asleep" in text) == (503, True)
        assert served.json("/wake_up", b"") == {"is_sleeping": False}
        assert (
            served.complete(PROMPT, max_tokens=200)["choices"][0]["text"] + "<|im_end|>"
            == COUNT["text"]
        )


def test_the_callers_settings_do_not_reach_it_and_two_engines_share_a_process():
    seeded = SamplingParams(seed=1, temperature=3, max_tokens=20, ignore_eos=True)
    hostile = {
        "jax_enable_x64": True,
        "jax_threefry_partitionable": False,
        "jax_default_prng_impl": "rbg",
        "jax_numpy_rank_promotion": "raise",
        "jax_numpy_dtype_promotion": "strict",
        "jax_debug_nans": True,
        "jax_transfer_guard": "disallow",
    }
    usual, params = {name: jax.config.values[name] for name in hostile}, Model.load(TINY)[1]
    with start(**ONE_BUCKET) as first:
        wanted = first.generate(PROMPT, seeded)[0].outputs[0].token_ids
        jax.clear_caches()
        try:
            for name, value in hostile.items():
                jax.config.update(name, value)
            with (
                jax.set_mesh(jax.make_mesh((4,), ("data",))),
                start(devices=jax.devices()[2:], warm=True, **ONE_BUCKET) as second,
            ):
                second.update_weights(params)
                second.sleep(2)
                second.wake_up()
                streams = [llm.stream(PROMPT, seeded) for llm in (first, second)]
                for stream in streams:
                    assert [i for piece in stream for i in piece.outputs[0].token_ids] == wanted
        finally:
            for name, value in usual.items():
                jax.config.update(name, value)
            for kind in ("host_to_device", "device_to_device", "device_to_host"):
                jax.config.update(f"jax_transfer_guard_{kind}", None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": [9]}, "9 is not one of"),
        ({"devices": []}, "at least one"),
        ({"devices": [1, 1]}, "different devices"),
        ({"devices": [0, 1], "tensor_parallel_size": 4}, "the number of devices, 2"),
    ],
)
def test_devices_that_cannot_serve_are_refused(options, cause):
    with pytest.raises(StartError, match=cause):
        start(**options)


def test_an_engine_that_joins_a_trainer_on_a_card_takes_only_its_share(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.8")
    card = mock.Mock(memory_stats=lambda: {"bytes_limit": 800, "bytes_in_use": 100})
    shares = (devices.memory_share(EngineConfig(gpu_memory_utilization=x)) for x in (0.4, 0.9))
    assert [capacity.free_bytes(card, share) for share in shares] == [400, 700]


DRIVER = """
#include <stddef.h>
static int depth;
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal == 1 ? 0 : 101; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &depth; return 0; }
int cuCtxPushCurrent_v2(void *context) { depth++; return context != &depth; }
int cuCtxPopCurrent_v2(void **context) { depth--; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return depth; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *free = 9ul << 30, *total = 10ul << 30;
    return depth != 1;
}
"""


def test_a_card_whose_allocator_keeps_no_statistics_is_sized_by_its_driver(tmp_path, monkeypatch):
    need_native_kernels()
    command = ["c++", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    monkeypatch.setattr(devices, "LIBRARY", str(tmp_path / "driver.so"))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.8")
    card = mock.Mock(platform="gpu", local_hardware_id=1, memory_stats=lambda: None)
    assert [capacity.free_bytes(card, share) / 2**30 for share in (0.5, 1)] == [4, 7]
    card.local_hardware_id = 0
    with pytest.raises(StartError, match=r"status 101.*unset XLA_PYTHON_CLIENT_ALLOCATOR"):
        capacity.free_bytes(card)


def test_as_a_library_it_changes_no_global_setting():
    program = """
import os, sys, warnings, jax
def state():
    return dict(jax.config.values), warnings.showwarning, dict(os.environ)
from jaxserve import LLM, Model
before = state()
options = dict(max_num_seqs=1, max_num_batched_tokens=1, max_model_len=32, tensor_parallel_size=2)
with LLM(sys.argv[1], **options) as llm:
    llm.update_weights(Model.load(sys.argv[1])[1])
    llm.generate("a")
assert all(state()[0][name] == value for name, value in before[0].items())
assert state()[1:] == before[1:]
"""
    ours = "JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_DIR"
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    subprocess.run(
        [sys.executable, "-c", program, TINY],
        check=True,
        env=environment | {"JAX_PLATFORMS": "cpu"},
    )
