"""The answers of transformers that tests/checks stored, and an engine's check against them."""

import json

import numpy as np

from tests.helpers.serving import DATA, generate

ORACLE = json.loads((DATA / "oracle.json").read_bytes())
HYBRID_ORACLE = json.loads((DATA / "qwen3_5.json").read_bytes())


def check_float32(engine, reference, atol=1e-3):
    wanted = reference["output_ids"]
    options = {"max_tokens": len(wanted), "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    reply = generate(engine, reference["prompt_ids"], **options)
    assert reply.token_ids == wanted
    logprobs = [score.logprob for score in [*reply.prompt_logprobs, *reply.logprobs]]
    np.testing.assert_allclose(logprobs, reference["logprobs"], atol=atol, rtol=0)
