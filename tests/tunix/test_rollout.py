"""`Rollout` against the real Tunix: each family's logprobs are compared with its trainer's."""

import dataclasses
import importlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

pytest.importorskip("tunix", reason="`make test-tunix` installs it")

import qwix
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common
from tunix.rl.rollout.base_rollout import RolloutConfig

import jaxserve
from tests.helpers.serving import few_programs

VOCAB_SIZE, PAD, EOS, BOS = 128, 0, 1, 2
SIZES = {"num_layers": 2, "embed_dim": 32, "hidden_dim": 48, "num_heads": 4, "num_kv_heads": 2}
LLAMA = SIZES | {"vocab_size": VOCAB_SIZE, "head_dim": 16, "rope_theta": 500, "norm_eps": 1e-5}
GEMMA = SIZES | {"num_embed": VOCAB_SIZE, "head_dim": 16, "sliding_window_size": 8}
GEMMA |= {"num_layers": 6, "param_dtype": jnp.float32, "global_base_frequency": 300}
FLOAT32 = {"dtype": jnp.float32, "param_dtype": jnp.float32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
GEMMA4 = GEMMA | {"global_key_size": 32, "num_layers": 4, "attention_pattern": "alternating"}
FAMILIES = {
    "llama3": ("llama3", "Llama3", LLAMA),
    "qwen2": ("qwen2", "Qwen2", LLAMA | {"use_tied_embedding": True}),
    "qwen3": ("qwen3", "Qwen3", LLAMA),
    "qwen3-experts": ("qwen3", "Qwen3", LLAMA | EXPERTS),
    "qwen3.5": ("qwen3p5", "Qwen3p5", LLAMA | DELTA | FLOAT32),
    "gemma3": ("gemma3", "Gemma3", GEMMA | {"global_scale_factor": 8.0}),
    "gemma4": (
        "gemma4",
        "Gemma4",
        GEMMA4
        | {
            "per_layer_input_dim": 8,
            "frac_shared_layers": 0.5,
            "override_kv_shared_ffw_hidden": 96,
        },
    ),
    "gemma4-experts": (
        "gemma4",
        "Gemma4",
        GEMMA4
        | EXPERTS
        | {
            "num_layers": 2,
            "enable_moe": True,
            "expert_dim": 16,
            "moe_dense_hidden_dim": 48,
            "k_eq_v_global": True,
            "num_global_kv_heads": 1,
        },
    ),
}
MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
CONFIG = RolloutConfig(
    max_tokens_to_generate=12, max_prompt_length=16, kv_cache_size=48, return_logprobs=True, seed=3
)
PROMPTS = ["a tiny prompt", "another"]
TOKENIZER = TokenizerAdapter(
    types.SimpleNamespace(
        encode=lambda text: [*text.encode()],
        decode=lambda ids: bytes(ids).decode(),
        bos_id=lambda: BOS,
        eos_id=lambda: EOS,
        pad_id=lambda: PAD,
    )
)


def shake(actor, kind=nnx.Param, seed=0):
    """Give every parameter of that kind random values, so that none can be mistaken for another."""
    rng = np.random.RandomState(seed)

    def values(array):
        noise = rng.randn(*array.shape)
        return jnp.asarray(0.7 + 0.2 * noise if array.ndim < 2 else 0.15 * noise, array.dtype)

    nnx.update(actor, jax.tree.map(values, nnx.state(actor, kind)))
    return actor


def make_actor(name):
    package, kind, settings = FAMILIES[name]
    module = importlib.import_module(f"tunix.models.{package}.model")
    if "attention_pattern" in settings:
        kinds = module.AttentionType
        settings = settings | {"attention_pattern": (kinds.LOCAL_SLIDING, kinds.GLOBAL)}
    with jax.set_mesh(MESH):
        return shake(getattr(module, kind)(module.ModelConfig(**settings), rngs=nnx.Rngs(0)))


@pytest.fixture
def start():
    started = []

    def rollout_of(actor, **options):
        with few_programs():
            arguments = {"tokenizer": TOKENIZER, "mesh": MESH, "rollout_config": CONFIG}
            arguments |= {"max_num_seqs": 8, "max_num_batched_tokens": 8}
            started.append(jaxserve.tunix.Rollout(rollout_actor=actor, **arguments | options))
        return started[-1]

    yield rollout_of
    for rollout in started:
        rollout.close()


def padded(rows, width=CONFIG.max_tokens_to_generate):
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows])


def trainer_logprobs(actor, output, temperature):
    tokens = output.left_padded_prompt_tokens, padded(output.tokens)
    with jax.set_mesh(MESH):
        logprobs = common.compute_per_token_logps(
            *nnx.split(actor), *tokens, pad_id=PAD, eos_id=EOS, temperature=temperature
        )
    return np.where(tokens[1] != PAD, logprobs, 0)


def assert_agrees(rollout, actor):
    """At Tunix's default temperature, which is not 1. The trainer would not see a sampled PAD."""
    output = rollout.generate(PROMPTS, CONFIG)
    is_seen = np.logical_and.accumulate(padded(output.tokens) != PAD, axis=1)
    assert is_seen.sum() > 4
    wanted = trainer_logprobs(actor, output, CONFIG.temperature)
    np.testing.assert_allclose(padded(output.logprobs)[is_seen], wanted[is_seen], atol=2e-4)
    return output


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_are_the_trainers_from_the_live_actor_and_after_an_update(start, name):
    rollout = start(actor := make_actor(name))
    assert_agrees(rollout, actor)
    rollout.release_for_training()
    rollout.update_params(nnx.state(shake(actor, seed=1), nnx.Param), (nnx.Param,))
    rollout.restore_after_training()
    assert_agrees(rollout, actor)


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_it_takes_updates_of_only_the_lora_factors(start, name):
    base = make_actor(name)
    rules = [
        qwix.LoraRule(module_path=".*(down_proj|o_proj|attn_vec_einsum)", rank=2, alpha=3.0),
        qwix.LoraRule(module_path=".*(_proj|_einsum)", rank=4, alpha=2.0),
    ]
    with jax.set_mesh(MESH):
        provider, inputs = qwix.LoraProvider(rules), base.get_model_input()
        actor = qwix.apply_lora_to_model(base, provider, rngs=nnx.Rngs(0), **inputs)
    rollout = start(shake(actor, nnx.LoRAParam))
    assert_agrees(rollout, actor)
    factors = nnx.state(shake(actor, nnx.LoRAParam, 1), nnx.LoRAParam)
    rollout.update_params(factors, (nnx.LoRAParam,))
    output = assert_agrees(rollout, actor)
    assert np.abs(padded(output.logprobs) - trainer_logprobs(base, output, 0.9)).max() > 0.05


def test_each_member_of_a_group_has_its_own_seed_and_a_run_repeats(start):
    def replies(rollout):
        calls = [rollout.generate(PROMPTS[:1] * size, CONFIG).tokens for size in (4, 1, 1)]
        return [tuple(tokens) for call in calls for tokens in call]

    first = replies(start(actor := make_actor("qwen3")))
    assert len(set(first)) == 6
    assert replies(start(actor)) == first


def test_outputs_have_the_forms_that_tunix_wants(start):
    rollout = start(actor := make_actor("qwen3-experts"))
    config = dataclasses.replace(
        CONFIG, temperature=0, num_logprobs=3, return_routed_experts=True, seed=jax.random.key(0)
    )
    whole = rollout.generate(PROMPTS, config)
    assert whole.left_padded_prompt_tokens[1].tolist() == [PAD] * 8 + [BOS, *b"another"]
    assert whole.prompt_lengths.tolist() == [14, 8]
    assert whole.topk_token_ids[0].shape == (len(whole.tokens[0]), 3)
    np.testing.assert_array_equal(whole.topk_token_ids[0][:, 0], whole.tokens[0])
    np.testing.assert_array_equal(whole.topk_logprobs[0][:, 0], whole.logprobs[0])
    assert whole.routed_experts[1].shape == (8 + len(whole.tokens[1]), 2, 2)
    assert (whole.routed_experts[1] >= 0).all(axis=(1, 2)).tolist()[-2:] == [True, False]
    scored = rollout.get_per_token_logps(whole.left_padded_prompt_tokens, padded(whole.tokens))
    np.testing.assert_allclose(scored, trainer_logprobs(actor, whole, 1.0), atol=2e-4)

    rollout.release_for_training()  # as the trainer's thread may
    first = int(whole.tokens[1][0])
    config = dataclasses.replace(config, eos_tokens=[first], max_prompt_length=4)
    cut = rollout.generate(None, config, prompt_token_ids=[np.array([BOS, *b"another"])])
    assert (cut.tokens[0].tolist(), cut.text) == ([first], [""])
    assert cut.left_padded_prompt_tokens.shape == (1, 8)


def test_what_it_cannot_do_is_refused_by_name(start):
    with pytest.raises(ValueError, match="the actor is a Linear"):
        start(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    actor = make_actor("llama3")
    rollout = start(actor)
    with pytest.raises(ValueError, match="raise kv_cache_size"):
        rollout.generate(["x" * 40], CONFIG)
    with pytest.raises(ValueError, match="beam_size"):
        rollout.generate(PROMPTS, dataclasses.replace(CONFIG, beam_size=2))
    actor.value_head = nnx.Param(jnp.ones(3))
    with pytest.raises(ValueError, match="parameter value_head has no place"):
        rollout.update_params(nnx.state(actor))


def test_top_k_and_top_p_leave_the_logprobs_as_the_trainers_and_no_top_p_is_greedy(start):
    rollout = start(actor := make_actor("qwen3"))
    output = rollout.generate(PROMPTS, dataclasses.replace(CONFIG, top_k=5, top_p=0.8))
    is_seen = np.logical_and.accumulate(padded(output.tokens) != PAD, axis=1)
    wanted = trainer_logprobs(actor, output, CONFIG.temperature)
    np.testing.assert_allclose(padded(output.logprobs)[is_seen], wanted[is_seen], atol=1e-3)
    greedy = rollout.generate(PROMPTS[:1] * 4, dataclasses.replace(CONFIG, top_p=None))
    assert len({*map(tuple, greedy.tokens)}) == 1
