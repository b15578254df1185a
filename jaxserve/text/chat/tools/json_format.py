"""Qwen2.5 and Qwen3: {"name": "add", "arguments": {"a": 1}}."""

import json
from collections.abc import Callable, Sequence

from jaxserve.text.chat.tools.call_format import (
    CallFormat,
    Message,
    Reader,
    Reading,
    Tool,
    read_until,
)
from jaxserve.text.grammar.schemas.any_order import JsonRules


class JsonFormat(CallFormat):
    before_name = '\n{"name": "'
    after_name = '", "arguments": '
    ending = "}\n"

    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        rules = JsonRules(rule, tool.parameters, is_ordered=tool.is_ordered)
        value = rules.value({**tool.parameters, "type": "object"})
        return [f"{rule}: {value}", *rules.lines]

    def written(self, functions: Sequence[Message]) -> str:
        return "\n".join(self.tags[0] + self._one(each) + self.close_tag for each in functions)

    def _one(self, function: Message) -> str:
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        return f"{self.before_name}{function['name']}{self.after_name}{arguments}{self.ending}"

    def reader(self, tool: Tool) -> Reader:
        return self._read

    def _read(self, emit: Callable[[str], None]) -> Reading:
        """Counts braces outside strings, since a string may hold anything, the closing tag too."""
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
