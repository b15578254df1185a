"""Regenerate data/retrieval.json with transformers: `python -m tests.checks.oracle_retrieval`."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from tests.checks.oracle_families import GEMMA3, saved
from tests.helpers.retrieval import (
    JUDGE,
    PATH,
    QUERY,
    TEXTS,
    TINY_MODELS,
    dense_tensors,
    write_retriever,
)

ONE_LABEL, ROBERTA = {"num_labels": 1}, {"pad_token_id": 1, "type_vocab_size": 1}
HEADS = {"num_attention_heads": 2, "head_dim": 16}
MODERN = {
    "local_attention": 12,
    "num_hidden_layers": 3,
    "global_attn_every_n_layers": 2,
    "cls_token_id": 1,
    "sep_token_id": 2,
}
CASES = {
    "bert": ("BertModel", {}),
    "xlm-roberta": ("XLMRobertaModel", ROBERTA),
    "qwen3-embedding": ("Qwen3Model", {}),
    "mpnet": ("MPNetModel", {"pad_token_id": 1}),
    "modernbert": ("ModernBertModel", MODERN),
    "embedding-gemma": ("Gemma3TextModel", GEMMA3 | {"use_bidirectional_attention": True}),
    "modernbert-scorer": (
        "ModernBertForSequenceClassification",
        MODERN | ONE_LABEL | {"classifier_pooling": "mean"},
    ),
    "bert-scorer": ("BertForSequenceClassification", ONE_LABEL),
    "xlm-roberta-scorer": ("XLMRobertaForSequenceClassification", ROBERTA | ONE_LABEL),
    "qwen3-scorer": ("Qwen3ForSequenceClassification", ONE_LABEL),
    "Qwen3-Reranker": ("Qwen3ForCausalLM", {}),
}
REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": ("BertModel", "mean"),
    "sentence-transformers/all-mpnet-base-v2": ("MPNetModel", "mean"),
    "answerdotai/ModernBERT-base": ("ModernBertModel", "cls"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("BertForSequenceClassification", None),
}


@torch.no_grad()
def output(model, tokenizer, pooling, text):
    is_qwen = model.config.model_type == "qwen3"
    if pooling:
        encoding = tokenizer.encode(text)
    elif is_qwen:
        encoding = tokenizer.encode(JUDGE.format(QUERY, text), add_special_tokens=False)
    else:
        encoding = tokenizer.encode(QUERY, text)
    types = (
        {"token_type_ids": torch.tensor([encoding.type_ids])}
        if model.config.model_type == "bert"
        else {}
    )
    result = model(torch.tensor([encoding.ids]), **types)[0][0]
    if pooling:
        pooled = {"mean": result.mean(0), "cls": result[0], "lasttoken": result[-1]}[pooling]
        if model.config.model_type == "gemma3_text":
            first, second = (
                {k: torch.tensor(v.astype("f4")) for k, v in x.items()} for x in dense_tensors()
            )
            pooled = (
                second["linear.weight"]
                @ (first["linear.weight"] @ pooled + first["linear.bias"]).tanh()
            )
        return [round(x, 6) for x in (pooled / pooled.norm()).tolist()]
    if result.ndim == 2:
        result = result[-1, tokenizer.token_to_id("yes")] - result[-1, tokenizer.token_to_id("no")]
    return round(result.item(), 6)


def outputs(kind, source, tokenizer, pooling):
    tokenizer.no_padding()
    model = getattr(transformers, kind).from_pretrained(source, dtype=torch.float32)
    return [output(model, tokenizer, pooling, text) for text in TEXTS]


if __name__ == "__main__":
    stored = {}
    for name, (kind, keys) in CASES.items():
        config, shapes = saved(getattr(transformers, kind), HEADS | keys)
        stored[name] = entry = {"config": config, "shapes": shapes}
        with tempfile.TemporaryDirectory() as folder:
            write_retriever(name, Path(folder), entry)
            tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
            entry["outputs"] = outputs(kind, folder, tokenizer, TINY_MODELS[name])
    for name, (kind, pooling) in REAL.items():
        stored[name] = {"outputs": outputs(kind, name, Tokenizer.from_pretrained(name), pooling)}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in stored.items()]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
