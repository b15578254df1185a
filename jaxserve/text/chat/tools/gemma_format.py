"""Gemma 4: <|tool_call>call:add{a:1,note:<|"|>text<|"|>}<tool_call|>. Keys and strings are bare."""

from collections.abc import Callable, Sequence

from jaxserve.text.chat.tools.call_format import (
    CallFormat,
    Message,
    Reader,
    Reading,
    Tool,
    read_until,
)
from jaxserve.text.chat.tools.gemma_grammar import QUOTE, GemmaRules
from jaxserve.text.grammar.lark_writer import literal


class GemmaFormat(CallFormat):
    tags = ("<|tool_call>",)
    close_tag = "<tool_call|>"
    before_name = "call:"
    after_name = "{"
    ending = ""
    words = (QUOTE,)
    stop_words = ("<|tool_response>",)

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{literal(self.before_name + name)} {arguments}"

    def read_name(self) -> Reading:
        yield from read_until(self.before_name)
        return (yield from read_until(self.after_name))

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        """Text beside a call would end the turn that is under way, so it is shown as reasoning."""
        turns = [*messages]
        for index, turn in reversed([*enumerate(messages)]):
            if turn["role"] == "user":
                break
            if turn.get("tool_calls") and turn["content"]:
                text = "\n\n".join(filter(None, [turn.get("reasoning_content"), turn["content"]]))
                turns[index] = {**turn, "content": "", "reasoning": text, "reasoning_content": text}
        return turns, tools

    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        return GemmaRules(rule, tool, self.spell).lines

    def reader(self, tool: Tool) -> Reader:
        return _read


def _read(emit: Callable[[str], None]) -> Reading:
    emit("{")
    open_brackets, is_key = ["{"], True
    while open_brackets:
        character = yield
        if character == QUOTE[0]:
            yield from read_until(QUOTE[1:])
            emit('"')
            yield from read_until(QUOTE, lambda text: emit(literal(text)[1:-1]))
            emit('"')
        elif character in ",:":
            emit(f"{character} ")
        elif character in "{}[]":
            emit(character)
            open_brackets[-1:] = [open_brackets[-1], character] if character in "{[" else []
        elif is_key:
            emit(f"{literal(character + (yield from read_until(':')))}: ")
        elif character == "N":  # the template writes Python's None
            yield from read_until("one")
            emit("null")
        else:
            emit(character)
        is_key = character in "{," and open_brackets[-1] == "{"
