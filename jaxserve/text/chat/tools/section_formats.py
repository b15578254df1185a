"""DeepSeek's and Kimi's formats: one section holds all calls, each between two tokens."""

import itertools
import json
from collections.abc import Callable, Sequence

from jaxserve.text.chat.tools.call_format import Message, Reading, read_until
from jaxserve.text.chat.tools.json_formats import JsonFormat
from jaxserve.text.grammar.lark_writer import literal

# DeepSeek's tokens have wide bars, and low blocks for spaces.
_BEGIN_CALLS, _END_CALLS, _BEGIN_CALL, _SEPARATOR, _END_CALL = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "sep", "call end")
)


class SectionFormat(JsonFormat):
    """`words` has the token that starts a call first, and `close_tag` ends the section."""

    def calls_rule(self, is_parallel: bool) -> str:
        more = "(SPACE? call)*" if is_parallel else ""
        return f"SPACE? call {more} SPACE? {self.spell(self.close_tag)}"

    def read_name(self) -> Reading:
        if (yield from read_until(">")) != self.words[0][1:-1]:
            return None
        head = yield from read_until(self.after_name)
        return head.removeprefix(self.before_name.removeprefix(self.words[0]))

    def read_close(self) -> Reading:
        yield from ()


class DeepSeekFormat(SectionFormat):
    """DeepSeek-V3.1 and later: a name, a separator, and JSON.

    Their published templates do not print the tools, and join a call's arguments on as text.
    """

    tags, close_tag = (_BEGIN_CALLS,), _END_CALLS
    words = _BEGIN_CALL, _SEPARATOR, _END_CALL
    before_name, after_name, ending = words

    def __init__(
        self, token_id: Callable[[str], int | None], *, prints_tools: bool, dumps_json: bool
    ) -> None:
        super().__init__(token_id)
        self._prints_tools, self._dumps_json = prints_tools, dumps_json

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        turns: list[Message] = []
        for turn in messages:
            turns += self._fitted(turn) if turn.get("tool_calls") else [turn]
        if self._prints_tools or not tools:
            return turns, tools
        example = self._render_call({"name": "NAME", "arguments": {"KEY": "VALUE"}})
        lines = ["## Tools", "You can call these functions:"]
        lines += (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        lines += [
            "Write calls like this, one after another:",
            self.tags[0] + example + self.close_tag,
        ]
        if turns[0]["role"] == "system":
            lines.insert(0, turns.pop(0)["content"] + "\n")
        return [{"role": "system", "content": "\n".join(lines)}, *turns], ()

    def _fitted(self, turn: Message) -> list[Message]:
        """A turn with calls, as the template needs it."""
        calls = [{**call, "function": {**call["function"]}} for call in turn["tool_calls"]]
        for function in (call["function"] for call in calls if not self._dumps_json):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return [{**turn, "content": turn["content"] or None, "tool_calls": calls}]


class FencedDeepSeekFormat(DeepSeekFormat):
    """DeepSeek-V3 and R1 put the JSON in a Markdown fence."""

    before_name = f"{_BEGIN_CALL}function{_SEPARATOR}"
    after_name, ending = "\n```json\n", f"\n```{_END_CALL}"

    def _fitted(self, turn: Message) -> list[Message]:
        """R1's template leaves out the calls of a turn that has text, so the text goes first."""
        text = [{"role": "assistant", "content": turn["content"]}] * bool(turn["content"])
        return [*text, *super()._fitted({**turn, "content": None})]


class KimiFormat(SectionFormat):
    """Kimi K2 names a call by its id, which is functions.NAME:N for the chat's Nth call."""

    tags, close_tag = ("<|tool_calls_section_begin|>",), "<|tool_calls_section_end|>"
    words = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    before_name, after_name, ending = f"{words[0]}functions.", words[1], words[2]

    def call_rule(self, name: str, arguments: str) -> str:
        call_id = f"{self.spell(self.words[0])} {literal(f'functions.{name}:')} /[0-9]{{1,6}}/"
        return f"{call_id} {self.spell(self.after_name)} {arguments} {self.spell(self.ending)}"

    def read_name(self) -> Reading:
        call_id = yield from super().read_name()
        return call_id and call_id.rpartition(":")[0]

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        turns, numbers = [dict(message) for message in messages], itertools.count()
        new_ids: dict[str, str] = {}
        for turn in turns:
            if calls := [dict(call) for call in turn.get("tool_calls", ())]:
                turn["tool_calls"] = calls
            for call in calls:
                new_id = f"functions.{call['function']['name']}:{next(numbers)}"
                new_ids[str(call.get("id"))] = call["id"] = new_id
            if turn["role"] == "tool":
                turn["tool_call_id"] = new_ids.get(old := str(turn.get("tool_call_id")), old)
        return turns, tools
