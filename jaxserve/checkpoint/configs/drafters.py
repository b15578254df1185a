"""Tell from a config.json which kind of drafter it describes."""

import re

from jaxserve.checkpoint.configs.block import (
    BlockArchitecture,
    is_block_drafter,
    read_block_architecture,
)
from jaxserve.checkpoint.configs.chain import (
    ASSISTANT_TYPES,
    ChainArchitecture,
    is_eagle,
    read_assistant,
    read_eagle,
)
from jaxserve.checkpoint.configs.fields import Config, read_group
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.errors import StartError

DrafterArchitecture = BlockArchitecture | ChainArchitecture
SUPPORTED = "ngram, mtp, a smaller model, DFlash, DFlash 2, DSpark, EAGLE-3 or a Gemma 4 assistant"
# Heads that we lack, by a pattern for their names in a config. Some would load as another kind.
_OTHERS = {
    "P-EAGLE": r"\bp_?eagle",
    "EAGLE-1 or EAGLE-2": r"eagle(?!3)",
    "LiLiCorr": "lilicorr",
    "DSpine": "dspine",
    "XPress": "xpress",
    "Medusa": "medusa",
    "an MLP speculator": "mlp_?speculator",
    "an MTP head in a checkpoint of its own": "mtp",
}


def is_drafter(config: Config) -> bool:
    """Whether it is a drafter that reads a target's states, and so no model by itself."""
    return (
        config.get("model_type") in ASSISTANT_TYPES or is_eagle(config) or is_block_drafter(config)
    )


def read_drafter(config: Config, target: Architecture) -> DrafterArchitecture | None:
    """The drafter's record, or None if the config is a model's."""
    keys = "architectures", "model_type", "speculators_model_type", "projector_type"
    levels = config, read_group(config, "dflash_config")
    names = " ".join(str(level.get(key)) for level in levels for key in keys)
    for name, pattern in _OTHERS.items():
        if re.search(pattern, names, re.IGNORECASE):
            raise StartError(f"{name} is not supported; use {SUPPORTED}")
    if config.get("model_type") in ASSISTANT_TYPES:
        return read_assistant(config, target)
    if is_eagle(config):
        return read_eagle(config, target)
    return read_block_architecture(config, target) if is_block_drafter(config) else None
