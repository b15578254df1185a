"""Compare the bits of 100,000 tokens: alone, in a crowd with drafts, as prompts, and in `Model`.

    python -m tests.checks.exact_bits [MODEL] [--tokens N] [--only PRECISION]

The tokens are shared among the precisions. Each prints a digest of its bits, which must be the same
under any OMP_NUM_THREADS. A difference raises an error.
"""

import argparse
import hashlib
import random

from jaxserve.config import DEFAULT_MODEL
from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
from tests.helpers.exact import check_crowd, check_model, each_alone, events, jobs_for
from tests.helpers.serving import ROOT, running

PRECISIONS = {
    "auto": {"dtype": "auto"},
    "bfloat16": {"dtype": "bfloat16"},
    "int4": {"dtype": "auto", "quantization": "int4", "kv_cache_dtype": "fp8"},
}
DRAFTING = {"draft": "ngram", "adaptive_speculation": False, "num_speculative_tokens": 3}
MODEL_ROWS = 8


def prompts_from_the_manual(tokenizer, num_tokens, window):
    """Prompts that hold `num_tokens` with their replies. Every second repeats one before it."""
    text = "\n".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
    ids, rng, prompts = tokenizer.encode(text, add_special_tokens=False), random.Random(0), []
    while sum(len(prompt) - 1 + window // 8 for prompt in prompts) < num_tokens:
        length = rng.randint(1, window * 3 // 8)
        start = rng.randrange(len(ids) - length)
        before = rng.choice(prompts[::2]) if len(prompts) % 2 else []
        prompts.append(before + ids[start : start + length])
    return prompts


def check(model, name, num_tokens):
    window = min(num_tokens // 8, 1024)
    options = PRECISIONS[name] | {"max_model_len": window}
    lone = {"max_num_seqs": 1, "max_num_batched_tokens": window, "enable_prefix_caching": False}
    with running(model, **options | lone) as engine:
        engine.core.engine.runner.token_buckets.lengths = [1, window]
        prompts = prompts_from_the_manual(engine.tokenizer, num_tokens, window)
        alone = each_alone(engine, jobs := jobs_for(prompts, window // 8))
    crowded = {"max_num_batched_tokens": 100, "kv_cache_tokens": 3 * window, "hedge": 1}
    with running(model, **options | crowded | DRAFTING) as engine:
        check_crowd(engine, jobs, alone)
        counts = ", ".join(f"{count:,.0f} {what}" for what, count in events(engine).items())
    if "quantization" not in options:
        longest = sorted(zip(jobs, alone, strict=True), key=lambda pair: -len(pair[1]))
        check_model(model, options["dtype"], *zip(*longest[:MODEL_ROWS], strict=True))
    digest = hashlib.sha256(b"".join(each.lines.tobytes() for each in alone)).hexdigest()[:16]
    sizes = f"{sum(map(len, alone)):,} tokens, {len(jobs) * (window // 8):,} of them decoded"
    print(f"{name}: {sizes}; {counts}; digest {digest}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--only", choices=PRECISIONS)
    args = parser.parse_args()
    enable_compile_cache()
    names = [args.only] if args.only else [*PRECISIONS]
    for name in names:
        check(args.model, name, -(-args.tokens // len(names)))
