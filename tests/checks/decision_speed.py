"""Time 8 questions at d3-edge's shape beside transformers: `python -m tests.checks.decision_speed`.

It needs the extra `oracle`. Weights are random and float32, and the two sides take turns.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from jaxserve import LLM
from jaxserve.text.decision_prompt import read_question, render
from tests.checks.oracle_qwen3_5 import noncausal
from tests.helpers.random_qwen3_5 import FULL, LINEAR, TINY_D3
from tests.helpers.serving import edited_copy

EDGE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 12,
    "layer_types": [LINEAR, FULL] * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
}
TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
TOWER |= {"out_hidden_size": 1024}
QUESTIONS = {
    str(length): {"type": "noul", "instructions": "x" * length}
    for length in (5, 20, 45, 70, 110, 150, 210, 290)
}


@torch.no_grad()
def main(repeats=3):
    with tempfile.TemporaryDirectory() as name:
        folder = edited_copy(TINY_D3, Path(name), text_config=EDGE, vision_config=TOWER)
        started = time.perf_counter()
        llm = LLM(folder, load_format="dummy", max_model_len=2048)
        print(f"ready in {time.perf_counter() - started:.0f} s")
        model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder))
    model = noncausal(model.float().eval())
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(TINY_D3, padding_side="left")
    prompts = [render("AB", "", "(empty)", read_question(each)) for each in QUESTIONS.values()]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    singles = [tokenizer([prompt], return_tensors="pt") for prompt in prompts]
    sides = {
        "jaxserve": lambda: llm.decide(None, QUESTIONS),
        "transformers, one padded batch": lambda: model(**batch, use_cache=False),
        "transformers, one by one": lambda: [model(**one, use_cache=False) for one in singles],
    }
    seconds = {side: [] for side in sides}
    for _ in range(1 + repeats):
        for side, run in sides.items():
            started = time.perf_counter()
            run()
            seconds[side].append(time.perf_counter() - started)
    llm.close()
    print("tokens:", batch["attention_mask"].sum(1).tolist())
    print(json.dumps({side: round(statistics.median(all[1:]), 2) for side, all in seconds.items()}))


if __name__ == "__main__":
    main()
