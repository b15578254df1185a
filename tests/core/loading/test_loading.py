"""A checkpoint or a flag that cannot work stops the start, with its cause named."""

import json
import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.configs.rope import read_rope
from jaxserve.checkpoint.source import TOOL_TEMPLATE, Source
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.offline.convert import convert
from jaxserve.text.chat.prompt import Chat
from jaxserve.text.settings import read_text_settings
from tests.helpers.random_models import write_model
from tests.helpers.serving import COUNT, TINY, Served, edited_copy, generate, running, start_engine

UP = "model.layers.2.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel is not supported; .*llama.*gpt_oss",
        ),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor must be a list"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size must be a positive number"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \[128, 64\]"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_config_that_cannot_work(tmp_path, changes, cause):
    folder = edited_copy(TINY, tmp_path, **changes)
    with pytest.raises(StartError, match=cause):
        start_engine(folder)


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [({}, "is missing"), ({UP: np.zeros((128, 64), np.int8)}, "is I8")],
)
def test_a_tensor_that_cannot_work(tmp_path, replacement, cause):
    tensors = load_file(TINY / "model.safetensors")
    del tensors[UP]
    save_file(tensors | replacement, edited_copy(TINY, tmp_path) / "model.safetensors")
    with pytest.raises(StartError, match=f"{UP} {cause}"):
        start_engine(tmp_path)


@pytest.mark.parametrize(
    ("name", "num_bytes", "cause"),
    [
        ("model.safetensors", -10, "truncated in tensor model.norm.weight"),
        ("model.safetensors", 100, "model.safetensors is truncated"),
        ("chat_template.jinja", 0, "chat_template.jinja is empty"),
        ("config.json", 50, "config.json is not valid JSON"),
        ("tokenizer.json", 50, "cannot read .*tokenizer.json"),
    ],
)
def test_a_truncated_file(tmp_path, name, num_bytes, cause):
    path = edited_copy(TINY, tmp_path) / name
    path.write_bytes(path.read_bytes()[:num_bytes])
    with pytest.raises(StartError, match=cause):
        start_engine(tmp_path)


def test_weights_that_do_not_fit_are_refused_before_any_is_read(tmp_path):
    with pytest.raises(StartError, match=r"the weights need .* GiB of memory"):
        start_engine(edited_copy(TINY, tmp_path, intermediate_size=10**9), load_format="dummy")


def test_a_missing_shard(tmp_path):
    (write_model("llama", tmp_path) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(StartError, match=r"00002-of-00002\.safetensors is missing"):
        start_engine(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 4096}, "over the model's 2048"),
        ({"kv_cache_tokens": 256}, "--max-model-len 512 is over --kv-cache-tokens 256"),
        ({"kv_cache_tokens": 10**12}, "GiB is left"),
        ({"model": "./absent"}, "there is no such folder"),
        ({"max_num_seqs": 0}, "--max-num-seqs must be at least 1"),
        ({"dtype": "float16"}, "--dtype must be one of"),
        ({"chat_template": "absent.jinja"}, "cannot read the chat template"),
    ],
)
def test_flags_that_cannot_work(options, cause):
    with pytest.raises(StartError, match=cause):
        start_engine(**options)


def test_the_window_shrinks_to_the_pool_and_the_log_says_so(caplog):
    with (
        caplog.at_level(logging.WARNING),
        running(max_model_len=None, kv_cache_tokens=70) as engine,
    ):
        assert engine.limits.max_model_len == 80
    assert "shrinks from 2048 to 80" in caplog.text


def test_dummy_weights_need_only_a_config(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    with Served(start_engine(tmp_path, load_format="dummy")) as served:
        assert served.complete([1], ignore_eos=True)["usage"]["completion_tokens"] == 16
        status, text = served.send("/v1/completions", {"prompt": "a"})
        assert (status, "no tokenizer.json" in text) == (400, True)


def test_defaults_come_from_generation_config(tmp_path):
    defaults = {"temperature": 50.0, "top_k": 400, "max_new_tokens": 7}
    with Served(
        start_engine(edited_copy(TINY, tmp_path, "generation_config.json", **defaults))
    ) as served:

        def ids(**fields):
            body = {"prompt": COUNT["prompt_ids"], "seed": 0, "return_token_ids": True} | fields
            return served.json("/v1/completions", body)["choices"][0]["token_ids"]

        assert ids() == ids(temperature=50, top_k=400, max_tokens=7) != ids(top_k=3)
        assert ids(temperature=1) == COUNT["output_ids"][:7]


@pytest.mark.parametrize(
    ("defaults", "off"),
    [
        ({"presence_penalty": 2}, {"presence_penalty": 0}),
        ({"frequency_penalty": 2}, {"frequency_penalty": 0}),
        ({"suppress_tokens": [COUNT["output_ids"][0]]}, {"logit_bias": {0: 0}}),
    ],
)
def test_penalties_and_suppressed_tokens_are_defaults_too(tmp_path, defaults, off):
    folder = edited_copy(TINY, tmp_path, "generation_config.json", **defaults)
    with Served(start_engine(folder)) as served:
        fields = {"temperature": 3, "seed": 0, "max_tokens": 100, "ignore_eos": True}
        texts = [
            served.complete(COUNT["prompt_ids"], **fields | override)["choices"][0]["text"]
            for override in ({}, off)
        ]
    assert texts[0] != texts[1]


@pytest.mark.parametrize("is_file", [False, True])
def test_a_template_for_tools_is_used_when_there_are_tools(tmp_path, is_file):
    plain, for_tools = "plain", "{{ tools }} <tool_call>"
    named = [{"name": "default", "template": plain}, {"name": "tool_use", "template": for_tools}]
    folder = edited_copy(TINY, tmp_path / "model", "tokenizer_config.json", chat_template=named)
    (folder / "chat_template.jinja").unlink()
    if is_file:
        edited_copy(TINY, folder)
        (folder / "chat_template.jinja").write_text(plain)
        (folder / TOOL_TEMPLATE).parent.mkdir()
        (folder / TOOL_TEMPLATE).write_text(for_tools)
        convert(Source(str(folder)), folder := tmp_path / "converted")
    text = read_text_settings(folder, EngineConfig(), 576)
    for tools, wanted in [([], plain), ([{}], "[{}] <tool_call>")]:
        chat = Chat([{"role": "user", "content": ""}], tools, {})
        assert (
            text.tokenizer.decode(text.chat.encode(chat, None, trusts_special_tokens=True))
            == wanted
        )


def test_yarn_takes_its_gain_from_attn_factor_unless_it_is_given():
    def gain(**keys):
        scaling = {"rope_type": "yarn", "factor": 4.0, **keys}
        return read_rope({"rope_scaling": scaling}, 64).scaling.attention_factor

    assert gain(attn_factor=0.8782488562869419) == pytest.approx(1)
    assert gain(attn_factor=0.5, attention_factor=1.25) == 1.25


def test_the_seed_flag_fixes_requests_that_bring_none():
    def ids(seed):
        with running(seed=seed) as engine:
            return generate(engine, [5], temperature=9, max_tokens=8, ignore_eos=True).token_ids

    assert ids(1) == ids(1) != ids(2)


def test_the_template_can_be_replaced_or_live_in_the_tokenizer_config(tmp_path):
    edited_copy(TINY, tmp_path, "tokenizer_config.json", chat_template="{{ eos_token }}")
    (tmp_path / "chat_template.jinja").unlink()
    for override, wanted in [(None, "<|im_end|>"), ("{{ messages | tojson }}", json.dumps([]))]:
        with running(tmp_path, chat_template=override) as engine:
            assert engine.text.chat.template.render([]) == wanted
