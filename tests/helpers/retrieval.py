"""Tiny retrieval models with seeded weights, as tests/checks/oracle_retrieval.py stored them."""

import json

from tests.helpers.families import FOLDER, write_checkpoint

PATH = FOLDER.with_name("retrieval.json")
QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin has 3.5 million people.", "Ö", "Paris is known for its museums. " * 6]
TINY_MODELS = {
    "bert": "mean",
    "xlm-roberta": "cls",
    "qwen3-embedding": "lasttoken",
    "bert-scorer": None,
    "xlm-roberta-scorer": None,
    "qwen3-scorer": None,
    "Qwen3-Reranker": None,
}


def write_retriever(name, folder, stored=None):
    stored = stored or json.loads(PATH.read_bytes())[name]
    write_checkpoint(folder, stored["config"], stored["shapes"])
    keys = json.loads((folder / "tokenizer.json").read_bytes())
    end = {"id": "end", "ids": [540], "tokens": ["<|endoftext|>"]}
    first, second = (
        [{"Sequence": {"id": part, "type_id": at}}, {"SpecialToken": {"id": "end", "type_id": at}}]
        for at, part in enumerate("AB")
    )
    keys["post_processor"] = {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": {"end": end},
    }
    keys["added_tokens"][-4]["content"], keys["added_tokens"][-3]["content"] = "yes", "no"
    (folder / "tokenizer.json").write_text(json.dumps(keys))
    if pooling := TINY_MODELS[name]:
        kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        modules = [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in kinds.items()
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir(exist_ok=True)
        (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": pooling}))
    return folder
