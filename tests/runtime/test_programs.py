"""What a step hands to its programs, and which of them it launches."""

from unittest import mock

import pytest

from jaxserve.runtime.compiler import Program
from tests.gpu_report import fresh_arguments
from tests.helpers.serving import COUNT, generate, running

EVERYTHING = {"temperature": 1, "top_k": 5, "presence_penalty": 0.5, "logprobs": 1}


@pytest.mark.parametrize("name", ["forward", "head", "verify", "sample", "logprobs"])
def test_a_step_reads_only_buffers_that_keep_their_address(tiny, name):
    assert fresh_arguments(tiny.engine, name, **EVERYTHING) == 0


def test_without_graph_reuse_the_upload_is_fresh_and_the_reply_the_same():
    with running(graph_reuse=False, parallel_startup=False) as engine:
        assert fresh_arguments(engine, "forward") == 1
        assert generate(engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]


@pytest.mark.parametrize(
    ("params", "wanted"),
    [
        ({"top_k": 5}, set()),
        ({"temperature": 1}, {"sample"}),
        ({"temperature": 1, "top_p": 0.5}, {"find_cutoffs", "sample"}),
        ({"logit_bias": {1: 1}}, {"apply_penalties"}),
        ({"logprobs": 0}, {"keep_raw", "logprobs"}),
    ],
)
def test_a_step_launches_only_what_its_requests_want(tiny, params, wanted):
    with mock.patch.object(
        Program, "__call__", autospec=True, side_effect=Program.__call__
    ) as call:
        generate(tiny.engine, [5], max_tokens=2, **params)
    names = {each.args[0].name for each in call.mock_calls}
    assert names - {"admit", "stage", "forward", "head", "verify"} == wanted
