"""Whole jobs on the tiny model: what they learn, how they resume, and what they refuse."""

import dataclasses
import fcntl
import os
import shutil
from unittest import mock

import numpy as np
import pytest

from jaxserve.cli.main import main
from jaxserve.distill import job
from jaxserve.distill.conversations import Conversations
from jaxserve.distill.folder import Record
from jaxserve.errors import StartError
from tests.helpers.distilling import CONFIG, run_job, short_jobs, write_counting_prompts
from tests.helpers.families import write_family
from tests.helpers.serving import COUNT, TINY, edited_copy, generate, running
from tests.helpers.speculating import recorded_rounds


def tokens_a_round(drafter):
    with running(draft=str(drafter), hedge=0, adaptive_speculation=False, max_num_seqs=1) as engine:
        with recorded_rounds(engine) as rounds:
            reply = generate(engine, COUNT["prompt_ids"], max_tokens=45)
        assert reply.token_ids == COUNT["output_ids"][:45]
    return np.mean([len(result.token_ids) for _, result in rounds])


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return [write_counting_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, prompts):
    """A job that is killed as it writes and again as it trains, and is given again each time."""
    output, steps = tmp_path_factory.mktemp("job") / "drafter", []

    def killed_after(count):
        yield from range(count)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_job(output, 2.5, prompts=prompts, ticks=killed_after(120))
    with (output / "training" / "training-64.bin").open("ab") as file:
        file.write(b"a torn record")
    with pytest.raises(KeyboardInterrupt):
        run_job(output, 2.5, prompts=prompts, ticks=killed_after(750))
    assert not (output / "config.json").exists()

    def train(trainer, *args, train=job.Trainer.train):
        steps.append(trainer.step)
        return train(trainer, *args)

    with mock.patch.object(job.Trainer, "train", train):
        return output, run_job(output, 2.5, prompts=prompts), steps


def test_a_distilled_drafter_is_accepted(finished):
    output, record, _ = finished
    assert min(record.curve[-1]["tokens_a_round"], tokens_a_round(output)) > 2.5
    assert min(record.speed.values()) > 0


def test_a_killed_job_goes_on_and_ends_within_its_minutes(finished):
    output, record, steps = finished
    assert steps[0] > 50
    assert 140 < record.seconds <= 150
    with short_jobs():
        held_out, training = (
            Conversations(output / "training", name) for name in ("held-out", "training")
        )
        prompts = [{prompt.tobytes() for prompt, _ in each} for each in (held_out, training)]
        assert all(reply.max() < 576 and len(reply) > 2 for _, reply in training)
    assert (len(prompts[0]) > 5, len(prompts[1]) > 20, prompts[0] & prompts[1]) == (
        True,
        True,
        set(),
    )


def test_a_finished_job_stays_as_it_is_and_another_job_is_kept_out(finished, prompts, tmp_path):
    output, record, _ = finished
    assert run_job(output, 2.5, prompts=prompts) == record
    for changes, cause in [
        ({"prompts": [write_counting_prompts(tmp_path / "fewer.jsonl", 9)]}, "another --prompts"),
        ({"config": dataclasses.replace(CONFIG, quantization="int8")}, "another model or flags"),
        ({"parent": str(TINY.parent / "tiny-dspark")}, "another --from"),
    ]:
        with pytest.raises(StartError, match=cause):
            run_job(output, 9, **{"prompts": prompts} | changes)
    fcntl.flock(lock := os.open(output / "training", os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(StartError, match="another job is writing"):
        run_job(output, 9, prompts=prompts)
    os.close(lock)


def test_fine_tuning_on_the_models_own_prompts_starts_from_the_drafter(finished, tmp_path):
    record = run_job(tmp_path, 0.6, parent=str(finished[0]))
    assert record.curve[-1]["step"] < 100
    assert tokens_a_round(tmp_path) > 2
    with short_jobs():
        assert (
            len(
                {prompt.tobytes() for prompt, _ in Conversations(tmp_path / "training", "training")}
            )
            > 10
        )


def test_more_minutes_train_on_and_a_later_format_is_refused(finished, prompts, tmp_path):
    output, before = shutil.copytree(finished[0], tmp_path / "job"), finished[1].curve[-1]
    after = run_job(output, 2.6, prompts=prompts).curve[-1]
    assert (0 < after["step"] - before["step"] < 40, after["loss"] < 3 * before["loss"]) == (
        True,
        True,
    )
    edited_copy(output / "training", tmp_path / "later" / "training", "job.json", format_version=2)
    with pytest.raises(StartError, match="format_version 2; this release reads 1"):
        run_job(tmp_path / "later", 9, prompts=prompts)


def test_a_hybrid_model_with_no_chat_template_gets_a_drafter(tmp_path):
    model = write_family("qwen3_5_moe", tmp_path / "model")
    record = run_job(tmp_path / "job", 0.3, dataclasses.replace(CONFIG, model=str(model), seed=-1))
    assert (record.curve[-1]["step"] > 5, np.isfinite(record.curve[-1]["loss"])) == (True, True)


def test_a_job_that_could_not_start_does_not_hold_its_folder(tmp_path):
    for length, cause in ((10**7, "over the model's"), (10**8, "100000000 is over")):
        with pytest.raises(StartError, match=cause):
            run_job(tmp_path, 1, dataclasses.replace(CONFIG, max_model_len=length))


def test_a_parent_without_weights_is_refused_before_any_work(tmp_path):
    shutil.copy(TINY.parent / "tiny-dspark" / "config.json", tmp_path)
    with pytest.raises(StartError, match=r"^--from .*model\.safetensors is missing"):
        run_job(tmp_path / "job", 1, parent=str(tmp_path))
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ('{"prompt": "a"}\n{"prompt": \n', "--prompts, line 2: "),
        ('{"prompt": "a"}\n{"input": "a"}\n', "line 2: url: /v1/embeddings writes no text"),
        ('{"prompt": "a"}\n', "at least two lines"),
        ('{"prompt": "a", "top_p": 7}\n' * 2, "too few replies to learn from: top_p"),
    ],
)
def test_prompts_that_cannot_be_used_are_refused(tmp_path, lines, cause):
    (path := tmp_path / "prompts.jsonl").write_text(lines)
    with pytest.raises(StartError, match=cause):
        run_job(tmp_path / "job", 1, prompts=[path])
    assert not (tmp_path / "job").exists() or not any((tmp_path / "job").iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--output", str(TINY)], "holds other files"),
        (["--from", str(TINY)], "only a DSpark or a DFlash drafter"),
        (["--draft", "ngram"], "use --from"),
        (["--model", str(TINY.parent / "tiny-d3")], "takes no drafter"),
    ],
)
def test_the_command_refuses_what_cannot_work(tmp_path, capsys, words, cause):
    with mock.patch("jaxserve.cli.distill.keep_freed_memory"):
        assert main(["distill", "--model", str(TINY), "--output", str(tmp_path), *words]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("drafting", "verdict"), [(130, "serve --model=m --draft"), (102, "does not pay")]
)
def test_the_command_says_whether_the_drafter_pays(capsys, drafting, verdict):
    record = Record({}, curve=[{"tokens_a_round": 1.5}], speed={"plain": 100, "drafting": drafting})
    with (
        mock.patch("jaxserve.cli.distill.keep_freed_memory"),
        mock.patch.object(job, "distill", return_value=record),
    ):
        assert main(["distill", "--model", "m", "--output", "o"]) == 0
    assert verdict in (said := capsys.readouterr().err)
    assert f"{drafting / 100:.2f} times" in said
