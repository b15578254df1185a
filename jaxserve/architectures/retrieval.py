"""How a model embeds a text or scores a pair, from its config and sentence-transformers' files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxserve.architectures.fields import Config, read_count, read_group
from jaxserve.architectures.records import Architecture
from jaxserve.errors import StartError

MODULES_FILE, SETTINGS_FILE = "modules.json", "config_sentence_transformers.json"
_POOLINGS = {"cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean"}
_POOLINGS |= {"max": "max", "max_tokens": "max", "lasttoken": "last"}


@dataclass(frozen=True)
class Retrieval:
    """A "judge" is a language model that is asked whether a document fits, and says yes or no."""

    kind: Literal["embedder", "scorer", "judge"]
    pooling: str
    is_causal: bool
    is_activated: bool = True  # embeddings are normalised, and scores go through a sigmoid
    max_length: int | None = None
    prefix: str = ""  # of every text
    lowers_case: bool = False


def read_retrieval(
    config: Config,
    arch: Architecture,
    modules: Mapping[str, str],
    read: Callable[[str], dict[str, Any]],
    task: str,
    name: str,
) -> Retrieval | None:
    """`modules` has the folder of each of sentence-transformers' modules, by its class."""
    is_causal = not arch.bert and config.get("is_causal") is not False
    pooling, settings = "last" if is_causal else "first", read(SETTINGS_FILE)
    if "SequenceClassification" in str(config.get("architectures")):
        _expect(task, "score")
        if (count := len(read_group(config, "id2label")) or config.get("num_labels", 2)) != 1:
            raise StartError(f"config.json: a reranker has one label, and this model has {count}")
        activation = settings.get("activation_fn") or config.get(
            "sbert_ce_default_activation_function"
        )
        activation = read_group(config, "sentence_transformers").get("activation_fn", activation)
        return Retrieval(
            "scorer", pooling, is_causal, "Identity" not in str(activation), _longest(arch, read)
        )
    is_named = "LogitScore" in modules or "qwen3-reranker" in name.lower()
    if not arch.bert and (task == "score" or (task == "auto" and is_named)):
        return Retrieval("judge", pooling, is_causal)
    if not arch.bert and task != "embed" and (task == "generate" or "Pooling" not in modules):
        return None
    _expect(task, "embed")
    for module in modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise StartError(f"{MODULES_FILE}: the module {module} is not supported")
    own, prefix = (
        read("sentence_bert_config.json"),
        read_group(settings, "prompts").get(str(settings.get("default_prompt_name")), ""),
    )
    if "Pooling" in modules:
        pooling = _read_pooling(read, f"{modules['Pooling']}/config.json", bool(prefix))
    longest = _longest(arch, read)
    normalises = not modules or "Normalize" in modules
    return Retrieval(
        "embedder", pooling, is_causal, normalises, longest, prefix, bool(own.get("do_lower_case"))
    )


def _longest(arch: Architecture, read: Callable[[str], dict[str, Any]]) -> int:
    """Since version 6 sentence-transformers keeps it with the tokenizer, where 1e30 means none."""
    usual = read("tokenizer_config.json").get("model_max_length")
    usual = usual if type(usual) is int and 0 < usual < arch.max_positions else arch.max_positions
    return read_count(read("sentence_bert_config.json"), "max_seq_length", usual)


def _expect(task: str, own: str) -> None:
    if task not in ("auto", own):
        raise StartError(f"--task {task} does not fit this model, whose task is {own}")


def _read_pooling(read: Callable[[str], dict[str, Any]], name: str, has_prefix: bool) -> str:
    keys = read(name)
    flags = [
        key.removeprefix("pooling_mode_")
        for key in keys
        if key.startswith("pooling_mode_") and keys[key]
    ]
    mode = str(keys.get("pooling_mode") or " and ".join(flags))
    if mode not in _POOLINGS:
        raise StartError(f"{name}: pooling by {mode or 'nothing'} is not supported")
    if has_prefix and keys.get("include_prompt") is False:
        raise StartError(f"{name}: include_prompt = false is not supported")
    return _POOLINGS[mode]
