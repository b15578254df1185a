"""Embeddings and reranking against transformers, over HTTP, in batch files and from Python."""

import dataclasses
import json
from unittest import mock

import numpy as np
import openai
import pytest

from jaxserve import LLM
from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.source import Source
from jaxserve.cli.main import main
from jaxserve.offline.convert import convert
from tests.helpers.retrieval import PATH, QUERY, TEXTS, TINY_MODELS, write_retriever
from tests.helpers.serving import Served, exactly, few_programs, start_engine

STORED = json.loads(PATH.read_bytes())
MODELS = [
    name if name in TINY_MODELS else pytest.param(name, marks=pytest.mark.hub) for name in STORED
]


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_transformers(tmp_path, name):
    model, wanted = (
        write_retriever(name, tmp_path / name) if name in TINY_MODELS else name,
        STORED[name]["outputs"],
    )
    with few_programs(), LLM(model, dtype="float32", max_model_len=500, max_num_seqs=4) as llm:
        if isinstance(wanted[0], list):
            got = [each.outputs.embedding for each in llm.embed(TEXTS)]
        else:
            got = [each.outputs.score for each in llm.score(QUERY, TEXTS, use_activation=False)]
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("name", ["bert", "bert-scorer"])
def test_the_window_may_be_kept_with_the_tokenizer(tmp_path, name):
    folder = write_retriever(name, tmp_path / name)
    (folder / "sentence_bert_config.json").unlink(missing_ok=True)
    for limit in (77, 10**30):
        (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": limit}))
        found = read_checkpoint(Source(str(folder)))
        assert found.retrieval.max_length == min(limit, found.arch.max_positions)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    convert(Source(str(write_retriever("bert", folder / "source"))), folder / "converted")
    with Served(start_engine(folder / "converted", max_model_len=200)) as served:
        yield served


def test_openais_client_gets_every_form(embedder):
    create = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="-").embeddings.create
    wanted = np.array(STORED["bert"]["outputs"])
    ids = [embedder.json("/tokenize", {"prompt": text})["tokens"] for text in TEXTS]
    for options in ({"input": TEXTS}, {"input": ids, "encoding_format": "float"}):
        reply = create(model="tiny", **options)
        np.testing.assert_allclose([each.embedding for each in reply.data], wanted, atol=1e-4)
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    (short,) = create(model="tiny", input=TEXTS[0], dimensions=8).data
    np.testing.assert_allclose(
        short.embedding, wanted[0, :8] / np.linalg.norm(wanted[0, :8]), atol=1e-4
    )


def test_a_reply_has_the_name_that_was_asked_for(embedder):
    config = dataclasses.replace(embedder.engine.config, other_model_names=("small",))
    with mock.patch.object(embedder.engine, "config", config):
        assert embedder.json("/v1/embeddings", {"model": "small", "input": "a"})["model"] == "small"


def test_a_long_input_is_cut_only_if_that_is_asked_for(embedder):
    body = {"input": ["a", "b " * 300]}
    status, text = embedder.send("/v1/embeddings", body)
    assert (status, "number 1 has" in text) == (400, True)
    ids = embedder.json("/tokenize", {"prompt": body["input"][1]})["tokens"]
    cut = embedder.json("/v1/embeddings", body | {"truncate_prompt_tokens": -1})["data"][1]
    (same,) = embedder.json("/v1/embeddings", {"input": ids[:199] + ids[-1:]})["data"]
    assert cut["embedding"] == exactly(same["embedding"])


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": []}, "is empty"),
        ("/v1/embeddings", {"input": [999]}, "not in the vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 33}, "over the model's 32"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "not a reranker; use /v1/embeddings"),
        ("/v1/completions", {"prompt": "a"}, "writes no text; use /v1/embeddings"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "prefix in the text"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "leave no room"),
        ("/v1/systemone", {}, "not a decision model"),
    ],
)
def test_what_an_embedder_cannot_do(embedder, path, body, cause):
    status, text = embedder.send(path, body)
    assert (status, cause in text) == (400, True)


def test_a_model_that_generates_does_not_embed(tiny):
    status, text = tiny.send("/v1/embeddings", {"input": "a"})
    assert (status, "not an embedding model" in text) == (400, True)


def test_a_batch_file_is_reranked(tmp_path):
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    lines = [{"query": QUERY, "documents": documents, "top_n": 2}, {"input": "a"}]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--model", write_retriever("bert-scorer", tmp_path / "model"), "--dtype", "float32"]
    with few_programs():
        assert main([*map(str, ["batch", "-i", source, "-o", tmp_path / "out", *flags])]) == 3
    rows = {
        row["custom_id"]: row
        for row in map(json.loads, (tmp_path / "out").read_text().splitlines())
    }
    scores = 1 / (1 + np.exp(-np.array(STORED["bert-scorer"]["outputs"])))
    assert rows["line-1"]["response"]["body"]["results"] == [
        {
            "index": at,
            "relevance_score": pytest.approx(scores[at], abs=1e-4),
            "document": {"text": TEXTS[at]},
        }
        for at in np.argsort(-scores)[:2]
    ]
    assert "not an embedding model" in rows["line-2"]["error"]["message"]
