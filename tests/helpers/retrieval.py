"""Tiny retrieval models with seeded weights, as tests/checks/oracle_retrieval.py stored them."""

import json

from safetensors.numpy import save_file

from tests.helpers.families import FOLDER, random_tensor, write_checkpoint

PATH = FOLDER.with_name("retrieval.json")
QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin has 3.5 million people.", "Ö", "Paris is known for its museums. " * 6]
TINY_MODELS = {
    "bert": "mean",
    "xlm-roberta": "cls",
    "qwen3-embedding": "lasttoken",
    "mpnet": "mean",
    "modernbert": "mean",
    "embedding-gemma": "mean",
    "modernbert-scorer": None,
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
        modules.append({"path": path, "type": f"sentence_transformers.models.{kind.rstrip('_')}"})
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))


DENSE = {
    "Dense": {"in_features": 32, "out_features": 64},
    "Dense_": {
        "in_features": 64,
        "out_features": 48,
        "bias": False,
        "activation_function": "torch.nn.modules.linear.Identity",
    },
}


def dense_tensors():
    shapes = {"linear.weight": (64, 32), "linear.bias": (64,)}, {"linear.weight": (48, 64)}
    return [{name: random_tensor(name, shape) for name, shape in each.items()} for each in shapes]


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
        dense = DENSE if name == "embedding-gemma" else {}
        write_modules(folder, Pooling={"pooling_mode": pooling}, **dense, Normalize={})
        for path, tensors in zip(sorted(folder.glob("*_Dense*")), dense_tensors(), strict=False):
            save_file(tensors, path / "model.safetensors")
    if name == "qwen3-scorer":
        (folder / "chat_template.jinja").write_text(pair_template(JUDGE))
    return folder
