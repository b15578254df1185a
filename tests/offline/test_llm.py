"""`LLM`: the server's answers as Python objects, and new weights from memory."""

import concurrent.futures
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import load_file

from jaxserve import LLM, SamplingParams
from jaxserve.errors import EngineError
from jaxserve.runtime.warmup import num_compilations
from tests.api.test_tools import ADD
from tests.helpers.serving import COUNT, EXPECTED, OPTIONS, TINY, few_programs, generate, running
from tests.helpers.speculating import blurred_target

GREEDY = SamplingParams(temperature=0, max_tokens=200)
PROMPT = COUNT["prompt_ids"]


def start(model=TINY, **options):
    with few_programs():
        return LLM(model, **OPTIONS | options)


def device_bytes():
    """But for the smallest arrays, such as the download of a step that is still in flight."""
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays() if array.nbytes > 8192)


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


def test_new_weights_do_not_follow_the_callers_arrays():
    tree = {name: np.array(x, "f4") for name, x in load_file(TINY / "model.safetensors").items()}
    with start(native_kernels=False) as llm:
        llm.update_weights(tree)
        for array in tree.values():
            array[:] = 0
        assert list(llm.generate(PROMPT, GREEDY)[0].outputs[0].token_ids) == COUNT["output_ids"]


def test_new_weights_take_effect_at_once_compile_nothing_and_leave_memory_flat():
    def logprob():
        params = SamplingParams(temperature=0, max_tokens=5, logprobs=0)
        return llm.generate(PROMPT * 3, params)[0].outputs[0].cumulative_logprob

    with running(blurred_target()) as engine:
        blurred = sum(
            s.logprob for s in generate(engine, PROMPT * 3, max_tokens=5, logprobs=0).scores
        )
    trees = [load_file(folder / "model.safetensors") for folder in (blurred_target(), TINY)]
    trees[0] = traverse_util.unflatten_dict(jax.tree.map(jnp.asarray, trees[0]), sep=".")
    with start(dtype="float32") as llm:
        original = logprob()
        assert abs(original - blurred) > 0.01
        before = num_compilations(), device_bytes()
        for swap in range(20):
            llm.update_weights(trees[swap % 2])
            assert logprob() == pytest.approx([blurred, original][swap % 2], abs=1e-4)
        assert (num_compilations(), device_bytes()) == before

        with pytest.raises(ValueError, match=r"model\.norm\.weight has shape \[3\]"):
            llm.update_weights(trees[1] | {"model.norm.weight": np.ones(3)})
        assert logprob() == pytest.approx(original, abs=1e-4)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            running_call = pool.submit(llm.generate, [PROMPT] * 20, GREEDY)
            while not llm._host._users and not running_call.done():
                pass
            llm.update_weights(trees[0])
        assert {tuple(o.outputs[0].token_ids) for o in running_call.result()} == {
            (*COUNT["output_ids"],)
        }
