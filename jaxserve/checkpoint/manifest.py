"""Verify a D3 checkpoint's files against its MODEL_MANIFEST.json, if it has one."""

import hashlib
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from jaxserve.checkpoint.cache import cached_folder, file_state
from jaxserve.checkpoint.configs.decision import DECISION_FILE, READOUT_FILE
from jaxserve.checkpoint.converted import is_converted
from jaxserve.checkpoint.source import Source, read_json
from jaxserve.checkpoint.tensors import model_files
from jaxserve.config import cache_folder
from jaxserve.errors import StartError

logger = logging.getLogger(__name__)

MANIFEST_FILE, SCHEMA = "MODEL_MANIFEST.json", "d3-package-manifest/1"
REHASHED_BYTES = 64 * 2**20  # a larger file is hashed again only when it has changed
_IDENTITY_FILES = (READOUT_FILE, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_IDENTITY_KEYS = (
    *("format_version", "format_id", "prompt", "base_model", "revision", "codes", "token_ids"),
    *("temperature", "attention_mode", "pooling", "max_length", "readout_dtype"),
)


def read_manifest(folder: Path) -> dict[str, Any]:
    """The validated manifest, or an empty dict if there is none."""
    if not (folder / MANIFEST_FILE).exists():
        return {}
    manifest = read_json(folder / MANIFEST_FILE)
    if manifest.get("schema") != SCHEMA:
        raise StartError(f"{MANIFEST_FILE}: schema must be {SCHEMA}, not {manifest.get('schema')}")
    for key in ("files_sha256", "files_bytes", "identity"):
        if not isinstance(manifest.get(key), dict):
            raise StartError(f"{MANIFEST_FILE}: {key} must be an object")
    for name in manifest["files_sha256"]:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise StartError(f"{MANIFEST_FILE} lists {name}, which is outside the checkpoint")
    return manifest


def verify_files(source: Source) -> None:
    """Check the size and hash of each file that the manifest lists, and the model's identity.

    Code that the manifest lists is fetched and hashed like any other file, and never run.
    """
    if is_converted(settings := source.settings_folder()):  # its source was verified
        return
    manifest = read_manifest(settings)
    if not manifest:
        logger.warning("There is no %s, so the checkpoint's files are not verified", MANIFEST_FILE)
        return
    hashes = manifest["files_sha256"]
    folder = source.folder_with(hashes)
    for name in hashes:
        if not (folder / name).is_file():
            raise StartError(f"{name} is listed in {MANIFEST_FILE} but is missing from {folder}")
        size = (folder / name).stat().st_size
        listed = manifest["files_bytes"].get(name, size)
        if size != listed:
            raise StartError(f"{name} has {size} bytes, but {MANIFEST_FILE} says {listed}")
    with ThreadPoolExecutor(thread_name_prefix="hashing") as threads:
        digests = [*threads.map(_cached_sha256, (folder / name for name in hashes))]
    for (name, wanted), digest in zip(hashes.items(), digests, strict=True):
        if digest != wanted:
            raise StartError(f"{name} does not have the SHA-256 that {MANIFEST_FILE} says")
    if identity(folder, hashes) != manifest["identity"].get("model_sha256"):
        raise StartError(f"{MANIFEST_FILE}: identity.model_sha256 is not that of this model")


def identity(folder: Path, hashes: Mapping[str, str]) -> str:
    """One hash over all the files and settings that decide an answer."""
    names, config = {*model_files(folder), *_IDENTITY_FILES}, read_json(folder / DECISION_FILE)
    if unlisted := sorted(name for name in names - hashes.keys() if (folder / name).exists()):
        raise StartError(f"{MANIFEST_FILE} does not list {unlisted[0]}")
    content = {
        "files": {name: hashes[name] for name in names & hashes.keys()},
        "decision": {key: config[key] for key in _IDENTITY_KEYS if key in config},
    }
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _cached_sha256(path: Path) -> str:
    if path.stat().st_size <= REHASHED_BYTES:
        return sha256_of(path)

    def files() -> dict[str, bytes]:
        logger.info("Verifying %s", path.name)
        return {"sha256": sha256_of(path).encode()}

    folder = cached_folder(cache_folder() / "hashes", file_state(path), files)
    return (folder / "sha256").read_text()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
