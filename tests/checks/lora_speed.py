"""A decoding step of eight rows: without LoRA, with it enabled and unused, and with four adapters.

    python -m tests.checks.lora_speed [RANK] [MODEL]

The adapters are random, on all seven projections. The three cases take turns.
"""

import sys
import time

import numpy as np

from jaxserve import LLM, LoRARequest, SamplingParams
from jaxserve.checkpoint.source import Source
from jaxserve.config import DEFAULT_MODEL
from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
from tests.helpers.adapters import matrix_shapes, random_adapter

ROWS, REPLY, ROUNDS = 8, 64, 7
OPTIONS = {"max_num_seqs": ROWS, "max_num_batched_tokens": ROWS, "max_model_len": 128}


def seconds_a_step(llm, loras):
    sampling, started = (
        SamplingParams(temperature=0, max_tokens=REPLY, ignore_eos=True),
        time.perf_counter(),
    )
    llm.generate([[100 + row] for row in range(ROWS)], sampling, lora_request=loras, use_tqdm=False)
    return (time.perf_counter() - started) / REPLY


if __name__ == "__main__":
    enable_compile_cache()
    rank, model = int([*sys.argv, 16][1]), sys.argv[2] if sys.argv[2:] else DEFAULT_MODEL
    shapes = matrix_shapes(Source(model).weights_folder())
    made = (random_adapter(shapes, seed=seed, size=0.01, r=rank) for seed in range(4))
    loras = [LoRARequest(str(i), peft_config=c, lora_tensors=t) for i, (c, t) in enumerate(made)]
    with (
        LLM(model, **OPTIONS) as plain,
        LLM(model, enable_lora=True, max_loras=4, max_lora_rank=rank, **OPTIONS) as adapted,
    ):
        cases = (plain, None), (adapted, None), (adapted, loras * 2)
        times = [[seconds_a_step(*case) for case in cases] for _ in range(1 + ROUNDS)]
    base, unused, four = 1e3 * np.median(times[1:], axis=0)
    print(f"ms a step: no LoRA {base:.1f}, unused {unused:.1f}, four adapters {four:.1f}")
    print(f"ratios: {unused / base:.2f} and {four / base:.2f}")
