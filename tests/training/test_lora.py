"""`Model.init_lora`: an adapter that trains, and that the engine takes from memory or a folder."""

import jax
import numpy as np
import optax
import pytest

from jaxserve import LoRARequest, Model
from tests.helpers.families import PROMPTS
from tests.helpers.llms import ONE_BUCKET, assert_close, prompt_logprobs, start
from tests.helpers.serving import TINY, exactly
from tests.helpers.training import write_trained

KEY, IDS = jax.random.key(0), [PROMPTS[2]]


@pytest.fixture(scope="module")
def tiny_model():
    return Model.load(TINY)


def with_noise(lora):
    rng = np.random.RandomState(0)
    return jax.tree.map(lambda x: x + 0.05 * rng.randn(*x.shape).astype(np.float32), lora)


def merged(params, lora):
    params = dict(params)
    for module in lora.peft_config["target_modules"]:
        down, up = (lora.tensors[f"base_model.model.{module}.lora_{x}.weight"] for x in "AB")
        params[f"{module}.weight"] += lora.alpha / lora.rank * up @ down
    return params


@pytest.mark.parametrize("name", ["phi3", "qwen3_5_moe", "gemma4-experts"])
def test_it_acts_as_if_merged_and_the_engine_has_its_bits(tmp_path, name):
    model, params = Model.load(folder := write_trained(name, tmp_path / "model"))
    lora = with_noise(model.init_lora(KEY, rank=3, alpha=5))
    logprobs = np.asarray(model.logprobs(params, IDS, lora=lora))[0]
    assert_close(logprobs, model.logprobs(merged(params, lora), IDS)[0], 2e-3)
    lora.save(tmp_path / "adapter")
    with start(folder, enable_lora=True, language_model_only=True, **ONE_BUCKET) as llm:
        assert np.abs(prompt_logprobs(llm, IDS[0]) - logprobs).max() > 0.05
        for request in (lora.request(), LoRARequest("saved", lora_path=tmp_path / "adapter")):
            assert prompt_logprobs(llm, IDS[0], lora_request=request) == exactly(logprobs)


def test_it_starts_as_the_base_has_the_merged_gradient_and_learns(tiny_model):
    model, params = tiny_model
    lora = model.init_lora(KEY, rank=4, target_modules=["q_proj", "mlp.down_proj"])
    assert {name.split(".")[-3] for name in lora.tensors} == {"q_proj", "down_proj"}
    slope = jax.jit(jax.value_and_grad(lambda x: -model.logprobs(params, IDS, lora=x).mean()))
    first = float(slope(lora)[0])
    assert first == pytest.approx(-float(model.logprobs(params, IDS).mean()), abs=1e-5)
    wanted = jax.grad(lambda x: -model.logprobs(merged(params, x), IDS).mean())(with_noise(lora))
    jax.tree.map(assert_close, slope(with_noise(lora))[1], wanted)
    state = (optimiser := optax.adam(0.02)).init(lora)
    for _ in range(15):
        loss, gradients = slope(lora)
        updates, state = optimiser.update(gradients, state)
        lora = optax.apply_updates(lora, updates)
    assert loss < 0.7 * first


def test_what_does_not_fit_is_refused(tiny_model, tmp_path):
    model, params = tiny_model
    for options, cause in [
        ({"rank": 0}, "rank must be"),
        ({"target_modules": ["lm_head"]}, "has 'lm_head', but this model can adapt down_proj"),
        ({"target_modules": []}, "is empty"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.init_lora(KEY, **options)
    other = Model.load(write_trained("phi3", tmp_path))[0].init_lora(KEY)
    with pytest.raises(ValueError, match="does not fit this model"):
        model.logprobs(params, IDS, lora=other)
    with pytest.raises(OSError, match="exists; give a new or empty folder"):
        other.save(tmp_path)
