"""A job's output folder: the drafter, and under training/ all that the job resumes from."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from jaxserve.checkpoint.configs.block import MASK_EMBEDDING, MASK_FILE
from jaxserve.checkpoint.source import read_json
from jaxserve.distill.recipe import FORMAT_VERSION, stamped
from jaxserve.errors import StartError

TRAINING, RECORD = "training", "job.json"


@dataclass
class Record:
    """How far a job has come. Times are seconds of all its runs together."""

    identity: dict[str, Any]  # what it was started with, by flag
    format_version: int = FORMAT_VERSION
    seconds: float = 0
    load_seconds: float = 0  # that an engine takes to start
    judging_seconds: float = 0  # that the held-out conversations take
    writing_from: float | None = None  # when writing began
    num_requests: int = 0  # that the target has been given to answer
    training_from: float | None = None  # when training began
    config: dict[str, Any] | None = None  # the drafter's, from then on
    curve: list[dict[str, float]] = field(default_factory=list)
    minutes: float | None = None  # of the last run that finished
    speed: dict[str, float] | None = None  # as that run measured it


class JobFolder:
    def __init__(self, output: Path, identity: dict[str, Any]) -> None:
        self.output, self.training = output, output / TRAINING
        stored = read_json(path := self.training / RECORD)
        if stored and (version := stored.get("format_version")) != FORMAT_VERSION:
            raise StartError(
                f"{path} has format_version {version}; this release reads {FORMAT_VERSION}"
            )
        try:
            self.record = Record(**stored or {"identity": identity})
        except TypeError as error:
            raise StartError(f"{path} is damaged: {error}") from error
        if not any(self.training.glob("*.bin")):  # it failed to start, so its flags may change
            self.record = Record(identity)
        for flag in (flag for flag in identity if identity[flag] != self.record.identity.get(flag)):
            raise StartError(f"{output} holds a job with another {flag}; give a new --output")

    def save_record(self, seconds: float) -> None:
        self.record.seconds = seconds
        _replace(self.training / RECORD, json.dumps(dataclasses.asdict(self.record)).encode())

    def save_drafter(self, tensors: Mapping[str, np.ndarray], mask_file: Path | None) -> None:
        """A parent's `mask_file` is copied, since other engines look for its vector only there."""
        assert self.record.config
        if mask_file and mask_file.exists():
            _replace(self.output / MASK_FILE, mask_file.read_bytes())
            tensors = {name: tensor for name, tensor in tensors.items() if name != MASK_EMBEDDING}
        _replace(self.output / "model.safetensors", save(dict(tensors), {"format": "pt"}))
        config = json.dumps(stamped(self.record.config), indent=2)
        _replace(self.output / "config.json", config.encode())


@contextlib.contextmanager
def open_folder(output: Path, identity: dict[str, Any]) -> Iterator[JobFolder]:
    """Open a folder that is new, empty or this job's, and keep other jobs out of it."""
    training = output / TRAINING
    try:
        names = {path.name for path in output.iterdir()} if output.exists() else set()
        is_begun = names == {TRAINING} and {*os.listdir(training)} <= {f"{RECORD}.partial"}
        if names and not (is_begun or (training / RECORD).exists()):
            raise StartError(f"--output {output} holds other files; give a new or empty folder")
        training.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold a team's prompts
        lock = os.open(training, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            folder = JobFolder(output, identity)
            folder.save_record(folder.record.seconds)
            yield folder
        finally:
            os.close(lock)
    except BlockingIOError:
        raise StartError(f"another job is writing {output}") from None
    except OSError as error:
        raise StartError(
            f"the job in {output} has stopped: {error}; the same command resumes"
        ) from error


def _replace(path: Path, content: bytes) -> None:
    """Write a file so that a kill leaves the old one or the new one."""
    with (partial := path.with_name(f"{path.name}.partial")).open("wb") as file:
        file.write(content)
        os.fsync(file.fileno())
    partial.replace(path)
