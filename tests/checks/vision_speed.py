"""SmolVLM's time to the first token beside transformers', and its replies against the stored ones.

    python -m tests.checks.vision_speed [DTYPE]

It needs the extra `oracle`. The two take turns. Each time includes scaling and tiling the image.
"""

import sys
import time

import numpy as np
import torch
import transformers
from PIL import Image

from jaxserve import LLM, SamplingParams
from tests.helpers.media_cases import image_url, pixels
from tests.helpers.vision import NUM_OUTPUT, SMOLVLM, SMOLVLM_SHAPES, chat, stored

ROUNDS = 3


def ours(llm, shape, max_tokens):
    messages = chat(lambda x: {"type": "image_url", "image_url": {"url": image_url(x)}}, [shape])
    sampling = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, flat_logprobs=True
    )
    return llm.chat(messages, sampling, use_tqdm=False)[0]


def theirs(model, processor, shape):
    messages = chat(lambda _: {"type": "image"}, [shape])
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.fromarray(pixels(*shape))], return_tensors="pt")
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


if __name__ == "__main__":
    dtype = [*sys.argv, "float32"][1]
    kind = transformers.AutoModelForImageTextToText
    peer = kind.from_pretrained(SMOLVLM, dtype=getattr(torch, dtype))
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    with LLM(SMOLVLM, dtype=dtype, enable_prefix_caching=False, max_model_len=2048) as llm:
        for shape, wanted in zip(SMOLVLM_SHAPES, stored(SMOLVLM)["replies"], strict=True):
            output = ours(llm, shape, NUM_OUTPUT)
            (reply,) = output.outputs
            error = np.abs(np.subtract(reply.logprobs.logprobs, wanted["logprobs"])).max()
            assert output.prompt_token_ids == wanted["prompt_ids"]
            assert dtype != "float32" or (reply.token_ids == wanted["output_ids"] and error < 1e-3)
            # Each round has another picture of nearly that shape, so that nothing is cached.
            shapes = [(shape[0] + n, shape[1] + n) for n in range(1, ROUNDS + 1)]
            times = [
                (seconds(ours, llm, x, 1), seconds(theirs, peer, processor, x)) for x in shapes
            ]
            own, other = np.median(times, axis=0)
            print(
                f"{shape}: {len(wanted['prompt_ids'])} tokens, logprobs within {error:.0e}; "
                f"{own:.2f} s against transformers' {other:.2f} s, {other / own:.2f} times as fast"
            )
