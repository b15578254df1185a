"""How a model embeds a text or scores a pair, from its config and sentence-transformers' files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from jaxserve.checkpoint.configs.fields import Config, read_count, read_group
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.errors import StartError

MODULES_FILE, SETTINGS_FILE = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"
_POOLINGS = {"cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean"}
_POOLINGS |= {"max": "max", "max_tokens": "max", "lasttoken": "last"}
# Options of sentence-transformers' calls that only shape a batch, or cut what is too long.
_BATCH_OPTIONS = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors", "truncation"}
_BATCH_OPTIONS |= {"max_length", "restore_suffix"}

ReadJson = Callable[[str], dict[str, Any]]


class Module(NamedTuple):
    """One of sentence-transformers' modules."""

    kind: str  # its class
    folder: str


class DenseModule(NamedTuple):
    """A linear layer after the pooling."""

    file_name: str
    in_width: int
    out_width: int
    has_bias: bool
    has_tanh: bool


@dataclass(frozen=True)
class Retrieval:
    """How an embedding model or a reranker prepares a text and reads out its result.

    A "scorer" has a classification head. A "judge" is a language model that is asked whether a
    document fits, and says yes or no.
    """

    kind: Literal["embedder", "scorer", "judge"]
    pooling: str
    is_causal: bool
    is_activated: bool = True  # embeddings are normalised, and scores go through a sigmoid
    max_length: int | None = None
    prefix: str = ""  # of every text or query. A template gets it as the system message.
    lowers_case: bool = False
    truncation_side: str = "right"
    width: int = 1  # of the result
    dimensions: int | None = None  # that an embedding keeps by default
    dense: tuple[DenseModule, ...] = ()

    # Of a decoder that reranks.
    answer_ids: tuple[int, int] | None = None  # a judge's true and false, if not "yes" and "no"
    pad_id: int | None = None  # a scorer reads the last token that is not this
    is_qwen3_reranker: bool = False  # whose prompt is known, though its files may not hold it
    was_trained_on_template: bool = False  # even if that was not written for a query and a document
    template: str | None = None  # chosen when the engine starts
    template_variables: Mapping[str, Any] = field(default_factory=dict, hash=False)


def module_name(class_path: str) -> str:
    """The class name of one of sentence-transformers' modules.

    Any other class keeps its whole path, so that it is not mistaken for one that we support.
    """
    is_standard = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_standard else class_path


def read_retrieval(
    config: Config,
    arch: Architecture,
    listed: Sequence[Module],
    read: ReadJson,
    task: str,
    name: str,
) -> Retrieval | None:
    """How the model embeds or reranks, or None if it is to generate."""
    modules = dict(listed)
    is_qwen3 = "qwen3" in f"{config.get('model_type')}{config.get('architectures')}".lower()
    is_named = is_qwen3 and "qwen3-reranker" in name.lower()
    pools = any(module.endswith("Pooling") for module in modules)
    says_judge = task == "score" or (task == "auto" and (is_named or "LogitScore" in modules))
    if "SequenceClassification" in str(config.get("architectures")):
        _check_task(task, "score")
        head = replace(_read_scorer(config, arch, modules, read), is_qwen3_reranker=is_named)
    elif says_judge and not arch.bert:
        has_qwen3_prompt = is_named or (is_qwen3 and "LogitScore" not in modules)
        head = _read_judge(config, arch, modules, read, has_qwen3_prompt)
    elif arch.bert or task == "embed" or (task != "generate" and pools):
        _check_task(task, "embed")
        head = _read_embedder(config, arch, listed, read)
    else:
        return None
    _check_model_code(config)
    return _with_text_settings(head, arch, read)


def _read_embedder(
    config: Config, arch: Architecture, listed: Sequence[Module], read: ReadJson
) -> Retrieval:
    order = ["Transformer", "Pooling", "Dense", "Normalize"]
    _check_modules(modules := dict(listed), *order)
    if [*listed] != sorted(listed, key=lambda module: order.index(module.kind)):
        raise StartError(f"{MODULES_FILE}: the modules must have the order {', '.join(order)}")
    width, dense = arch.hidden_size, []
    for folder in (folder for kind, folder in listed if kind == "Dense"):
        dense.append(_read_dense(read, folder, width))
        width = dense[-1].out_width
    is_causal, settings = _is_causal(config, arch), read(SETTINGS_FILE)
    pooling = "last" if is_causal else "first"
    if "Pooling" in modules:
        pooling = _read_pooling(read, f"{modules['Pooling']}/config.json", bool(_prefix(read)))
    normalises = not modules or "Normalize" in modules
    head = Retrieval("embedder", pooling, is_causal, normalises, _max_length(arch, read))
    kept = min(read_count(settings, "truncate_dim", width), width)
    return replace(head, width=width, dimensions=kept, dense=tuple(dense))


def _read_dense(read: ReadJson, folder: str, in_width: int) -> DenseModule:
    keys = read(name := f"{folder}/config.json")
    activation = str(keys.get("activation_function", "Tanh")).rpartition(".")[2]
    usual: dict[str, Any] = {"in_features": in_width, "use_residual": False}
    usual |= dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")
    for key in (key for key, value in usual.items() if keys.get(key) not in (value, None)):
        raise StartError(f"{name}: {key} = {keys[key]!s:.80} is not supported")
    if activation not in ("Tanh", "Identity"):
        raise StartError(f"{name}: the activation {activation:.80} is not supported")
    out_width, has_bias = read_count(keys, "out_features"), bool(keys.get("bias", True))
    return DenseModule(
        f"{folder}/model.safetensors", in_width, out_width, has_bias, activation == "Tanh"
    )


def _read_scorer(
    config: Config, arch: Architecture, modules: Mapping[str, str], read: ReadJson
) -> Retrieval:
    _check_modules(modules)
    if (count := len(read_group(config, "id2label")) or config.get("num_labels", 2)) != 1:
        raise StartError(f"config.json: a reranker has one label, and this model has {count}")
    return Retrieval(
        "scorer",
        arch.bert.head_pooling if arch.bert else "last",
        _is_causal(config, arch),
        _has_sigmoid(config, read),
        _max_length(arch, read),
        pad_id=config.get("pad_token_id"),
    )


def _read_judge(
    config: Config,
    arch: Architecture,
    modules: Mapping[str, str],
    read: ReadJson,
    is_qwen3_reranker: bool,
) -> Retrieval:
    _check_modules(modules, "LogitScore")
    if not _is_causal(config, arch):
        raise StartError("config.json: is_causal = false is not supported for this reranker")
    answer_ids = None
    if "LogitScore" in modules:
        answer_ids = _read_answer_ids(read, f"{modules['LogitScore']}/config.json", arch.vocab_size)
    elif not is_qwen3_reranker:
        raise StartError(
            f"--task score: {MODULES_FILE} has no LogitScore module to say which tokens this "
            "language model scores with"
        )
    head = Retrieval("judge", "last", True, _has_sigmoid(config, read))
    return replace(head, answer_ids=answer_ids, is_qwen3_reranker=is_qwen3_reranker)


def _read_answer_ids(read: ReadJson, name: str, vocab_size: int) -> tuple[int, int]:
    keys = read(name)
    for key in ("true_token_id", "false_token_id"):
        if keys.get(key) is None:
            raise StartError(f"{name}: a LogitScore module without {key} is not supported")
        if type(keys[key]) is not int or not 0 <= keys[key] < vocab_size:
            raise StartError(f"{name}: {key} = {keys[key]!r:.80} is not in the vocabulary")
    if (source := keys.get("module_input_name", "causal_logits")) != "causal_logits":
        raise StartError(f"{name}: module_input_name = {source!s:.80} is not supported")
    return keys["true_token_id"], keys["false_token_id"]


def _with_text_settings(head: Retrieval, arch: Architecture, read: ReadJson) -> Retrieval:
    """Add what sentence-transformers does to a text before the model sees it."""
    transformer = read(_TRANSFORMER_FILE)
    has_template = "message" in read_group(transformer, "modality_config")
    if has_template and (arch.bert or head.kind == "embedder"):
        raise StartError(
            f"{_TRANSFORMER_FILE}: modality_config sends texts through a chat template, which is "
            "supported only for a decoder that reranks"
        )
    if transformer.get("do_lower_case") and not arch.bert and head.kind != "embedder":
        raise StartError(f"{_TRANSFORMER_FILE}: do_lower_case is not supported for this reranker")
    calls = read_group(transformer, "processing_kwargs")
    for call in ("common", "text"):
        for key in read_group(calls, call).keys() - _BATCH_OPTIONS:
            raise StartError(f"{_TRANSFORMER_FILE}: processing_kwargs with {key} is not supported")
    return replace(
        head,
        prefix=_prefix(read),
        lowers_case=bool(transformer.get("do_lower_case")),
        truncation_side=read("tokenizer_config.json").get("truncation_side") or "right",
        was_trained_on_template=has_template,
        template_variables=read_group(calls, "chat_template"),
    )


def _check_model_code(config: Config) -> None:
    """Refuse a checkpoint's custom code, which we never run, unless we reproduce its effect.

    Phi-3's is the same as transformers'. gte-Qwen2's only adds `is_causal`.
    """
    reproduced = ["configuration_phi3", "modeling_phi3"] + ["modeling_qwen"] * (
        "is_causal" in config
    )
    for role, target in read_group(config, "auto_map").items():
        module = str(target).rpartition("--")[2].partition(".")[0]
        if role.startswith(("AutoModel", "AutoConfig")) and module not in reproduced:
            remedy = "; set is_causal to what it does" if module == "modeling_qwen" else ""
            raise StartError(
                f"config.json: auto_map names the model's own code, {target!s:.80}, whose effect "
                f"cannot be reproduced{remedy}"
            )


def _check_modules(modules: Mapping[str, str], *supported: str) -> None:
    for module in sorted(modules.keys() - {"Transformer", *supported}):
        raise StartError(f"{MODULES_FILE}: the module {module} is not supported for this task")


def is_bidirectional(config: Config) -> bool:
    return config.get("is_causal") is False or config.get("use_bidirectional_attention") is True


def _is_causal(config: Config, arch: Architecture) -> bool:
    return not (arch.bert or is_bidirectional(config))


def _has_sigmoid(config: Config, read: ReadJson) -> bool:
    """Whether a reranker's score goes through a sigmoid.

    Three versions of sentence-transformers keep the activation in three places.
    """
    activation = (
        read(SETTINGS_FILE).get("activation_fn")
        or read_group(config, "sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (kind := str(activation).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise StartError(f"the reranker's activation_fn, {activation!s:.80}, is not supported")
    return kind == "Sigmoid"


def _prefix(read: ReadJson) -> str:
    settings = read(SETTINGS_FILE)
    return str(read_group(settings, "prompts").get(str(settings.get("default_prompt_name"))) or "")


def _max_length(arch: Architecture, read: ReadJson) -> int:
    """The most tokens of one input.

    Since version 6 sentence-transformers keeps it with the tokenizer, where 1e30 means no limit.
    """
    usual = read("tokenizer_config.json").get("model_max_length")
    usual = usual if type(usual) is int and 0 < usual < arch.max_positions else arch.max_positions
    return read_count(read(_TRANSFORMER_FILE), "max_seq_length", usual)


def _check_task(task: str, model_task: str) -> None:
    if task not in ("auto", model_task):
        raise StartError(f"--task {task} does not fit this model, whose task is {model_task}")


def _read_pooling(read: ReadJson, name: str, has_prefix: bool) -> str:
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
