"""Formats that have one tag, and then all calls as a JSON list. Phi-4-mini's is one."""

import json
from collections.abc import Sequence

from jaxserve.text.chat.tools.call_format import Message
from jaxserve.text.chat.tools.json_format import JsonFormat


class ListFormat(JsonFormat):
    close_tag = ""
    before_name = '{"name": "'
    ending = "}"
    list_end = "]"

    def calls_rule(self, is_parallel: bool) -> str:
        more = '("," " "? call)*' if is_parallel else ""
        return f'{self.bracket_rule()} call {more} "]"'

    def bracket_rule(self) -> str:
        return '" "? "["'

    def listed(self, functions: Sequence[Message]) -> str:
        return ", ".join(map(self._one, functions))


class FunctoolsFormat(ListFormat):
    """functools[{"name": "add", "arguments": {"a": 1}}], where a template teaches it."""

    tags: tuple[str, ...] = ("functools[",)

    def bracket_rule(self) -> str:
        return ""

    def written(self, functions: Sequence[Message]) -> str:
        return f"functools[{self.listed(functions)}]"


class PhiFormat(FunctoolsFormat):
    """Phi-4-mini writes that, or the list between two tokens. Tools go in its system message."""

    tags = ("functools[", "<|tool_call|>")
    words = ("<|/tool_call|>",)

    def calls_rule(self, is_parallel: bool) -> str:
        return f'"["? {super().calls_rule(is_parallel)} {self.spell(self.words[0])}?'

    def written(self, functions: Sequence[Message]) -> str:
        return f"{self.tags[1]}[{self.listed(functions)}]{self.words[0]}"

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        turns = [{**m, "role": "tool_response"} if m["role"] == "tool" else m for m in messages]
        if not tools:
            return turns, ()
        system = turns.pop(0) if turns[0]["role"] == "system" else {"role": "system", "content": ""}
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        return [{**system, "tools": listed}, *turns], ()
