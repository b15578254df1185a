"""A tiny checkpoint of each family, with the config and tensors that transformers writes for it.

Only their names and shapes are stored, by tests/checks/oracle_families.py. Values come from a seed.
"""

import json
import shutil
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.helpers.random_models import TOKENIZER

FOLDER = Path(__file__).parents[1] / "data" / "families"
FAMILIES = sorted(path.stem for path in FOLDER.glob("*.json"))
# Their ends lie on either side of the tiny models' window of 24, and of LongRoPE's limit of 40.
PROMPTS = [np.random.RandomState(n).randint(1, 540, n).tolist() for n in (100, 13, 33)]
NUM_OUTPUT = 20


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def random_tensor(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith(("_blocks", "_scales")):
        low, high = (0, 256) if name.endswith("_blocks") else (121, 125)
        return rng.randint(low, high, shape).astype(np.uint8)
    if name.endswith(("put_min", "put_max")):  # limits that cut some values
        return np.array(
            (2.5 + rng.rand()) * (-1 if name.endswith("min") else 1), ml_dtypes.bfloat16
        )
    values = rng.randn(*shape)
    if name.endswith(("bias", "sinks", "A_log")):
        values *= 1 if name.endswith("sinks") else 0.3
    elif len(shape) < 2:
        values = 1 + 0.2 * values
    elif "embed_tokens" in name or "lm_head" in name:
        values *= 0.3
    else:
        values *= (5 if "gate_up_proj" in name and len(shape) == 3 else 1.5) / shape[-1] ** 0.5
    return values.astype(ml_dtypes.bfloat16)


def write_checkpoint(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(TOKENIZER, folder)
    tensors = {name: random_tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_family(name, folder, **config_changes):
    family = stored(name)
    return write_checkpoint(folder, family["config"] | config_changes, family["shapes"])
