"""Regenerate data/lora with peft: `python -m tests.checks.oracle_lora`.

It keeps the logprobs of one prompt under each adapter, and a config as peft itself writes one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from tests.helpers.adapters import ADAPTED, write_case
from tests.helpers.families import PROMPTS
from tests.helpers.training import write_trained

FOLDER = Path(__file__).parents[1] / "data" / "lora"


@torch.no_grad()
def reference(name, scratch):
    source = write_trained(name, scratch / "model")
    (kind,) = json.loads((source / "config.json").read_bytes())["architectures"]
    base = getattr(transformers, kind).from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    model = peft.PeftModel.from_pretrained(base, write_case(name, source, scratch / "adapter"))
    if name == "llama":
        model.peft_config["default"].base_model_name_or_path = "llama"
        model.save_pretrained(scratch / "saved", save_embedding_layers=False)
        shutil.copy(scratch / "saved" / "adapter_config.json", FOLDER)
    ids = torch.tensor(PROMPTS[2])
    logprobs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
    return [round(x, 6) for x in logprobs.gather(1, ids[1:, None])[:, 0].tolist()]


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    lines = []
    for name in ADAPTED:
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(f'"{name}": {json.dumps(reference(name, Path(scratch)))}')
    (FOLDER / "logprobs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
