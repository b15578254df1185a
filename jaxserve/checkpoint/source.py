"""Find a checkpoint's files, in a folder, in a GGUF file or on the Hugging Face hub."""

import contextlib
import dataclasses
import functools
import glob
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from jaxserve.checkpoint.configs.block import MASK_FILE
from jaxserve.checkpoint.configs.decision import READOUT_FILE
from jaxserve.checkpoint.configs.fields import read_group, with_defaults
from jaxserve.checkpoint.configs.quantisation import KEY, SIDE_FILES
from jaxserve.checkpoint.configs.retrieval import MODULES_FILE, SETTINGS_FILE, Module, module_name
from jaxserve.checkpoint.gguf.folder import settings_folder
from jaxserve.checkpoint.gguf.header import MAGIC
from jaxserve.checkpoint.gguf.remote import (
    HubFile,
    check_before_download,
    choose_files,
    labels_of,
    only_model,
)
from jaxserve.checkpoint.other_tokenizer import TOKENIZER_FILE, with_tokenizer
from jaxserve.errors import StartError

logger = logging.getLogger(__name__)

TEMPLATES_FOLDER = "additional_chat_templates"
TOOL_TEMPLATE = f"{TEMPLATES_FOLDER}/tool_use.jinja"
SETTINGS = [
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.*",
    "MODEL_MANIFEST.json",
    "jaxserve.json",
    MASK_FILE,
    MODULES_FILE,
    SETTINGS_FILE,
]
LICENCES = ["LICEN[CS]E*", "NOTICE*", "COPYING*", "USE_POLICY*", "README.md"]
INDEX_FILE = "model.safetensors.index.json"
_WEIGHTS = ["model*.safetensors", INDEX_FILE, READOUT_FILE]
_REFUSALS = HfHubHTTPError, HFValidationError  # the hub has refused, or the name is invalid


class _LateBar(tqdm):
    """A progress bar that appears after a second, so that files in the cache show none."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})

    def refresh(self, *args: Any, **options: Any) -> None:
        if not self.disable and self.format_dict["elapsed"] >= self.delay:
            super().refresh(*args, **options)


@dataclass(frozen=True)
class Source:
    """Where a checkpoint comes from: a folder, a GGUF file or a hub id.

    Settings and weights are fetched separately, so an unsupported model costs no large download.
    """

    model: str
    revision: str | None = None
    flag: str = "--model"
    tokenizer: str | None = None  # another checkpoint, whose tokenizer takes the place of its own
    finds_gguf: bool = True  # with no label, in a folder or a repository that has only one

    def __post_init__(self) -> None:
        """Refuse a name that the file system cannot look up, which is no valid hub id either."""
        if not self.model:
            raise StartError(f"{self.flag} is empty; give a folder or a hub id")
        try:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                Path(self.model).expanduser().stat()
        except (OSError, ValueError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise StartError(f"{self.flag} {self.model!r:.200}: {cause}") from error

    def settings_folder(self) -> Path:
        """The folder of small files that the model is served from, with any `--tokenizer`'s."""
        if self.tokenizer is None:
            return self.original_settings_folder()
        return with_tokenizer(self.settings_files(), self._tokenizer_files)

    def settings_files(self) -> dict[str, Path]:
        """The checkpoint's own small files, by their paths in it."""
        folder = self.original_settings_folder()
        configs = [f"{glob.escape(name)}/config.json" for _, name in self.modules() if name]
        return files_in(folder, [*SETTINGS, TOOL_TEMPLATE, *configs])

    def original_settings_folder(self) -> Path:
        folder = self._fetch_settings()
        if not (folder / "config.json").exists():
            self._refuse_unnamed_gguf()
        return folder

    def weights_folder(self) -> Path:
        folder = self._fetch(_WEIGHTS)
        shards = read_json(folder / INDEX_FILE).get("weight_map")
        if (folder / "jaxserve.json").exists():
            return self._fetch(["weights/*"], ignored=None)
        if self.gguf_file or (folder / "model.safetensors").exists():
            return folder
        if isinstance(shards, dict):
            return self.folder_with(map(str, shards.values()))  # whatever they are called
        self._refuse_unnamed_gguf()
        return folder

    def modules(self) -> list[Module]:
        """Its sentence-transformers modules, in order. Fetches their configs."""
        if not (path := self.original_settings_folder() / MODULES_FILE).exists():
            return []
        try:
            listed = json.loads(path.read_bytes())
            modules = [Module(module_name(x["type"]), Path(x["path"]).name) for x in listed]
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise StartError(f"{path} is not a list of modules: {error!r:.200}") from error
        self.folder_with(f"{name}/config.json" for _, name in modules)
        return modules

    def licence_folder(self) -> Path:
        return self._fetch(LICENCES)

    def folder_with(self, names: Iterable[str]) -> Path:
        """The checkpoint's folder, once the files of these names have been fetched."""
        return self._fetch([*map(glob.escape, set(names))] or ["config.json"], ignored=None)

    @functools.cached_property
    def gguf_file(self) -> Path | None:
        """The model's GGUF file, or None if it is not one.

        The file holds both settings and weights, so it is fetched whole once its header is checked.
        """
        if (path := Path(self.model).expanduser()).is_file():
            return path if _is_gguf(path) else None
        holder, names, is_offline = self._gguf_choice
        if not names:
            return None
        if parts := holder._not_downloaded(names):
            with self._blamed():
                check_before_download(parts, needs_tokenizer=self.tokenizer is None)
        with holder._explaining_errors():
            patterns = [*map(glob.escape, names)]
            folder = holder._folder or holder._snapshot(self.revision, is_offline, patterns, None)
        return folder / names[0]

    def remote_weights(self) -> list[HubFile]:
        """The files of weights on the hub, or none if they are all on this machine."""
        holder, names, _ = self._gguf_choice
        if not names and self._listing:
            index = self._fetch([INDEX_FILE]) / INDEX_FILE
            shards = read_group(read_json(index), "weight_map").values()
            wanted = {"model.safetensors"} & {*self._listing} or {*map(str, shards)}
            wanted |= {f"{name}/model.safetensors" for _, name in self.modules()} | {READOUT_FILE}
            names = sorted(wanted & {*self._listing})
        return holder._not_downloaded(names)

    @functools.cached_property
    def _gguf_choice(self) -> tuple["Source", list[str], bool]:
        """Where its GGUF files are, their names, and whether only the cache can give them."""
        name, _, label = self.model.partition(":")
        is_labelled = bool(name and label) and not Path(self.model).expanduser().exists()
        holder = dataclasses.replace(self, model=name) if is_labelled else self
        is_file = Path(self.model).expanduser().is_file()
        if is_file or (holder._is_path and not holder._folder):
            return self, [], False
        if not (is_labelled or self.finds_gguf):
            return self, [], False
        try:
            names, is_offline = holder._file_names()
        except StartError:
            if is_labelled:
                raise
            return self, [], False  # fetching its settings will say why
        with self._blamed(", in the cache" if is_offline else ""):
            names = choose_files(names, label) if is_labelled else only_model(names)
        if names and not is_labelled:
            logger.info("%s has one GGUF model, %s", self.model, names[0])
        return holder, names, is_offline

    def _not_downloaded(self, names: list[str]) -> list[HubFile]:
        """These files on the hub, unless it has not answered or the cache has them all."""
        if not self._listing:
            return []
        commit = getattr(self._hub_info, "sha", None) or self.revision
        files = [HubFile(self.model, commit, name) for name in names]
        return [] if all(file.is_cached() for file in files) else files

    @contextlib.contextmanager
    def _blamed(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except StartError as error:
            raise StartError(f"{self.flag} {self.model}{where}: {error}") from error

    @functools.cached_property
    def _tokenizer_files(self) -> dict[str, Path]:
        """The small files of `--tokenizer`.

        A GGUF file is read only if it is named, since a tokenizer is no reason to fetch one.
        """
        other = Source(str(self.tokenizer), flag="--tokenizer", finds_gguf=False)
        files = files_in(other._fetch_settings(), [*SETTINGS, TOOL_TEMPLATE])
        if TOKENIZER_FILE not in files:
            raise StartError(f"--tokenizer {other.model} has no {TOKENIZER_FILE}")
        return files

    @property
    def _folder(self) -> Path | None:
        """The checkpoint's folder, if it is a local one."""
        return path if (path := Path(self.model).expanduser()).is_dir() else None

    @property
    def _listing(self) -> list[str]:
        """The files of a repository, if the hub was asked and has answered."""
        return [
            file.rfilename for file in getattr(vars(self).get("_hub_info"), "siblings", None) or ()
        ]

    @property
    def _is_path(self) -> bool:
        is_file_name = self.model.endswith(".gguf") and ":" not in self.model
        return is_file_name or self.model.startswith((".", "/", "~"))

    def _file_names(self) -> tuple[list[str], bool]:
        """The names of the checkpoint's files, and whether they come only from the cache."""
        if self._folder:
            try:
                return [path.name for path in self._folder.iterdir()], False
            except OSError as error:
                raise StartError(f"{self.flag} {self.model}: {error.strerror}") from error
        with self._explaining_errors():
            if not isinstance(answer := self._hub_info, Exception):
                return [file.rfilename for file in answer.siblings or ()], False
            try:
                folder = self._snapshot(self.revision, True, [], None)
            except LocalEntryNotFoundError as error:
                raise (answer if isinstance(answer, HfHubHTTPError) else error) from None
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*")], True

    def _refuse_unnamed_gguf(self) -> None:
        if labels := labels_of(self._file_names()[0]):
            remedy = "name one of them" if self._folder else f"add a label: {self.model}:LABEL"
            raise StartError(f"{self.flag} {self.model} has GGUF files ({labels}); {remedy}")

    def _fetch_settings(self) -> Path:
        folder = self._fetch(SETTINGS)
        if TOOL_TEMPLATE in self._listing:
            self.folder_with([TOOL_TEMPLATE])
        return folder

    def _fetch(self, patterns: list[str], ignored: str | None = "*/*") -> Path:
        if self.gguf_file:
            return settings_folder(self.gguf_file, needs_tokenizer=self.tokenizer is None)
        folder = Path(self.model).expanduser()
        if folder.is_dir():
            return folder
        if folder.exists():
            raise StartError(
                f"{self.flag} {self.model} is a file; "
                "give the folder with config.json, or a GGUF file"
            )
        if self._is_path:
            raise StartError(f"{self.flag} {self.model}: there is no such folder or file")
        with self._explaining_errors():
            return self._snapshot(*self._pinned, patterns, ignored)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub client passes on its HTTP library's errors as well
            raise StartError(
                f"{self.flag} {self.model:.200} {self._explain(error):.600}"
            ) from error

    @functools.cached_property
    def _hub_info(self) -> huggingface_hub.ModelInfo | Exception:
        """The hub's record of the repository, or the error from asking for it.

        It is asked for first, with a timeout, since `snapshot_download` would wait for ever.
        """
        try:
            seconds = constants.HF_HUB_ETAG_TIMEOUT
            return huggingface_hub.model_info(self.model, revision=self.revision, timeout=seconds)
        except Exception as error:
            if not isinstance(error, (*_REFUSALS, OfflineModeIsEnabled)):
                logger.warning("The hub does not answer (%r); looking in the cache", error)
            return error

    @functools.cached_property
    def _pinned(self) -> tuple[str, bool]:
        """The commit that all files come from, and whether only the cache can give them."""
        is_offline = not isinstance(self._hub_info, (huggingface_hub.ModelInfo, *_REFUSALS))
        return self._snapshot(self.revision, is_offline, ["config.json"], None).name, is_offline

    def _snapshot(
        self, revision: str | None, is_offline: bool, patterns: list[str], ignored: str | None
    ) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                self.model,
                revision=revision,
                local_files_only=is_offline,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                tqdm_class=_LateBar,
            )
        )

    def _explain(self, error: Exception) -> str:
        token = "set HF_TOKEN to a token of an account that has access"
        if isinstance(error, GatedRepoError):
            page = f"{constants.ENDPOINT}/{self.model}"
            return f"is gated; accept its licence at {page}, and {token}"
        if isinstance(error, RepositoryNotFoundError):
            reason = f"the hub has no such model; if it is private, {token}"
        elif isinstance(error, LocalEntryNotFoundError):
            state = "is out of reach"
            if isinstance(cause := error.__cause__, HfHubHTTPError):
                state = f"answered with status {cause.response.status_code}"
            reason = f"the hub {state}, and the cache does not have all its files"
        else:
            reason = " ".join(str(error).split())
        return f"is not a folder and could not be downloaded: {reason}"


def _is_gguf(path: Path) -> bool:
    """Whether a file has GGUF's magic or its suffix.

    Ollama's files have no suffix, and a damaged file may have lost its magic.
    """
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return path.suffix.lower() == ".gguf"


def files_in(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def read_config(folder: Path, *, required: bool = False) -> dict[str, Any]:
    """config.json, with the quantisation that only a file beside it describes."""
    config = read_json(folder / "config.json", required=required)
    if with_defaults(config).keys() & {KEY, "compression_config"}:
        return config
    for name, method in SIDE_FILES.items():
        if settings := read_json(folder / name):
            return config | {KEY: {"quant_method": method} | settings}
    return config


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    """A JSON object from a checkpoint; empty if the file is optional and absent."""
    try:
        if not required and not path.exists():
            return {}
        content = json.loads(path.read_bytes())  # from bytes, a BOM or UTF-16 is recognised
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object")
    return content
