"""The whole job: write conversations, train on them and time the result, within a time limit."""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxserve.checkpoint.checkpoint import Checkpoint, configured_checkpoint
from jaxserve.checkpoint.configs.block import MASK_FILE, BlockArchitecture, read_block_architecture
from jaxserve.checkpoint.configs.drafters import read_drafter
from jaxserve.checkpoint.fingerprint import fingerprint
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.source import Source, read_config
from jaxserve.config import EngineConfig
from jaxserve.core.engine_core import Core
from jaxserve.core.loading.devices import choose_devices
from jaxserve.distill.conversations import Batch, Conversations
from jaxserve.distill.folder import JobFolder, Record, open_folder
from jaxserve.distill.recipe import ON_CPU, ON_GPU, drafter_config
from jaxserve.distill.speed import measure_speed
from jaxserve.distill.start import existing_drafter, new_drafter
from jaxserve.distill.teacher import Teacher
from jaxserve.distill.trainer import Trainer
from jaxserve.distill.writing import OwnPrompts, UserPrompts, Writer
from jaxserve.errors import StartError
from jaxserve.frontend.client import connect
from jaxserve.frontend.protocols.service import Service
from jaxserve.models.weight_maps.drafter_map import block_weights
from jaxserve.offline.batch_input import open_input
from jaxserve.offline.batch_mark import Mark
from jaxserve.ops.jax_settings import default_jax_settings

logger = logging.getLogger(__name__)

WRITING_SHARE = 0.18  # of the time, in which the target writes what is then read about twice
TIMING_SHARE, TIMING_SECONDS = 0.05, 60
SAVE_SECONDS = 120  # of training that a kill may lose
NUM_REPORTS = 10
FINE_TUNING_RATE = 0.25
DECAY_SHARE = 0.8  # of training, over which the learning rate falls to zero


def distill(
    config: EngineConfig,
    output: Path,
    minutes: float,
    prompts: Sequence[Path] = (),
    parent: str | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Record:
    """Train a drafter in `output`, or go on with the job that is there. `parent` is --from."""
    started, config = clock(), dataclasses.replace(config, language_model_only=True)
    checkpoint = configured_checkpoint(config)
    if checkpoint.is_pooling or not checkpoint.arch.attentions:
        raise StartError(f"{config.model} does not generate with attention, so it takes no drafter")
    source = Source(parent, flag="--from") if parent else None
    if source:
        _check_parent(source, checkpoint)
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context(open_input(*prompts)) if prompts else None
        user_prompts = UserPrompts(lines, _seed_of(config)) if lines else None
        identity = {
            "model or flags": Mark.of(config).text,
            "--prompts": lines and lines.digest(),
            "--from": source and fingerprint(source),
        }
        folder = stack.enter_context(open_folder(output, identity))
        record, before = folder.record, folder.record.seconds
        if record.minutes is None or minutes > record.minutes:
            job = _Job(config, checkpoint, folder, 60 * minutes, lambda: before + clock() - started)
            job.run(user_prompts, source)
            record.minutes = minutes
            folder.save_record(job.now())
    return record


def _seed_of(config: EngineConfig) -> int:
    return (config.seed or 0) % 2**30


def _check_parent(source: Source, target: Checkpoint) -> None:
    try:
        spec = read_drafter(read_config(source.settings_folder(), required=True), target.arch)
        if not isinstance(spec, BlockArchitecture) or spec.selector:
            raise StartError("only a DSpark or a DFlash drafter can be trained")
        tensors = open_tensors(source.weights_folder())
        for weight in block_weights(spec, tensors):
            for name_and_shape in weight.sources.items():
                tensors.describe(*name_and_shape)
    except StartError as error:
        raise StartError(f"--from {source.model}: {error}") from error


class _Job:
    """`now` is the time that all runs of the job have taken, and `limit` the most that they may."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        folder: JobFolder,
        limit: float,
        now: Callable[[], float],
    ) -> None:
        self._config, self._checkpoint, self._folder = config, checkpoint, folder
        self._record, self._limit, self.now = folder.record, limit, now
        self._recipe = ON_CPU if choose_devices(config)[0].platform == "cpu" else ON_GPU
        self._seed = _seed_of(config)
        self._training = Conversations(folder.training, "training")
        self._held_out = Conversations(folder.training, "held-out")
        # A drafter learns as well from a target in bfloat16, which some CPUs run twice as fast.
        dtype = "bfloat16" if config.dtype == "auto" else config.dtype
        self._quick_config = dataclasses.replace(config, dtype=dtype)

    def run(self, user_prompts: UserPrompts | None, parent: Source | None) -> None:
        if self._record.training_from is None:
            self._write(user_prompts)
        with default_jax_settings():
            self._train(parent)
        gc.collect()  # so that the engine gets the trainer's memory
        self._time_it()

    @property
    def _training_until(self) -> float:
        """What follows is the start of an engine, with a drafter's programs too, and the timing."""
        timing = min(TIMING_SHARE * self._limit, TIMING_SECONDS)
        return self._limit - 2 * self._record.load_seconds - timing

    def _write(self, user_prompts: UserPrompts | None) -> None:
        record, recipe, config = self._record, self._recipe, self._quick_config
        self._checkpoint.source.weights_folder()  # a download is no part of later starts
        num_seqs, started = config.max_num_seqs or recipe.num_seqs, self.now()
        config = dataclasses.replace(config, max_num_seqs=num_seqs, clamp_max_tokens=True)
        writer = Writer(self._training, self._held_out, recipe.conversation_tokens, self._seed)
        with _engine(config) as core:
            record.load_seconds = self.now() - started
            if record.writing_from is None:
                record.writing_from = self.now()
            span = WRITING_SHARE * (self._training_until - record.writing_from)
            until = record.writing_from + span
            service = Service(connect(core, core.card))
            prompts = user_prompts or OwnPrompts(service, recipe.conversation_tokens, self._seed)
            unanswered = itertools.dropwhile(record.num_requests.__gt__, prompts.numbers)
            numbers = itertools.takewhile(lambda _: self.now() < until, unanswered)
            with self._progress("Writing", until) as show:

                def on_answer(number: int) -> None:
                    record.num_requests = max(record.num_requests, number + 1)
                    if number % 64 == 0:
                        self._folder.save_record(self.now())
                    show(conversations=len(self._training))

                # Replies that have begun get some more time, and the rest are dropped.
                seconds = until + span / 4 - self.now()
                asyncio.run(writer.run(service, prompts, numbers, seconds, on_answer))
        if not (len(self._training) and len(self._held_out)):
            shutil.rmtree(self._folder.training)  # so that a corrected command starts afresh
            cause = writer.first_refusal or "it had too little time; give it more --minutes"
            raise StartError(f"the model wrote too few replies to learn from: {cause}")
        self._training.sync()
        self._held_out.sync()

    def _train(self, parent: Source | None) -> None:
        record, state_folder = self._record, self._folder.training / "state"
        trainer, batches, held_out = self._start_training(parent)
        trainer.restore(state_folder)
        if record.training_from is None:
            record.training_from = self.now()
        self._folder.save_record(saved_at := self.now())
        begun, losses = record.training_from, list[float]()
        span = max(self._training_until - begun, 1e-9)

        def progress() -> float:
            """From 0 to 1, with time left for the last report."""
            return (self.now() + record.judging_seconds - begun) / span if trainer.step else 0

        reported = progress()
        with self._progress("Training", self._training_until) as show:
            while (share := progress()) < 1:
                rate = min((1 - share) / DECAY_SHARE, 1) * (FINE_TUNING_RATE if parent else 1)
                losses = [*losses[-19:], float(trainer.train(batches[trainer.step], rate))]
                show(step=trainer.step, loss=f"{np.mean(losses):.3f}")
                if reported + 1 / NUM_REPORTS < share < 1 - 0.5 / NUM_REPORTS:
                    self._report(trainer, held_out())
                    reported = share
                if self.now() - saved_at > SAVE_SECONDS:
                    trainer.save(state_folder)
                    self._folder.save_record(saved_at := self.now())
        self._report(trainer, held_out())
        if not math.isfinite(record.curve[-1]["loss"]):
            raise StartError("the loss is not a number; check the model's weights")
        trainer.save(state_folder)
        mask_file = parent.settings_folder() / MASK_FILE if parent else None
        self._folder.save_drafter(trainer.tensors(), mask_file)
        self._folder.save_record(self.now())

    def _report(self, trainer: Trainer, held_out: Iterable[Batch]) -> None:
        started = self.now()
        loss, tokens = trainer.judge(held_out)
        self._record.judging_seconds = self.now() - started
        point = {
            "minutes": self.now() / 60,
            "step": trainer.step,
            "loss": loss,
            "tokens_a_round": tokens,
        }
        self._record.curve.append(point)
        with tqdm.external_write_mode():
            logger.info(
                "%.1f minutes, step %d: held-out loss %.3f, %.2f tokens a round", *point.values()
            )

    def _start_training(self, parent: Source | None) -> tuple[Trainer, Any, Callable[[], Any]]:
        """The trainer as it starts, its batches by step, and a function for the held-out ones."""
        record, target, recipe = self._record, self._checkpoint.arch, self._recipe
        counts = self._training.reply_counts(target.vocab_size)
        if parent:
            record.config = read_config(parent.settings_folder()) | {"dtype": "bfloat16"}
            record.config.pop("quantization_config", None)
        elif not record.config:
            model, window = self._config.model, self._training.usual_length
            name = Path(model).name if Path(model).expanduser().exists() else model
            record.config = drafter_config(
                target, recipe, name=name, mask_id=int(counts.argmin()), window=window
            )
        spec = read_block_architecture(record.config, target)
        teacher = Teacher(self._quick_config, self._checkpoint, spec.taps)
        sizes = recipe.batch_tokens, teacher.mesh.size
        batches = self._training.shuffled(*sizes, self._seed)
        if parent:
            start = existing_drafter(spec, open_tensors(parent.weights_folder()))
        else:
            start = new_drafter(spec, teacher, batches[0], counts, self._seed)
        logger.info(
            "Training %.1f million parameters on %s reply tokens",
            sum(each.size for each in start.trained.values()) / 1e6,
            f"{counts.sum():,}",
        )
        return Trainer(spec, teacher, start), batches, lambda: self._held_out.in_order(*sizes)

    def _time_it(self) -> None:
        changes: Any = {"max_num_seqs": 1, "enable_prefix_caching": False}
        config = dataclasses.replace(
            self._config, draft=str(self._folder.output.resolve()), **changes
        )
        with _engine(config) as core:
            prompts = [prompt.tolist() for prompt, _ in self._held_out]
            self._record.speed = measure_speed(core, prompts, lambda: self._limit - self.now())

    @contextlib.contextmanager
    def _progress(self, name: str, until: float) -> Iterator[Callable[..., None]]:
        """A bar over the time until `until`. The function that it yields shows some figures."""
        started, layout = self.now(), "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        with tqdm(desc=name, total=1.0, bar_format=layout, leave=False, disable=None) as bar:

            def show(**figures: Any) -> None:
                bar.set_postfix(figures, refresh=False)
                bar.update(min((self.now() - started) / max(until - started, 1e-9), 1) - bar.n)

            logger.info("%s for %.1f minutes", name, max(until - started, 0) / 60)
            yield show


@contextlib.contextmanager
def _engine(config: EngineConfig) -> Iterator[Core]:
    core = Core(config)
    try:
        yield core
    finally:
        core.engine.release()
