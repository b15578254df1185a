"""Tokenizers, the incremental detokenizer and chat templates."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers

from jaxserve.config import EngineConfig
from jaxserve.errors import RequestError, StartError
from jaxserve.request import SamplingParams
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.grammar.compiler import GrammarCompiler, Vocabulary
from jaxserve.text.grammar.lark_writer import from_regex
from jaxserve.text.settings import read_text_settings
from jaxserve.text.tokenizer.detokenizer import Detokenizer
from jaxserve.text.tokenizer.tokenizer import Tokenizer
from tests.helpers.serving import EOS, TINY, VOCAB_SIZE

TOKENIZER = Tokenizer(TINY / "tokenizer.json")


def pieces(token_ids, tokenizer=TOKENIZER, **params):
    detokenizer, released = Detokenizer(tokenizer, SamplingParams(**params)), []
    for count, token_id in enumerate(token_ids, 1):
        released.append(detokenizer.push(token_id, is_last=count == len(token_ids)))
        if detokenizer.stop_string:
            break
    return released


@pytest.mark.parametrize("skip", [True, False])
def test_any_ids_decode_as_the_library_decodes_them(skip):
    library, rng = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json")), random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(VOCAB_SIZE), k=20)
        assert "".join(pieces(ids, skip_special_tokens=skip)) == library.decode(ids, skip)


def test_only_whole_characters_are_released():
    ids = TOKENIZER.encode("🦩🪼𠮷", add_special_tokens=False)
    assert len(ids) > 3
    assert [piece for piece in pieces(ids) if piece] == ["🦩", "🪼", "𠮷"]


def test_random_stop_strings_cut_where_a_search_of_the_whole_text_would():
    rng = random.Random(1)
    for _ in range(500):
        text = "".join(rng.choices(["a", "b", " the", "é"], k=12))
        stops = ["".join(rng.choices("abé the", k=rng.randint(1, 3))) for _ in range(3)]
        found = [stop for stop in stops if stop in text]
        first = min(found, key=lambda stop: text.index(stop) + len(stop), default=None)
        ids = TOKENIZER.encode(text, add_special_tokens=False)
        assert "".join(pieces(ids, stop=stops)) == text[: first and text.index(first)]


def test_the_detokenizer_holds_no_more_than_a_stop_string():
    ids = TOKENIZER.encode("a" * 5000, add_special_tokens=False)
    *early, last = pieces([*ids, EOS], stop=["aaab"])
    assert ("".join(early), last) == ("a" * 4997, "aaa")


def write_sentencepiece(tmp_path):
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257, "▁a": 258}
    library = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    library.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    library.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    library.add_tokens([tokenizers.AddedToken("▁▁", normalized=False)])
    library.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def test_added_tokens_are_decoded_and_matched_wherever_they_are_listed(tmp_path):
    write_sentencepiece(tmp_path)
    settings = {"added_tokens_decoder": {"260": {"content": "<end>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<end>"}))
    text = read_text_settings(tmp_path, EngineConfig(), 261)
    assert (text.tokenizer.decode([257, 259, 257]), text.eos_ids) == ("a  a", (260,))
    matcher = GrammarCompiler(text.grammars.vocabulary).compile(from_regex("regex", "a +a"))
    assert matcher.validate_tokens([257, 259, 257]) == 3
    matcher = GrammarCompiler(text.grammars.vocabulary).compile(from_regex("regex", "a[^ ]+"))
    assert matcher.validate_tokens([257, 259]) == 1


def test_grammars_take_html_tokens_as_text_and_pass_over_one_beyond_the_model(tmp_path):
    library = tokenizers.Tokenizer.from_file(str(write_sentencepiece(tmp_path)))
    keys = json.loads(library.to_str())
    keys["model"]["vocab"] |= {"▁▁": 259, "<b>": 260}
    like = keys["added_tokens"][0]
    keys["added_tokens"] += [
        like | {"id": 260, "content": "<b>"},
        like | {"id": 261, "content": "<i>"},
    ]
    compiler = GrammarCompiler(Vocabulary(json.dumps(keys), 261, [0]))
    assert compiler.compile(from_regex("regex", "a.*")).validate_tokens([257, 260]) == 2


def test_sentencepiece_spaces_and_byte_fallback(tmp_path):
    tokenizer = Tokenizer(write_sentencepiece(tmp_path))
    ids = tokenizer.encode("a é a", add_special_tokens=False)
    assert tokenizer.decode(ids) == "a é a"
    assert "".join(pieces(ids, tokenizer)) == " a é a"  # a reply continues its prompt


def test_templates_get_what_transformers_gives_them():
    source = """{{ bos_token }}
    {% for message in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
    {% endfor %}{{ strftime_now("%Y") | length }}{{ mood }}"""
    messages = [{"z": "<é>", "a": 1}, {}]
    text = ChatTemplate(source, {"bos_token": "<s>"}).render(messages, variables={"mood": "!"})
    assert text == '<s>\n{"z": "<é>", "a": 1}4!'


@pytest.mark.parametrize(
    ("source", "message"),
    [("{{ raise_exception('roles alternate') }}", "roles alternate"), ("{{ [].pop() }}", "unsafe")],
)
def test_a_template_that_fails_is_a_bad_request(source, message):
    with pytest.raises(RequestError, match=message):
        ChatTemplate(source, {}).render([])


def test_a_template_that_does_not_parse_stops_the_start():
    with pytest.raises(StartError, match="line 2"):
        ChatTemplate("\n{% if %}", {})
