"""`Model` against the logprobs and the gradients of transformers."""

import functools
import json
import math
import runpy
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxserve import Model
from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.source import Source
from jaxserve.errors import StartError
from jaxserve.offline.convert import convert
from jaxserve.ops import differentiable
from jaxserve.training import files
from tests.helpers.families import FAMILIES, FOLDER, PROMPTS, stored
from tests.helpers.llms import PROMPT, assert_close, prompt_logprobs, start
from tests.helpers.random_qwen3_5 import TINY_D3
from tests.helpers.serving import DATA, OWN_TOLERANCE, ROOT, TINY, VOCAB_SIZE, few_programs
from tests.helpers.training import (
    SEQUENCES,
    TEMPERATURE,
    TRAINED,
    fingerprint,
    loss_weights,
    padded,
    write_trained,
)

GRADIENTS = json.loads((DATA / "gradients.json").read_bytes())
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def tiny_model():
    return Model.load(TINY)


def check_gradients(name, gradients):
    for key, wanted in GRADIENTS[name].items():
        assert_close(fingerprint(key, gradients[key]), wanted, 1e-3 * wanted[0] + 1e-6)


def weighted_loss(model, params, ids, mask, weights):
    scaled = model.logprobs(params, ids, attention_mask=mask, temperature=TEMPERATURE)
    return (scaled * weights).sum()


def reference_batch():
    ids, mask = padded(SEQUENCES, "left", pad_id=-100)
    weights = np.zeros((len(ids), ids.shape[1] - 1), np.float32)
    for row, sequence in enumerate(SEQUENCES):
        weights[row, 1 - len(sequence) :] = loss_weights(sequence)
    return ids, mask, weights


@pytest.mark.parametrize("name", TRAINED)
def test_logprobs_and_gradients_match_transformers(tmp_path, monkeypatch, name):
    """One program gives both: the prompts follow the loss's rows in its batch, with no weight."""
    monkeypatch.setattr(differentiable, "BLOCK_QUERIES", 40)  # so that a window cuts blocks
    model, params = Model.load(write_trained(name, tmp_path))
    *loss_rows, weights = reference_batch()
    ids, mask = map(np.vstack, zip(loss_rows, padded(PROMPTS), strict=True))
    temperature = np.float32([TEMPERATURE] * len(weights) + [1] * len(PROMPTS))

    def loss(params, ids, mask, temperature):
        options = {"attention_mask": mask, "temperature": temperature, "remat": name == "gemma4"}
        logprobs = model.logprobs(params, ids, **options)
        return (logprobs[: len(weights)] * weights).sum(), logprobs[len(weights) :]

    gradients, logprobs = jax.jit(jax.grad(loss, has_aux=True))(params, ids, mask, temperature)
    check_gradients(name, gradients)
    if name in FAMILIES:
        replies = stored(name)["replies"]
        for row, prompt, reply in zip(np.asarray(logprobs), PROMPTS, replies, strict=True):
            assert_close(row[: len(prompt) - 1], reply["logprobs"][: len(prompt) - 1])
            assert not row[len(prompt) - 1 :].any()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_it_runs_on_the_callers_mesh_with_64_bits_enabled(tmp_path, kind):
    name, mesh = "qwen3_5_moe", jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    with jax.set_mesh(mesh), jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        model, params = Model.load(write_trained(name, tmp_path))
        params = {
            key: jax.device_put(
                x, NamedSharding(mesh, PartitionSpec(None if len(x) % 2 else "model"))
            )
            for key, x in params.items()
        }
        batch = jax.device_put(reference_batch(), NamedSharding(mesh, PartitionSpec("data")))
        value, gradients = jax.jit(jax.value_and_grad(functools.partial(weighted_loss, model)))(
            params, *batch
        )
    assert value.dtype == np.float32
    check_gradients(name, gradients)


def test_each_shard_of_a_shard_map_adds_to_the_gradient(tmp_path):
    name, rows = "qwen3_5_moe", PartitionSpec("data")
    model, params = Model.load(write_trained(name, tmp_path))
    slope = jax.shard_map(
        jax.grad(functools.partial(weighted_loss, model)),
        mesh=jax.make_mesh((2,), ("data",), (AxisType.Auto,)),
        in_specs=(PartitionSpec(), rows, rows, rows),
        out_specs=PartitionSpec(),
    )
    check_gradients(name, jax.jit(slope)(params, *reference_batch()))


def test_on_the_native_kernels_it_works_under_vmap_and_a_shard_map_of_one_device(tiny_model):
    (model, params), ids, rows = tiny_model, np.array([PROMPT[:8], PROMPT[1:9]]), PartitionSpec("a")

    def loss(params, ids):
        return model.logprobs(params, ids).sum()

    mesh = jax.make_mesh((1,), ("a",), (AxisType.Auto,))
    specs = {"in_specs": (PartitionSpec(), rows), "out_specs": PartitionSpec()}
    sharded = jax.jit(jax.shard_map(jax.grad(loss), mesh=mesh, **specs))(params, ids)
    by_row = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, ids[:, None])
    assert_close(sharded[NORM], by_row[NORM].sum(axis=0))


def test_it_has_second_derivatives(tiny_model):
    model, params = tiny_model

    def loss(gain):
        return model.logprobs(params | {NORM: gain * params[NORM]}, [PROMPTS[1]]).sum()

    slope_and_curve = jax.jit(jax.value_and_grad(jax.grad(loss)))
    (below, _), (_, curve), (above, _) = map(slope_and_curve, (0.29, 0.3, 0.31))
    assert float(curve) == pytest.approx(float(above - below) / 0.02, rel=0.01)


def test_padding_may_lie_anywhere_and_each_row_have_its_temperature(tiny_model):
    (model, params), ids = tiny_model, np.array([PROMPT[:8]] * 2)
    holed = np.insert(ids, [0, 3, 3, 8], 10**6, axis=1)
    got = model.logprobs(params, holed, attention_mask=holed < 10**6, temperature=[1, 2])
    wanted = [model.logprobs({"params": params}, ids[:1], temperature=t)[0] for t in (1, 2)]
    assert_close(got, np.insert(wanted, [0, 2, 2, 7], 0, axis=1), OWN_TOLERANCE)
    assert np.abs(wanted[0] - wanted[1]).max() > 0.1
    assert not model.logprobs(params, holed, attention_mask=holed < 0, temperature=[1, 2]).any()


def test_it_agrees_with_the_engine(tiny_model):
    model, params = tiny_model
    with start() as llm:
        exact = prompt_logprobs(llm, PROMPTS[0])
    assert_close(model.logprobs(params, PROMPTS[:1])[0], exact, OWN_TOLERANCE)
    narrow, narrow_params = Model.load(TINY, jnp.bfloat16)
    assert narrow_params["model.norm.weight"].dtype == jnp.bfloat16
    gradients = jax.grad(lambda master: narrow.logprobs(master, PROMPTS[:1]).sum())(params)
    assert {x.dtype for x in gradients.values()} == {np.dtype(np.float32)}
    assert 1e-4 < np.abs(narrow.logprobs(narrow_params, PROMPTS[:1])[0] - exact).mean() < 0.1


def test_a_gradient_holds_few_logits_and_with_remat_few_activations(tiny_model):
    (model, params), ids = tiny_model, np.zeros((8, 513), int)

    def shapes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (output.aval.shape for output in equation.outvars)
            for inner in jaxprs_in_params(equation.params):
                yield from shapes(inner)

    def kept(remat):
        backward = jax.eval_shape(
            lambda at: jax.vjp(lambda p: model.logprobs(p, ids, remat=remat), at)[1], params
        )
        return sum(x.size for x in jax.tree.leaves(backward))

    traced = jax.make_jaxpr(jax.grad(lambda p: model.logprobs(p, ids).sum()))(params)
    largest = max(math.prod(shape) for shape in shapes(traced.jaxpr) if VOCAB_SIZE in shape)
    assert largest <= ids.size * VOCAB_SIZE / 4
    assert kept(remat=True) < kept(remat=False) / 3


@pytest.mark.parametrize(
    ("ids", "options", "cause"),
    [
        ([1, 2], {}, "must be integers"),
        ([[1]], {}, "2 or more"),
        ([[1, VOCAB_SIZE]], {}, "from 0 to 575"),
        ([[1, 2]], {"attention_mask": [1, 1]}, "attention_mask has shape"),
        ([[1, 2]], {"attention_mask": [[1, 2]]}, "only 0 and 1, not 2"),
        ([[1, 2]], {"attention_mask": [[0, -np.inf]]}, "only 0 and 1, not -inf"),
        ([[1, 2]], {"temperature": 0}, "above 0"),
    ],
)
def test_bad_arguments_are_named(tiny_model, ids, options, cause):
    with pytest.raises(ValueError, match=cause):
        tiny_model[0].logprobs(tiny_model[1], ids, **options)


def test_segment_numbers_in_the_mask_are_refused_on_a_device_and_give_nan_under_a_trace(tiny_model):
    (model, params), ids = tiny_model, np.ones((2, 4), int)
    mask = jnp.array([[1, 1, 2, 2], [1, 1, 1, 0]])
    with pytest.raises(ValueError, match="as segment_ids"):
        model.logprobs(params, ids, attention_mask=mask)
    traced = jax.jit(lambda mask: model.logprobs(params, ids, attention_mask=mask))(mask)
    assert np.isnan(traced).tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.lora_A.weight", "value_head.weight"])
def test_a_tensor_that_the_model_lacks_is_refused_by_name(tiny_model, tmp_path, name):
    model, params = tiny_model[0], tiny_model[1] | {name: np.ones((2, 2), np.float32)}
    with pytest.raises(ValueError, match=f"has no tensor {name}"):
        model.logprobs(params, [[1, 2]])
    with pytest.raises(ValueError, match=f"has no tensor {name}"):
        model.save(params, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_saved_checkpoint_does_not_claim_the_quantisation_of_its_source(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "source")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    model, params = Model.load(folder)
    model.save(params, tmp_path / "saved")
    assert read_checkpoint(Source(str(tmp_path / "saved"))).arch.quantisation is None


def test_what_cannot_be_trained_is_refused(tiny_model):
    model, params = tiny_model
    with pytest.raises(ValueError, match=r"model\.norm\.weight is missing"):
        model.logprobs({k: x for k, x in params.items() if k != "model.norm.weight"}, [[1, 2]])
    assert np.isnan(model.logprobs(params, jnp.array([[1, -1]]))).all()
    for path, cause in ((TINY_D3, "no logprobs"), (FOLDER / "phi3.gguf", "GGUF")):
        with pytest.raises(StartError, match=cause):
            Model.load(path)


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe", "gpt_oss-mxfp4", "qwen3_moe", "tied-with-own-head"]
)
def test_what_is_saved_loads_again_with_its_tower(tmp_path, name):
    folder = write_trained(name, tmp_path / "source")
    if name == "qwen3_moe":
        convert(Source(str(folder)), folder := tmp_path / "converted")
    model, params = Model.load(folder)
    params = {key: np.asarray(x) * np.float32(1.01) for key, x in params.items()}
    stored_names = load_file(tmp_path / "source" / "model.safetensors").keys()
    shutil.rmtree(folder)
    with mock.patch.object(files, "SHARD_BYTES", 10**5 if name == "qwen3_moe" else 10**9):
        model.save({"params": params}, saved := tmp_path / "saved")
    jax.tree.map(np.testing.assert_array_equal, Model.load(saved)[1], params)
    names = {key for path in saved.glob("*.safetensors") for key in load_file(path)}
    assert names == stored_names or "mxfp4" in name
    with pytest.raises(OSError, match="exists; give a new or empty folder"):
        model.save(params, saved)


def test_the_example_learns():
    main = runpy.run_path(str(ROOT / "examples" / "grpo.py"))["main"]
    with few_programs():
        curve = main(["--steps", "25", "--eval-every", "25"])
    assert curve[0] < 0.1
    assert curve[-1] > 0.6  # always answering 9 earns 0.34
