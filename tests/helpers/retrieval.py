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
JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def pair_template(prompt):
    """A chat template that puts the query and the document in the two gaps of `prompt`."""
    content = "{{ (messages | selectattr('role', 'eq', 'ROLE') | first).content }}"
    return prompt.format(*(content.replace("ROLE", role) for role in ("query", "document"))) + "\n"


def write_modules(folder, **configs):
    """sentence-transformers' modules after its Transformer, with their configs by class."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(configs.items(), start=1):
        path = f"{number}_{kind}"
        modules.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))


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
        write_modules(folder, Pooling={"pooling_mode": pooling}, Normalize={})
    if name == "qwen3-scorer":
        (folder / "chat_template.jinja").write_text(pair_template(JUDGE))
    return folder
