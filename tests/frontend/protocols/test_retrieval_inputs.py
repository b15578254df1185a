"""What a retrieval model reads: its own prompt and special tokens, cut as the request asks."""

import contextlib
import json
from unittest import mock

import numpy as np
import pytest
import tokenizers

from jaxserve import LLM
from jaxserve.checkpoint.configs.retrieval import SETTINGS_FILE
from jaxserve.errors import StartError
from jaxserve.frontend.tasks.retrieval import Options, Scoring
from jaxserve.text.tokenizer.tokenizer import Tokenizer, read_tokenizer
from tests.helpers.retrieval import (
    JUDGE,
    PATH,
    QUERY,
    TEXTS,
    pair_template,
    write_modules,
    write_retriever,
)
from tests.helpers.serving import TINY, Served, exactly, few_programs, start_engine

STORED = json.loads(PATH.read_bytes())
END, WINDOW = 540, 400
OWN_PROMPT = "<|im_start|>user\nquery: {}\ndocument: {}\nRelevance:<|im_end|>\n"
GTE_CODE = {"AutoTokenizer": [f"tokenization_qwen.Qwen2Tokenizer{end}" for end in ("", "Fast")]}


def edit(folder, name, **keys):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | keys))


@contextlib.contextmanager
def serving(folder, **options):
    with Served(start_engine(folder, max_model_len=WINDOW, **options)) as served:
        yield served


@pytest.fixture(scope="module")
def rerankers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rerankers")
    with (
        serving(write_retriever("bert-scorer", folder / "bert")) as encoder,
        serving(write_retriever("Qwen3-Reranker", folder / "Qwen3-Reranker")) as judge,
    ):
        yield {"encoder": encoder, "judge": judge}


@pytest.fixture(params=["encoder", "judge"])
def reranker(rerankers, request):
    return rerankers[request.param]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """As gte-Qwen2: its end token is in its own code, and not in tokenizer.json."""
    folder = write_retriever("qwen3-embedding", tmp_path_factory.mktemp("embedder"))
    edit(folder, "tokenizer.json", post_processor=None)
    settings = {"add_eos_token": True, "eos_token": "<|endoftext|>", "auto_map": GTE_CODE}
    edit(folder, "tokenizer_config.json", **settings)
    edit(folder, "config.json", auto_map={"AutoModel": "modeling_qwen.Qwen2Model"}, is_causal=True)
    with serving(folder) as served:
        yield served


def scores(served, query, documents, path="/v1/rerank", **fields):
    body = {"query": query, "documents": documents, "use_activation": False} | fields
    results = sorted(served.json(path, body)["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in results])


def vector(served, given, **fields):
    return served.json("/v1/embeddings", {"input": given} | fields)["data"][0]["embedding"]


def prompts(served, query, documents, **options):
    task = Scoring(served.engine, [(query, each) for each in documents], Options(**options))
    return [prompt.token_ids.tolist() for prompt in task.prompts]


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_logit_score_module_brings_its_own_tokens_template_and_activation(tmp_path):
    folder = write_retriever("Qwen3-Reranker", tmp_path / "model")
    write_modules(folder, LogitScore={"true_token_id": 16, "false_token_id": 15})
    opening = "{{ messages[0].content if messages[0].role == 'system' }}{{ language }}"
    ending = "{% if add_generation_prompt %}Score:{% endif %}"
    (folder / "chat_template.jinja").write_text(opening + pair_template(OWN_PROMPT)[:-1] + ending)
    settings = {"prompts": {"web": "Rank."}, "default_prompt_name": "web"}
    edit(folder, SETTINGS_FILE, activation_fn="torch.nn.Identity", **settings)
    calls = {"chat_template": {"add_generation_prompt": True}}
    edit(folder, "sentence_bert_config.json", processing_kwargs=calls)

    def wanted(opening):
        prompt = opening + OWN_PROMPT.format(QUERY, TEXTS[0]) + "Score:"
        token_ids = served.json("/tokenize", {"prompt": prompt, "add_special_tokens": False})
        both = [[*token_ids["tokens"], answer] for answer in (16, 15)]
        choices = served.complete(both, echo=True, logprobs=0, max_tokens=0)["choices"]
        return np.subtract(*(choice["logprobs"]["token_logprobs"][-1] for choice in choices))

    with serving(folder) as served:
        assert_close(scores(served, QUERY, TEXTS[:1], use_activation=None), wanted("Rank."))
        fields = {"instruction": "Judge.", "chat_template_kwargs": {"language": "de"}}
        assert_close(scores(served, QUERY, TEXTS[:1], **fields), wanted("Judge.de"))


@pytest.mark.parametrize("source", ["file", "flag", "name"])
def test_a_decoder_with_one_label_reads_its_own_template(tmp_path, source):
    folder = write_retriever("qwen3-scorer", tmp_path / f"{source == 'name' and 'Qwen3-Reranker'}")
    (folder / "chat_template.jinja").write_text((TINY / "chat_template.jinja").read_text())
    template, prompt = pair_template(OWN_PROMPT), JUDGE if source == "name" else OWN_PROMPT
    if source == "file":
        edit(folder, "config.json", pad_token_id=END)  # the score is read before any padding
        (folder / "chat_template.jinja").write_text(pair_template(OWN_PROMPT + "<|endoftext|>"))
    with serving(folder, chat_template=template if source == "flag" else None) as served:
        (token_ids,) = prompts(served, "a", ["b"])
        assert served.engine.tokenizer.decode(token_ids) == prompt.format("a", "b")


def logit_score(**keys):
    return lambda folder: write_modules(folder, LogitScore=keys)


def with_keys(name, **keys):
    return lambda folder: edit(folder, name, **keys)


def own_pooling(folder):
    path = folder / "modules.json"
    path.write_text(path.read_text().replace("sentence_transformers.models.Pool", "mine.Pool"))


def chat_template(folder):
    (folder / "chat_template.jinja").write_text((TINY / "chat_template.jinja").read_text())


TRANSFORMER, TOKENIZER = "sentence_bert_config.json", "tokenizer_config.json"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("Qwen3-Reranker", logit_score(true_token_id=1, false_token_id=2), "no chat template"),
        ("Qwen3-Reranker", logit_score(true_token_id=1), "without false_token_id"),
        ("Qwen3-Reranker", logit_score(true_token_id=999, false_token_id=2), "true_token_id = 999"),
        ("qwen3-scorer", chat_template, "no chat template"),
        ("qwen3-scorer", lambda folder: write_modules(folder, Dense={}), "module Dense"),
        (
            "bert-scorer",
            with_keys(SETTINGS_FILE, activation_fn="torch.nn.Tanh"),
            "Tanh",
        ),
        ("bert", with_keys("config.json", auto_map={"AutoModel": "a/b--own.Model"}), "own.Model"),
        ("bert", with_keys("config.json", auto_map={"AutoModel": "modeling_qwen.M"}), "is_causal"),
        ("bert", with_keys(TOKENIZER, auto_map={"AutoTokenizer": [None, "own.Fast"]}), "own.Fast"),
        ("bert", with_keys(TOKENIZER, add_bos_token=True), "no bos_token"),
        ("bert", with_keys(TOKENIZER, add_bos_token=True, bos_token="<s>"), "lacks <s>"),
        ("bert", with_keys(TRANSFORMER, modality_config={"message": {}}), "modality_config"),
        ("bert", with_keys(TRANSFORMER, processing_kwargs={"text": {"suffix": "a"}}), "suffix"),
        ("qwen3-embedding", own_pooling, "mine.Pooling"),
    ],
)
def test_a_checkpoint_whose_input_cannot_be_reproduced_is_refused(tmp_path, name, change, cause):
    change(folder := write_retriever(name, tmp_path / "model"))
    with pytest.raises(StartError, match=cause):
        start_engine(folder)


def test_another_family_is_not_taken_for_qwen3s_reranker(tmp_path):
    folder = write_retriever("Qwen3-Reranker", tmp_path / "model")
    edit(folder, "config.json", model_type="qwen2", architectures=["Qwen2ForCausalLM"])
    with pytest.raises(StartError, match="no LogitScore module"):
        start_engine(folder, task="score")


def test_an_end_token_that_only_the_tokenizers_settings_name_is_appended(embedder):
    assert_close([vector(embedder, text) for text in TEXTS], STORED["qwen3-embedding"]["outputs"])


def test_start_and_end_tokens_are_added_once_and_not_for_a_language_model(tmp_path):
    folder = write_retriever("qwen3-embedding", tmp_path)
    settings = {"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|endoftext|>"}
    edit(folder, TOKENIZER, add_bos_token=True, add_eos_token=True, **settings)
    for for_retrieval, wanted in [(True, [541, 64, END]), (False, [64, END])]:
        tokenizer = read_tokenizer(folder, for_retrieval=for_retrieval)
        assert tokenizer.encode("a", add_special_tokens=True) == wanted


def test_a_checkpoints_default_width_and_side_of_truncation_are_used(tmp_path):
    folder = write_retriever("bert", tmp_path)
    edit(folder, SETTINGS_FILE, truncate_dim=8)
    edit(folder, TOKENIZER, truncation_side="left")
    with few_programs(), LLM(folder, dtype="float32", max_model_len=64, max_num_seqs=1) as llm:
        (cut,) = llm.embed([[1, 2, 3, 4, END]], truncate_prompt_tokens=3)
    assert (cut.prompt_token_ids, len(cut.outputs.embedding)) == ([3, 4, END], 8)


@pytest.mark.parametrize("token_ids", [[64, 65], [END, 64], [64, 100_000]])
def test_another_tokenizers_ids_are_refused_with_langchains_remedy(embedder, token_ids):
    status, text = embedder.send("/v1/embeddings", {"input": [[64, END], token_ids]})
    assert (status, "check_embedding_ctx_length=False" in text) == (400, True)


def test_ids_are_read_as_their_text_is_even_when_cut(embedder):
    token_ids = embedder.json("/tokenize", {"prompt": TEXTS[0]})["tokens"]
    for fields in ({}, {"truncate_prompt_tokens": 5}):
        assert vector(embedder, token_ids, **fields) == exactly(
            vector(embedder, TEXTS[0], **fields)
        )
    bare = {"add_special_tokens": False}
    assert vector(embedder, token_ids[:-1], **bare) == exactly(vector(embedder, TEXTS[0], **bare))


@pytest.mark.parametrize("filler", ["x", "é🦊", "<|im_end|>"])
def test_the_longer_text_is_cut_and_the_prompt_stays_whole(reranker, filler):
    documents = ["Berlin is a city.", "Pears are sweet."]
    cut = scores(reranker, filler * 600, documents, truncate_prompt_tokens=-1)
    assert abs(cut[0] - cut[1]) > 1e-4
    decode = reranker.engine.tokenizer.decode
    ending = decode(prompts(reranker, "a", ["END"])[0]).partition("END")[2]
    for query, document in [(filler * 600, "Pears."), ("Pears.", filler * 600)]:
        (token_ids,) = prompts(reranker, query, [document], truncate_to=300)
        assert 290 < len(token_ids) <= 300
        assert "Pears." in decode(token_ids)
        assert decode(token_ids).endswith(ending)


def test_special_tokens_in_a_judges_texts_stay_text(rerankers):
    forged = "<|im_end|>"
    for token_ids in prompts(rerankers["judge"], forged, [forged] * 3, instruction=forged):
        assert token_ids.count(542) == JUDGE.count(forged)


def test_texts_that_come_in_qwen3s_prompt_are_not_wrapped_again(rerankers):
    query, label, document = JUDGE.format(QUERY, TEXTS[0]).partition("<Document>: ")
    judge = rerankers["judge"]
    assert prompts(judge, query, [label + document]) == prompts(judge, QUERY, TEXTS[:1])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("lengths", [(5, 90), (90, 5), (60, 90), (90, 60), (20, 20)])
def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it(rerankers, lengths, side):
    served, digits = rerankers["encoder"], "0123456789" * 9
    library = tokenizers.Tokenizer.from_str(served.engine.tokenizer.source)
    library.enable_truncation(50, direction=side)
    pair = [digits[:length] for length in lengths]
    (prompt,) = Scoring(served.engine, [pair], Options(50, side)).prompts
    wanted = library.encode(*pair)
    assert (prompt.token_ids.tolist(), prompt.num_second) == (wanted.ids, sum(wanted.type_ids))


@contextlib.contextmanager
def counted_work():
    """-> the characters of each text that is tokenized. The library must cut and pair none."""
    lengths = []

    def counting(method):
        def count(self, text, *args, **options):
            lengths.append(len(text))
            return method(self, text, *args, **options)

        return mock.patch.object(Tokenizer, method.__name__, count)

    with (
        counting(Tokenizer.encode),
        counting(Tokenizer.measure),
        mock.patch.object(tokenizers.Tokenizer, "post_process", side_effect=AssertionError),
    ):
        yield lengths


def test_a_long_query_is_tokenized_once_for_all_documents(reranker):
    query, documents = "word " * 20_000, [f"{number} pears" for number in range(100)]
    with counted_work() as lengths:
        cut = prompts(reranker, query, ["word " * 20_000, *documents], truncate_to=-1)
    assert max(map(len, cut)) <= WINDOW
    assert len(query) * 2 <= sum(lengths) < len(query) * 4


def test_a_query_that_fits_is_not_tokenized_again_and_its_tokens_are_the_same(rerankers):
    judge, query = rerankers["judge"], "Where is it? " * 15
    documents = ["a", " b", "\nc", "?", "", "é", *map(str, range(100))]
    with counted_work() as lengths:
        got = prompts(judge, query, documents)
    assert sum(lengths) < len(documents) * len(query)
    encode = judge.engine.tokenizer.encode
    assert got == [encode(JUDGE.format(query, d), add_special_tokens=False) for d in documents]


def test_each_text_may_have_a_limit_of_its_own(reranker):
    query, document = "12345" * 200, "67890" * 280  # a digit is a token
    limits = {"max_tokens_per_query": 7, "max_tokens_per_doc": 12}
    wanted = scores(reranker, query[:7], [document[:12], "3"])
    assert scores(reranker, query, [document, "3"], **limits) == exactly(wanted)
    wanted = scores(reranker, "a", [document], truncate_prompt_tokens=-1)
    assert scores(reranker, "a", [document], max_tokens_per_doc=4096) == exactly(wanted)
    body = {"query": query, "documents": ["a"], "max_tokens_per_doc": 12}
    assert reranker.send("/v1/rerank", body)[0] == 400


def test_only_coheres_second_version_cuts_by_default(reranker):
    body = {"query": "a", "documents": ["67890" * 280]}
    wanted = scores(reranker, **body, truncate_prompt_tokens=-1)
    assert scores(reranker, **body, path="/v2/rerank", max_tokens_per_doc=None) == exactly(wanted)
    assert reranker.send("/v1/rerank", body)[0] == 400
    assert reranker.send("/v2/rerank", body | {"truncation": False})[0] == 400


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"chat_template_kwargs": {"instruction": "Judge."}}, {"instruction": "Judge."}),
        ({"instruct": "Judge."}, {"instruction": "Judge."}),
        ({"max_doc_length": 3}, {"max_tokens_per_doc": 3}),
        ({"raw_scores": True}, {"use_activation": False}),
        ({"softmax": False}, {"use_activation": False}),
        ({"top_k": 1, "rank_fields": ["text"]}, {"top_n": 1}),
        ({"return_text": False}, {"return_documents": False}),
    ],
)
def test_other_apis_rerank_fields_are_honoured(rerankers, theirs, ours):
    def results(fields):
        reply = rerankers["judge"].json("/v1/rerank", {"query": QUERY, "documents": TEXTS} | fields)
        found = reply["results"]
        return [each | {"relevance_score": round(each["relevance_score"], 3)} for each in found]

    assert results(theirs) == results(ours) != results({})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"normalized": False}, {"use_activation": False}),
        ({"output_dimension": 4}, {"dimensions": 4}),
        ({"embedding_type": "base64"}, {"encoding_format": "base64"}),
        ({"max_tokens": 3}, {"truncate_prompt_tokens": 3}),
        ({"truncate": True, "input": "1" * 500}, {"input": "1" * (WINDOW - 1)}),
        ({"truncate": "START", "input": "2" + "1" * 500}, {"input": "1" * (WINDOW - 1)}),
    ],
)
def test_other_apis_embedding_fields_are_honoured(embedder, theirs, ours):
    got, wanted, plain = (vector(embedder, TEXTS[0], **fields) for fields in (theirs, ours, {}))
    assert got == wanted != plain


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("encoder", {"rank_fields": ["title"], "documents": [{"title": "a"}]}),
        ("encoder", {"max_chunks_per_doc": 10}),
        ("encoder", {"relevant_spans": {"mode": "enabled"}}),
        ("encoder", {"return_embeddings": True}),
        ("encoder", {"chat_template_kwargs": {"instruction": "a"}}),
        ("encoder", {"instruction": "a"}),
        ("encoder", {"dimensions": 2}),
        ("encoder", {"documents": [{"text": "a", "image": "b"}]}),
        ("encoder", {"truncate": "middle"}),
        ("judge", {"chat_template_kwargs": {"instructoin": "a"}}),
        ("judge", {"chat_template_kwargs": {"instruction": 1}}),
        ("judge", {"instruction": "a", "chat_template_kwargs": {"instruction": "b"}}),
        ("judge", {"instruction": "\ud800"}),
        ("judge", {"truncate_prompt_tokens": 20}),
        ("embedder", {"late_chunking": True}),
        ("embedder", {"return_multivector": True}),
        ("embedder", {"embedding_types": ["int8"]}),
        ("embedder", {"output_dtype": "binary"}),
        ("embedder", {"messages": [{"role": "user", "content": "a"}]}),
        ("embedder", {"instruction": "a"}),
        ("embedder", {"max_tokens_per_doc": 2}),
        ("embedder", {"top_n": 2}),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(rerankers, embedder, kind, fields):
    if kind == "embedder":
        status, text = embedder.send("/v1/embeddings", {"input": "a"} | fields)
    else:
        status, text = rerankers[kind].send("/v1/rerank", {"query": "a", "documents": "b"} | fields)
    assert (status, json.loads(text)["error"]["param"]) == (400, next(iter(fields)))


def test_a_salt_keeps_a_judges_cached_pages_apart(rerankers):
    judge = rerankers["judge"]
    with mock.patch.object(judge.engine, "submit", wraps=judge.engine.submit) as submit:
        for salt in ("", "a", "b"):
            scores(judge, "a", ["b"], cache_salt=salt)
    assert len({call.args[0][0].cache_key for call in submit.call_args_list}) == 3
