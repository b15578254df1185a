"""1,000 texts of mixed length, beside sentence-transformers in the same process.

    pip install sentence-transformers
    python -m tests.checks.embedding_speed

They take turns, three times each, and tokenizing counts for both.
"""

import random
import time

import numpy as np
from sentence_transformers import SentenceTransformer

from jaxserve import LLM
from jaxserve.cli.bench.prompts import WORDS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

if __name__ == "__main__":
    rng, theirs = random.Random(0), SentenceTransformer(MODEL, device="cpu")
    lengths = (min(round(rng.lognormvariate(3.3, 0.9)) + 1, 240) for _ in range(1000))
    texts, seconds = [" ".join(rng.choices(WORDS.split(), k=count)) for count in lengths], []
    with LLM(MODEL) as ours:
        for _ in range(3):
            started = time.perf_counter()
            got = [each.outputs.embedding for each in ours.embed(texts, use_tqdm=False)]
            between = time.perf_counter()
            wanted = theirs.encode(texts)
            seconds.append([between - started, time.perf_counter() - between])
    our_seconds, their_seconds = np.median(seconds, axis=0)
    print(
        f"seconds: jaxserve {our_seconds:.1f}, sentence-transformers {their_seconds:.1f}; "
        f"ratio {their_seconds / our_seconds:.2f}"
    )
    print(f"largest difference: {np.abs(got - wanted).max():.0e}")
