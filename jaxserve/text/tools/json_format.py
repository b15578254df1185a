"""Qwen2.5 and Qwen3: {"name": "add", "arguments": {"a": 1}}."""

from collections.abc import Callable

from jaxserve.text.grammar import json_rule
from jaxserve.text.tools.call_format import CallFormat, Reading, Tool, read_until


class JsonFormat(CallFormat):
    before_name = '\n{"name": "'
    after_name = '", "arguments": '
    ending = "}\n"
    no_arguments = "{}"

    def argument_rules(self, rule: str, tool: Tool) -> list[str]:
        return [f"{rule}: {json_rule({**tool.parameters, 'type': 'object'})}"]

    def read_arguments(self, tool: Tool, emit: Callable[[str], None]) -> Reading:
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
