"""Regenerate data/gradients.json with transformers: `python -m tests.checks.oracle_gradients`.

transformers loads what `Model.save` wrote, so this also proves that it can. Every gradient is
compared in full here, and the tests keep a fingerprint of each.
"""

import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

from jaxserve import Model
from tests.helpers.training import (
    SEQUENCES,
    TEMPERATURE,
    TRAINED,
    fingerprint,
    loss_weights,
    write_trained,
)

BUFFERS = "layer_scalar", "correction_bias", "expert_bias"  # which transformers does not train


def their_gradients(folder, scratch):
    """Under the stored names, which transformers restores when it saves."""
    (kind,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model, report = getattr(transformers, kind).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    for sequence in SEQUENCES:
        ids = torch.tensor(sequence)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1] / TEMPERATURE
        logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        (logprobs @ torch.tensor(loss_weights(sequence))).backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    model.save_pretrained(scratch)
    return load_file(scratch / "model.safetensors")


def compare(name, scratch):
    model, params = Model.load(write_trained(name, scratch / "source"))
    model.save(params, scratch / "saved")
    theirs = their_gradients(scratch / "saved", scratch / "gradients")

    def loss(params):
        return sum(
            model.logprobs(params, [each], temperature=TEMPERATURE)[0] @ loss_weights(each)
            for each in SEQUENCES
        )

    ours = jax.grad(loss)(params)
    trained = [key for key in ours if not key.endswith(BUFFERS)]
    errors = {
        key: np.linalg.norm(ours[key] - theirs[key]) / np.linalg.norm(theirs[key])
        for key in trained
        if theirs[key].any()
    }
    print(
        f"{name}: at most {max(errors.values()):.1e}, in {max(errors, key=errors.get)}", flush=True
    )
    return {key: [float(f"{x:.6g}") for x in fingerprint(key, theirs[key])] for key in trained}


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "data" / "gradients.json"
    entries = json.loads(path.read_bytes())
    for name in sys.argv[1:] or TRAINED:
        with tempfile.TemporaryDirectory() as scratch:
            entries[name] = compare(name, Path(scratch))
        jax.clear_caches()
        lines = [f'"{key}": {json.dumps(entry)}' for key, entry in entries.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
