"""The models and the loss whose gradients are compared with those of transformers."""

import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.helpers import random_models
from tests.helpers.families import FAMILIES, PROMPTS, write_family
from tests.helpers.random_qwen3_5 import write_qwen3_5

TRAINED = [*FAMILIES, *random_models.MODELS, "qwen3_5"]
TEMPERATURE = 0.8
NUM_DIRECTIONS = 3
SEQUENCES = [PROMPTS[0], PROMPTS[2]]  # of 100 and 33 tokens


def write_trained(name, folder):
    if name in FAMILIES:
        return write_family(name, folder)
    if name == "qwen3_5":
        write_qwen3_5(folder)
        return folder
    return random_models.write_model(name, folder)


def write_blurred(name, folder):
    """The same model with noise on its weights, as a drafter that is often right."""
    rng = np.random.RandomState(0)
    for path in sorted(write_trained(name, folder).glob("*.safetensors")):
        tensors = load_file(path)
        for key, tensor in sorted(tensors.items()):
            if tensor.dtype != np.uint8:
                tensors[key] = (tensor * (1 + 0.04 * rng.randn(*tensor.shape))).astype(tensor.dtype)
        save_file(tensors, path)
    return str(folder)


def loss_weights(sequence):
    """The loss is the sum of the logprobs, each times its weight."""
    return np.random.RandomState(len(sequence)).randn(len(sequence) - 1).astype(np.float32)


def fingerprint(name, gradient):
    """Its length, and its products with seeded noise. An error e moves each by about |e|."""
    flat = np.asarray(gradient, np.float64).ravel()
    noise = np.random.RandomState(zlib.crc32(name.encode())).randn(NUM_DIRECTIONS, flat.size)
    return [np.linalg.norm(flat), *noise @ flat]


def padded(sequences, side="right", pad_id=0):
    """-> token ids, and the attention mask."""
    width = max(map(len, sequences))
    ids, mask = np.full((len(sequences), width), pad_id), np.zeros((len(sequences), width), int)
    for row, sequence in enumerate(sequences):
        at = slice(len(sequence)) if side == "right" else slice(width - len(sequence), None)
        ids[row, at], mask[row, at] = sequence, 1
    return ids, mask
