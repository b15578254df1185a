"""Read one key of a config.json, or refuse it by name."""

import math
from collections.abc import Mapping
from typing import Any

from jaxserve.errors import StartError

Config = Mapping[str, Any]


def read_group(config: Config, key: str) -> dict[str, Any]:
    group = config.get(key) or {}
    if not isinstance(group, dict):
        raise StartError(f"config.json: {key} must be an object")
    return group


def read_number(config: Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise StartError(f"config.json: {key} is missing")
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise StartError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)


def read_count(config: Config, key: str, default: int | None = None) -> int:
    value = read_number(config, key, default)
    if not value.is_integer():
        raise StartError(f"config.json: {key} must be a whole number, not {value}")
    return int(value)
