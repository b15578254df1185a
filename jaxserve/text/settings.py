"""What a checkpoint says about text: its tokenizer, template, EOS ids and sampling defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.checkpoint.configs.fields import read_group
from jaxserve.checkpoint.source import TEMPLATES_FOLDER, read_json
from jaxserve.config import EngineConfig
from jaxserve.errors import RequestError, StartError
from jaxserve.text.chat.chat_format import ChatFormat
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.chat.tools.prompting import native_format
from jaxserve.text.decision_prompt import read_decision_tokenizer
from jaxserve.text.grammar.channels import CHANNEL
from jaxserve.text.grammar.checker import GrammarChecker
from jaxserve.text.grammar.compiler import Vocabulary
from jaxserve.text.sampling_defaults import read_sampling_defaults
from jaxserve.text.tokenizer.tokenizer import Tokenizer, read_tokenizer

_GEMMA_EOS = "<eos>"  # its chat models may write it, and their files may list only the end of turn
_HARMONY_END = "<|return|>"
_THOUGHT, _REPLY, _QUESTION = "The thought ends here.", "The reply ends here.", "The next question."


@dataclass(frozen=True)
class TextSettings:
    """What a generative model needs to turn requests into tokens, and tokens into replies."""

    tokenizer: Tokenizer
    grammars: GrammarChecker
    chat: ChatFormat | None
    eos_ids: tuple[int, ...]  # the primary one first
    sampling_defaults: Mapping[str, Any]
    default_max_tokens: int | None


def read_model_text(checkpoint: Checkpoint, config: EngineConfig) -> TextSettings | Tokenizer:
    """Read what a model needs for text. For a pooling model, that is only its tokenizer."""
    if checkpoint.decision:
        return read_decision_tokenizer(checkpoint.folder, checkpoint.decision)
    if checkpoint.is_pooling:
        return read_tokenizer(checkpoint.folder, for_retrieval=True)
    return read_text_settings(checkpoint.folder, config, checkpoint.arch.vocab_size)


def read_text_settings(folder: Path, config: EngineConfig, vocab_size: int) -> TextSettings:
    """Read a generative model's text settings from its folder."""
    path = folder / "tokenizer.json"
    if not path.exists() and config.load_format != "dummy":
        raise StartError(f"{path} is missing")
    tokenizer_config = read_json(folder / "tokenizer_config.json")
    tokenizer = read_tokenizer(folder) if path.exists() else Tokenizer(None)
    special_tokens = read_special_tokens(folder)
    generation = read_json(folder / "generation_config.json")

    listed_eos = generation.get("eos_token_id")
    if listed_eos is None:
        model = read_json(folder / "config.json")
        listed_eos = (read_group(model, "text_config") | model).get("eos_token_id")
    primary_eos = tokenizer.token_id(special_tokens.get("eos_token", ""))
    candidates = [primary_eos, *(listed_eos if isinstance(listed_eos, list) else [listed_eos])]
    eos_ids = [token_id for token_id in candidates if token_id is not None]
    for token_id in eos_ids:
        if not isinstance(token_id, int) or not 0 <= token_id < vocab_size:
            raise StartError(f"eos_token_id {token_id!r} is outside the vocabulary of {vocab_size}")

    source = _template_source(folder, config.chat_template, tokenizer_config)
    default = ChatTemplate(source, special_tokens) if source else None
    tool_source = (
        None if config.chat_template else _named_source(folder, "tool_use", tokenizer_config)
    )
    for_tools = ChatTemplate(tool_source, special_tokens) if tool_source else None
    if default and (call_format := native_format(for_tools or default, tokenizer)):
        eos_ids += filter(None, map(tokenizer.added_token_id, call_format.stop_words))
    templates = [template for template in (default, for_tools) if template]
    ends = [_end_of_turn(template, tokenizer) for template in templates]
    ends += [tokenizer.added_token_id(_GEMMA_EOS)] if templates else []
    eos_ids += [end for end in ends if end is not None and end < vocab_size]
    eos_ids = list(dict.fromkeys(eos_ids))
    grammars = GrammarChecker(Vocabulary(tokenizer.source, vocab_size, eos_ids))
    defaults, default_max_tokens = read_sampling_defaults(generation, config, vocab_size)
    return TextSettings(
        tokenizer=tokenizer,
        grammars=grammars,
        chat=ChatFormat(default, tokenizer, grammars, for_tools) if default else None,
        eos_ids=tuple(eos_ids),
        sampling_defaults=defaults,
        default_max_tokens=default_max_tokens,
    )


def _end_of_turn(template: ChatTemplate, tokenizer: Tokenizer) -> int | None:
    """The control token that the template writes after a reply, which a fine-tune may not list."""
    if CHANNEL in template.source and (end := tokenizer.added_token_id(_HARMONY_END)) is not None:
        return end  # the template ends past replies with <|end|>, which also occurs mid-turn
    first, then = ({"role": "user", "content": text} for text in ("Hello.", _QUESTION))
    reply = {"role": "assistant", "content": _REPLY}
    after = _tokens_between(template, tokenizer, [first, reply, then], _REPLY, _QUESTION)
    # Some tokenizers do not mark theirs as special, so any added token counts if it comes first.
    added = (tokenizer.added_token_id(tokenizer.token(token_id) or "") for token_id in after[:1])
    end = next(filter(tokenizer.is_special, after), next(added, None))
    reasoned = reply | dict.fromkeys(["reasoning_content", "reasoning", "thinking"], _THOUGHT)
    inside = _tokens_between(template, tokenizer, [first, reasoned], _THOUGHT, _REPLY)
    return None if end in inside else end  # one that also closes reasoning would cut the answer


def _tokens_between(
    template: ChatTemplate, tokenizer: Tokenizer, messages: list[Any], start: str, end: str
) -> list[int]:
    """The non-blank tokens that the template writes between the texts `start` and `end`."""
    try:
        rendered = template.render(messages, tools=[], add_generation_prompt=False)
        between = rendered.partition(start)[2].partition(end)[0]
        token_ids = tokenizer.encode(between, add_special_tokens=False)
    except RequestError:  # it takes no such conversation, or there is no tokenizer
        return []
    return [each for each in token_ids if tokenizer.token_bytes(each).strip()]


def read_special_tokens(folder: Path) -> dict[str, str]:
    files = "special_tokens_map.json", "tokenizer_config.json"
    return {
        key: token
        for name in files
        for key, token in _special_tokens(read_json(folder / name)).items()
    }


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Pick out `bos_token` and the like, each stored as a string or an object with `content`."""
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    return {key: token for key, token in tokens.items() if isinstance(token, str)}


def _template_source(
    folder: Path, override: str | None, tokenizer_config: Mapping[str, Any]
) -> str | None:
    """The default chat template. `override` is a template's source, or the path of one."""
    if override and ("{{" in override or "{%" in override):
        return override
    if override:
        return read_template(Path(override).expanduser())
    return _named_source(folder, "default", tokenizer_config)


def _named_source(folder: Path, name: str, tokenizer_config: Mapping[str, Any]) -> str | None:
    """The checkpoint's template called `name`. As in transformers, files override all in JSON."""
    default = folder / "chat_template.jinja"
    path = default if name == "default" else folder / TEMPLATES_FOLDER / f"{name}.jinja"
    if path.exists() or default.exists():
        return read_template(path) if path.exists() else None
    source = (read_json(folder / "chat_template.json") or tokenizer_config).get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}
    return (source if isinstance(source, dict) else {"default": source}).get(name)


def read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartError(f"cannot read the chat template {path} as UTF-8: {error}") from error
    if not text.strip():
        raise StartError(f"the chat template {path} is empty")
    return text
