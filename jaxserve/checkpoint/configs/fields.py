"""Read one key of a config.json, or refuse it by name."""

import sys
from collections.abc import Mapping
from typing import Any

from jaxserve.errors import StartError

Config = Mapping[str, Any]


def with_defaults(config: Config, **defaults: Any) -> Config:
    """The config with `text_config` merged in, and `defaults` for keys that are absent or null.

    Only `sliding_window` keeps a null, which turns the window off.
    """
    levels = read_group(config, "text_config"), config
    pairs = (pair for level in levels for pair in level.items())
    return defaults | {k: v for k, v in pairs if v is not None or k == "sliding_window"}


def refuse_others(config: Config, allowed: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse a key whose value is neither null nor one of those that `allowed` has for it."""
    for key, values in allowed.items():
        if config.get(key) not in (None, *values):
            raise StartError(f"config.json: {key} = {config[key]!s:.80} is not supported")


def read_list(config: Config, key: str, length: int | None, *kinds: type) -> list[Any]:
    if not isinstance(items := config.get(key), list) or not {*map(type, items)} <= {*kinds}:
        raise StartError(
            f"config.json: {key} must be a list of {kinds[0].__name__}, not {items!s:.80}"
        )
    if length not in (None, len(items)):
        raise StartError(f"config.json: {key} has {len(items)} of {length} entries")
    return items


def read_group(config: Config, key: str) -> dict[str, Any]:
    """A nested object, which is empty if the key is absent."""
    group = config.get(key) or {}
    if not isinstance(group, dict):
        raise StartError(f"config.json: {key} must be an object")
    return group


def read_number(config: Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise StartError(f"config.json: {key} is missing")
    if not isinstance(value, int | float) or not 0 < value <= sys.float_info.max:
        raise StartError(f"config.json: {key} must be a positive number, not {value!r:.80}")
    return float(value)


def read_count(config: Config, key: str, default: int | None = None) -> int:
    value = read_number(config, key, default)
    if not value.is_integer():
        raise StartError(f"config.json: {key} must be a whole number, not {value}")
    return int(value)


def read_amount(config: Config, key: str) -> int:
    """A count that may also be 0 or absent."""
    return read_count(config, key) if config.get(key) else 0
