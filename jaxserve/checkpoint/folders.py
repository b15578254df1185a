"""Write a checkpoint's folder, so that it appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError

from jaxserve.checkpoint.configs.decision import READOUT_FILE
from jaxserve.checkpoint.source import LICENCES, Source, files_in
from jaxserve.errors import StartError


def check_unused(output: Path, label: str) -> None:
    """Refuse an output folder that is not new or empty. Errors call it `label`."""
    if output.is_mount():
        raise StartError(f"{label} {output} is a mount point; give a folder inside it")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise StartError(f"{label} {output} exists; give a new or empty folder")


def small_files(source: Source) -> dict[str, Path]:
    """The files that a copy of the checkpoint needs besides its tensors, by relative path."""
    files = source.settings_files()
    if dense := [f"{name}/model.safetensors" for kind, name in source.modules() if kind == "Dense"]:
        files |= {name: source.folder_with(dense) / name for name in dense}
    return files | files_in(source.licence_folder(), [*LICENCES, READOUT_FILE])


@contextlib.contextmanager
def new_folder(output: Path, files: Mapping[str, Path | bytes]) -> Iterator[Path]:
    """Yield a scratch folder that holds `files`, and rename it to `output` on success."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{output.name}.", output.parent) as scratch:
            folder = Path(scratch).resolve() / "checkpoint"
            folder.mkdir()
            for name, content in files.items():
                if isinstance(content, Path):
                    (folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(content, folder / name)
                else:
                    (folder / name).write_bytes(content)
            yield folder
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            folder.rename(output)
    except (OSError, ValueError, SafetensorError) as error:  # to Orbax a full disk is a ValueError
        raise StartError(f"cannot write {output}: {error!s:.300}") from error
