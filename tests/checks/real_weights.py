"""Chats on real weights beside transformers: `python -m tests.checks.real_weights [MODEL]`.

It needs the extra `oracle`. In float32 the greedy replies must be equal. The engine then scores
transformers' replies with quantised weights.
"""

import sys

import numpy as np
import torch
import transformers

from jaxserve import LLM, SamplingParams

QUESTIONS = [
    "Why is the sky blue, and why are sunsets red?",
    "Write a Python function that reverses a linked list.",
    "Übersetze ins Englische: Der Zug kommt heute zwanzig Minuten später.",
]
LIMITS = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 64}
GREEDY = SamplingParams(temperature=0, max_tokens=32, logprobs=0, flat_logprobs=True)
SCORING = SamplingParams(max_tokens=1, prompt_logprobs=0, flat_logprobs=True)


def references(name):
    """-> for each chat, its prompt's ids, and its greedy reply's ids and logprobs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for chat in chats():
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        out = model.generate(**inputs, max_new_tokens=GREEDY.max_tokens, **options)
        logprobs, token_ids = torch.cat(out.logits).log_softmax(-1).max(-1)
        yield inputs["input_ids"][0].tolist(), token_ids.tolist(), logprobs.numpy()


def chats():
    return [[{"role": "user", "content": question}] for question in QUESTIONS]


if __name__ == "__main__":
    name = [*sys.argv, "ibm-granite/granite-3.1-1b-a400m-instruct"][1]
    prompts, replies, logprobs = zip(*references(name), strict=True)
    wanted = np.concatenate(logprobs)
    with LLM(name, dtype="float32", **LIMITS) as llm:
        outputs = llm.chat(chats(), GREEDY, use_tqdm=False)
    assert [each.prompt_token_ids for each in outputs] == [*prompts]
    assert [each.outputs[0].token_ids for each in outputs] == [*replies]
    got = np.concatenate([each.outputs[0].logprobs.logprobs for each in outputs])
    print(f"float32: {len(got)} equal tokens, with logprobs within {abs(got - wanted).max():.0e}")
    for kind in ("int8", "fp8", "int4"):
        with LLM(name, quantization=kind, **LIMITS) as llm:
            outputs = llm.generate([*map(list.__add__, prompts, replies)], SCORING, use_tqdm=False)
        scored = [(x.prompt_logprobs, len(ids)) for x, ids in zip(outputs, replies, strict=True)]
        got = np.concatenate([flat.logprobs[-count:] for flat, count in scored])
        ranks = np.concatenate([flat.ranks[-count:] for flat, count in scored])
        error, share = abs(got - wanted).mean(), (ranks == 1).mean()
        print(
            f"{kind}: logprobs off by {error:.3f} on average; {share:.0%} are still the likeliest"
        )
