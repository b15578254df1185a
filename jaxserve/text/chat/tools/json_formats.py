"""The formats that write a tool call as JSON: Qwen's, Phi's, Llama's and Mistral's."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from jaxserve.text.chat.tools.call_format import (
    CallFormat,
    Message,
    Reader,
    Reading,
    Tool,
    ToolUse,
    any_of,
    one_call_per_message,
    read_until,
)
from jaxserve.text.grammar.lark_writer import ANY_TEXT, literal
from jaxserve.text.grammar.schemas.json_grammar import JsonRules

_LLAMA_OPENINGS = ("{", '{"type": "function", ')
_SPACE = r"/[\s\x1c-\x1f]*/"  # what Python calls space
MISTRAL_TAG, _CALL_ID, _MISTRAL_ID = "[TOOL_CALLS]", "[CALL_ID]", "[A-Za-z0-9]{9}"


class JsonFormat(CallFormat):
    """Qwen2.5 and Qwen3: {"name": "add", "arguments": {"a": 1}} between two tags."""

    before_name = '\n{"name": "'
    after_name = '", "arguments": '
    ending = "}\n"

    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        rules = JsonRules(rule, tool.parameters, is_ordered=tool.is_ordered)
        value = rules.value({**tool.parameters, "type": "object"})
        return [f"{rule}: {value}", *rules.lines]

    def render_calls(self, functions: Sequence[Message]) -> str:
        return "\n".join(
            self.tags[0] + self._render_call(each) + self.close_tag for each in functions
        )

    def _render_call(self, function: Message) -> str:
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        return f"{self.before_name}{function['name']}{self.after_name}{arguments}{self.ending}"

    def reader(self, tool: Tool) -> Reader:
        return self._read

    def _read(self, emit: Callable[[str], None]) -> Reading:
        """Read a JSON object by counting braces outside strings, which may hold the closing tag."""
        yield from read_until("{")
        emit("{")
        depth, in_string = 1, False
        while depth:
            emit(character := (yield))
            if character == "\\":
                emit((yield))
            elif character == '"':
                in_string = not in_string
            elif not in_string:
                depth += (character == "{") - (character == "}")
        yield from read_until(self.ending)


class ListFormat(JsonFormat):
    """The base of formats that have one tag, and then all calls as a JSON list."""

    close_tag = ""
    before_name = '{"name": "'
    ending = "}"
    list_end = "]"

    def calls_rule(self, is_parallel: bool) -> str:
        more = '("," " "? call)*' if is_parallel else ""
        return f'{self.bracket_rule()} call {more} "]"'

    def bracket_rule(self) -> str:
        return '" "? "["'

    def render_list(self, functions: Sequence[Message]) -> str:
        return ", ".join(map(self._render_call, functions))


class FunctoolsFormat(ListFormat):
    """functools[{"name": "add", "arguments": {"a": 1}}], where a template teaches it."""

    tags: tuple[str, ...] = ("functools[",)

    def bracket_rule(self) -> str:
        return ""

    def render_calls(self, functions: Sequence[Message]) -> str:
        return f"functools[{self.render_list(functions)}]"


class PhiFormat(FunctoolsFormat):
    """Phi-4-mini: functools[...], or the list between two tokens. Tools go in a system message."""

    tags = ("functools[", "<|tool_call|>")
    words = ("<|/tool_call|>",)

    def calls_rule(self, is_parallel: bool) -> str:
        return f'"["? {super().calls_rule(is_parallel)} {self.spell(self.words[0])}?'

    def render_calls(self, functions: Sequence[Message]) -> str:
        return f"{self.tags[1]}[{self.render_list(functions)}]{self.words[0]}"

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        turns = [{**m, "role": "tool_response"} if m["role"] == "tool" else m for m in messages]
        if not tools:
            return turns, ()
        system = turns.pop(0) if turns[0]["role"] == "system" else {"role": "system", "content": ""}
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        return [{**system, "tools": listed}, *turns], ()


class LlamaFormat(JsonFormat):
    """Llama 3: {"name": "add", "parameters": {"a": 1}} is the whole answer, after a tag or not.

    Without the tag, only the name of a tool tells a call from an answer that is JSON.
    """

    tags = ("<|python_tag|>",)
    close_tag = ""
    before_name = '"name": "'
    after_name = '", "parameters": '
    ending = "}"
    follows_text = False

    def starts(self, tools: Sequence[Tool]) -> Sequence[str]:
        return [*self.tags, *(head for tool in tools for head in self._heads(tool.name))]

    def answer_rules(self, use: ToolUse, has_content: bool) -> list[str]:
        other = f" | {'@content' if has_content else 'TEXT'}" if use.choice == "auto" else ""
        return [f"start: {self.spell(self.tags[0])}? call{other}"]

    def call_rule(self, name: str, arguments: str) -> str:
        return f'({" | ".join(map(literal, self._heads(name)))}) {arguments} "}}"'

    def text_rule(self, tools: Sequence[Tool]) -> str:
        return f"{ANY_TEXT} & ~({_SPACE} {any_of(self.starts(tools))} {ANY_TEXT})"

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        return one_call_per_message(messages), tools

    def _heads(self, name: str) -> list[str]:
        return [opening + self.before_name + name + self.after_name for opening in _LLAMA_OPENINGS]


class _Mistral(JsonFormat):
    """The base of Mistral's formats, whose templates take only ids of nine letters and digits."""

    tags = (MISTRAL_TAG,)
    close_tag = ""

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        turns = [dict(message) for message in messages]
        for turn in turns:
            if turn["role"] == "tool":
                turn["tool_call_id"] = _mistral_id(turn.get("tool_call_id"))
            elif calls := turn.get("tool_calls"):
                turn["tool_calls"] = [{**call, "id": _mistral_id(call.get("id"))} for call in calls]
        return turns, tools

    def new_id(self) -> str:
        return uuid.uuid4().hex[:9]


class MistralFormat(_Mistral):
    """Mistral, from its tokenizer's version 11: [TOOL_CALLS]add[ARGS]{"a": 1}."""

    before_name = ending = ""
    after_name = "[ARGS]"
    words = (after_name, _CALL_ID)

    def call_rule(self, name: str, arguments: str) -> str:
        call_id = f"({self.spell(_CALL_ID)} /{_MISTRAL_ID}/)?" if _CALL_ID in self.token_ids else ""
        return f"{literal(name)} {call_id} {self.spell(self.after_name)} {arguments}"

    def read_name(self) -> Reading:
        return (yield from super().read_name()).partition(_CALL_ID)[0]


class MistralListFormat(_Mistral, ListFormat):
    """Mistral, before its tokenizer's version 11: [TOOL_CALLS] and then a JSON list."""

    def call_rule(self, name: str, arguments: str) -> str:
        return super().call_rule(name, f'{arguments} /, "id": "{_MISTRAL_ID}"/?')


def _mistral_id(call_id: Any) -> str:
    """The id itself if Mistral's templates take it, and otherwise a hash of it."""
    if re.fullmatch(_MISTRAL_ID, text := str(call_id)):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
