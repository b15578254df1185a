"""What a step hands to its programs, and which of them it launches."""

import asyncio
import contextlib
import re
from unittest import mock

import numpy as np
import pytest

from jaxserve.core.runtime.compiling.compiler import Program
from jaxserve.frontend.client.streaming import collect
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from jaxserve.request import SamplingParams
from jaxserve.text.grammar.lark_writer import from_regex
from tests.gpu_report import fresh_arguments
from tests.helpers.serving import (
    COUNT,
    TINY,
    edited_copy,
    generate,
    generate_together,
    running,
    start_engine,
)
from tests.helpers.speculating import SMALL_POOL, speculating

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
    assert names - {"admit", "write_pages", "stage", "forward", "head", "verify"} == wanted


@contextlib.contextmanager
def launches(engine):
    """-> a list that fills with each launch's name and uploads, and with "wait" for each wait."""
    runner, events = engine.core.engine.runner, []

    def launch(name, executable, arrays):
        events.append((name, [array for array in arrays if isinstance(array, np.ndarray)]))
        return executable(*arrays)

    def wait(step, wait=runner.wait):
        events.append(("wait", []))
        return wait(step)

    with (
        mock.patch.object(runner.compiler, "launch", launch),
        mock.patch.object(runner, "wait", wait),
    ):
        yield events


def test_uploads_do_not_grow_with_the_window_or_the_vocabulary(tmp_path):
    def uploaded(vocab_size, window):
        config = {
            "vocab_size": vocab_size,
            "num_hidden_layers": 1,
            "max_position_embeddings": window,
        }
        folder = edited_copy(TINY, tmp_path, layer_types=None, **config)
        with (
            running(folder, load_format="dummy", max_model_len=window) as engine,
            launches(engine) as events,
        ):
            generate(engine, [5] * 20, max_tokens=20, ignore_eos=True, repetition_penalty=1.1)
        return sum(array.nbytes for _, uploads in events for array in uploads)

    assert uploaded(576, 64) == uploaded(40_000, 32_768) > 0


def test_64_requests_are_admitted_in_one_call():
    params = {"max_tokens": 1, "repetition_penalty": 1.2, "stop_token_ids": [7], "min_tokens": 1}
    jobs = [([index, 5], params | {"logit_bias": {100 + index: 100}}) for index in range(64)]
    with running(max_num_seqs=64, max_num_batched_tokens=128) as engine, launches(engine) as events:
        replies = generate_together(engine, jobs)
    assert [reply.token_ids for reply in replies] == [[100 + index] for index in range(64)]
    assert [name for name, _ in events].count("admit") == 1


def test_entries_that_overflow_one_call_all_arrive(tiny):
    bias = dict.fromkeys(range(576), -100) | {575: 100}
    with launches(tiny.engine) as events:
        assert generate(tiny.engine, [5], max_tokens=1, logit_bias=bias).token_ids == [575]
    assert [name for name, _ in events].count("admit") > 1


def test_only_rows_with_a_grammar_upload_a_mask():
    builder = RequestBuilder(engine := start_engine(max_num_seqs=32))
    params = SamplingParams(temperature=0, max_tokens=2)
    structure = engine.text.grammars.structure(from_regex("regex", "a+"))
    requests = builder.prepare([[5]], params, structure=structure)
    requests += builder.prepare([[6]] * 31, params)
    with contextlib.closing(engine.core), launches(engine) as events:
        asyncio.run(collect(engine.batches(requests)))
    nodes, bits = next(uploads for name, uploads in events if name == "apply_masks")
    assert (np.count_nonzero(nodes < 32), len(bits)) == (1, 8)  # the smallest bucket


@pytest.mark.parametrize("name", ["tiny-dflash", "tiny-dspark"])
def test_a_step_with_a_block_drafter_is_launched_before_the_last_is_waited_for(name):
    with speculating(name, 3, **SMALL_POOL) as engine, launches(engine) as events:
        assert generate(engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]
    order = " ".join(name for name, _ in events if name in ("draft", "forward", "wait"))
    assert re.fullmatch(r"forward( draft forward wait){5,}( wait)?", order)
