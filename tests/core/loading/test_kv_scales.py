"""A checkpoint's scales bring keys and values into the range of an fp8 cache."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers.families import write_family
from tests.helpers.llms import ONE_BUCKET, PROMPT, prompt_logprobs, start
from tests.helpers.random_models import write_model

GAIN = 2.0**12  # far past the 448 that e4m3 holds, and exact in every float type
SCHEME = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"type": 1}}
# The tensors that make keys and values larger, and those that take the gain back out.
PROJECTED = ("k_proj.weight", "v_proj.weight"), ("q_proj.weight", "o_proj.weight")
NORMED = ("k_norm.weight",), ("q_norm.weight",)
CASES = {
    "tied-with-own-head": (write_model, *PROJECTED, GAIN),
    "gemma4": (write_family, *NORMED, 1),  # with shared KV
}


def logprobs(folder, **options):
    with start(folder, max_num_seqs=1, **ONE_BUCKET, **options) as llm:
        return prompt_logprobs(llm, PROMPT)


@pytest.mark.parametrize("name", CASES)
def test_an_fp8_cache_uses_them_and_another_does_not(tmp_path, name):
    write, larger, smaller, value_scale = CASES[name]
    plain = write(name, tmp_path / "plain")
    folder = write(name, tmp_path / "large", quantization_config=SCHEME)
    tensors = load_file(folder / "model.safetensors")
    for key, array in [*tensors.items()]:
        gain = GAIN if key.endswith(larger) else 1 / GAIN if key.endswith(smaller) else 1
        tensors[key] = array.astype(np.float32) * np.float32(gain)
        if key.endswith("k_proj.weight"):
            tensors[key.replace("_proj.weight", "_scale")] = np.float32([GAIN])
            tensors[key.replace("k_proj.weight", "v_scale")] = np.float32([value_scale])
    save_file(tensors, folder / "model.safetensors")
    fp8 = logprobs(plain, kv_cache_dtype="fp8")
    np.testing.assert_allclose(logprobs(folder, kv_cache_dtype="fp8"), fp8, atol=1e-4)
    if name != "gemma4":
        np.testing.assert_allclose(logprobs(folder), exact := logprobs(plain), atol=1e-4)
        assert np.abs(exact - fp8).max() > 1e-2
