"""Two and four virtual devices give the ids of one. The tiny models have two KV heads."""

import jax
import pytest

from jaxserve.errors import StartError
from tests.helpers.serving import (
    assert_same_reply,
    generate_together,
    mixed_jobs,
    running,
    speculation_counts,
    start_engine,
)
from tests.helpers.speculating import draft_flag
from tests.models.test_hybrid import checkpoint

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
JOBS = [(prompt, params | {"prompt_logprobs": None}) for prompt, params in mixed_jobs(5)]
JOBS += [([5] * 9, {"logit_bias": {5: 100}, "logprobs": 1, "max_tokens": 20})]  # n-grams are right
ONE_SHAPE = {"max_num_batched_tokens": 8, "max_num_seqs": 2}
DRAFTING = {"adaptive_speculation": False, "num_speculative_tokens": 3, "hedge": 1}


@pytest.mark.parametrize(
    ("family", "draft", "size"), [("qwen3", "tiny-dspark", 4), ("qwen3.5", "ngram", 2)]
)
def test_the_ids_are_those_of_one_device(family, draft, size):
    model = {"model": checkpoint()} if family == "qwen3.5" else {}
    with running(**model, **ONE_SHAPE) as engine:
        wanted = generate_together(engine, JOBS)
    options = ONE_SHAPE | DRAFTING | {"draft": draft_flag(draft), "tensor_parallel_size": size}
    with running(**model, **options) as engine:
        for got, reply in zip(generate_together(engine, JOBS), wanted, strict=True):
            assert_same_reply(got, reply, atol=1e-3)
        assert speculation_counts(engine)["num_accepted_tokens"] > 0
        pools, params = engine.core.engine.runner.state.pools, engine.core.engine.runner.params
        whole = sum(array.nbytes for array in jax.tree.leaves(params))
        shard_bytes = sum(
            array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(params)
        )
        assert shard_bytes < (1 / size + 0.1) * whole
        for pool in jax.tree.leaves(pools):
            assert pool.addressable_shards[0].data.nbytes * size == pool.nbytes


@pytest.mark.parametrize(
    ("size", "cause"), [(3, "use one of 1, 2, 4"), (8, "over the 4 that JAX sees")]
)
def test_a_size_that_cannot_work(size, cause):
    with pytest.raises(StartError, match=cause):
        start_engine(tensor_parallel_size=size)
