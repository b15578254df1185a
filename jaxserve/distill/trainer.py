"""Train the drafter a step at a time, keep its state with Orbax, and judge it."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxserve.checkpoint.configs.block import BlockArchitecture
from jaxserve.distill.conversations import Batch
from jaxserve.distill.mixed import MixedDense
from jaxserve.distill.start import Start, is_matrix
from jaxserve.distill.student import Frozen, Student
from jaxserve.distill.teacher import Features, Teacher
from jaxserve.errors import StartError
from jaxserve.ops.cpu.library import has_fast_bfloat16
from jaxserve.ops.matrices import Dense
from jaxserve.ops.operations import Operations

# Muon trains the matrices, since it learns more than Adam from a short run's few steps.
MATRIX_RATE, OTHER_RATE = 0.02, 0.005
WARM_STEPS = 20
MAX_LOGITS = 2**26  # at once, when the drafter is judged


def _optimiser(names: Iterable[str]) -> Any:
    def axes(tree: Any) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(1, 0), tree)

    muon = optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=axes)
    matrices = optax.chain(muon, optax.scale(MATRIX_RATE))
    others = optax.chain(optax.scale_by_adam(b2=0.98), optax.scale(OTHER_RATE))
    labels = {name: "matrix" if is_matrix(name) else "other" for name in names}
    by_kind = optax.partition({"matrix": matrices, "other": others}, labels)
    return optax.chain(optax.clip_by_global_norm(1), by_kind)


def _loss(student: Student, trained: Any, gains: Any, *inputs: Any) -> tuple[Array, Array]:
    return student.loss(jax.tree.map(jnp.multiply, trained, gains), *inputs)


@functools.partial(jax.jit, static_argnums=0)
def _gradients(student: Student, *inputs: Any) -> tuple[Array, Any]:
    return jax.value_and_grad(lambda *args: _loss(student, *args)[0])(*inputs)


@functools.partial(jax.jit, static_argnums=0)
def _judge(student: Student, *inputs: Any) -> tuple[Array, Array]:
    """The loss, and how many drafts a greedy round would keep at each anchor, i32[B, A]."""
    loss, best = _loss(student, *inputs, None)
    return loss, jnp.cumprod(best == student.labels(*inputs[2:4]), axis=2).sum(axis=2)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _update(trained: Any, moments: Any, gradients: Any, rate: Array) -> tuple[Any, Any]:
    """One step of the optimiser. A gradient that is not finite counts as zero."""
    is_finite = jnp.isfinite(optax.tree.norm(gradients))
    gradients = jax.tree.map(lambda x: jnp.where(is_finite, x, 0), gradients)
    changes, moments = _optimiser(trained).update(gradients, moments)
    return jax.tree.map(lambda x, change: x - rate * change, trained, changes), moments


class Trainer:
    """Holds the drafter on each of the teacher's devices, and gives each a part of every batch."""

    def __init__(self, spec: BlockArchitecture, teacher: Teacher, start: Start) -> None:
        self._teacher, self.step = teacher, 0
        on_cpu = teacher.mesh.devices[0].platform == "cpu"
        matrix = Dense if on_cpu and not has_fast_bfloat16() else MixedDense
        self.student = Student(spec, teacher.arch, Operations(None, np.dtype("float32"), matrix))
        self._everywhere = NamedSharding(teacher.mesh, PartitionSpec())
        moments = _optimiser(start.trained).init(start.trained)
        self._adopt(start._asdict() | {"moments": moments})

    def train(self, batch: Batch, rate: float) -> Array:
        """Take a step at this share of the full learning rate, and return its loss."""
        state, self.step = self._state, self.step + 1
        loss, gradients = _gradients(self.student, *self._inputs(batch), jax.random.key(self.step))
        rate *= min(self.step / WARM_STEPS, 1)
        state["trained"], state["moments"] = _update(
            state["trained"], state["moments"], gradients, rate
        )
        return loss

    def judge(self, batches: Iterable[Batch]) -> tuple[float, float]:
        """The loss, and the tokens a round without hedges, on greedy replies with all anchors."""
        losses, weights, num_rounds, num_tokens = [], [], 0, 0
        for batch in batches:
            loss, kept = self._judge_in_parts(batch)
            counts = (batch.anchors < batch.token_ids.shape[1]).sum(axis=1)
            losses.append(loss)
            weights.append(counts.sum())
            for row, count in zip(kept, counts, strict=True):
                anchor = 0
                while anchor < count:  # each round starts where the one before it ended
                    anchor, num_rounds = anchor + 1 + row[anchor], num_rounds + 1
                num_tokens += anchor
        return float(np.average(losses, weights=weights)), float(num_tokens / num_rounds)

    def tensors(self) -> dict[str, np.ndarray]:
        """The drafter as it is published."""
        trained, gains, frozen = jax.device_get([self._state[key] for key in Start._fields])
        tensors = {name: (trained[name] * gains[name]).astype(jnp.bfloat16) for name in trained}
        if "d2t" in frozen:
            frozen["d2t"] = frozen["d2t"].astype(np.int64)
            frozen["t2d"] = np.asarray(self.frozen.columns) >= 0
        return tensors | frozen

    def save(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
            manager.save(self.step, args=ocp.args.StandardSave(self._state))

    def restore(self, folder: Path) -> None:
        """Go on from the state in the folder, if there is one."""
        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        try:
            with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
                if (step := manager.latest_step()) is not None:
                    self._adopt(manager.restore(step, args=ocp.args.StandardRestore(self._state)))
                    self.step = step
        except Exception as error:  # Orbax passes on whatever its storage raises
            raise StartError(f"{folder} is damaged: {error!s:.200}") from error

    def _judge_in_parts(self, batch: Batch) -> tuple[float, np.ndarray]:
        """`_judge` on some anchors at a time, since it computes all logits of every draft."""
        trained, gains, frozen, placed, features = self._inputs(batch)
        (num_sequences, num_anchors), padded_len = batch.anchors.shape, batch.token_ids.shape[1]
        per_anchor = num_sequences * self.student.spec.max_drafts * len(frozen.target_head)
        count = min(max(MAX_LOGITS // per_anchor, 1), num_anchors)
        anchors = np.pad(
            batch.anchors, [(0, 0), (0, -num_anchors % count)], constant_values=padded_len
        )
        parts = np.split(anchors, anchors.shape[1] // count, axis=1)
        results = [
            _judge(self.student, trained, gains, frozen, placed._replace(anchors=part), features)
            for part in parts
        ]
        losses, kept = zip(*jax.device_get(results), strict=True)
        return np.average(losses, weights=[(part < padded_len).sum() for part in parts]), np.hstack(
            kept
        )

    def _adopt(self, state: dict[str, Any]) -> None:
        teacher, everything = self._teacher, np.arange(self._teacher.arch.vocab_size)
        self._state = jax.device_put(state, self._everywhere)
        offsets = np.asarray(state["frozen"].get("d2t", 0 * everything))
        token_ids, columns = (
            offsets + np.arange(len(offsets)),
            np.full(len(everything), -1, np.int32),
        )
        columns[token_ids] = np.arange(len(token_ids))
        head = teacher.rows("head", token_ids).astype(self.student.ops.dtype)
        frozen = Frozen(self._state["frozen"], teacher.rows("embedding", everything), head, columns)
        self.frozen = jax.device_put(frozen, self._everywhere)

    def _inputs(self, batch: Batch) -> tuple[Any, Any, Frozen, Batch, Features]:
        teacher, state = self._teacher, self._state
        placed = jax.device_put(batch, teacher.by_conversation)
        return state["trained"], state["gains"], self.frozen, placed, teacher.features(batch)
