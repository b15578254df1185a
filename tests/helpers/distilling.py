"""Short jobs of `jaxserve distill` on the tiny model."""

import contextlib
import itertools
import json
from unittest import mock

from jaxserve.config import EngineConfig
from jaxserve.distill import conversations, job
from jaxserve.distill.recipe import ON_CPU
from tests.helpers.serving import OPTIONS, TINY, few_programs

RECIPE = ON_CPU._replace(conversation_tokens=64, batch_tokens=128, num_seqs=8)
CONFIG = EngineConfig(str(TINY), devices=(0,), seed=0, **OPTIONS | {"max_model_len": 128})


@contextlib.contextmanager
def short_jobs():
    """With one padded length, since each has programs of its own."""
    with (
        few_programs(),
        mock.patch.multiple(job, ON_CPU=RECIPE, ON_GPU=RECIPE, SAVE_SECONDS=40, NUM_REPORTS=2),
        mock.patch.object(conversations, "LENGTHS", (64,)),
    ):
        yield


def run_job(output, minutes, config=CONFIG, ticks=None, **options):
    """Each look at the clock takes a tenth of a second, so a job is as long on any machine."""
    ticks = ticks or itertools.count()
    with short_jobs():
        return job.distill(config, output, minutes, clock=lambda: next(ticks) / 10, **options)


def write_counting_prompts(path, count=40):
    bodies = [
        {"messages": [{"role": "user", "content": f"Count from {n % 20} to {25 + n % 23}."}]}
        for n in range(count)
    ]
    path.write_text("".join(json.dumps(body) + "\n" for body in bodies))
    return path
