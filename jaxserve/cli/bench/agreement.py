"""Decode on the GPU kernels, and compare the logprobs with those of an engine on XLA's references.

Two correct engines diverge wherever two tokens tie within rounding. So the reference is given each
reply as a prompt, and the logprobs that the two give the same tokens are compared. The models have
a real one's widths, a few layers, and dummy weights.
"""

import asyncio
import contextlib
import dataclasses
import gc
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.cli.bench.check import Result
from jaxserve.cli.bench.device import Roofline, ideal_step_seconds, on_gpu
from jaxserve.cli.bench.shapes import QWEN3_4B, QWEN3_5_4B, TINY, TINY_HYBRID, dspark_for
from jaxserve.config import PAGE_TOKENS, EngineConfig
from jaxserve.core.engine.generation import GenerationEngine
from jaxserve.core.engine_core import Core
from jaxserve.core.loading.capacity import GIB
from jaxserve.frontend.client import GenerationClient
from jaxserve.frontend.client.streaming import collect
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from jaxserve.request import SamplingParams, Update

# The mean error of a reply's logprobs. bfloat16 gives hundredths, and a wrong model about 1.
MAX_ERROR = {"bfloat16": 0.2, "float32": 1e-3}
MIN_SAME_DRAWS = 0.7  # rounding changes a few draws in a hundred, and a wrong cutoff nearly all
# Offsets pass 2**31 in both. Triton cannot address 2 to 4 GiB of bytes, and the engine avoids that.
POOL_GIB = {"mosaic": 2.5, "triton": 4.25}
SAMPLERS: list[dict[str, Any]] = [{"top_k": 20, "top_p": 0.9}, {"top_p": 0.3}]
Job = tuple[list[int], SamplingParams]


def results(part: str, backend: str, roofline: Roofline) -> Iterator[Result]:
    """Run one part of the check on one backend, and yield a result for each comparison."""
    dense, hybrid = (QWEN3_4B, QWEN3_5_4B) if on_gpu() else (TINY, TINY_HYBRID)
    layers = 1 if part == "pool" else 4 if on_gpu() else 2
    shape = (hybrid if part == "hybrid" else dense) | {"num_hidden_layers": layers}
    shape |= {"tie_word_embeddings": False}  # or a dummy model might only repeat its input
    # A chunked prompt, one that takes wide tiles, a short one, and one with a cached prefix.
    lengths, num_out, num_seeds = ([3000, 200, 7], 48, 16) if on_gpu() else ([18, 3], 4, 2)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(shape["vocab_size"], size=length).tolist() for length in lengths]
    prompts.append(prompts[0] + prompts[-1][:2])
    greedy = SamplingParams(temperature=0, max_tokens=num_out, ignore_eos=True, logprobs=0)
    jobs = [(prompt, greedy) for prompt in prompts]
    if part == "drafter":  # dummy models never agree, unless they have few tokens to choose from
        few = dataclasses.replace(greedy, temperature=4, logit_bias=dict.fromkeys(range(3), 100.0))
        jobs[1:1] = [(prompts[-2], dataclasses.replace(few, seed=seed)) for seed in range(2)]
    draws = [
        [
            (prompts[-2], SamplingParams(seed=seed, max_tokens=2, **sampler))
            for seed in range(num_seeds)
        ]
        for sampler in (SAMPLERS if part in ("decode", "drafter") else [])
    ]
    with tempfile.TemporaryDirectory() as folder:
        reference_config, tested_config = _configs(part, backend, shape, Path(folder))
        with dummy_engine(tested_config) as (core, client):
            replies = generate(client, jobs[:-1]) + generate(client, jobs[-1:])
            drawn = [generate(client, draw_jobs) for draw_jobs in draws]
            if part == "hybrid":
                yield _time_prefill(core, client, roofline)
            if part == "drafter":
                yield _kept_drafts(client)
        with dummy_engine(reference_config) as (core, client):
            prompt_only = SamplingParams(max_tokens=0, prompt_logprobs=1)
            texts = [[*each.request.prompt_ids, *each.token_ids] for each in replies]
            references = generate(client, [(text, prompt_only) for text in texts])
            reference_drawn = [generate(client, draw_jobs) for draw_jobs in draws]
            limit = MAX_ERROR[core.engine.runner.ops.dtype.name]
    for reply, reference in zip(replies, references, strict=True):
        yield _compare(reply, reference, limit, must_be_cached=reply is replies[-1])
    for sampler, ours, theirs in zip(SAMPLERS, drawn, reference_drawn, strict=False):
        same = np.mean([a.token_ids == b.token_ids for a, b in zip(ours, theirs, strict=True)])
        row = {"case": "sampled", "same_draws": float(same), "failed": bool(same < MIN_SAME_DRAWS)}
        text = f"{len(ours)} seeded requests with {' and '.join(sampler)}: {same:.0%} are the same"
        yield row | sampler, text


def _configs(
    part: str, backend: str, shape: dict[str, Any], folder: Path
) -> tuple[EngineConfig, EngineConfig]:
    """The config of the reference engine, and that of the engine under test."""

    def write(name: str, config: dict[str, Any]) -> str:
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        return str(folder / name)

    window, num_seqs, step_tokens = (4096, 8, 2048) if on_gpu() else (64, 2, 8)
    reference = EngineConfig(
        write("model", shape),
        load_format="dummy",
        attention_backend="xla",
        max_model_len=window,
        max_num_seqs=num_seqs,
        max_num_batched_tokens=step_tokens,
        kv_cache_tokens=4 * window,
        kv_cache_dtype="fp8" if part == "pool" else "auto",
    )
    changes: dict[str, Any] = {"attention_backend": "pallas", "gpu_kernels": backend}
    if part == "pool" and on_gpu():
        page_bytes = 2 * shape["num_key_value_heads"] * PAGE_TOKENS * shape["head_dim"]
        changes["kv_cache_tokens"] = int(POOL_GIB[backend] * GIB) // page_bytes * PAGE_TOKENS
    if part == "drafter":
        changes |= {"draft": write("draft", dspark_for(shape)), "adaptive_speculation": False}
        changes |= {"hedge": 2} if on_gpu() else {"hedge": 1, "num_speculative_tokens": 2}
    return reference, dataclasses.replace(reference, **changes)


@contextlib.contextmanager
def dummy_engine(config: EngineConfig) -> Iterator[tuple[Core, GenerationClient]]:
    """Start an engine, and free its arrays afterwards, since a small card has no room for two."""
    with contextlib.closing(Core(config)) as core:
        yield core, GenerationClient(core, core.card, core.card.text)
    core.engine.release()
    gc.collect()


def generate(client: GenerationClient, jobs: Sequence[Job]) -> list[Update]:
    builder = RequestBuilder(client)
    requests = [
        dataclasses.replace(builder.prepare([prompt], params)[0], index=index)
        for index, (prompt, params) in enumerate(jobs)
    ]
    return asyncio.run(collect(client.batches(requests)))


def _kept_drafts(client: GenerationClient) -> Result:
    samples = [sample for family in client.metrics.registry.collect() for sample in family.samples]
    kept, wins = (
        int(sum(each.value for each in samples if each.name.endswith(f"{name}_total")))
        for name in ("num_accepted_tokens", "hedge_wins")
    )
    row = {"case": "drafts", "kept": kept, "hedge_wins": wins, "failed": not kept}
    return row, f"{kept} drafted tokens were kept, and a hedge won {wins} rounds"


def _compare(reply: Update, reference: Update, limit: float, *, must_be_cached: bool) -> Result:
    """Compare a reply's logprobs with the reference's for the same tokens.

    A greedy token must also be the reference's best, or near it.
    """
    tokens = [*reference.prompt_logprobs][-len(reply.token_ids) :]
    logprobs = np.array([token.logprob for token in tokens])
    error = float(np.abs(logprobs - reply.logprobs.values).mean())
    is_greedy = not reply.request.params.temperature
    shortfall = is_greedy * float(np.mean([token.top[0][1] for token in tokens] - logprobs))
    num_same = sum(token.rank == 1 for token in tokens)
    num_prompt, num_cached = len(reply.request.prompt_ids), reply.num_cached_tokens
    row = {
        "case": "greedy" if is_greedy else "drafted",
        "prompt_tokens": num_prompt,
        "cached_tokens": num_cached,
        "same_tokens": num_same / len(tokens),
        "logprob_error": error,
        "failed": not max(error, shortfall) <= limit or (must_be_cached and not num_cached),
    }
    text = f"{len(tokens)} tokens after {num_prompt} ({num_cached} cached): {num_same} are the "
    return row, f"{text}reference's best, and logprobs differ by {error:.0e}"


def _time_prefill(core: Core, client: GenerationClient, roofline: Roofline) -> Result:
    assert isinstance(core.engine, GenerationEngine)
    arch, length, times = core.card.checkpoint.arch, core.card.limits.max_num_batched_tokens, []
    for seed in range(1, 4):
        prompt = np.random.default_rng(seed).integers(arch.vocab_size, size=length)
        started = time.perf_counter()
        generate(client, [(prompt.tolist(), SamplingParams(temperature=0, max_tokens=1))])
        times.append(time.perf_counter() - started)
    tables = 2 * arch.vocab_size * arch.hidden_size  # embedding and head, which a prefill skips
    ideal = ideal_step_seconds(roofline, core.engine, length, 0, idle_weights=tables)
    row = {"case": "prefill", "ms": 1e3 * min(times), "roofline_share": ideal / min(times)}
    text = "a prefill of {length} takes {ms:.1f} ms, at {roofline_share:.0%} of the roofline"
    return row, text.format(length=length, **row)
