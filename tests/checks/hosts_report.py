"""Compile two large models for many H100s: `python -m tests.checks.hosts_report`.

It needs the extra `gpu-compiler` and no card. Weights and KV are the whole model's, in shapes.
Collectives and temporaries are from compiling it with a few layers, and then with one more.
"""

import re
import tempfile
from collections import Counter
from pathlib import Path

from jaxserve.ops.sharding import bytes_on_a_device
from tests.core.runtime.test_gpu_compile import of_length, temporary_bytes
from tests.helpers.absent_cards import trace_engine
from tests.helpers.published_shapes import PUBLISHED, shape

GIB = 2**30
LLAMA_70B = shape("llama", 128_256, 8192, 28_672, 80, 64, 8)
DEEPSEEK_V3 = PUBLISHED["DeepSeek-V3"] | {"first_k_dense_replace": 3}
MODELS = {
    "DeepSeek-V3": (DEEPSEEK_V3, 4, {"tensor_parallel_size": 16, "quantization": "fp8"}),
    "Llama-3.1-70B": (LLAMA_70B, 1, {"tensor_parallel_size": 8}),
}
COLLECTIVE = (
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def steps(config, flags, *lengths):
    """-> the worker, and for each length its step's collectives and temporary bytes."""
    with tempfile.TemporaryDirectory() as name:
        folder, figures = Path(name), {}
        worker, programs = trace_engine(folder, config, is_wanted=of_length(*lengths), **flags)
        for program in (each for each in programs if each.name == "forward"):
            built = program.compile(folder / str(program.length))
            found = re.findall(COLLECTIVE, built.executable.as_text())
            kinds = Counter(f"{kind} of {re.sub('{.*?}', '', shape)}" for shape, kind in found)
            figures[program.length] = kinds, temporary_bytes(built)
    return worker, figures


if __name__ == "__main__":
    for name, (config, depth, flags) in MODELS.items():
        runner = steps(config, flags)[0].runner
        weights, pools = (bytes_on_a_device(x) / GIB for x in (runner.params, runner.state.pools))
        tokens = runner.limits.kv_cache_tokens
        print(f"{name}: {weights:.1f} GiB of weights, {pools:.1f} of KV for {tokens:,} tokens")
        flags = flags | {"max_model_len": 32_768, "kv_cache_tokens": 65_536}
        fewer, more = (
            steps(config | {"num_hidden_layers": count}, flags, 8, 2048)[1]
            for count in (depth, depth + 1)
        )
        for length, (kinds, size) in more.items():
            added = dict(kinds - fewer[length][0])
            print(f"  {length} tokens: {size / GIB:.2f} GiB of temporaries; a layer adds {added}")
