"""Check that --batch-invariant gives a token the same bits in any batch, and time what it costs."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.cli.bench import steps
from jaxserve.cli.bench.agreement import Job, dummy_engine, generate
from jaxserve.cli.bench.check import Result
from jaxserve.cli.bench.device import Roofline, on_gpu
from jaxserve.cli.bench.shapes import QWEN3_4B, TINY
from jaxserve.config import EngineConfig
from jaxserve.request import SamplingParams, TokenLogprobs

COST_GOAL = 0.15


def results(backend: str, roofline: Roofline) -> Iterator[Result]:
    flags = {"attention_backend": "pallas", "gpu_kernels": backend}
    shape = (QWEN3_4B if on_gpu() else TINY) | {"tie_word_embeddings": False}
    yield from _compare_bits(shape | {"num_hidden_layers": 4 if on_gpu() else 1}, flags)
    yield from _time_steps(shape | {"num_hidden_layers": 12 if on_gpu() else 1}, flags, roofline)


def _compare_bits(shape: dict[str, Any], flags: dict[str, Any]) -> Iterator[Result]:
    """Decode each prompt alone, and then come to the same tokens in other ways."""
    # On a card, the longest prompt is chunked and has two splits.
    lengths, num_out = ([3000, 200, *range(1, 30, 2)], 32) if on_gpu() else ([11, 3], 3)
    window, step_tokens = (4096, 2048) if on_gpu() else (32, 8)
    rng, jobs = np.random.default_rng(0), list[Job]()
    for seed, length in enumerate(lengths):
        params = SamplingParams(seed=seed, top_p=0.9, max_tokens=num_out, logprobs=2)
        prompt = rng.integers(shape["vocab_size"], size=length).tolist()
        jobs.append((prompt, dataclasses.replace(params, ignore_eos=True)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        config = EngineConfig(
            folder,
            load_format="dummy",
            batch_invariant=True,
            max_model_len=window,
            max_num_seqs=len(jobs),
            max_num_batched_tokens=step_tokens,
            kv_cache_tokens=4 * window,
            **flags,
        )
        with dummy_engine(config) as (_, client):
            alone = [reply for job in jobs for reply in generate(client, [job])]
            crowd = generate(client, jobs)
            prompt_only = SamplingParams(max_tokens=0, prompt_logprobs=2)
            texts = [[*reply.request.prompt_ids, *reply.token_ids] for reply in alone]
            scored = generate(client, [(text, prompt_only) for text in texts])
    wanted = [reply.logprobs for reply in alone]
    yield _same_bits("in a crowd", [reply.logprobs for reply in crowd], wanted)
    yield _same_bits("as a prompt", [reply.prompt_logprobs[-num_out:] for reply in scored], wanted)


def _same_bits(case: str, got: list[TokenLogprobs], wanted: list[TokenLogprobs]) -> Result:
    ours, theirs = (np.concatenate([each.lines for each in side]) for side in (got, wanted))
    share = float((ours == theirs).all(axis=1).mean())
    text = f"{len(ours)} tokens {case}: {share:.1%} have the bits that they have alone"
    return {"case": case, "same_bits": share, "failed": share < 1}, text


def _time_steps(
    shape: dict[str, Any], flags: dict[str, Any], roofline: Roofline
) -> Iterator[Result]:
    row_counts, num_in, num_out = ([1, 64], 256, 64) if on_gpu() else ([1], 2, 2)
    usual, invariant = (
        [*steps.results(roofline, shape, row_counts, num_in, num_out, batch_invariant=on, **flags)]
        for on in (False, True)
    )
    for (before, _), (after, _) in zip(usual, invariant, strict=True):
        cost = after["ms_per_step"] / before["ms_per_step"] - 1
        text = f"a step of {after['rows']} takes {cost:+.0%}; the goal is under {COST_GOAL:.0%}"
        yield {"case": "cost", "rows": after["rows"], "cost": cost}, text
