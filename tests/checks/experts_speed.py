"""64 experts with 4 chosen, beside a dense model of their active size.

    python -m tests.checks.experts_speed [int4 | int8 | fp8]

Both have dummy weights and serve one stream, in turns. Sampling makes the chosen experts vary.
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxserve.cli.bench.shapes import QWEN3_4B
from tests.helpers.serving import generate, running

DENSE = QWEN3_4B | {"vocab_size": 32_000, "hidden_size": 1024, "intermediate_size": 2048}
DENSE |= {"num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 4}
MIXTURE = DENSE | {"architectures": ["Qwen3MoeForCausalLM"], "moe_intermediate_size": 512}
MIXTURE |= {"num_experts": 64, "num_experts_per_tok": 4}
OPTIONS = {"dtype": "auto", "load_format": "dummy", "max_num_seqs": 1, "max_num_batched_tokens": 4}
REPLY, ROUNDS = 64, 5


def seconds_a_token(engine):
    started = time.perf_counter()
    generate(engine, [1], temperature=1, max_tokens=REPLY, ignore_eos=True)
    return (time.perf_counter() - started) / REPLY


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        engines, options = [], OPTIONS | {"quantization": [*sys.argv, None][1], "all_buckets": True}
        for config in (MIXTURE, DENSE):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "config.json").write_text(json.dumps(config))
            engines.append(stack.enter_context(running(folder, **options)))
        times = [[*map(seconds_a_token, engines)] for _ in range(1 + ROUNDS)]
    mixture, dense = 1e3 * np.median(times[1:], axis=0)
    print(f"ms a token: experts {mixture:.1f}, dense {dense:.1f}; ratio {mixture / dense:.2f}")
