"""One of a trainer's two processes: `python -m tests.helpers.trainer_process ADDRESS RANK`.

It samples from an engine of its own, and then from one that lies on the devices of both.
"""

import sys
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

ADDRESS, RANK = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(ADDRESS, 2, RANK, coordinator_bind_address=ADDRESS)

from jaxserve import SamplingParams  # noqa: E402
from jaxserve.checkpoint import own_rows  # noqa: E402
from jaxserve.errors import Asleep  # noqa: E402
from jaxserve.ops.sharding import make_mesh, place  # noqa: E402
from tests.helpers.llms import PROMPT, assert_close, device_bytes, prompt_logprobs, start  # noqa: E402
from tests.helpers.serving import COUNT, TINY  # noqa: E402

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=1, flat_logprobs=True)
SMALL = {"max_num_seqs": 1, "max_num_batched_tokens": 8}
stored, mesh = load_file(TINY / "model.safetensors"), make_mesh(jax.devices())
train = jax.jit(lambda params: jax.tree.map(lambda x: x * 1.1, params))
params = train({name: place(x.astype(np.float32), mesh, 0) for name, x in stored.items()})
assert not params["model.norm.weight"].is_fully_addressable

with start(**SMALL) as llm:
    before = prompt_logprobs(llm)
    llm.update_weights(params)
    after = prompt_logprobs(llm)
    assert abs(after - before).max() > 0.01
    llm.update_weights({name: x.astype(np.float32) * np.float32(1.1) for name, x in stored.items()})
    assert_close(prompt_logprobs(llm), after)

with mock.patch.object(own_rows, "reading", wraps=own_rows.reading) as reading:
    llm = start(warm=True, devices=jax.devices(), **SMALL)
assert {each.args[0] for each in reading.call_args_list} == {None, (RANK / 2, (RANK + 1) / 2)}
with llm:
    assert_close(prompt_logprobs(llm), before)
    (choice,) = llm.generate(PROMPT, GREEDY, use_tqdm=False)[0].outputs
    assert choice.token_ids == choice.logprobs.token_ids[::2].tolist() == COUNT["output_ids"][:6]
    with pytest.raises(ValueError, match="the same calls"):
        llm.generate([5 + RANK])
    with pytest.raises(ValueError, match="the same calls"):
        llm.sleep(1) if RANK else llm.update_weights({}, 1)
    with pytest.raises(ValueError, match="maximum context length"):
        llm.generate([5] * 600)
    with pytest.raises(ValueError, match="float32 or bfloat16"):
        llm.update_weights({"model.norm.weight": stored["model.norm.weight"].astype(np.float16)})
    awake = device_bytes()
    llm.sleep(2)
    assert (llm.is_sleeping(), device_bytes() < awake - 2**19) == (True, True)
    with pytest.raises(Asleep):
        llm.generate(PROMPT)
    jax.block_until_ready(train(params))  # the trainer's own collectives, between two calls
    llm.wake_up()
    assert llm.update_weights(params) == 1
    assert_close(prompt_logprobs(llm), after)
    assert device_bytes() < awake + 2**16
