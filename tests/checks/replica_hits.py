"""Cache hits of many-turn chats on two replicas and on one engine of twice their size.

`python -m tests.checks.replica_hits`. No replica's cache could hold all of the conversations.
"""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.helpers.processes import call, serve

SYSTEM = {"role": "system", "content": "You answer questions about travel, in one line. " * 8}
WORDS = ["train", "harbour", "north", "market", "winter", "ticket", "museum", "bridge", "island"]
NUM_CHATS, NUM_TURNS, NUM_CLIENTS, KV_TOKENS = 24, 6, 12, 8192


def converse(url, seed):
    """-> the cached and all prompt tokens of one conversation."""
    rng, messages, cached, total = random.Random(seed), [SYSTEM], 0, 0
    for _ in range(NUM_TURNS):
        question = " ".join(rng.choices(WORDS, k=rng.randint(20, 60)))
        messages.append({"role": "user", "content": question})
        body = {"messages": messages, "temperature": 0, "max_tokens": rng.randint(8, 32)}
        reply = call(url, "/v1/chat/completions", body)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        total += reply["usage"]["prompt_tokens"]
    return cached, total


if __name__ == "__main__":
    for count in (1, 2):
        flags = f"-dp {count} --kv-cache-tokens {KV_TOKENS // count} --max-num-seqs {16 // count}"
        with (
            tempfile.TemporaryDirectory() as folder,
            serve(Path(folder) / "log", *flags.split(), "--max-model-len=1024") as (_, url, _),
            ThreadPoolExecutor(NUM_CLIENTS) as clients,
        ):
            chats = clients.map(converse, [url] * NUM_CHATS, range(NUM_CHATS))
            cached, total = map(sum, zip(*chats, strict=True))
        print(f"{count} x {KV_TOKENS // count} tokens: {cached:,} of {total:,} were cached")
