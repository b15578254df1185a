"""A conversation, and the adapter that renders it with whatever template a model has."""

import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxserve.errors import RequestError
from jaxserve.text.chat.history import render_all_messages
from jaxserve.text.chat.reasoning import THINK, find_reasoning_format, nearest_efforts
from jaxserve.text.chat.template import ChatTemplate, GuardedTemplate
from jaxserve.text.chat.tools.call_format import CLOSE_TAG, OPEN_TAG, Message
from jaxserve.text.chat.tools.plain_schemas import Losses
from jaxserve.text.chat.tools.prompting import (
    joined,
    native_format,
    spell_out_tools,
    with_calls_as_text,
)
from jaxserve.text.chat.tools.section_formats import DeepSeekFormat
from jaxserve.text.tokenizer.tokenizer import Tokenizer

_NO_THOUGHT = "<think>\n\n</think>\n\n"
_FALLBACK_TOOL_TAGS = (OPEN_TAG, CLOSE_TAG, "<tool_response>", "</tool_response>")
_SAMPLE_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
_SAMPLE: list[Message] = [
    {"role": "system", "content": "a"},
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]},
    {"role": "tool", "content": "a", "tool_call_id": "a"},
    {"role": "assistant", "content": "a", "reasoning_content": "a"},
    {"role": "user", "content": "a"},
]
_SAMPLE_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "a", "parameters": _SAMPLE_SCHEMA},
}


class Attachment(NamedTuple):
    """The file behind a message part of type `image`. `kind` may say that it is not an image."""

    url: str = ""
    detail: str = "auto"
    kind: str = "image"
    is_from_tool: bool = False  # though it is in a user's message


class Chat(NamedTuple):
    """What a prompt is made from."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]  # of the template
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    continues: bool = False  # the reply goes on from the last message's text
    attachments: Sequence[Attachment] = ()

    @property
    def begun(self) -> str:
        """The text that the reply continues, or "" for a new reply."""
        return str(self.messages[-1]["content"]) if self.continues else ""


class AdaptedTemplate:
    """A chat template, with workarounds for what probing shows that it cannot render.

    `plain` is the template itself, and `native` the tool call format that it teaches, if any.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.plain, self._tokenizer = template, tokenizer
        self.native = native = native_format(template, tokenizer)
        self._efforts = nearest_efforts(template, native.efforts if native else ())
        self._losses = Losses()
        if native:
            greeting = _SAMPLE[1:2]
            self._losses = Losses.of(lambda tool: self.prompt(Chat(greeting, [tool], {}), template))

    @functools.cached_property
    def guarded(self) -> GuardedTemplate:
        """The template, guarded against injected special tokens. No exempt one can end a turn."""
        native, exempt = self.native, [*_FALLBACK_TOOL_TAGS]
        if native and "tool_calls" not in self.plain.source:
            exempt += [*native.tags, native.close_tag]
        if thoughts := find_reasoning_format(self._tokenizer, is_harmony=False):
            exempt += thoughts.tags[:2]
        chats = Chat(_SAMPLE, [_SAMPLE_TOOL], {}), Chat(_SAMPLE[1:2], [], {})
        probes = (functools.partial(self.prompt, chat) for chat in chats)
        return GuardedTemplate(self.plain, self._tokenizer, exempt, probes)

    def prompt(self, chat: Chat, template: ChatTemplate) -> str:
        """Render a chat with `template`, which is `plain` or its copy with marked tokens."""
        messages, variables, native = chat.messages, chat.variables, self.native
        if effort := self._efforts.get(str(variables.get("reasoning_effort"))):
            variables = {**variables, "reasoning_effort": effort}
        if isinstance(native, DeepSeekFormat) and "enable_thinking" in variables:
            variables = {"thinking": variables["enable_thinking"], **variables}

        def render(messages: Sequence[Message]) -> str:
            return template.render(
                messages,
                tools=tools or None,
                add_generation_prompt=chat.add_generation_prompt,
                variables=variables,
            )

        if native and "tool_calls" not in template.source:
            messages = with_calls_as_text(messages, native)
        messages, tools = (
            native.for_template(messages, [*map(self._losses.mended, chat.tools)])
            if native
            else (spell_out_tools(messages, chat.tools), ())
        )
        return fix_surrogates(
            (_continued if chat.continues else render_all_messages)(render, messages)
        )


def _continued(render: Callable[[Sequence[Message]], str], messages: Sequence[Message]) -> str:
    """Render the prompt only up to the end of the last message's text."""
    *earlier, last = messages
    mark = secrets.token_hex(8)
    # The space shows whether the template trims, as it would have trimmed the text's own end.
    last = {**last, "content": joined([last["content"], f"{mark} "], "")}
    prompt, has_mark, rest = render_all_messages(render, [*earlier, last]).rpartition(mark)
    if not has_mark:
        raise RequestError("continue_final_message", "the chat template leaves that message out")
    if isinstance(text := messages[-1]["content"], str) and text.startswith(THINK.open):
        before, empty, after_tag = prompt.rpartition(_NO_THOUGHT + THINK.open)
        if empty and (THINK.open + after_tag).strip() == text.strip():  # the template's own block
            prompt = before + THINK.open + after_tag
    return prompt if rest.startswith(" ") or not text else prompt.rstrip()


def fix_surrogates(text: str) -> str:
    """Replace with U+FFFD each lone surrogate, which a client leaves when it cuts a pair."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
