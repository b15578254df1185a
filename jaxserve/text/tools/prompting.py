"""Which call format a chat template teaches, and how to teach one where it does not."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.text.chat_template import ChatTemplate
from jaxserve.text.tools.call_format import CLOSE_TAG, OPEN_TAG, CallFormat
from jaxserve.text.tools.json_format import JsonFormat
from jaxserve.text.tools.xml_format import XmlFormat

Message = Mapping[str, Any]


def native_format(template: ChatTemplate) -> CallFormat | None:
    """None also for a template that lists tools but writes calls in a format of its own."""
    if "tools" not in template.variables or OPEN_TAG not in template.source:
        return None
    return XmlFormat() if "<function=" in template.source else JsonFormat()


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
        functions = (call["function"] for call in message.get("tool_calls", []))
        contents += (_call(each["name"], _dump(each["arguments"])) for each in functions)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        turns.append(({**rest, "role": role}, contents))
    plain: list[Message] = [{**rest, "content": joined(contents)} for rest, contents in turns]
    if not tools:
        return plain
    lines = ["You can call these functions:", *(_dump(tool["function"]) for tool in tools)]
    lines += ["To call one, write its name and its arguments like this:", _call("NAME", "{...}")]
    if plain[0]["role"] == "system":
        lines.insert(0, plain.pop(0)["content"] + "\n")
    return [{"role": "system", "content": "\n".join(lines)}, *plain]


def joined(contents: Sequence[Any], gap: str = "\n") -> Any:
    """One under the other. A content is a string, or a list of parts if it has images."""
    lines = [content for content in contents if content]
    if all(isinstance(line, str) for line in lines):
        return gap.join(lines)
    pieces = [piece for line in lines for piece in (line, gap)][:-1]
    lists = ([{"type": "text", "text": p}] if isinstance(p, str) else p for p in pieces)
    return [part for parts in lists for part in parts]


def _call(name: str, arguments: str) -> str:
    form = JsonFormat
    return f"{OPEN_TAG}{form.before_name}{name}{form.after_name}{arguments}{form.ending}{CLOSE_TAG}"


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
