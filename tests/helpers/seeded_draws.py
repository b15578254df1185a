"""The inputs of data/seeded_draws.json, whose answers are those of commit 4b9f0be.

That file is never regenerated, since a seed keeps its text from release to release.
"""

import itertools

import numpy as np

from jaxserve.request import Request, SamplingParams, StopPolicy
from tests.helpers.serving import generate_together, mixed_jobs
from tests.helpers.slots import admitted_slots

VOCAB = 20_003  # not a whole number of chunks


def awkward_logits():
    smooth = 3 * np.random.RandomState(0).randn(VOCAB).astype(np.float32)
    ids = np.arange(VOCAB)
    return np.stack(
        [
            smooth,
            np.round(smooth),  # ties at every cut, in more chunks than are selected
            np.sort(smooth),  # the best lie together, in the last chunks
            np.where(ids % 16 == 5, smooth + 20, smooth),  # one in each chunk
            np.where(ids % 5000 == 7, smooth, -np.inf),  # a grammar leaves fewer than are asked for
            np.zeros(VOCAB),
        ]
    ).astype(np.float32)


def sampler_cases():
    """-> logits, and the state of each row."""
    cuts = [(1, 1), (20, 0.95), (300, 0.6), (512, 1), (513, 0.9), (0, 0.8), (0, 0), (0, 1)]
    cases, requests = list(itertools.product(awkward_logits(), cuts)), []
    for index, (_, (top_k, top_p)) in enumerate(cases):
        options = {"temperature": [0.7, 1, 2.5][index % 3], "min_p": 1e-3 * (index % 5 == 0)}
        params = SamplingParams(top_k=top_k, top_p=top_p, **options)
        requests.append(Request([0], params, StopPolicy(), 9, (7, index)))
    return np.stack([row for row, _ in cases]), admitted_slots(requests, VOCAB)


def engine_draws(engine):
    jobs = [
        (prompt[:24], params | {"temperature": 3, "max_tokens": 12})
        for prompt, params in mixed_jobs(12)
    ]
    return [reply.token_ids for reply in generate_together(engine, jobs)]
