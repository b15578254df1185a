"""`LLM`: the server's answers as Python objects."""

import asyncio
import time
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import SamplingParams
from jaxserve.errors import EngineError
from tests.frontend.protocols.test_tools import ADD
from tests.helpers.llms import GREEDY, PROMPT, device_bytes, start
from tests.helpers.serving import COUNT, EXPECTED, OWN_TOLERANCE, assert_idle, metric


@pytest.fixture(scope="module")
def llm():
    with start() as llm:
        yield llm


def test_results_come_in_input_order_with_vllms_names(llm, capsys):
    cases = EXPECTED * 4
    outputs = llm.generate([{"prompt_token_ids": case["prompt_ids"]} for case in cases], GREEDY)
    assert [out.outputs[0].token_ids for out in outputs] == [case["output_ids"] for case in cases]
    assert f"{len(cases)}/{len(cases)}" in capsys.readouterr().err

    params = SamplingParams(n=2, temperature=0, stop="5, 6", logprobs=1, prompt_logprobs=0)
    (output,) = llm.generate(outputs[0].prompt, params, use_tqdm=False)
    second = output.outputs[1]
    assert (output.prompt_token_ids, len(output.prompt_logprobs)) == (PROMPT, len(PROMPT))
    assert (second.index, second.text, second.stop_reason) == (1, "<think>\nI count 3, 4, ", "5, 6")
    wanted = COUNT["output_logprobs"][: len(second.token_ids)]
    assert second.cumulative_logprob == pytest.approx(sum(wanted), abs=1e-3)
    assert second.logprobs[0][second.token_ids[0]].rank == 1


def test_each_prompt_may_have_its_own_parameters_and_be_an_array(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (3, 1)]
    outputs = llm.generate(np.array([[1, 2], [3, 4]]), params)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [3, 1]
    assert llm.generate([]) == []
    for budget in (None, 9999):
        (output,) = llm.generate([7] * 490, SamplingParams(max_tokens=budget, ignore_eos=True))
        assert len(output.outputs[0].token_ids) == 22


def test_chat_takes_the_servers_fields(llm):
    (output,) = llm.chat(EXPECTED[4]["messages"], GREEDY, tools=[ADD])
    (choice,) = output.outputs
    assert (choice.finish_reason, choice.reasoning_content) == ("tool_calls", "I need the tool.")
    assert choice.tool_calls[0]["function"]["arguments"] == '{"a": 19, "b": 23}'
    settings = {"chunk_tokens": 9, "note_tokens": 2}
    outputs = llm.chat([COUNT["messages"]] * 2, GREEDY, reasoning_compression=settings)
    assert [output.reasoning_compression["n_chunks"] > 1 for output in outputs] == [True, True]


def test_an_unknown_keyword_raises(llm):
    for method, given in [(llm.generate, "a"), (llm.chat, COUNT["messages"]), (llm.stream, "a")]:
        with pytest.raises(TypeError, match="temperatur"):
            method(given, temperatur=0)


def test_a_bad_prompt_is_named_before_any_runs(llm):
    with pytest.raises(ValueError, match=r"(?s)maximum context length.*index is 1"):
        llm.generate(["a", [7] * 600])
    with pytest.raises(ValueError, match="there are 1 for 2 prompts"):
        llm.generate(["a", "b"], [GREEDY])


def test_closing_releases_the_device():
    before = device_bytes()
    with start() as llm:
        llm.generate("a")
        with pytest.raises(ValueError, match="vocabulary") as kept:
            llm.generate([[10**9]])
        assert device_bytes() > before
    assert (device_bytes(), bool(kept.traceback)) == (before, True)
    with pytest.raises(EngineError, match="closed"):
        llm.generate("a")


ENDLESS = SamplingParams(max_tokens=480, ignore_eos=True)


def test_the_tokenizer_is_the_engines(llm):
    tokenizer = llm.get_tokenizer()
    assert tokenizer.apply_chat_template(COUNT["messages"], add_generation_prompt=True) == PROMPT
    text = tokenizer.apply_chat_template(COUNT["messages"], tokenize=False)
    assert text.endswith("<|im_end|>\n")
    assert tokenizer.encode(text) == PROMPT[: len(tokenizer.encode(text))]
    ids = jnp.array(COUNT["output_ids"])
    assert tokenizer.decode(ids) == COUNT["text"]
    assert tokenizer.batch_decode([ids], skip_special_tokens=True) == [
        COUNT["text"].removesuffix(tokenizer.eos_token)
    ]
    assert tokenizer.convert_ids_to_tokens(ids[-1:]) == [tokenizer.eos_token]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") == tokenizer.eos_token_id == ids[-1]


def test_a_stream_adds_up_to_the_whole_reply_in_both_forms(llm):
    async def read(stream):
        return [piece async for piece in stream]

    params = SamplingParams(n=2, seed=3, temperature=1.5, max_tokens=30, logprobs=0, stop="7,")
    (whole,) = llm.generate(PROMPT, params)
    for pieces in (list(llm.stream(PROMPT, params)), asyncio.run(read(llm.stream(PROMPT, params)))):
        assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        for wanted in whole.outputs:
            chunks = [
                piece.outputs[0] for piece in pieces if piece.outputs[0].index == wanted.index
            ]
            assert "".join(each.text for each in chunks) == wanted.text
            assert [i for each in chunks for i in each.token_ids] == wanted.token_ids
            assert [each.finish_reason for each in chunks[-2:]] == [None, wanted.finish_reason]
            assert chunks[-1].cumulative_logprob == pytest.approx(
                wanted.cumulative_logprob,
                abs=OWN_TOLERANCE + 1e-12,  # it is summed in other pieces
            )

    deltas = [
        piece.outputs[0] for piece in llm.stream(EXPECTED[4]["messages"], GREEDY, tools=[ADD])
    ]
    assert "".join(each.reasoning or "" for each in deltas) == "I need the tool."
    calls = [call for each in deltas for call in each.tool_calls]
    assert "".join(call["function"]["arguments"] for call in calls) == '{"a": 19, "b": 23}'
    with pytest.raises(ValueError, match="maximum context length"):
        next(llm.stream([7] * 600))


def _break(stream):
    for _ in stream:
        break


async def _break_async(stream):
    async for _ in stream:
        break


async def _cancel_async(stream):
    async def read():
        async for _ in stream:
            task.cancel()

    await asyncio.wait([task := asyncio.create_task(read())])


@pytest.mark.parametrize("leave", [_break, _break_async, _cancel_async, next])
def test_leaving_a_stream_cancels_its_request(llm, leave):
    engine = llm._host.service.client
    before, launch = metric(engine, "generation_tokens_total"), engine.core.engine.runner.launch
    with mock.patch.object(
        engine.core.engine.runner, "launch", lambda plan: time.sleep(0.01) or launch(plan)
    ):
        stream = llm.stream(PROMPT, ENDLESS)
        if asyncio.iscoroutine(left := leave(stream)):
            asyncio.run(left)
        if leave is next:
            del stream
        assert_idle(engine)
    assert 0 < metric(engine, "generation_tokens_total") - before < ENDLESS.max_tokens
