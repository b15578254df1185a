"""Time one client with the drafter and without it."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence

from jaxserve.core.engine_core import Core
from jaxserve.frontend.client import connect
from jaxserve.frontend.protocols.service import Service

REPLY_TOKENS = 128


def measure_speed(
    core: Core, prompts: Sequence[list[int]], seconds_left: Callable[[], float]
) -> dict[str, float]:
    """Answer the prompts greedily, each in both ways in turn, since a machine's speed drifts.

    One engine does both, so plain decoding bears the small cost of the drafter's context too.
    """
    service, seconds, num_tokens = Service(connect(core, core.card)), [0.0, 0.0], [0, 0]

    async def answer(prompt: list[int], drafts: bool) -> None:
        core.allow_drafts(drafts)
        room = core.card.limits.max_model_len - len(prompt)
        fields = {"prompt": prompt, "temperature": 0, "max_tokens": min(REPLY_TOKENS, room)}
        reply, started = await service.completion(fields), time.perf_counter()
        (update,) = await reply.collected()
        seconds[drafts] += time.perf_counter() - started
        num_tokens[drafts] += len(update.token_ids)

    async def answer_all() -> None:
        for prompt, order in zip(prompts, itertools.cycle([(False, True), (True, False)])):
            before = seconds_left()
            for drafts in order:
                await answer(prompt, drafts)
            if (left := seconds_left()) < 2 * (before - left):
                break

    asyncio.run(answer_all())
    num_rounds, num_accepted = (
        service.client.metrics.registry.get_sample_value(f"jaxserve:spec_decode_{name}_total") or 0
        for name in ("num_drafts", "num_accepted_tokens")
    )
    return {
        "plain": num_tokens[False] / seconds[False],
        "drafting": num_tokens[True] / seconds[True],
        "tokens_a_round": 1 + num_accepted / max(num_rounds, 1),
    }
