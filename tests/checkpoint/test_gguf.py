"""GGUF files: their blocks against `gguf`, and whole models that llama.cpp's converter wrote."""

import json
import os

import gguf
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

from jaxserve.checkpoint.gguf.blocks import unpack_blocks
from jaxserve.checkpoint.gguf.header import FLOATS, TYPES, WIDENED
from jaxserve.checkpoint.gguf.remote import choose_files, only_model
from jaxserve.checkpoint.gguf.vocabulary import SPACE, make_tokenizer, text_files
from jaxserve.checkpoint.source import Source
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.text.settings import read_text_settings
from jaxserve.text.tokenizer.tokenizer import Tokenizer
from tests.helpers.quantised import float_copy, random_blocks, read_values, values_of, write_gguf
from tests.helpers.random_models import MODELS, random_tensors, write_model
from tests.helpers.random_qwen3_5 import write_qwen3_5
from tests.helpers.references import HYBRID_ORACLE, ORACLE, check_float32
from tests.helpers.serving import (
    COUNT,
    DATA,
    TINY,
    Served,
    chat_body,
    generate,
    running,
    start_engine,
)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxserve.checkpoint.gguf.folder.cache_folder", lambda: tmp_path / "cache")


@pytest.mark.parametrize("name", [name for name in TYPES if name not in FLOATS])
def test_every_bit_is_the_librarys(name):
    blocks = random_blocks(name, 9, 512)
    wanted = gguf.quants.dequantize(blocks.reshape(9, -1), gguf.GGMLQuantizationType[name])
    matrix = unpack_blocks(name, blocks)
    np.testing.assert_array_equal(values_of(matrix), wanted)
    if name not in WIDENED:
        growth = {"MXFP4": 1.06, "Q3_K": 1.33, "Q2_K": 1.96}.get(name, 1.03)
        arrays = [array for array in vars(matrix).values() if isinstance(array, np.ndarray)]
        assert sum(array.nbytes for array in arrays) <= growth * blocks.nbytes


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3_5"])
def test_what_the_converter_wrote_gives_transformers_answers(name):
    reference = ORACLE.get(name) or HYBRID_ORACLE["generated"]
    with running(
        DATA / "quantised" / f"{name}.gguf",
        max_num_seqs=1,
        max_num_batched_tokens=128,
        max_model_len=1024,
    ) as engine:
        atol = 0.03 if name == "qwen3_5" else 1e-3  # its head was float32
        check_float32(engine, reference, atol)


def test_a_hybrid_file_has_the_tensors_that_it_was_made_from(tmp_path):
    source = read_values(write_qwen3_5(tmp_path / "source"))
    for name, values in read_values(DATA / "quantised" / "qwen3_5.gguf").items():
        wanted = source[name.replace("model.", "model.language_model.")]
        np.testing.assert_allclose(
            values, wanted, rtol=2**-8 if "lm_head" in name else 1e-5, atol=1e-6
        )


def test_a_file_of_mixed_types_chats_with_its_own_template_and_tokens(tmp_path, tiny):
    types = {"attn_q": "Q5_1", "attn_v": "F16", "ffn_up": "BF16", "ffn_down": "Q5_0"}
    keys = {"general.sampling.top_k": 7}
    path = write_gguf(TINY, tmp_path / "blob", lambda n: types.get(n.split(".")[-2], "Q8_0"), keys)
    body = chat_body("Count from 3 to 29.")
    with tiny.unaudited(), Served(start_engine(path, dtype="auto")) as served:
        for text in ("é <think>1234 <|im_end|>\n\n 🦊", "it's"):
            ours, theirs = (s.json("/tokenize", {"prompt": text}) for s in (served, tiny))
            assert ours["tokens"] == theirs["tokens"]
        ours, theirs = (s.json("/v1/chat/completions", body)["choices"] for s in (served, tiny))
        assert ours == theirs
        assert (
            served.complete(COUNT["prompt_ids"], max_tokens=200)["choices"][0]["text"]
            in COUNT["text"]
        )
        assert (
            served.chat("a", structured_outputs={"regex": "é7"}, think=False)["choices"][0][
                "message"
            ]["content"]
            == "é7"
        )
    settings = json.loads(
        (Source(str(path)).settings_folder() / "generation_config.json").read_bytes()
    )
    assert settings["top_k"] == 7


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<|endoftext|>"])
def test_a_chat_starts_with_one_bos_whether_or_not_the_template_writes_it(tmp_path, start):
    keys = {"tokenizer.ggml.bos_token_id": 540, "tokenizer.ggml.add_bos_token": True}
    keys["tokenizer.chat_template"] = start + "{{ messages[0].content }}"
    folder = Source(str(write_gguf(TINY, tmp_path / "a.gguf", keys=keys))).settings_folder()
    chat = read_text_settings(folder, EngineConfig(), 576).chat
    assert chat.template.render([{"content": "a"}]) == "<|endoftext|>a"


def test_a_folder_of_several_files_says_to_name_one(tmp_path):
    path = write_gguf(TINY, tmp_path / "m-Q8_0.gguf")
    assert Source(str(tmp_path)).gguf_file == path
    (tmp_path / "m-Q4_0.gguf").touch()
    assert Source(f"{tmp_path}:Q8_0").gguf_file == path
    with pytest.raises(StartError, match=r"has GGUF files \(Q4_0, Q8_0\); name one"):
        Source(str(tmp_path)).settings_folder()


def test_parts_are_found_from_any_one_and_a_changed_file_is_read_again(tmp_path):
    whole = read_values(path := write_gguf(TINY, tmp_path / "a.gguf"))
    write_gguf(TINY, tmp_path / "b.gguf", split_max_tensors=20)
    first, second, *_ = sorted(tmp_path.glob("b-*.gguf"))
    np.testing.assert_equal(read_values(second), whole)
    with pytest.raises(StartError, match="one of several parts"):
        read_values(first.rename(tmp_path / "c.gguf"))
    with pytest.raises(StartError, match=first.name):
        read_values(second)
    write_gguf(TINY, path, lambda _: "Q4_0")
    name = "model.embed_tokens.weight"
    assert 0 < np.abs(read_values(path)[name] - whole[name]).max() < 0.2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keys": {"general.architecture": "mamba"}}, "architecture mamba"),
        ({"keys": {"qwen3.attention.sliding_window": 9}}, "sliding_window = 9"),
        ({"keys": {"qwen3.expert_count": 8}}, "expert_count"),
        ({"keys": {"qwen3.rope.scaling.type": "dynamic"}}, "dynamic"),
        ({"keys": {"qwen3.block_count": None}}, "block_count"),
        ({"keys": {"tokenizer.ggml.pre": "falcon"}}, "pre = falcon"),
        ({"keys": {"tokenizer.ggml.model": "bert"}}, "model = bert"),
        ({"type_of": lambda _: "Q8_1"}, "is Q8_1"),
        ({"extra": ["blk.0.attn_q.scale"]}, "attn_q.scale"),
        ({"endianess": gguf.GGUFEndian.BIG, "type_of": lambda _: "F32"}, "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, options, cause):
    with pytest.raises(StartError, match=cause):
        read_values(write_gguf(TINY, tmp_path / "a.gguf", **options))


@pytest.mark.parametrize("share", [0, 1e-5, 0.01, 0.999])
def test_a_file_that_was_cut_short(tmp_path, share):
    path = write_gguf(TINY, tmp_path / "a.gguf")
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(StartError, match="truncated"):
        read_values(path)


def test_a_label_chooses_one_model_of_a_repository():
    names = ["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf", "m.f16.gguf", "m-BF16.gguf"]
    names += (parts := [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)])
    names += ["MTP/mtp-Q8_0.gguf"]
    assert choose_files(names, parts[1]) == parts
    assert [choose_files(names, label) for label in ("q4_k_m", "UD-Q4_K_M", "F16", "Q8_0")] == [
        names[1:2],
        names[:1],
        names[3:4],
        parts,
    ]
    with pytest.raises(StartError, match="there is BF16, Q4_K_M, Q8_0, f16"):
        choose_files(names, "Q4_K")


def test_a_label_may_lie_inside_a_name():
    names = ["g_q4_0-it.gguf", "g-it-mmproj.gguf", "g_q4_0_4_8-it.gguf", "g_Q4_K_M_it.gguf"]
    assert [choose_files(names, label) for label in ("Q4_0", "q4_k_m")] == [names[:1], names[3:]]
    with pytest.raises(StartError, match=r"there is Q4_K_M, q4_0, q4_0_4_8$"):
        choose_files(names, "Q4_K")
    with pytest.raises(StartError, match="Q4_0 fits g_q4_0-it, g_q4_0-pt"):
        choose_files([*names, "g_q4_0-pt.gguf"], "Q4_0")


def test_one_model_needs_no_label_unless_other_weights_lie_beside_it():
    parts = [f"m-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert only_model([*parts, "mmproj-F16.gguf", "config.json"]) == parts
    for other in ("n.gguf", "model.safetensors", "pytorch_model.bin"):
        assert only_model([*parts, other]) == []


def test_a_model_with_low_bit_types_has_the_librarys_values(tmp_path):
    config, folder = MODELS["qwen3"][0] | {"hidden_size": 256}, write_model("qwen3", tmp_path / "m")
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_tensors(config, None), folder / "model.safetensors")
    types = {"attn_q": "IQ4_XS", "attn_k": "Q2_K", "attn_v": "IQ3_XXS", "attn_output": "IQ4_NL"}
    types |= {"ffn_gate": "Q3_K", "ffn_up": "IQ2_S", "token_embd": "IQ4_XS"}
    path = write_gguf(folder, tmp_path / "a.gguf", lambda n: types.get(n.split(".")[-2], "Q8_0"))
    values = read_values(path)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, got in values.items():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        np.testing.assert_array_equal(got, gguf.quants.dequantize(tensor.data, tensor.tensor_type))
    replies = []
    for model in (path, float_copy(path, tmp_path / "floats")):
        with running(model, max_num_seqs=1, max_num_batched_tokens=8) as engine:
            replies.append(generate(engine, [1, 2, 3], max_tokens=6, ignore_eos=True).token_ids)
    assert replies[0] == replies[1]


@pytest.mark.parametrize("kind", [gguf.TokenType.CONTROL, gguf.TokenType.NORMAL])
def test_a_gemma_file_gets_its_bos_and_both_of_its_ends(kind):
    vocabulary = {
        "model": "llama",
        "tokens": ["<eos>", "<bos>", "<end_of_turn>", "a"],
        "scores": [0] * 4,
    }
    vocabulary |= {"token_type": [kind, 3, kind, 1], "bos_token_id": 1, "eos_token_id": 2}
    vocabulary |= {"add_bos_token": False, "add_space_prefix": False}
    fields = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    for name, start in (("gemma4", [1]), ("gemma3", [1]), ("llama", [])):
        files = text_files(fields | {"general.architecture": name})
        tokenizer = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
        assert tokenizer.encode("a<end_of_turn>").ids == [*start, 3, 2]
        assert set(files["generation_config.json"]["eos_token_id"]) == {0, 2}


def test_phi3s_tokens_for_turns_take_the_space_after_them():
    vocabulary = {"model": "llama", "tokens": ["<|user|>", SPACE, "a", "\n"], "scores": [0] * 4}
    vocabulary |= {
        "token_type": [3, 1, 1, 1],
        "add_bos_token": False,
        "general.architecture": "phi3",
    }
    assert make_tokenizer(vocabulary).encode("<|user|>\na").ids == [0, 1, 2]


def test_a_sentencepiece_vocabulary_merges_by_score(tmp_path):
    pieces = {"a": -9, "b": -9, "c": -9, SPACE: -9, "ab": -3, "bc": -2, f"{SPACE}a": -4}
    tokens = ["<s>", "<0xC3>", "<0xA9>", *pieces]
    vocabulary = {"model": "llama", "tokens": tokens, "scores": [0] * 3 + [*pieces.values()]}
    make_tokenizer(vocabulary | {"bos_token_id": 0, "token_type": [3, 6, 6] + [1] * 7}).save(
        str(tmp_path / "t")
    )
    tokenizer = Tokenizer(tmp_path / "t")
    ids = tokenizer.encode("abc abé", add_special_tokens=True)
    assert [tokens[i] for i in ids] == ["<s>", f"{SPACE}a", "bc", SPACE, "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids[1:]) == "abc abé"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("smollm", ["It", "'", "S", "Ġ", "1", "2", "3", "4", "ĠaB"]),
        ("qwen2", ["It", "'S", "Ġ", "1", "2", "3", "4", "ĠaB"]),
        ("llama-bpe", ["It", "'S", "Ġ", "123", "4", "ĠaB"]),
        ("gpt-4o", ["It'S", "Ġ", "123", "4", "Ġa", "B"]),
    ],
)
def test_a_file_names_how_its_text_is_split(pre, words):
    vocabulary = {"model": "gpt2", "pre": pre, "tokens": ["a"], "merges": [], "bos_token_id": 0}
    split = make_tokenizer(vocabulary).pre_tokenizer.pre_tokenize_str("It'S 1234 aB")
    assert [word for word, _ in split] == words
