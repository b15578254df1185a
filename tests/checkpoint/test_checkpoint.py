"""What a checkpoint's small files and the flags make of it, and which tensors it may have."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint import manifest
from jaxserve.checkpoint.checkpoint import configured_checkpoint
from jaxserve.checkpoint.configs.families import read_architecture
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.source import Source
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.decoder_map import check_unused_tensors, decoder_weights
from jaxserve.text.settings import read_text_settings
from tests.helpers.families import stored
from tests.helpers.quantised import write_gguf
from tests.helpers.random_models import LLAMA, QWEN2, QWEN3, write_model
from tests.helpers.random_qwen3_5 import TINY_D3
from tests.helpers.serving import TINY, VOCAB_SIZE, edited_copy, running

END_OF_TEXT, TURN_START, TURN_END, NOT_SPECIAL = 540, 541, 542, 547


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    for module in ("gguf.folder", "other_tokenizer", "manifest"):
        monkeypatch.setattr(
            f"jaxserve.checkpoint.{module}.cache_folder", lambda: tmp_path / "cache"
        )


def text_of(model, *, is_swap=False, **flags):
    config = EngineConfig(model=str(model), **flags)
    checkpoint = configured_checkpoint(config, is_swap=is_swap)
    return read_text_settings(checkpoint.folder, config, VOCAB_SIZE)


def with_words(folder, **renamed):
    """Rename tokens of a folder's tokenizer."""
    source = (folder / "tokenizer.json").read_text()
    for old, new in renamed.items():
        source = source.replace(f'"{old}"', f'"{new}"')
    (folder / "tokenizer.json").write_text(source)
    return folder


def base_model(folder):
    """It lists only the end of text."""
    edited_copy(TINY, folder, "generation_config.json", eos_token_id=END_OF_TEXT)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return folder


def each_turn(layout):
    return "{% for m in messages %}" + layout + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "added"),
    [
        (None, [TURN_END]),
        (each_turn("{{ m.content }}\n<|im_end|>\n") + "{{ eos_token }}", [TURN_END]),
        (each_turn("<|im_start|>{{ m.role }} {{ m.content }}"), [TURN_START]),
        (each_turn("{{ m.content }}</tool_response>"), [NOT_SPECIAL]),
        (each_turn("{{ m.role }}: {{ m.content }}\n"), []),
        (each_turn("{{ m.reasoning_content }}<|im_end|>{{ m.content }}<|im_end|>"), []),
        ("{{ raise_exception('no') }}", []),
    ],
)
def test_a_reply_ends_where_the_template_ends_a_turn(tmp_path, template, added):
    assert text_of(base_model(tmp_path), chat_template=template).eos_ids == (END_OF_TEXT, *added)


def test_gemmas_eos_ends_a_reply_though_it_is_not_listed(tmp_path):
    folder = with_words(base_model(tmp_path), **{"<|mask|>": "<eos>"})
    assert text_of(folder).eos_ids == (END_OF_TEXT, TURN_END, 543)


@pytest.fixture
def other(tmp_path):
    """A tokenizer with one word changed, and no template."""
    (folder := tmp_path / "other").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / name, folder)
    return with_words(folder, **{"<|mask|>": "<|other|>"})


def test_another_tokenizer_replaces_the_models_and_so_does_its_template(other):
    with running(tokenizer=str(other)) as engine:
        assert engine.tokenizer.token_id("<|other|>") == 543
        assert engine.text.chat.template.source == (TINY / "chat_template.jinja").read_text()
    (other / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    assert text_of(TINY, tokenizer=str(other)).chat.template.source == "{{ messages }}"


@pytest.mark.parametrize("pre", ["gpt-2", "falcon"])
def test_a_gguf_file_takes_another_tokenizer_even_if_its_own_is_unknown(tmp_path, other, pre):
    path = write_gguf(TINY, tmp_path / "a.gguf", keys={"tokenizer.ggml.pre": pre})
    text = text_of(path, tokenizer=str(other))
    assert (text.tokenizer.token_id("<|other|>"), text.eos_ids) == (543, (TURN_END, END_OF_TEXT))
    assert "<|im_start|>" in text.chat.template.source
    assert open_tensors(Source(str(path), tokenizer=str(other)).weights_folder()).names()


def test_a_tokenizer_that_does_not_fit_is_refused(tmp_path, other):
    with pytest.raises(StartError, match="has 540 tokens, and the model 512"):
        text_of(edited_copy(TINY, tmp_path / "small", vocab_size=512), tokenizer=str(other))
    (other / "tokenizer.json").unlink()
    with pytest.raises(StartError, match=r"--tokenizer .* has no tokenizer\.json"):
        text_of(TINY, tokenizer=str(other))


def test_a_swapped_in_model_of_another_vocabulary_keeps_its_own(tmp_path, other):
    assert text_of(TINY, tokenizer=str(other), is_swap=True).tokenizer.token_id("<|other|>")
    keys = json.loads((TINY / "tokenizer.json").read_bytes())["model"]
    keys["vocab"] = {piece: 539 - token_id for piece, token_id in keys["vocab"].items()}
    foreign = edited_copy(TINY, tmp_path / "foreign", "tokenizer.json", model=keys)
    assert not text_of(foreign, tokenizer=str(other), is_swap=True).tokenizer.token_id("<|other|>")


def test_language_model_only_leaves_a_tower_out_if_there_is_one():
    def vision(model, **flags):
        return configured_checkpoint(EngineConfig(model=str(model), **flags)).vision

    assert vision(TINY_D3)
    assert [vision(model, language_model_only=True) for model in (TINY_D3, TINY)] == [None, None]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (QWEN3 | {"use_qk_norm": False}, "use_qk_norm"),
        (LLAMA | {"use_qk_norm": True}, "use_qk_norm"),
        (QWEN3 | {"qkv_bias": True}, "qkv_bias"),
        (QWEN2 | {"use_mrope": True}, "use_mrope"),
        (QWEN2 | {"is_causal": False}, "not causal it cannot generate"),
        (LLAMA | {"rope_parameters": {"short_mscale": 1.2}}, "short_mscale"),
        (LLAMA | {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved"),
        (LLAMA | {"rope_theta": 10**400}, "rope_theta must be a positive number"),
        (stored("gpt_oss")["config"] | {"experts_per_token": 99}, "experts_per_token"),
        (stored("qwen3_moe")["config"] | {"shared_expert_intermediate_size": 8}, "shared_expert"),
        ({"prompts": {}}, "neither architectures nor model_type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_would_change_the_arithmetic_is_refused(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=cause):
        configured_checkpoint(EngineConfig(model=str(tmp_path)))


def test_keys_that_repeat_what_the_family_does_are_accepted():
    keys = {"use_qk_norm": True, "qkv_bias": False, "use_mrope": False}
    assert read_architecture(QWEN3 | keys) == read_architecture(QWEN3)


@pytest.mark.parametrize(
    ("name", "values", "is_refused"),
    [
        ("model.layers.0.self_attn.q_proj.bias", np.ones(128), True),
        ("model.layers.0.self_attn.q_proj.bias", np.zeros(128), False),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", np.ones((2, 64)), True),
        ("model.layers.1.self_attn.sinks", np.ones(4), True),
        ("lm_head.bias", np.ones(576), True),
        ("model.layers.2.eh_proj.weight", np.ones((2, 2)), False),
        ("v_head.weight", np.ones((1, 64)), False),
    ],
)
def test_an_unread_tensor_inside_the_model_is_refused(tmp_path, name, values, is_refused):
    path = write_model("qwen3", tmp_path) / "model.safetensors"
    save_file(load_file(path) | {name: values.astype(np.float32)}, path)
    tensors = open_tensors(tmp_path)
    try:
        check_unused_tensors([*decoder_weights(read_architecture(QWEN3), tensors)], tensors)
        complaint = ""
    except StartError as error:
        complaint = str(error)
    assert complaint.startswith(f"tensor {name} would change") if is_refused else not complaint


def test_a_large_file_is_held_against_its_manifest_and_hashed_once(tmp_path, monkeypatch):
    folder, hashed = shutil.copytree(TINY_D3, tmp_path / "d3"), []

    def sha256_of(path):
        hashed.append(path.name)
        return hashlib.sha256(path.read_bytes()).hexdigest()

    monkeypatch.setattr(manifest, "REHASHED_BYTES", 10)
    monkeypatch.setattr(manifest, "sha256_of", sha256_of)
    for _ in range(2):
        manifest.verify_files(Source(str(folder)))
    assert hashed.count("model.safetensors") == 1
    content = (path := folder / "model.safetensors").read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(StartError, match=r"model\.safetensors does not have the SHA-256"):
        manifest.verify_files(Source(str(folder)))
