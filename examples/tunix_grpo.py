"""Train with Tunix's GRPO, on replies that jaxserve samples.

    pip install ".[tunix]"
    python examples/tunix_grpo.py
    python examples/tunix_grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --learning-rate 1e-5

The task is to name the largest of three digits. With `--race`, it trains nothing, and times
rollouts beside those of Tunix's own sampler.
"""

import argparse
import json
import random
import re
import statistics
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import optax
import transformers
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params as llama3_params
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

import jaxserve

TINY = Path(__file__).parents[1] / "checkpoints" / "tiny-qwen3"
TOPICS = "the sea", "a lost key", "winter", "two friends", "a robot", "bread", "a map", "the moon"


def load_actor(folder: Path, mesh: jax.sharding.Mesh) -> Any:
    """A Llama or Qwen3 checkpoint as Tunix's model."""
    config = json.loads((folder / "config.json").read_bytes())
    sizes = {
        "num_layers": config["num_hidden_layers"],
        "vocab_size": config["vocab_size"],
        "embed_dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "num_heads": config["num_attention_heads"],
        "head_dim": config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]),
        "num_kv_heads": config["num_key_value_heads"],
        "rope_theta": config.get("rope_parameters", config)["rope_theta"],
        "norm_eps": config["rms_norm_eps"],
    }
    is_tied = config["tie_word_embeddings"]
    if config["model_type"] == "llama":
        params, settings = llama3_params, llama3.ModelConfig(**sizes, weight_tying=is_tied)
    else:
        params, settings = qwen3_params, qwen3.ModelConfig(**sizes, use_tied_embedding=is_tied)
    return params.create_model_from_safe_tensors(str(folder), settings, mesh, np.float32)


def make_cluster(args: argparse.Namespace, engine: Any, rollout: RolloutConfig) -> Any:
    folder = Path(args.model)
    if not folder.is_dir():
        files = ["*.json", "*.safetensors"]
        folder = Path(huggingface_hub.snapshot_download(args.model, allow_patterns=files))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(args.learning_rate))
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=engine,
        rollout_config=rollout,
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optimiser, eval_every_n_steps=10**6, max_steps=args.steps
        ),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return rl_cluster.RLCluster(
        actor=load_actor(folder, mesh), reference=None, tokenizer=tokenizer, cluster_config=config
    )


def train(args: argparse.Namespace) -> list[float]:
    """Returns the mean reward of each step's replies."""
    rng, curve = random.Random(args.seed), list[float]()

    def batch() -> dict[str, np.ndarray]:
        tasks = (rng.choices(range(10), k=3) for _ in range(args.prompts))
        return {"prompts": np.array(["Largest of {}, {}, {}: ".format(*each) for each in tasks])}

    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        """1 if a reply's first digit is the largest, and 0.1 if it is another."""
        firsts = (re.search(r"[0-9]", completion) for completion in completions)
        rewards = [
            0.0 if not first else 1.0 if first[0] == max(re.findall(r"[0-9]", prompt)) else 0.1
            for prompt, first in zip(prompts, firsts, strict=True)
        ]
        curve.append(float(np.mean(rewards)))
        print(f"step {len(curve):3}: reward {curve[-1]:.3f}", flush=True)
        return rewards

    rollout = RolloutConfig(
        max_tokens_to_generate=2, max_prompt_length=20, return_logprobs=True, seed=args.seed
    )
    cluster = make_cluster(args, jaxserve.tunix.Rollout, rollout)
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=args.group, beta=0), reward)
    learner.train([batch() for _ in range(args.steps)])
    return curve


def race(args: argparse.Namespace) -> list[float]:
    """Returns the median seconds of a rollout on jaxserve, and on Tunix's own sampler."""
    rollout = RolloutConfig(
        max_tokens_to_generate=args.tokens,
        max_prompt_length=64,
        kv_cache_size=64 + args.tokens,
        return_logprobs=True,
    )
    engines = {"jaxserve": jaxserve.tunix.Rollout, "Tunix": "vanilla"}
    clusters = {name: make_cluster(args, engine, rollout) for name, engine in engines.items()}
    seconds, tokens = {name: list[float]() for name in engines}, dict.fromkeys(engines, 0)
    for turn in range(4):  # the first compiles, and is not counted
        topics = [TOPICS[at % len(TOPICS)] for at in range(args.prompts) for _ in range(args.group)]
        chats = [
            [{"role": "user", "content": f"Story {turn}: tell one about {x}."}] for x in topics
        ]
        for name, cluster in clusters.items():
            started = time.perf_counter()
            output = cluster.generate(chats, apply_chat_template=True)
            if turn:
                seconds[name].append(time.perf_counter() - started)
                tokens[name] += sum(map(len, output.tokens))
    medians = [statistics.median(times) for times in seconds.values()]
    for name, median in zip(engines, medians, strict=True):
        print(f"{name}: {median:.2f} s a rollout, {tokens[name] / sum(seconds[name]):.0f} tokens/s")
    print(f"jaxserve has {medians[1] / medians[0]:.1f} times the speed")
    return medians


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description="Train a model with Tunix's GRPO.")
    parser.add_argument("--model", default=str(TINY))
    parser.add_argument("--race", action="store_true")
    defaults = {"steps": 50, "prompts": 16, "group": 8, "learning-rate": 3e-4, "tokens": 128}
    for name, default in (defaults | {"seed": 0}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args(argv)
    return race(args) if args.race else train(args)


if __name__ == "__main__":
    main()
