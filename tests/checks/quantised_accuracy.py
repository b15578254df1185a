"""Each choice compared: `python -m tests.checks.quantised_accuracy TEXT [GGUF ...]`.

It serves SmolLM2-135M and any GGUF files of it. The text's first 4,096 tokens are scored in chunks
of 512. As in `llama-perplexity -c 512 --chunks 8`, the second half of each chunk counts.
"""

import sys
import time
from pathlib import Path

import jax
import numpy as np

from jaxserve.config import DEFAULT_MODEL
from tests.helpers.serving import generate, running

CHUNK, NUM_CHUNKS, REPLY = 512, 8, 64
SIZES = {"max_model_len": 1024, "max_num_seqs": 1, "max_num_batched_tokens": 256}
CHOICES = [{}, *({"quantization": kind} for kind in ("int8", "fp8", "int4"))]
CHOICES += [{"kv_cache_dtype": "fp8"}]


def measure(text, **options):
    """-> the bytes of the weights, the logprobs, and seconds a token for one stream."""
    with running(
        **{"model": DEFAULT_MODEL, "dtype": "auto"} | SIZES | options, all_buckets=True
    ) as engine:
        ids = engine.core.card.text.tokenizer.encode(text, add_special_tokens=False)
        logprobs, times = [], []
        for chunk in np.reshape(ids[: CHUNK * NUM_CHUNKS], (NUM_CHUNKS, CHUNK)).tolist():
            entries = generate(engine, chunk, max_tokens=0, prompt_logprobs=0).prompt_logprobs
            logprobs += [entry.logprob for entry in entries[CHUNK // 2 :]]
        for _ in range(4):
            started = time.perf_counter()
            generate(engine, ids[:1], max_tokens=REPLY, ignore_eos=True)
            times.append((time.perf_counter() - started) / REPLY)
        size = sum(array.nbytes for array in jax.tree.leaves(engine.core.engine.runner.params))
    return size, np.array(logprobs), np.median(times[1:])


if __name__ == "__main__":
    text, exact = Path(sys.argv[1]).read_text(), None
    print("   MiB   error  perplexity  ms/token")
    for options in CHOICES + [{"model": path} for path in sys.argv[2:]]:
        size, logprobs, seconds = measure(text, **options)
        exact = logprobs if exact is None else exact
        error, perplexity = np.abs(logprobs - exact).mean(), np.exp(-logprobs.mean())
        print(
            f"{size / 2**20:6.0f}{error:8.3f}{perplexity:12.3f}{1e3 * seconds:10.1f}  {options}",
            flush=True,
        )
