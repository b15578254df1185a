"""Tiny drafters of each published kind, with seeded weights, and their references' drafts.

tests/checks/oracle_drafters.py stores each one's config, its tensors' shapes and the drafts.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.helpers.families import random_tensor, stored, write_checkpoint
from tests.helpers.random_models import TOKENIZER

FOLDER = Path(__file__).parents[1] / "data" / "drafters"
CASES = sorted(path.stem for path in FOLDER.glob("*.json"))
# The replies cross the end of a page, and the second is past the tiny models' window of 24.
PROMPTS = [np.random.RandomState(n).randint(1, 540, n).tolist() for n in (11, 43)]
NUM_OUTPUT, NUM_DRAFTS = 9, 3


def case(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def drafter_tensor(name, shape, vocab_size):
    rng = np.random.RandomState(0)
    if name == "d2t":
        return np.sort(rng.permutation(vocab_size)[: shape[0]]) - np.arange(shape[0])
    if name.endswith("token_ordering"):
        return rng.permutation(vocab_size)
    return random_tensor(f"drafter.{name}", shape)


def write_target(spec, folder):
    """An MTP head lies in its target's checkpoint."""
    if spec["target"] == "tiny-qwen3":
        return TOKENIZER.parent
    family, head = stored(spec["target"]), {} if spec["config"] else spec["shapes"]
    return write_checkpoint(
        folder, family["config"] | spec["target_changes"], family["shapes"] | head
    )


def write_pair(spec, folder):
    """-> the target's folder, and the value of --draft."""
    target = write_target(spec, folder / "target")
    if not spec["config"]:
        return target, "mtp"
    config = json.loads((target / "config.json").read_bytes())
    vocab_size = config.get("text_config", config)["vocab_size"]
    (drafter := folder / "drafter").mkdir(parents=True, exist_ok=True)
    (drafter / "config.json").write_text(json.dumps(spec["config"]))
    tensors = {k: drafter_tensor(k, shape, vocab_size) for k, shape in spec["shapes"].items()}
    save_file(tensors, drafter / "model.safetensors", {"format": "pt"})
    return target, str(drafter)
