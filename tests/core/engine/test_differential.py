"""Random mixes of features: streamed as unstreamed, speculated as plain, crowded as alone."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.helpers.random_requests import random_chat
from tests.helpers.serving import (
    assert_same_logprobs,
    gist,
    logprob_entries,
)
from tests.helpers.speculating import DRAFTERS, SMALL_POOL, served


def outcome(server, seed):
    body = random_chat(seed) | {"return_token_ids": True}
    choice = server.chat_both_ways(body.pop("messages"), **body)
    exact = [choice[name] for name in ("token_ids", "finish_reason", "stop_reason")]
    usage = choice["usage"] | {"prompt_tokens_details": None}  # what is cached depends on the crowd
    return gist(choice["message"]), exact, usage, logprob_entries(choice)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_speculating_crowd_says_what_each_says_plain_and_alone(tiny, name):
    seeds = random.Random(name).sample(range(10**6), 16)
    wanted = [outcome(tiny, seed) for seed in seeds]
    assert any(logprobs for *_, logprobs in wanted)
    with tiny.unaudited(), served(name, 3, **SMALL_POOL) as server, ThreadPoolExecutor(8) as pool:
        runner = server.engine.core.engine.runner
        with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
            crowd = list(pool.map(lambda seed: outcome(server, seed), seeds))
    plans = [call.args[0] for call in launch.call_args_list]
    assert any(plan.drafts and len(plan.decodes) > 1 for plan in plans)
    for (*got, logprobs), (*reply, reference) in zip(crowd, wanted, strict=True):
        assert got == reply
        assert_same_logprobs(logprobs, reference)
