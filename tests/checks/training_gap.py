"""How far `Model`'s logprobs are from those that the engine gave for its own samples.

python -m tests.checks.training_gap [MODEL]
"""

import sys

import numpy as np

from jaxserve import LLM, Model, SamplingParams
from jaxserve.config import DEFAULT_MODEL
from jaxserve.core.runtime.compiling.warmup import enable_compile_cache

REPLY = 64
CHAT = [{"role": "user", "content": "Tell me a story."}]

if __name__ == "__main__":
    enable_compile_cache()
    path = [*sys.argv, DEFAULT_MODEL][1]
    sampling = SamplingParams(n=8, seed=0, max_tokens=REPLY, ignore_eos=True, logprobs=0)
    for dtype in ("float32", "bfloat16"):
        with LLM(path, dtype=dtype, max_model_len=256) as llm:
            (result,) = llm.chat(CHAT, sampling, use_tqdm=False)
        ids = [result.prompt_token_ids + each.token_ids for each in result.outputs]
        engines = [
            [top[token].logprob for top, token in zip(each.logprobs, each.token_ids, strict=True)]
            for each in result.outputs
        ]
        model, params = Model.load(path, dtype)
        gap = np.abs(np.asarray(model.logprobs(params, ids))[:, -REPLY:] - engines)
        print(f"{dtype}: mean gap {gap.mean():.1e}, largest {gap.max():.1e}")
