"""Engines with a drafter, shared between tests, and a look at the rounds that they run."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file

from jaxserve.config import PAGE_TOKENS
from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.core.scheduling.drafts import NO_DRAFT
from jaxserve.core.scheduling.pages import page_key
from jaxserve.core.speculation.picking import Pick
from jaxserve.request import StopCause
from tests.helpers.serving import (
    TINY,
    Served,
    assert_idle,
    edited_copy,
    optimised_sampler,
    start_engine,
)

DRAFTERS = ["ngram", "model", "tiny-dflash", "tiny-dspark"]
SMALL_POOL = {"kv_cache_tokens": 256, "warm": True}
FOLDERS = tempfile.TemporaryDirectory()


@functools.cache
def blurred_target():
    """A draft model that is often right: the target, with noise on its weights."""
    folder, rng = edited_copy(TINY, Path(FOLDERS.name) / "blurred"), np.random.RandomState(0)
    tensors = load_file(TINY / "model.safetensors")
    for name, tensor in sorted(tensors.items()):
        noise = 0.35 * tensor.astype(np.float32).std() * rng.randn(*tensor.shape)
        tensors[name] = (tensor + noise).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return folder


def draft_flag(name):
    return str({"ngram": "ngram", "self": TINY}.get(name) or _folder(name))


def _folder(name):
    return blurred_target() if name == "model" else TINY.parent / name


@functools.cache
def _engine(name, hedge, options):
    defaults = {"adaptive_speculation": False, "num_speculative_tokens": 7}
    defaults |= {"max_num_batched_tokens": 64, "max_model_len": 256}
    with optimised_sampler():
        return start_engine(draft=draft_flag(name), hedge=hedge, **defaults | dict(options))


@contextlib.contextmanager
def speculating(name, hedge, **options):
    """The engine lives on for other tests. It must end idle and, if warm, compile nothing."""
    engine = _engine(name, hedge, tuple(sorted(options.items())))
    assert_idle(engine)
    before = num_compilations()
    yield engine
    assert_idle(engine)
    assert not options.get("warm") or num_compilations() == before


@contextlib.contextmanager
def served(name, hedge, **options):
    with speculating(name, hedge, **options) as engine, Served(engine) as server:
        try:
            yield server
        finally:
            server.engine = None  # so that it is not closed


class Row(NamedTuple):
    start: int  # the position of its newest token
    num_tokens: int
    chains: list  # each one's drafts, shared ones included


class Result(NamedTuple):
    token_ids: list
    cause: StopCause
    winner: int
    num_lead_tokens: int


@contextlib.contextmanager
def recorded_rounds(engine):
    """-> a list that fills with (row, result) for every live row with drafts."""
    core, rounds = engine.core.engine, []

    def record(step, wait=core.runner.wait):
        (outcome, _), plan, slots = (results := wait(step)), step.plan, core.scheduler.slots
        core.speculator.fetch_drafts(plan)
        for at, slot in enumerate(plan.decodes if plan.drafts else ()):
            chains = [ids[ids != NO_DRAFT].tolist() for ids in plan.drafts.token_ids[at]]
            if chains[0] and not slots.is_finished[slot]:
                token_ids, count, cause, winner, lead = (
                    field[at].tolist() for field in outcome[:5]
                )
                row = Row(slots.num_tokens[slot] - 1, plan.drafts.num_tokens[at], chains)
                rounds.append((row, Result(token_ids[:count], StopCause(cause), winner, lead)))
        return results

    with mock.patch.object(core.runner, "wait", record):
        yield rounds


@contextlib.contextmanager
def recorded_picks(engine):
    """-> a list that fills with each round's first row: its position, and its Pick, [C, K]."""
    core, picks = engine.core.engine, []

    def run(rows, *args, run=core.speculator.drafter._run):
        position = int(core.runner.slots.length[rows[0]])
        download = run(rows, *args)
        picks.append((position, Pick._make(field[0] for field in download.wait())))
        return download

    with mock.patch.object(core.speculator.drafter, "_run", run):
        yield picks


def cached_kv(engine, model_runner, token_ids, layers=slice(None)):
    """What the prefix cache holds for the tokens, as [layers, 2, J, pages, P, D]."""
    keys = [b""]
    for start in range(0, len(token_ids) - PAGE_TOKENS + 1, PAGE_TOKENS):
        keys.append(page_key(keys[-1], token_ids[start : start + PAGE_TOKENS]))
    pages = engine.core.engine.scheduler.pool.lookup(keys[1:])
    assert len(pages) == len(keys) - 1
    return np.stack([np.asarray(pool)[:, :, pages] for pool in model_runner.state.pools[layers]])
