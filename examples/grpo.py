"""Teach a model to name the largest of three digits with GRPO.

    python examples/grpo.py
    python examples/grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --learning-rate 1e-5 \\
        --prompts 4 --group 8 --steps 30

Rollouts come from `LLM`, gradients from `Model`, and the new weights go back in memory.
"""

import argparse
import functools
import itertools
import random
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxserve import LLM, Model, SamplingParams

TINY = Path(__file__).parents[1] / "checkpoints" / "tiny-qwen3"
NUM_UNSEEN = 200
MAX_TOKENS = 2
CLIP = 0.2

Digits = tuple[int, ...]


class Batch(NamedTuple):
    token_ids: np.ndarray  # i32[B, T], prompts and replies
    is_real: np.ndarray  # bool[B, T]
    is_reply: np.ndarray  # bool[B, T]
    old_logprobs: np.ndarray  # f32[B, T], the engine's
    advantages: np.ndarray  # f32[B]


def prompt(digits: Digits) -> str:
    return "Largest of {}, {}, {}: ".format(*digits)


def reward(digits: Digits, reply: str) -> float:
    """1 if the reply's first digit is the largest, 0.1 if it is another, and 0 if it has none.

    A wrong digit earns a little, so that a model which writes none has a slope to climb.
    """
    match = re.search(r"[0-9]", reply)
    return 0.0 if not match else 1.0 if int(match[0]) == max(digits) else 0.1


def evaluate(llm: LLM, tasks: list[Digits]) -> float:
    greedy = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
    outputs = llm.generate([*map(prompt, tasks)], greedy, use_tqdm=False)
    return float(np.mean([*map(reward, tasks, (each.outputs[0].text for each in outputs))]))


def roll_out(llm: LLM, tasks: list[Digits], group: int) -> Batch:
    """Sample `group` replies to each prompt, and take their advantages within that group."""
    sampling = SamplingParams(n=group, max_tokens=MAX_TOKENS, logprobs=0, flat_logprobs=True)
    outputs: list[Any] = llm.generate([*map(prompt, tasks)], sampling, use_tqdm=False)
    shape = len(tasks) * group, max(len(each.prompt_token_ids) for each in outputs) + MAX_TOKENS
    by_token = [np.zeros(shape, kind) for kind in (np.int32, bool, bool, np.float32)]
    batch = Batch._make([*by_token, np.zeros(shape[0], np.float32)])
    for index, (task, output) in enumerate(zip(tasks, outputs, strict=True)):
        rewards = np.array([reward(task, choice.text) for choice in output.outputs])
        for choice, choice_reward in zip(output.outputs, rewards, strict=True):
            row, ids = index * group + choice.index, output.prompt_token_ids + choice.token_ids
            reply = slice(len(output.prompt_token_ids), len(ids))
            batch.token_ids[row, : len(ids)], batch.is_real[row, : len(ids)] = ids, True
            batch.is_reply[row, reply] = True
            batch.old_logprobs[row, reply] = choice.logprobs.logprobs
            batch.advantages[row] = (choice_reward - rewards.mean()) / (rewards.std() + 1e-4)
    return batch


def loss(model: Model, entropy: float, params: Any, batch: Batch) -> jax.Array:
    """The clipped policy-gradient loss, averaged over the replies' tokens."""
    logprobs = model.logprobs(params, batch.token_ids, attention_mask=batch.is_real)
    is_reply, old = batch.is_reply[:, 1:], batch.old_logprobs[:, 1:]
    ratio = jnp.exp(jnp.where(is_reply, logprobs - old, 0))
    # A bonus for unlikely tokens keeps the model from settling on one answer too early.
    advantages = batch.advantages[:, None] - entropy * (old - old.sum(0) / is_reply.sum(0).clip(1))
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -(gain * is_reply).sum() / is_reply.sum()


def main(argv: list[str] | None = None) -> list[float]:
    """Train, and return the reward on unseen prompts from before the first step to the last."""
    parser = argparse.ArgumentParser(description="Train a model with GRPO.")
    parser.add_argument("--model", default=str(TINY))
    defaults = {"steps": 60, "prompts": 16, "group": 16, "learning-rate": 1e-3, "entropy": 0.2}
    for name, default in (defaults | {"eval-every": 10, "seed": 0}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args(argv)

    rng, tasks = random.Random(args.seed), [*itertools.product(range(10), repeat=3)]
    rng.shuffle(tasks)
    unseen, seen = tasks[:NUM_UNSEEN], tasks[NUM_UNSEEN:]
    model, params = Model.load(args.model, dtype="float32")
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(args.learning_rate))
    state = optimiser.init(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: Any, state: Any, batch: Batch) -> tuple[Any, Any]:
        gradients = jax.grad(functools.partial(loss, model, args.entropy))(params, batch)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state

    with LLM(args.model, dtype="float32", max_model_len=64, seed=args.seed) as llm:
        curve, times = [evaluate(llm, unseen)], []
        print(f"step    0: reward {curve[0]:.3f} on unseen prompts", flush=True)
        for step in range(1, args.steps + 1):
            clock = [time.perf_counter()]
            batch = roll_out(llm, rng.sample(seen, args.prompts), args.group)
            clock.append(time.perf_counter())
            params, state = jax.block_until_ready(train(params, state, batch))
            clock.append(time.perf_counter())
            llm.update_weights({"params": params})
            times.append(np.diff([*clock, time.perf_counter()]))
            if step % args.eval_every == 0 or step == args.steps:
                curve.append(evaluate(llm, unseen))
                print(f"step {step:4}: reward {curve[-1]:.3f} on unseen prompts", flush=True)
    medians = 1e3 * np.median(times, axis=0)
    print("median ms: rollout {:.0f}, gradient {:.0f}, update {:.0f}".format(*medians))
    return curve


if __name__ == "__main__":
    main()
