"""The engine against transformers, whose answers tests/checks/oracle.py stored."""

import jax
import numpy as np
import pytest

from jaxserve.config import DEFAULT_MODEL
from tests.helpers.kernels import PALLAS, of_backend
from tests.helpers.random_models import LLAMA3, MODELS, write_model
from tests.helpers.references import ORACLE, check_float32
from tests.helpers.serving import EXPECTED, generate, generate_together, running
from tests.helpers.smollm import REVISION

# On a card, every case runs there. "auto" is then the compiled kernel, and on a CPU the native one.
BACKENDS = ["xla", PALLAS, "auto"]
CASES = [(name, "auto") for name in MODELS]
CASES += [
    ("llama", "xla"),  # with its own head
    ("qwen2", "xla"),  # with a tied one
    of_backend("triton", "llama", "pallas"),
    pytest.param(DEFAULT_MODEL, "auto", marks=pytest.mark.hub),
]


def load(name, folder, config_changes=None, **options):
    model = write_model(name, folder, **config_changes or {}) if name in MODELS else name
    step_tokens, revision = (128, None) if name in MODELS else (64, REVISION)
    options |= {"revision": revision}
    return running(model, max_num_seqs=1, max_num_batched_tokens=step_tokens, **options)


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_float32_matches(tmp_path, name, backend):
    with load(name, tmp_path, attention_backend=backend, native_kernels=backend != "xla") as engine:
        if backend == "auto" and jax.default_backend() == "gpu":
            assert engine.core.engine.runner.ops.attention_name == "pallas"
        check_float32(engine, ORACLE[name])


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("llama", "xla"),
        of_backend("triton", "qwen2", "pallas"),
        of_backend("triton", "qwen3", "pallas"),
        pytest.param(DEFAULT_MODEL, "auto", marks=pytest.mark.hub),
    ],
)
def test_bfloat16_strays_no_further_than_transformers_own(tmp_path, name, backend):
    """Rounding errors in two implementations are independent, so only their size can be compared.

    We round in fewer places (the residual stream, norms and logits stay float32), so our mean error
    should not pass theirs. The largest of some hundred errors is a noisy figure and gets twice.
    """
    reference = ORACLE[name]
    token_ids = reference["prompt_ids"] + reference["output_ids"]
    with load(
        name,
        tmp_path,
        dtype="bfloat16",
        attention_backend=backend,
        native_kernels=backend == "auto",
    ) as engine:
        reply = generate(engine, token_ids, max_tokens=0, prompt_logprobs=0)
    error = np.abs(np.array([s.logprob for s in reply.prompt_logprobs]) - reference["logprobs"])
    assert 1e-4 < error.mean() < reference["bfloat16_error"]["mean"]
    assert error.max() < 2 * reference["bfloat16_error"]["max"]


@pytest.mark.parametrize(
    ("name", "rope"),
    [("llama", LLAMA3), ("tied-with-own-head", {"rope_type": "default"})],
)
def test_the_other_rope_spelling_gives_the_same_logits(tmp_path, name, rope):
    changes = {"rope_theta": None, "rope_scaling": None}
    changes["rope_parameters"] = rope | {"rope_theta": MODELS[name][0]["rope_theta"]}
    with load(name, tmp_path, changes) as engine:
        check_float32(engine, ORACLE[name])


@pytest.mark.parametrize("backend", BACKENDS)
def test_trained_conversations_match_in_one_batch(backend):
    with running(attention_backend=backend, native_kernels=backend != "xla") as engine:
        jobs = [(case["prompt_ids"], {"logprobs": 0}) for case in EXPECTED]
        for case, reply in zip(EXPECTED, generate_together(engine, jobs), strict=True):
            assert reply.token_ids == case["output_ids"]
            assert reply.text == case["text"].removesuffix("<|im_end|>")
            logprobs = [score.logprob for score in reply.logprobs]
            np.testing.assert_allclose(logprobs, case["output_logprobs"], atol=1e-3, rtol=0)
