"""`update_weights`, checked against `Model`, which reads the same arrays in its own way."""

import concurrent.futures
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util
from jax._src.array import ArrayImpl
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxserve import Model, SamplingParams
from jaxserve.checkpoint.quantisation.rounding import quantise
from jaxserve.core.runtime.compiling.warmup import num_compilations
from tests.helpers.families import PROMPTS
from tests.helpers.llms import (
    GREEDY,
    ONE_BUCKET,
    PROMPT,
    assert_close,
    device_bytes,
    prompt_logprobs,
    shaken,
    start,
)
from tests.helpers.serving import (
    COUNT,
    OWN_TOLERANCE,
    TINY,
    exactly,
    few_programs,
    generate,
    need_native_kernels,
    running,
)
from tests.helpers.speculating import blurred_target
from tests.helpers.training import write_trained

KEYS, UP = "model.layers.1.self_attn.k_proj.weight", "model.layers.0.mlp.up_proj.weight"
EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"
OTHERS = "value_head.weight", "model.value_head.weight", "lm_head.bias"


@pytest.fixture(scope="module")
def reference():
    """The tiny model and its weights, as `Model` reads them."""
    return Model.load(TINY)


@pytest.fixture(scope="module")
def shared_llm():
    with start(warm=True) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm, reference):
    shared_llm.update_weights(reference[1])
    return shared_llm


def assert_serves(llm, model, params, prompt=PROMPT, atol=OWN_TOLERANCE):
    assert_close(prompt_logprobs(llm, prompt), model.logprobs(params, [prompt])[0], atol)


def test_every_form_of_tree_is_taken_with_no_compile(reference):
    model, params = reference

    def nested(tree):
        return traverse_util.unflatten_dict(tree, sep=".")

    forms = [
        lambda tree: {"params": tree},
        lambda tree: {"params": nested(tree)},
        lambda tree: nnx.State(jax.tree.map(nnx.Param, nested(tree))),
        lambda tree: {name: np.asarray(x, np.float64) for name, x in tree.items()},
        lambda tree: tree | {"lm_head.weight": tree[EMBEDDING]} | dict.fromkeys(OTHERS, np.ones(3)),
    ]
    trees = [shaken(params, seed) for seed in range(len(forms))]
    wanted = [np.asarray(model.logprobs(tree, [PROMPT]))[0] for tree in trees]
    part = {name: params[name] for name in (KEYS, UP, NORM)}
    wanted.append(np.asarray(model.logprobs(trees[-1] | part, [PROMPT]))[0])
    given = [*(form(tree) for form, tree in zip(forms, trees, strict=True)), part]
    with start(warm=True) as llm:
        before = num_compilations()
        for tree, logprobs in zip(given, wanted, strict=True):
            llm.update_weights(tree)
            assert prompt_logprobs(llm) == exactly(logprobs)
        assert num_compilations() == before


@pytest.mark.parametrize("devices", [[3], [1, 2]])
def test_sharded_arrays_do_not_pass_the_host_and_stay_the_callers(reference, devices):
    (model, params), mesh = reference, jax.make_mesh((2, 2), ("a", "b"))
    params, value = shaken(params), ArrayImpl._value.fget
    sharded = {
        name: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*["b", "a"][: x.ndim])))
        for name, x in params.items()
    }

    def small_only(array):
        assert array.dtype == bool
        return value(array)

    with start(devices=devices, **ONE_BUCKET) as llm:
        with mock.patch.object(ArrayImpl, "_value", property(small_only)), jax.set_mesh(mesh):
            llm.update_weights(sharded)
        for name, array in sharded.items():
            np.testing.assert_array_equal(array, params[name])
            array.delete()
        assert_serves(llm, model, params, atol=1e-4 if devices[1:] else OWN_TOLERANCE)
        leaves = jax.tree.leaves(llm._host.service.client.core.engine.runner.params)
        assert {device.id for leaf in leaves for device in leaf.devices()} == set(devices)


def test_the_caller_may_donate_its_arrays_afterwards(llm, reference):
    model, params = reference
    llm.update_weights(donated := shaken(params))
    jax.jit(lambda tree: jax.tree.map(jnp.zeros_like, tree), donate_argnums=0, keep_unused=True)(
        donated
    )
    assert_serves(llm, model, shaken(params))
    with pytest.raises(ValueError, match="donated"):
        llm.update_weights(donated)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.layers.9.mlp.up_proj.weight": np.ones(3)}, "no tensor model.layers.9"),
        ({"model.norm.wieght": np.ones(3)}, "no tensor model.norm.wieght"),
        ({NORM: np.ones(3)}, r"model.norm.weight has shape \[3\]"),
        ({NORM: lambda x: x.astype(int)}, "is int32"),
        ({KEYS: lambda x: x.at[3, 5].set(jnp.nan)}, "k_proj.weight holds a NaN"),
        ({UP: lambda x: np.full(x.shape, np.inf)}, "up_proj.weight holds a NaN or an infinity"),
        ({"lm_head.weight": None}, "tied"),
    ],
)
@pytest.mark.parametrize("is_whole", [True, False])
def test_a_tree_that_does_not_fit_changes_nothing(llm, reference, change, cause, is_whole):
    (model, params), ((name, value),) = reference, change.items()
    value = (
        params[EMBEDDING] if value is None else value(params[name]) if callable(value) else value
    )
    others = {key: x for key, x in shaken(params).items() if is_whole or "layers.0" in key}
    with pytest.raises(ValueError, match=cause):
        llm.update_weights(others | {name: value})
    assert_serves(llm, model, params)


def test_part_of_a_tree_may_have_no_stranger_in_it(llm, reference):
    for tree in ({NORM: reference[1][NORM], "nonsense": np.ones(3)}, {}):
        with pytest.raises(ValueError, match="no tensor"):
            llm.update_weights(tree)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "qwen3_5_moe", "gemma4-experts"])
def test_other_families_take_all_or_a_random_half(tmp_path, name):
    model, params = Model.load(folder := write_trained(name, tmp_path))
    first, rng = shaken(params), np.random.RandomState(0)
    half = {key: x for key, x in shaken(params, 1).items() if rng.rand() < 0.5}
    with start(folder, **ONE_BUCKET) as llm:
        llm.update_weights(first)
        llm.update_weights(half)
        assert_serves(llm, model, first | half, PROMPTS[2])


def test_compact_weights_are_widened_once_and_lose_no_bit(reference):
    need_native_kernels()
    model, params = reference
    part, rest = {KEYS: shaken(params)[KEYS]}, {UP: shaken(params)[UP]}
    with start(dtype="auto", warm=True, **ONE_BUCKET) as llm, few_programs(warm=True):
        llm.update_weights(part)
        before = num_compilations()
        llm.update_weights(load_file(TINY / "model.safetensors"))
        llm.update_weights(part | rest)
        prompt_logprobs(llm)
        assert num_compilations() == before
        assert_serves(llm, model, params | part | rest)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_a_program_quantises_to_the_same_codes_as_the_host(kind):
    values = np.random.RandomState(0).randn(2000, 128).astype(jnp.bfloat16)
    values[0] = 0
    jax.tree.map(
        np.testing.assert_array_equal,
        jax.jit(quantise, static_argnums=0)(kind, values),
        quantise(kind, values),
    )


def test_a_quantised_engine_takes_part_of_a_joined_matrix(reference):
    params = reference[1]
    part = {name: shaken(params)[name] for name in (KEYS, UP)}
    with start(quantization="int4", **ONE_BUCKET) as llm:
        before = prompt_logprobs(llm)
        llm.update_weights(part)
        after = prompt_logprobs(llm)
        llm.update_weights(params | part)
        assert_close(prompt_logprobs(llm), after, 0)
        assert np.abs(after - before).max() > 1e-3


def test_a_published_quantised_matrix_must_be_given_whole(tmp_path):
    folder = write_trained("gpt_oss-mxfp4", tmp_path)
    model, params = Model.load(folder)
    one = {"model.layers.0.mlp.experts.0.down_proj.weight": np.ones((32, 32))}
    with start(folder, **ONE_BUCKET) as llm, few_programs():
        with pytest.raises(ValueError, match="give all of them at once"):
            llm.update_weights(one)
        llm.update_weights(params := shaken(params))
        assert_serves(llm, model, params, PROMPTS[2])


def test_with_little_memory_the_pools_make_room(llm, reference):
    model, params = reference
    with mock.patch("jaxserve.core.loading.model_worker.free_bytes", return_value=0):
        prompt_logprobs(llm)
        with pytest.raises(ValueError, match="NaN"):
            llm.update_weights({NORM: params[NORM] * np.nan})
        assert llm.generate(PROMPT, GREEDY)[0].outputs[0].token_ids == COUNT["output_ids"]
        llm.update_weights(params := shaken(params))
    assert_serves(llm, model, params)


def test_new_weights_do_not_follow_the_callers_arrays():
    tree = {name: np.array(x, "f4") for name, x in load_file(TINY / "model.safetensors").items()}
    with start(native_kernels=False, **ONE_BUCKET) as llm:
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
            s.logprob for s in generate(engine, PROMPT * 3, max_tokens=5, logprobs=0).logprobs
        )
    trees = [load_file(folder / "model.safetensors") for folder in (blurred_target(), TINY)]
    trees[0] = traverse_util.unflatten_dict(jax.tree.map(jnp.asarray, trees[0]), sep=".")
    with start(dtype="float32", warm=True) as llm:
        original = logprob()
        assert abs(original - blurred) > 0.01
        before = num_compilations(), device_bytes()
        for swap in range(20):
            llm.update_weights(trees[swap % 2])
            assert logprob() == exactly([blurred, original][swap % 2])
        assert (num_compilations(), device_bytes()) == before

        with pytest.raises(ValueError, match=r"model\.norm\.weight has shape \[3\]"):
            llm.update_weights(trees[1] | {"model.norm.weight": np.ones(3)})
        assert logprob() == exactly(original)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            running_call = pool.submit(llm.generate, [PROMPT] * 20, GREEDY)
            while not llm._host._users and not running_call.done():
                pass
            llm.update_weights(trees[0])
        assert {tuple(o.outputs[0].token_ids) for o in running_call.result()} == {
            (*COUNT["output_ids"],)
        }
