"""`Rollout`: Tunix's interface for a sampler, on an `LLM` that has the actor's weights."""

import itertools
import json
import secrets
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutOutput

from jaxserve.errors import Asleep
from jaxserve.offline.llm import LLM
from jaxserve.offline.outputs import RequestOutput
from jaxserve.request import LoRARequest, SamplingParams
from jaxserve.tunix import weights
from jaxserve.tunix.configs import config_of

GPU_SHARE = 0.2  # of the memory, as Tunix's other engines take beside its trainer


class Rollout(BaseRollout):
    """Pass this class as `ClusterConfig(rollout_engine=...)`.

    `functools.partial` can give it further keywords of `LLM`, such as `max_num_seqs` or `draft`.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: Any,
        lora_alpha: float | None = None,
        **options: Any,
    ) -> None:
        config, self._unused = rollout_config, weights.unused_modules(rollout_actor)
        arrays, factors = weights.split_factors(nnx.state(rollout_actor), self._unused)
        self._tokenizer, self._calls = tokenizer, itertools.count()
        self._alphas = weights.lora_alphas(rollout_actor, factors, lora_alpha)
        self._lora: LoRARequest | None = None
        dtype = jnp.dtype(config.data_type or max(arrays.values(), key=np.size).dtype)
        longest = config.max_prompt_length + config.max_tokens_to_generate
        defaults = {
            "dtype": "bfloat16" if dtype == jnp.bfloat16 else "float32",
            "max_model_len": max(config.kv_cache_size, longest),
            "logprobs_mode": "uncut_logprobs",
            "gpu_memory_utilization": config.rollout_vllm_hbm_utilization or GPU_SHARE,
            "devices": _devices(
                mesh, options.pop("tensor_parallel_size", config.tensor_parallel_size)
            ),
        }
        if factors:
            defaults |= {"enable_lora": True, "max_lora_rank": weights.max_rank(factors)}
        options = defaults | options
        self._window = options["max_model_len"]
        model_config = config_of(rollout_actor, self._window)
        self._has_experts = bool(model_config.get("num_experts"))
        tensors = weights.checkpoint_tensors(_on_device(arrays))  # a misfit is refused now
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(model_config))
            self.llm = LLM(folder, load_format="dummy", served_model_name="actor", **options)
        self.llm.update_weights(tensors, version=0)
        self._update_lora(_on_device(factors))

    def generate(
        self,
        prompts: list[str] | None,
        rollout_config: Any,
        *,
        prompt_token_ids: Sequence[Any] | None = None,
        **fields: Any,
    ) -> RolloutOutput:
        """Sample one reply to each prompt. `fields` are those of `LLM.generate`."""
        config = rollout_config
        if (prompts is None) == (prompt_token_ids is None):
            raise ValueError("give either prompts or prompt_token_ids")
        rows = [*map(self._encode, prompts)] if prompts is not None else [*prompt_token_ids]  # type: ignore[misc]
        if (longest := max(map(len, rows))) + config.max_tokens_to_generate > self._window:
            raise ValueError(
                f"a prompt of {longest} tokens and max_tokens_to_generate need over {self._window} "
                "positions; raise kv_cache_size in the RolloutConfig for training"
            )
        eos_ids = {*(config.eos_tokens or ()), self.eos_id()} - {None}
        results = self._generate(rows, self._sampling(config, eos_ids, len(rows)), **fields)
        choices: list[Any] = [result.outputs[0] for result in results]
        # Tunix, too, pads to a power of two when a prompt is over its limit.
        width = config.max_prompt_length
        width = width if longest <= width else 1 << (longest - 1).bit_length()
        padded = np.full((len(rows), width), self.pad_id(), np.int32)
        for padded_row, row in zip(padded, rows, strict=True):
            padded_row[width - len(row) :] = row
        output = RolloutOutput(
            text=[self._tokenizer.decode(_without_stop(choice)) for choice in choices],
            logits=None,
            tokens=[np.array(choice.token_ids, np.int32) for choice in choices],
            left_padded_prompt_tokens=padded,
            logprobs=None,
        )
        output.prompt_lengths = np.array([*map(len, rows)], np.int32)
        if config.return_logprobs:
            _add_logprobs(output, choices)
        if choices[0].routed_experts is not None:  # Tunix wants a row for the last token too
            widths = [(0, 1), (0, 0), (0, 0)]
            routed = (choice.routed_experts for choice in choices)
            output.routed_experts = [np.pad(each, widths, constant_values=-1) for each in routed]
        return output

    def get_per_token_logps(self, prompt_tokens: Any, completion_tokens: Any) -> jax.Array:
        """The completions' logprobs at temperature 1, f32[B, T], with zeros at padding."""
        token_ids = np.concatenate([prompt_tokens, completion_tokens], axis=1)
        is_real, logprobs = token_ids != self.pad_id(), np.zeros(token_ids.shape, np.float32)
        places = [(row, at) for row, at in enumerate(map(np.flatnonzero, is_real)) if len(at)]
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0, flat_logprobs=True)
        results: list[Any] = self._generate([token_ids[at] for at in places], scoring, echo=True)
        for (row, at), result in zip(places, results, strict=True):
            logprobs[row, at[1:]] = result.prompt_logprobs.logprobs
        return jnp.asarray(logprobs[:, np.shape(prompt_tokens)[1] :])

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """Take the actor's new parameters: all of them, or only its LoRA factors."""
        arrays, factors = weights.split_factors(params, self._unused)
        if arrays:
            self.llm.wake_up()  # or the old weights would go to the device and back
            self.llm.update_weights(weights.checkpoint_tensors(_on_device(arrays)))
        self._update_lora(_on_device(factors))

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """The engine holds no nnx model, so Tunix sends it the actor's parameters at each sync."""

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        self.llm.sleep(2 if free_weights else 1)

    def restore_after_training(self) -> None:
        self.llm.wake_up()

    def close(self) -> None:
        self.llm.close()

    def _update_lora(self, factors: dict[str, jax.Array]) -> None:
        if factors:
            self._lora = weights.lora_request(factors, self._alphas)

    def _encode(self, prompt: str) -> list[int]:
        """A prompt's ids as Tunix's own samplers make them, after one BOS."""
        tokenizer = self._tokenizer
        start = [tokenizer.bos_id()] if tokenizer.bos_id() else []
        return tokenizer.dedup_bos_ids(start + tokenizer.encode(prompt))

    def _sampling(self, config: Any, eos_ids: set[int], count: int) -> list[SamplingParams]:
        """Each row's parameters. With the config's one seed, a group's replies would be equal."""
        if getattr(config, "beam_size", None):
            raise ValueError("beam_size is not supported")
        seed = secrets.randbits(64) if config.seed is None else config.seed
        if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            seed = jax.random.key_data(seed)
        entropy = [next(self._calls), *(int(word) % 2**64 for word in np.ravel(seed))]
        num_top = getattr(config, "num_logprobs", 1)
        settings = {
            "temperature": 0 if config.top_p is None else config.temperature,  # as in Tunix
            "top_p": 1.0 if config.top_p is None else config.top_p,
            "top_k": config.top_k or 0,
            "max_tokens": config.max_tokens_to_generate,
            "stop_token_ids": sorted(eos_ids),
            "logprobs": (num_top if num_top > 1 else 0) if config.return_logprobs else None,
            "flat_logprobs": True,
            "return_routed_experts": self._has_experts
            and getattr(config, "return_routed_experts", False),
        }
        seeds = np.random.default_rng(entropy).integers(2**63, size=count).tolist()
        return [SamplingParams(**settings, seed=row_seed) for row_seed in seeds]

    def _generate(self, rows: list[Any], sampling: Any, **fields: Any) -> list[RequestOutput]:
        while True:
            try:
                return self.llm.generate(
                    rows, sampling, use_tqdm=False, lora_request=self._lora, **fields
                )
            except Asleep:  # the trainer's thread may release the engine at any time
                self.llm.wake_up()


def _devices(mesh: jax.sharding.Mesh, count: int) -> list[Any]:
    """The first `count` devices of the mesh, or as many as its axis "tp" has."""
    devices = jax.local_devices() if mesh.empty else mesh.local_devices
    count = count if count > 0 else mesh.shape.get("tp", 1)
    if count > len(devices):
        raise ValueError(f"the rollout needs {count} devices, and this process has {len(devices)}")
    return devices[:count]


def _on_device(arrays: dict[str, Any]) -> dict[str, Any]:
    """Bring back arrays that Tunix has offloaded to the host's memory."""
    return {
        name: jax.device_put(array, array.sharding.with_memory_kind("device"))
        for name, array in arrays.items()
    }


def _without_stop(choice: Any) -> list[int]:
    return choice.token_ids[:-1] if choice.finish_reason == "stop" else choice.token_ids


def _add_logprobs(output: RolloutOutput, choices: list[Any]) -> None:
    def by_token(name: str) -> list[np.ndarray]:
        flat = (choice.logprobs for choice in choices)
        return [getattr(each, name).reshape(len(each), -1) for each in flat]

    values = by_token("logprobs")
    output.logprobs = [each[:, 0] for each in values]
    if values[0].shape[1] > 1:
        output.topk_logprobs = [each[:, 1:] for each in values]
        output.topk_token_ids = [each[:, 1:] for each in by_token("token_ids")]
