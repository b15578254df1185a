"""Llama 3: {"name": "add", "parameters": {"a": 1}} is the whole answer, with a tag before or not.

Without the tag, only the name of a tool tells a call from an answer that is JSON.
"""

from collections.abc import Sequence

from jaxserve.text.chat.tools.call_format import Message, Tool, ToolUse, any_of
from jaxserve.text.chat.tools.json_format import JsonFormat
from jaxserve.text.chat.tools.one_by_one import one_by_one
from jaxserve.text.grammar.lark_writer import ANY_TEXT, literal

_OPENINGS = ("{", '{"type": "function", ')
_SPACE = r"/[\s\x1c-\x1f]*/"  # what Python calls space


class LlamaFormat(JsonFormat):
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
        return one_by_one(messages), tools

    def _heads(self, name: str) -> list[str]:
        return [opening + self.before_name + name + self.after_name for opening in _OPENINGS]
