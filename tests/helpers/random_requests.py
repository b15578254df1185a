"""Chat requests that mix every feature, for the differential test and the soak."""

import random

from tests.helpers.serving import EXPECTED, chat_body

QUESTIONS = ["Count from 3 to 12.", "Tell me about the fox.", "Add 19 and 23.", "Say hello."]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 22, None]}}, "required": ["n"]}
OPTIONS = {
    "temperature": [0, 0.7, 1.3],
    "top_k": [0, 5],
    "top_p": [1, 0.9],
    "min_p": [0, 0.05],
    "repetition_penalty": [1, 1, 1.2],
    "frequency_penalty": [0, 0, 0.4],
    "logit_bias": [None, {11: -2, 13: 2}],
    "min_tokens": [0, 4],
    "stop": [None, ["7, 8", "the"], "2"],
    "stop_token_ids": [None, None, [13]],
    "include_stop_str_in_output": [False, True],
    "thinking_token_budget": [None, None, 0, 9],
    "chat_template_kwargs": [{}, {"enable_thinking": False}],
}
FORMS = [
    {},
    {"logprobs": True, "top_logprobs": 2},
    {"structured_outputs": {"regex": "[0-9]{2}(, [0-9]{1,2}){3}"}},
    {"structured_outputs": {"choice": ["I reached 12.", "I ran."]}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"tools": EXPECTED[4]["tools"]},
    {"tools": EXPECTED[4]["tools"], "tool_choice": "required", "parallel_tool_calls": False},
]


def random_chat(seed, *, may_compress=False):
    rng = random.Random(seed)
    fields = {name: rng.choice(values) for name, values in OPTIONS.items()} | rng.choice(FORMS)
    if may_compress and "logprobs" not in fields and rng.random() < 0.2:
        fields["reasoning_compression"] = {"chunk_tokens": 12, "note_tokens": 3}
    return chat_body(rng.choice(QUESTIONS), seed=seed, max_tokens=rng.randint(4, 60), **fields)
