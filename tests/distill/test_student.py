"""Training runs the drafter that the engine serves."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve.checkpoint.checkpoint import configured_checkpoint
from jaxserve.checkpoint.configs.block import read_block_architecture
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.source import read_config
from jaxserve.distill import student
from jaxserve.distill.conversations import Batch
from jaxserve.distill.mixed import MixedDense
from jaxserve.distill.recipe import drafter_config
from jaxserve.distill.start import existing_drafter, new_drafter
from jaxserve.distill.teacher import Teacher
from jaxserve.distill.trainer import Trainer
from jaxserve.ops.matrices import Dense
from tests.helpers.distilling import CONFIG, RECIPE
from tests.helpers.families import random_tensor
from tests.helpers.serving import COUNT, TINY, generate, running
from tests.helpers.speculating import recorded_picks

TARGET = configured_checkpoint(CONFIG)
TOKEN_IDS, ANCHORS = np.int32(COUNT["prompt_ids"] + COUNT["output_ids"])[:48], [17, 31, 32, 40]


def batch_of(token_ids, anchors):
    return Batch(np.int32(token_ids), np.full(len(token_ids), 48, np.int32), np.int32(anchors))


def trainer_for(folder, config=CONFIG):
    spec = read_block_architecture(read_config(folder), TARGET.arch)
    trainer = Trainer(
        spec, Teacher(config, TARGET, spec.taps), existing_drafter(spec, open_tensors(folder))
    )
    ops = dataclasses.replace(trainer.student.ops, matrix=Dense)  # float32 on any machine
    trainer.student = dataclasses.replace(trainer.student, ops=ops)
    return trainer


@pytest.fixture(scope="module")
def new_shape(tmp_path_factory):
    """A drafter as `distill` makes it, with a window that the anchors are past, and no zeros."""
    folder = tmp_path_factory.mktemp("drafter")
    config = drafter_config(TARGET.arch, RECIPE, name="tiny", mask_id=543, window=20)
    spec = read_block_architecture(config, TARGET.arch)
    teacher, counts = Teacher(CONFIG, TARGET, spec.taps), np.bincount(TOKEN_IDS, minlength=576)
    start = new_drafter(spec, teacher, batch_of([TOKEN_IDS], [ANCHORS]), counts, 0)
    tensors = Trainer(spec, teacher, start).tensors()
    tensors |= {name: random_tensor(name, tensors[name].shape) for name in start.trained}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", ["new", "tiny-dspark", "tiny-dflash"])
def test_training_and_serving_give_the_same_draft_logits_for_an_anchor(new_shape, name):
    folder, served = new_shape if name == "new" else TINY.parent / name, []
    with running(draft=str(folder), hedge=0, adaptive_speculation=False, max_num_seqs=1) as engine:
        for anchor in ANCHORS:
            with recorded_picks(engine) as rounds:
                generate(engine, TOKEN_IDS[:anchor].tolist(), max_tokens=3)
            served.append(rounds[0][1])
    # Each anchor gets a conversation that goes on with its drafts, which the Markov head reads.
    token_ids = np.tile(TOKEN_IDS, (len(ANCHORS), 1))
    for row, anchor, picks in zip(token_ids, ANCHORS, served, strict=True):
        row[anchor + 1 :][: picks.token_id.shape[1]] = picks.token_id[0]
    trainer = trainer_for(folder)
    trained, gains, frozen, batch, features = trainer._inputs(batch_of(token_ids, [ANCHORS] * 4))
    tensors = jax.tree.map(jnp.multiply, trained, gains)
    logits, confidence = jax.jit(trainer.student.outputs)(tensors, frozen, batch, features.taps)
    for at, picks in enumerate(served):
        np.testing.assert_array_equal(logits[at, at].argmax(1), frozen.columns[picks.token_id[0]])
        np.testing.assert_allclose(logits[at, at].max(1), picks.logit[0], atol=1e-3)
        if confidence is not None:
            np.testing.assert_allclose(
                jax.nn.sigmoid(confidence[at, at]), picks.confidence[0], atol=1e-3
            )


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_several_devices_take_the_step_that_one_does(new_shape):
    batch = batch_of([np.roll(TOKEN_IDS, n) for n in range(2)], [ANCHORS, [20, 48, 48, 48]])
    one = trainer_for(new_shape)
    two = trainer_for(new_shape, dataclasses.replace(CONFIG, devices=(), tensor_parallel_size=2))
    assert len(two._inputs(batch)[-1].taps.addressable_shards) == 2
    losses = [[float(trainer.train(batch, 20)) for _ in range(2)] for trainer in (one, two)]
    np.testing.assert_allclose(*losses, rtol=2e-3)
    assert losses[0][1] < 0.95 * losses[0][0]


def test_judging_a_few_anchors_at_a_time_counts_the_same_rounds(monkeypatch):
    trainer, batch = (
        trainer_for(TINY.parent / "tiny-dspark"),
        batch_of([TOKEN_IDS], [range(17, 40)]),
    )
    whole = trainer.judge([batch])[1]
    monkeypatch.setattr("jaxserve.distill.trainer.MAX_LOGITS", 5 * 7 * 576)
    assert trainer.judge([batch])[1] == whole > 3


def test_the_written_gradient_of_the_loss_is_jaxs_own():
    logits, target = jax.random.normal(jax.random.key(0), (2, 3, 20))
    probs, weights = jax.nn.softmax(2 * target), jnp.array([[1.0, 2, 3], [5, 0, -1]])

    def plain(logits, probs):
        log_drafted = jax.nn.log_softmax(logits)
        return -(probs * log_drafted).sum(1), jnp.minimum(jnp.exp(log_drafted), probs).sum(1)

    got, wanted = (
        jax.value_and_grad(lambda x, f=f: (jnp.stack(f(x, probs)) * weights).sum())(logits)
        for f in (student._compare, plain)
    )
    np.testing.assert_allclose(np.append(*got), np.append(*wanted), atol=1e-5)


def test_sampled_columns_estimate_the_whole_vocabularys_total():
    target = jax.random.normal(jax.random.key(0), (1, 48, 500))
    drafted = jax.random.uniform(jax.random.key(1), (500,))

    def total(key):
        columns, offsets = student._sample_columns(target, batch_of([TOKEN_IDS], [ANCHORS]), key)
        return jnp.exp(drafted[columns] + offsets).sum(), columns

    totals, columns = jax.vmap(total)(jax.random.split(jax.random.key(2), 200))
    assert float(totals.mean() / jnp.exp(drafted).sum()) == pytest.approx(1, abs=0.02)
    assert {*target[0, 17:].argmax(1).tolist()} <= {*columns[0].tolist()}


@pytest.mark.parametrize("shape", [(2, 12, 8), (3, 8)])
def test_the_mixed_matrix_has_the_plain_ones_gradients(shape):
    x, array = (
        jax.random.normal(jax.random.key(0), (5, 8)),
        jax.random.normal(jax.random.key(1), shape),
    )
    got, wanted = (
        jax.grad(lambda x, array, kind=kind: jnp.sin(kind(array).product(x) / 4).sum(), (0, 1))(
            x, array
        )
        for kind in (MixedDense, Dense)
    )
    np.testing.assert_allclose(np.append(*got), np.append(*wanted), atol=0.03)
