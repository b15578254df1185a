"""Adapters against peft, in a crowd, and beside every other feature."""

import json
import random
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LoRARequest, Model, SamplingParams
from jaxserve.checkpoint.source import Source
from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.errors import StartError
from jaxserve.offline.convert import convert
from jaxserve.ops.lora import LowRank, add_low_rank_native, add_low_rank_xla
from tests.helpers.adapters import (
    ADAPTED,
    LINEAR,
    matrix_shapes,
    random_adapter,
    write_adapter,
    write_case,
)
from tests.helpers.families import PROMPTS
from tests.helpers.llms import ONE_BUCKET, PROMPT, assert_close, prompt_logprobs, start
from tests.helpers.serving import (
    COUNT,
    DATA,
    EXPECTED,
    TINY,
    assert_idle,
    exactly,
    metric,
    need_native_kernels,
    wait_until,
)
from tests.helpers.speculating import draft_flag
from tests.helpers.training import write_trained

PEFT = json.loads((DATA / "lora" / "logprobs.json").read_bytes())
SHAPES = matrix_shapes(TINY)
STEM = "base_model.model.model.layers.0.self_attn.q_proj"


def in_memory(seed, name=None, modules=f"{LINEAR}|lm_head", size=0.03, **changes):
    config, tensors = random_adapter(SHAPES, modules, seed, size, **changes)
    return LoRARequest(name or f"a{seed}", lora_tensors=tensors, peft_config=config)


@pytest.fixture(scope="module")
def llm():
    with start(
        warm=True, enable_lora=True, max_loras=2, max_lora_rank=6, kv_cache_tokens=512
    ) as llm:
        yield llm
        assert_idle(llm._host.service.client)


CASES = [(name, {}) for name in ADAPTED if name != "qwen3_5"]  # qwen3_5_moe has its layers too
CASES += [
    ("qwen2", {"tensor_parallel_size": 2}),
    ("llama", {"tensor_parallel_size": 4}),
    ("llama", {"native_kernels": False}),
    ("qwen3_5", {"native_kernels": False}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_it_matches_peft(tmp_path, name, options):
    model = write_trained(name, tmp_path / "model")
    folder = write_case(name, model, tmp_path / "adapter")
    if name == "llama":  # as peft writes it, with its copies of the tables
        config, tensors = (
            (DATA / "lora" / "adapter_config.json").read_bytes(),
            load_file(folder / "adapter_model.safetensors"),
        )
        for table in ("lm_head", "model.embed_tokens"):
            tensors[f"base_model.model.{table}.base_layer.weight"] = np.asarray(
                Model.load(model)[1][f"{table}.weight"]
            )
        write_adapter(folder, json.loads(config), tensors)
    with start(model, enable_lora=True, lora_modules={"a": folder}, **ONE_BUCKET | options) as llm:
        assert_close(prompt_logprobs(llm, PROMPTS[2], lora_request="a"), PEFT[name])
        assert np.abs(prompt_logprobs(llm, PROMPTS[2]) - PEFT[name]).max() > 0.1


def test_a_crowd_of_more_adapters_than_lora_slots_gets_what_each_would_alone(llm):
    rng, before = random.Random(0), num_compilations()
    adapters = [None, *(in_memory(seed, r=2 + seed) for seed in range(4))]
    loras = rng.choices(adapters, k=30)
    prompts = [rng.choice(EXPECTED[:2])["prompt_ids"] * 2 for _ in loras]
    sampling = [
        SamplingParams(n=1 + i % 2, seed=i, max_tokens=70, logprobs=0, ignore_eos=True)
        for i in range(30)
    ]
    together = llm.generate(prompts, sampling, lora_request=loras)
    assert metric(llm._host.service.client, "num_preemptions_total")
    assert any(output.num_cached_tokens for output in together)
    for index, (got, prompt, params, lora) in enumerate(
        zip(together, prompts, sampling, loras, strict=True)
    ):
        (alone,) = llm.generate(
            prompt, params, lora_request=lora, cache_salt=str(index), use_tqdm=False
        )
        for ours, theirs in zip(got.outputs, alone.outputs, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert ours.cumulative_logprob == exactly(theirs.cumulative_logprob)
    assert num_compilations() == before


def test_the_prefix_cache_never_crosses_adapters_even_under_one_name(llm):
    first, second = in_memory(7, "policy"), in_memory(8, "policy")
    order = [None, first, first, second, second, None]
    cached = [llm.generate([9] * 40, lora_request=lora)[0].num_cached_tokens for lora in order]
    assert cached == [0, 0, 32, 0, 32, 32]
    adapters = llm._host.service.client.core.engine.adapters
    count = len(adapters._loaded)
    llm.generate(["a", "b"], lora_request=[in_memory(seed, "policy") for seed in (1, 2)])
    wait_until(lambda: len(adapters._loaded) == count)


def test_a_call_reads_each_adapter_once_though_their_names_clash(llm):
    reader, loras = llm._host.service.client.core.engine.adapters._reader, [3, 4]
    loras = [in_memory(seed, "policy", lora_alpha=np.float32(8)) for seed in loras]
    with mock.patch.object(reader, "read", wraps=reader.read) as read:
        llm.generate(["a"] * 6, lora_request=loras * 3)
    assert read.call_count == 2


def test_a_folder_that_is_rewritten_is_read_again_and_sleep_keeps_it(llm, tmp_path):
    request = LoRARequest("saved", 1, tmp_path)
    for seed in (1, 2):
        lora = in_memory(seed)
        write_adapter(tmp_path, lora.peft_config, lora.lora_tensors)
        assert_close(
            prompt_logprobs(llm, lora_request=request),
            wanted := prompt_logprobs(llm, lora_request=lora),
            0,
        )
    llm.sleep(2)
    llm.wake_up()
    assert_close(prompt_logprobs(llm, lora_request=request), wanted, 0)


def merged(params, lora):
    tensors, params = lora.lora_tensors, dict(params)
    for name, down in tensors.items():
        if "lora_A" in name:
            weight_name = name.removeprefix("base_model.model.").replace(".lora_A", "")
            params[weight_name] += (
                tensors[name.replace("_A", "_B")]
                @ down
                * lora.peft_config["lora_alpha"]
                / len(down)
            )
    return params


def test_on_a_quantised_base_it_adds_to_the_rounded_weights(tmp_path):
    convert(Source(str(TINY)), tmp_path / "int4", "int4")
    (model, params), lora = Model.load(tmp_path / "int4"), in_memory(0, modules=LINEAR)
    with start(tmp_path / "int4", enable_lora=True, **ONE_BUCKET) as llm:
        assert_close(
            prompt_logprobs(llm, lora_request=lora),
            model.logprobs(merged(params, lora), [PROMPT])[0],
        )


@pytest.mark.parametrize("draft", ["model", "tiny-dspark"])
def test_drafts_hedges_grammars_and_compression_leave_its_reply_as_it_is(llm, draft):
    lora, sampling = in_memory(3, size=0.01), SamplingParams(seed=1, max_tokens=60, logprobs=0)
    fields = [
        {},
        {"structured_outputs": {"regex": "[0-9, ]{30}"}},
        {"reasoning_compression": {"chunk_tokens": 9, "note_tokens": 2}},
    ]

    def replies(llm, lora):
        all_params = [sampling, sampling, SamplingParams(seed=1, max_tokens=60)]
        outputs = [
            llm.chat(COUNT["messages"], x, lora_request=lora, **y)[0].outputs[0]
            for x, y in zip(all_params, fields, strict=True)
        ]
        return [(each.token_ids, exactly(each.cumulative_logprob)) for each in outputs]

    def together(llm):
        """Where there is one LoRA slot, they take turns."""
        loras = [lora, in_memory(4, size=0.01), None]
        outputs = llm.generate([PROMPT] * 3, sampling, lora_request=loras)
        return [output.outputs[0].token_ids for output in outputs]

    options = {"draft": draft_flag(draft), "hedge": 1, "adaptive_speculation": False}
    with start(enable_lora=True, **ONE_BUCKET, **options) as drafting:
        got = [(ids, total.expected) for ids, total in replies(drafting, lora)]
        assert metric(drafting._host.service.client, "spec_decode_num_accepted_tokens_total")
        assert together(drafting) == together(llm)
    assert got == replies(llm, lora) != replies(llm, None)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora=True is not supported"),
        ({"peft_type": "IA3"}, {}, "peft_type=IA3"),
        ({"bias": "all"}, {}, "bias=all"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, {}, "target_parameters"),
        ({"arrow_config": {"top_k": 3}}, {}, "arrow_config"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights"),
        ({"r": 4}, {}, "config's rank is 4"),
        ({"lora_alpha": "8"}, {}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, {}, "rank_pattern must map patterns"),
        ({}, {f"{STEM}.lora_B.weight": None}, "must have both"),
        ({}, {f"{STEM}.lora_B.weight": np.ones((3, 5))}, "another model"),
        ({}, {f"{STEM}.lora_B.weight": np.full((3, 5), np.nan)}, "NaN"),
        ({}, {f"{STEM}.lora_magnitude_vector": np.ones(3)}, "no part of a plain LoRA"),
        (
            {},
            {"x.lora_A.weight": np.ones((5, 2)), "x.lora_B.weight": np.ones((2, 5))},
            "x is not a module",
        ),
        ({}, {"lm_head.base_layer.weight": np.ones(SHAPES["lm_head"])}, "merge|both"),
        (
            {},
            {"base_model.model.lm_head.base_layer.weight": np.ones(SHAPES["lm_head"])},
            "not the model's own",
        ),
    ],
)
def test_an_adapter_that_would_be_served_wrongly_is_refused(llm, config, tensors, cause):
    good = in_memory(0)
    tensors = {name: x for name, x in (good.lora_tensors | tensors).items() if x is not None}
    with pytest.raises(ValueError, match=cause):
        llm.generate(
            "a",
            lora_request=LoRARequest(
                "bad", lora_tensors=tensors, peft_config=good.peft_config | config
            ),
        )


def test_limits_and_missing_files_are_named(llm, tmp_path):
    for lora, cause in (
        (in_memory(0, r=7), "rank, 7, is over --max-lora-rank 6"),
        (LoRARequest("a", 1, tmp_path), "adapter_config.json"),
        (LoRARequest("a", 1, TINY / "config.json"), "give the folder with adapter_config"),
        (LoRARequest("a", lora_tensors={}, peft_config="r"), "must be a dict"),
        ([None] * 2, "there are 2 for 1 prompts"),
    ):
        with pytest.raises(ValueError, match=cause):
            llm.generate("a", lora_request=lora)
    with pytest.raises(StartError, match="needs --enable-lora"):
        start(lora_modules={"a": tmp_path})
    with start() as plain, pytest.raises(ValueError, match="--enable-lora"):
        plain.generate("a", lora_request=in_memory(0))


def test_the_native_kernel_matches_its_reference_whatever_the_neighbours():
    need_native_kernels()
    rng, ranks = np.random.RandomState(0), np.array([[8, 3], [0, 5], [0, 0]], np.int32)
    runs = (83, 0), (90, 1), (107, 0)
    down, up = rng.randn(3, 2, 8, 37).astype("f4"), rng.randn(3, 8, 107).astype("f4")
    is_used = np.arange(8) < ranks[:, :, None]
    bank = LowRank(down * is_used[..., None], up, ranks, runs)
    out, x, adapter = (
        rng.randn(23, 107).astype("f4"),
        rng.randn(23, 37).astype("f4"),
        rng.randint(-1, 3, 23).astype("i4"),
    )
    got = jax.jit(add_low_rank_native)(out, x, adapter, bank)
    assert_close(got, add_low_rank_xla(out, x, adapter, bank))
    for row in range(len(x)):
        alone = jax.jit(add_low_rank_native)(
            *(each[row : row + 1] for each in (out, x, adapter)), bank
        )
        np.testing.assert_array_equal(alone[0], got[row])
