"""Which call format a chat template teaches, and how to teach one where it does not."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.chat.tools.call_format import OPEN_TAG, CallFormat, Message
from jaxserve.text.chat.tools.gemma_format import GemmaFormat
from jaxserve.text.chat.tools.harmony_format import HarmonyFormat
from jaxserve.text.chat.tools.json_formats import (
    MISTRAL_TAG,
    FunctoolsFormat,
    JsonFormat,
    LlamaFormat,
    MistralFormat,
    MistralListFormat,
    PhiFormat,
)
from jaxserve.text.chat.tools.section_formats import (
    DeepSeekFormat,
    FencedDeepSeekFormat,
    KimiFormat,
)
from jaxserve.text.chat.tools.xml_format import GlmFormat, GlmLinesFormat, MiniMaxFormat, XmlFormat
from jaxserve.text.grammar.channels import CHANNEL
from jaxserve.text.tokenizer.tokenizer import Tokenizer

# Each format, and the strings that identify its templates. The first that matches is taken.
_SIGNS: list[tuple[type[CallFormat], tuple[str, ...]]] = [
    (XmlFormat, (OPEN_TAG, "<function=")),
    (GlmFormat, (GlmFormat.after_key,)),
    (GlmLinesFormat, (GlmFormat.before_key,)),
    (MiniMaxFormat, MiniMaxFormat.tags),
    (KimiFormat, KimiFormat.tags),
    (JsonFormat, (OPEN_TAG,)),
    (GemmaFormat, GemmaFormat.tags),
    (MistralFormat, (MISTRAL_TAG, "[ARGS]")),
    (MistralListFormat, (MISTRAL_TAG,)),
    (LlamaFormat, ("ipython", '"parameters": ')),
    (FunctoolsFormat, FunctoolsFormat.tags),
]
_EXAMPLE = '<tool_call>\n{"name": "NAME", "arguments": {...}}\n</tool_call>'


def native_format(template: ChatTemplate, tokenizer: Tokenizer) -> CallFormat | None:
    """Detect the template's tool call format. None if it has none, or one that we lack."""
    source, token_id = template.source, tokenizer.added_token_id
    if CHANNEL in source and None not in map(token_id, HarmonyFormat.words[:4]):
        return HarmonyFormat(token_id)
    if "<|/tool|>" in source and "tools" not in template.variables:
        return PhiFormat(token_id)
    if DeepSeekFormat.tags[0] in source and None not in map(token_id, DeepSeekFormat.words):
        form = FencedDeepSeekFormat if "```json" in source else DeepSeekFormat
        dumps_json = re.search(r"arguments\W*\| *tojson", source) is not None
        return form(token_id, prints_tools="tools" in template.variables, dumps_json=dumps_json)
    kinds = (kind for kind, signs in _SIGNS if all(sign in source for sign in signs))
    kind = next(kinds, None) if "tools" in template.variables else None
    return kind(token_id) if kind else None


def with_calls_as_text(messages: Sequence[Message], call_format: CallFormat) -> list[Message]:
    """Move past calls into their messages' content, for a template that prints only content."""
    turns = [dict(message) for message in messages]
    for turn in turns:
        functions = [call["function"] for call in turn.get("tool_calls", ())]
        if functions and (text := call_format.render_calls(functions)):
            del turn["tool_calls"]
            turn["content"] = joined([turn["content"], text])
    return [*turns]


def spell_out_tools(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    """The conversation in plain system, user and assistant text, with calls in the JSON format."""
    turns: list[tuple[Message, list[Any]]] = []  # each one's other keys, and its contents
    for message in messages:
        role, contents = message["role"], [message["content"]]
        if role == "tool":
            role, contents = "user", ["<tool_response>", *contents, "</tool_response>"]
            if turns and turns[-1][0]["role"] == "user":  # some templates insist on alternation
                earlier = turns.pop()[1]
                earlier += contents
                contents = earlier
        functions = (call["function"] for call in message.get("tool_calls", ()))
        contents.append(JsonFormat().render_calls([*functions]))
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        turns.append(({**rest, "role": role}, contents))
    plain: list[Message] = [{**rest, "content": joined(contents)} for rest, contents in turns]
    if not tools:
        return plain
    lines = ["You can call these functions:", *(_dump(tool["function"]) for tool in tools)]
    lines += ["To call one, write its name and its arguments like this:", _EXAMPLE]
    if plain[0]["role"] == "system":
        lines.insert(0, plain.pop(0)["content"] + "\n")
    return [{"role": "system", "content": "\n".join(lines)}, *plain]


def joined(contents: Sequence[Any], gap: str = "\n") -> Any:
    """Join message contents with `gap`. Each is a string, or a list of parts if it has images."""
    lines = [content for content in contents if content]
    if all(isinstance(line, str) for line in lines):
        return gap.join(lines)
    pieces = [piece for line in lines for piece in (line, gap)][:-1]
    lists = ([{"type": "text", "text": p}] if isinstance(p, str) else p for p in pieces)
    return [part for parts in lists for part in parts]


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
