"""`LLM` on a tiny checkpoint."""

import contextlib
import gc
import threading
from concurrent.futures import Future
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve import LLM, SamplingParams
from tests.helpers.serving import COUNT, OPTIONS, TINY, few_programs, wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=200)
PROMPT = COUNT["prompt_ids"]
# For a model that no other test shares: its forward pass is then traced and compiled only once.
ONE_BUCKET = {"max_num_batched_tokens": 8}


def start(model=TINY, *, warm=False, **options):
    with few_programs(warm=warm):
        return LLM(model, **OPTIONS | options)


def device_bytes():
    """But for the smallest arrays, such as the download of a step that is still in flight."""
    gc.collect()
    arrays = (array for array in jax.live_arrays() if array.nbytes > 8192)
    shards = (shard.data for array in arrays for shard in array.addressable_shards)
    return sum({shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards}.values())


def prompt_logprobs(llm, token_ids=PROMPT, **fields):
    (output,) = llm.generate(
        token_ids, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False, **fields
    )
    return np.array(
        [top[i].logprob for top, i in zip(output.prompt_logprobs[1:], token_ids[1:], strict=True)]
    )


def assert_close(got, wanted, atol=1e-4):
    np.testing.assert_allclose(got, wanted, atol=atol, rtol=0)


@contextlib.contextmanager
def interrupted(engine, num_steps, interrupt):
    """Call `interrupt` on a thread, during the launch of the engine's step of that number.

    The launch goes on once the engine's thread has been told. It yields the call's future, and the
    list of launched plans.
    """
    launch, plans, called = engine.runner.launch, [], Future()

    def call():
        try:
            called.set_result(interrupt())
        except Exception as error:
            called.set_exception(error)

    def counted(plan):
        plans.append(plan)
        if len(plans) == num_steps:
            threading.Thread(target=call, daemon=True).start()
            wait_until(lambda: engine._inbox.qsize() or called.done())
        return launch(plan)

    with mock.patch.object(engine.runner, "launch", counted):
        yield called, plans


def client_of(llm):
    return llm._host.service.client


def shaken(params, seed=0):
    rng = np.random.RandomState(seed)
    return {
        name: jnp.asarray(np.asarray(x) * (1 + 0.1 * rng.randn(*x.shape)), x.dtype)
        for name, x in params.items()
    }
