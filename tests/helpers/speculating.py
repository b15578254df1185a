"""Engines with a drafter, shared between tests, and a look at the rounds that they run."""

import contextlib
import functools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file

from jaxserve.config import PAGE_TOKENS
from jaxserve.runtime.warmup import num_compilations
from jaxserve.scheduling.pages import page_key
from tests.helpers.serving import TINY, Served, assert_idle, edited_copy, start_engine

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


@contextlib.contextmanager
def recorded_rounds(engine):
    """-> a list that fills with (row, result) for every row with drafts."""
    rounds, land = [], engine.runner.land

    def record(step):
        results = land(step)
        rounds.extend(pair for pair in zip(step.plan.rows, results, strict=True) if pair[0].chains)
        return results

    with mock.patch.object(engine.runner, "land", record):
        yield rounds


def cached_kv(engine, placed_model, token_ids):
    """What the prefix cache holds for the tokens, as [layers, 2, J, pages, P, D]."""
    keys = [b""]
    for start in range(0, len(token_ids) - PAGE_TOKENS + 1, PAGE_TOKENS):
        keys.append(page_key(keys[-1], token_ids[start : start + PAGE_TOKENS]))
    pages = engine.scheduler.pool.lookup(keys[1:])
    assert len(pages) == len(keys) - 1
    return np.stack([np.asarray(pool)[:, :, pages] for pool in placed_model.state.pools])
