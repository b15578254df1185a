"""Peak KV and speed over 8,192 thinking tokens: `python -m tests.checks.compression_speed`."""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from jaxserve.config import PAGE_TOKENS
from tests.frontend.tasks.test_compression import ENDLESS, QUESTION
from tests.helpers.serving import TINY, Served, edited_copy, start_engine

NUM_TOKENS = 8192
SIDES = {"plain": False, "compressed": {"chunk_tokens": 512, "note_tokens": 32}}


def measure(server, settings, seed):
    """-> the most tokens of KV that the request held, and thinking tokens a second."""
    pool, held = server.engine.core.engine.scheduler.pool, []
    launch = server.engine.core.engine.runner.launch

    def watched(plan):
        held.append(pool.num_pages - pool.num_free)
        return launch(plan)

    fields = {"logit_bias": ENDLESS, "max_tokens": NUM_TOKENS, "temperature": 0.6, "seed": seed}
    with mock.patch.object(server.engine.core.engine.runner, "launch", watched):
        started = time.perf_counter()
        server.chat(QUESTION, reasoning_compression=settings, **fields)
        return max(held) * PAGE_TOKENS, NUM_TOKENS / (time.perf_counter() - started)


def main(repeats=3):
    with tempfile.TemporaryDirectory() as name:
        folder = edited_copy(TINY, Path(name), max_position_embeddings=2 * NUM_TOKENS)
        sizes = {"max_model_len": 2 * NUM_TOKENS, "max_num_seqs": 1, "max_num_batched_tokens": 64}
        engine = start_engine(folder, warm=True, all_buckets=True, **sizes)
    with Served(engine) as server:
        runs = [[measure(server, side, seed) for side in SIDES.values()] for seed in range(repeats)]
    for side, results in zip(SIDES, zip(*runs, strict=True), strict=True):
        peak, speed = map(statistics.median, zip(*results, strict=True))
        print(f"{side:>10}: peak KV {peak:,} tokens, {speed:,.0f} thinking tokens/s")


if __name__ == "__main__":
    main()
