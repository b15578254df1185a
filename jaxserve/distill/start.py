"""Where training starts: a new drafter's tensors, or an existing one's, and the scale of each."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxserve.checkpoint.configs.block import MASK_EMBEDDING, BlockArchitecture
from jaxserve.checkpoint.tensors import Shape, Tensors
from jaxserve.core.loading.params import widened
from jaxserve.distill.conversations import Batch
from jaxserve.distill.student import TEMPERATURE, Names
from jaxserve.distill.teacher import Teacher
from jaxserve.models.weight_maps.decoder_map import HEAD
from jaxserve.models.weight_maps.drafter_map import MARKOV_IN, MARKOV_OUT, block_weights

Arrays = dict[str, np.ndarray]
FROZEN = HEAD, "d2t", MASK_EMBEDDING


class Start(NamedTuple):
    """A published tensor is `trained` times `gains`, so one learning rate suits any target."""

    trained: Arrays
    gains: Arrays
    frozen: Arrays


def new_drafter(
    spec: BlockArchitecture, teacher: Teacher, batch: Batch, counts: np.ndarray, seed: int
) -> Start:
    """Random layers, and heads for the tokens with the most `counts`, which are its first guess."""
    rng, table = np.random.default_rng(seed), _table(teacher)
    token_ids = np.sort(np.argsort(-counts, kind="stable")[: spec.head_vocab_size])
    frozen = {
        "d2t": (token_ids - np.arange(len(token_ids))).astype(np.int32),
        HEAD: _whitened(teacher.rows("head", token_ids), counts[token_ids]),
    }
    trained = {}
    for name, shape in _shapes(spec, Names(())).items():
        if name.endswith("norm.weight"):  # larger queries let a head soon attend to one token
            trained[name] = np.full(shape, 1.5 if "q_norm" in name else 1, np.float32)
        elif is_matrix(name):
            trained[name] = rng.standard_normal(shape, np.float32) * shape[1] ** -0.5
        elif name not in FROZEN:
            trained[name] = np.zeros(shape, np.float32)
    trained[MARKOV_IN] = _principal_parts(table, counts, spec.markov_rank)
    log_counts = TEMPERATURE * np.log(counts[token_ids] + 0.5)
    trained[MARKOV_IN][:, 0], trained[MARKOV_OUT][:, 0] = 1, log_counts - log_counts.mean()

    is_reply = _is_anchor(batch)
    taps = np.asarray(teacher.features(batch).taps, np.float32)[is_reply]
    embedding_size = _rms(table[batch.token_ids[is_reply]].astype(np.float32))
    gains: dict[str, Any] = dict.fromkeys(trained, 1) | {"fc.weight": 1 / _rms(taps, axis=0)}
    gains |= {name: embedding_size for name in trained if "o_proj" in name or "down_proj" in name}
    return Start(trained, {k: np.asarray(gain, np.float32) for k, gain in gains.items()}, frozen)


def existing_drafter(spec: BlockArchitecture, tensors: Tensors) -> Start:
    """A drafter's own tensors. Each matrix is scaled to the size that a new one starts with."""
    start = Start({}, {}, {})
    for name, shape in _shapes(spec, tensors).items():
        tensor = np.asarray(widened(tensors.read(name, shape)))
        if name in FROZEN:
            start.frozen[name] = tensor.astype(np.int32 if name == "d2t" else jnp.bfloat16)
            continue
        tensor, gain = tensor.astype(np.float32), np.ones((), np.float32)
        if is_matrix(name):
            gain *= _rms(tensor) * shape[1] ** 0.5
        start.trained[name], start.gains[name] = tensor / gain, gain
    return start


def is_matrix(name: str) -> bool:
    """Whether a tensor maps hidden states to hidden states."""
    return name == "fc.weight" or name.endswith("_proj.weight")


def _shapes(spec: BlockArchitecture, tensors: Names | Tensors) -> dict[str, Shape]:
    return {k: v for weight in block_weights(spec, tensors) for k, v in weight.sources.items()}


def _table(teacher: Teacher) -> np.ndarray:
    return teacher.rows("embedding", np.arange(teacher.arch.vocab_size))


def _is_anchor(batch: Batch) -> np.ndarray:
    """bool[B, L]."""
    return (batch.anchors[..., None] == np.arange(batch.token_ids.shape[1])).any(axis=1)


def _rms(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=axis)) + 1e-6


def _principal_parts(table: np.ndarray, counts: np.ndarray, rank: int) -> np.ndarray:
    """Each embedding along the main directions of the common ones, so alike tokens start alike."""
    common = table[np.argsort(-counts, kind="stable")[:4096]].astype(np.float32)
    mean = common.mean(axis=0)
    directions = np.linalg.eigh(np.cov(common.T))[1][:, ::-1][:, :rank].astype(np.float32)
    parts = np.concatenate([(rows - mean) @ directions for rows in np.array_split(table, 16)])
    return (parts / _rms((common - mean) @ directions) * rank**-0.25).astype(np.float32)


def _whitened(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The target's head, in coordinates in which every direction moves the logits about as much.

    The drafter's head is not trained, and with the target's own rows it learns much more slowly.
    """
    weights = np.sqrt(counts + 1)
    centred = rows.astype(np.float32) - np.average(rows.astype(np.float32), 0, weights)
    variances, directions = np.linalg.eigh(np.cov(centred.T, aweights=weights))
    whitened = centred @ (directions / np.sqrt(variances + 0.1 * variances.mean()) @ directions.T)
    return (whitened * rows.shape[1] ** -0.5 / _rms(whitened)).astype(jnp.bfloat16)
