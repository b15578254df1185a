"""Every family with every feature. Its bits and gradients are tested over the same list."""

import json
import re

import jax
import numpy as np
import pytest

from jaxserve import LoRARequest, Model, SamplingParams
from jaxserve.checkpoint.configs.families import FAMILIES, family_of
from jaxserve.checkpoint.source import Source
from jaxserve.models.encoders import ENCODERS
from jaxserve.models.weight_maps.lora_map import module_name
from jaxserve.offline.convert import convert
from tests.helpers.adapters import matrix_shapes, random_adapter
from tests.helpers.llms import assert_close, client_of, start
from tests.helpers.quantised import float_copy
from tests.helpers.serving import speculation_counts
from tests.helpers.training import TRAINED, write_trained

# Every matrix of a text layer, but for experts, their routers, and the one that MLA takes apart.
ADAPTABLE = r"(?!.*(vis|audio|\.experts\.|router|gate$|kv_b_proj)).*layers\.\d+\..*"
ONE = 16  # the id of "1", which that of "2" follows
PROMPT = [*np.random.RandomState(0).randint(1, 540, 18).tolist(), *[ONE] * 4, *[ONE + 1] * 4, ONE]
DIGITS = {"regex": "[12]{40}"}
FEATURES = {"quantization": "int8", "tensor_parallel_size": 2, "enable_lora": True}
FEATURES |= {"draft": "ngram", "adaptive_speculation": False, "num_speculative_tokens": 3}


def family_in(name, folder):
    return family_of(json.loads((write_trained(name, folder) / "config.json").read_bytes()))


def test_no_family_is_left_out(tmp_path):
    assert {family_in(name, tmp_path / name) for name in TRAINED} == FAMILIES.keys() - ENCODERS


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - ENCODERS))
def test_quantised_on_two_devices_with_an_adapter_a_grammar_drafts_and_the_cache(tmp_path, family):
    """The answer is that of `Model` on the rounded weights, with the adapter merged into them."""
    name = (
        family
        if family in TRAINED
        else next(n for n in TRAINED if family_in(n, tmp_path / n) == family)
    )
    folder = write_trained(name, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')  # a grammar needs one
    config, factors = random_adapter(matrix_shapes(folder), ADAPTABLE)
    lora = LoRARequest("a", peft_config=config, lora_tensors=factors)
    sampling = SamplingParams(
        seed=0,
        max_tokens=12,
        logprobs=0,
        flat_logprobs=True,
    )
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 8}
    with start(folder, language_model_only=True, **sizes | FEATURES) as llm:
        cold, warm = (
            llm.generate(PROMPT, sampling, lora_request=lora, structured_outputs=DIGITS)[0]
            for _ in range(2)
        )
        assert speculation_counts(client_of(llm))["num_draft_tokens"]
    (reply,) = warm.outputs
    assert warm.num_cached_tokens
    assert re.fullmatch("[12]{12,}", reply.text)
    assert reply.token_ids == cold.outputs[0].token_ids

    convert(Source(str(folder)), tmp_path / "rounded", "int8")
    model, params = Model.load(float_copy(tmp_path / "rounded", tmp_path / "floats"))
    names = {module_name(key): key for key in params}
    for key in (key for key in factors if key.endswith(".lora_A.weight")):
        change = factors[key.replace("lora_A", "lora_B")] @ factors[key]
        matrix = names[module_name(key.removeprefix("base_model.").removesuffix(".lora_A.weight"))]
        params[matrix] += config["lora_alpha"] / config["r"] * change
    logits = model.logits(params, np.array([PROMPT + reply.token_ids]))[0, len(PROMPT) - 1 : -1]
    wanted = jax.nn.log_softmax(logits[:, ONE : ONE + 2])  # the grammar allows only these
    assert_close(
        reply.logprobs.logprobs, wanted[np.arange(12), np.array(reply.token_ids) - ONE], 1e-3
    )
