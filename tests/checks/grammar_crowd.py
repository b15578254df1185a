"""Many grammars at once, under hedged speculation: `python -m tests.checks.grammar_crowd`.

Each request has a schema that no other request's output fits, or none. Every reply must fit its own
schema and equal the reply of an engine that does not speculate. The tests run a small version.
"""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from tests.helpers.serving import (
    Served,
    assert_idle,
    chat_body,
    gist,
    speculation_counts,
    start_engine,
)
from tests.helpers.speculating import draft_flag


def request(number):
    rng = random.Random(number)
    first = rng.randrange(30)
    counted = ", ".join(map(str, range(first, first + rng.randint(3, 12))))
    properties = {
        "id": {"const": f"{number}: {counted}"},
        "again": {"enum": [counted, counted[:-1] + "x"]},  # so that drafts are right for a while
        "list": {"type": "array", "items": {"enum": [1, 2, None]}, "maxItems": rng.randint(0, 3)},
    }
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    schema |= {"additionalProperties": False}
    body = chat_body(f"Count from {first} to {first + 12}.", max_tokens=220, seed=number)
    body |= {"temperature": rng.choice([0, 1]), "return_token_ids": True}
    body["chat_template_kwargs"] = {"enable_thinking": rng.random() < 0.5}
    if number % 4 != 3:
        body["structured_outputs"] = {"json": schema, "whitespace_pattern": " "}
    return body


def replies(served, count, concurrency):
    def ask(number):
        status, text = served.send("/v1/chat/completions", request(number))
        if status != 200:
            return status, None, None
        choice = json.loads(text)["choices"][0]
        return status, choice["token_ids"], gist(choice["message"])[1]

    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(ask, range(count)))


def count_failures(got, wanted):
    def is_sound(number, reply):
        status, _, content = reply
        if status != 200 or reply != wanted[number]:
            return False
        if constraint := request(number).get("structured_outputs"):
            jsonschema.validate(json.loads(content), constraint["json"])
        return True

    return sum(not is_sound(number, reply) for number, reply in enumerate(got))


def main():
    options = {"max_num_seqs": 32, "max_num_batched_tokens": 128, "max_model_len": 256}
    with Served(start_engine(**options)) as plain:
        wanted = replies(plain, 256, 8)
    options |= {"hedge": 3, "num_speculative_tokens": 7, "adaptive_speculation": False}
    num_failed = 0
    for name in ("ngram", "tiny-dspark"):
        with Served(start_engine(draft=draft_flag(name), **options)) as served:
            for concurrency in (1, 4, 8, 16, 32):
                before = speculation_counts(served.engine)
                failed = count_failures(replies(served, 256, concurrency), wanted)
                counts = speculation_counts(served.engine) - before
                assert_idle(served.engine)
                num_failed += failed
                print(
                    f"{name}, {concurrency} at once: {failed} of 256 failed; "
                    f"{counts['num_drafts']:.0f} rounds, {counts['hedge_wins']:.0f} hedge wins"
                )
    sys.exit(num_failed > 0)


if __name__ == "__main__":
    main()
