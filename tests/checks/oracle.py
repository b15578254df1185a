"""Regenerate data/oracle.json with transformers.

`pip install ".[oracle]"; python -m tests.checks.oracle`.

For each model: a prompt, its greedy continuation and the logprob of every token of both, in
float32, and how far transformers' own bfloat16 strays from those logprobs.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.helpers import random_models
from tests.helpers.smollm import REVISION, SMOLLM

QUESTION = [{"role": "user", "content": "Why is the sky blue, and why are sunsets red?"}]


def logprobs(model, token_ids):
    ids = torch.tensor(token_ids)
    logits = model(ids[None]).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


@torch.no_grad()
def reference(source, prompt_ids, num_tokens, **options):
    def load(dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)

    model, ids = load(torch.float32), list(prompt_ids)
    for _ in range(num_tokens):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    exact = logprobs(model, ids)
    error = (logprobs(load(torch.bfloat16), ids) - exact).abs()
    return {
        "prompt_ids": prompt_ids,
        "output_ids": ids[len(prompt_ids) :],
        "logprobs": [round(value, 5) for value in exact.tolist()],
        "bfloat16_error": {
            "mean": round(error.mean().item(), 5),
            "max": round(error.max().item(), 5),
        },
    }


def main():
    references = {}
    for name in random_models.MODELS:
        with tempfile.TemporaryDirectory() as folder:
            random_models.write_model(name, Path(folder))
            references[name] = reference(folder, random_models.prompt_ids(), 12)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, revision=REVISION)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    references[SMOLLM] = reference(SMOLLM, prompt, 48, revision=REVISION) | {"messages": QUESTION}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in references.items()]
    path = Path(__file__).parents[1] / "data" / "oracle.json"
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
