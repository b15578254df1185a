"""Each family's markup on the tiny tokenizer, with a template of our own that shows its signs."""

import json
from collections.abc import Callable
from typing import NamedTuple

from tests.helpers.families import write_family

ROLES = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }} {{ m.tool_calls or '' }}\n{% endfor %}"
)
QUOTE = '<|"|>'


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def bare(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{bare(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(bare, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else dumps(value)


def listed(calls):
    return dumps([{"name": "f", "arguments": call} for call in calls])


class Markup(NamedTuple):
    tokens: str
    template: str
    calls: Callable  # from each one's arguments to the text
    thought: str = ""  # with {} for the reasoning
    content: str = "{}"
    before_calls: str | None = "{}"  # content that calls follow
    is_parallel: bool = True


HARMONY = Markup(
    "<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|call|>",
    "{# <|channel|> #}{{ tools }}" + ROLES + "<|start|>assistant",
    lambda calls: (
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{dumps(calls[0])}"
    ),
    thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    content="<|channel|>final<|message|>{}",
    before_calls="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
    is_parallel=False,
)
MISTRAL = Markup(
    "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
    "{# [TOOL_CALLS] [ARGS] #}{{ tools }}" + ROLES,
    lambda calls: "".join(f"[TOOL_CALLS]f[ARGS]{dumps(call)}" for call in calls),
    thought="[THINK]{}[/THINK]",
)
LLAMA = Markup(
    "<|python_tag|>",
    """{# ipython "parameters": #}{{ tools }}""" + ROLES,
    lambda calls: dumps({"name": "f", "parameters": calls[0]}),
    before_calls=None,
    is_parallel=False,
)
PHI = Markup(
    "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor %}",
    lambda calls: f"functools{listed(calls)}",
)
MARKUPS = {
    "harmony": HARMONY,
    "harmony, recipient first": HARMONY._replace(
        calls=lambda calls: f" to=functions.f<|channel|>commentary json<|message|>{dumps(calls[0])}"
    ),
    "gemma": Markup(
        f"<|tool_call> <tool_call|> {QUOTE} <|channel> <channel|> <|tool_response>",
        "{# <|tool_call> #}{{ tools }}" + ROLES,
        lambda calls: "".join(f"<|tool_call>call:f{bare(call)}<tool_call|>" for call in calls),
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "mistral": MISTRAL,
    "mistral, with ids": MISTRAL._replace(
        calls=lambda calls: MISTRAL.calls(calls).replace("f[ARGS]", "f[CALL_ID]abcDEF123[ARGS]")
    ),
    "mistral, listed": Markup(
        "[TOOL_CALLS]",
        "{# [TOOL_CALLS] #}{{ tools }}" + ROLES,
        lambda calls: (
            "[TOOL_CALLS] "
            + dumps([{"name": "f", "arguments": call, "id": "abcDEF123"} for call in calls])
        ),
    ),
    "llama": LLAMA,
    "llama, tagged": LLAMA._replace(calls=lambda calls: "<|python_tag|>" + LLAMA.calls(calls)),
    "phi": PHI,
    "phi, tagged": PHI._replace(calls=lambda calls: f"<|tool_call|>{listed(calls)}<|/tool_call|>"),
}


def write_marked(name, folder):
    """A random model whose last tokens are the markup's."""
    path = write_family("gpt_oss", folder) / "tokenizer.json"
    source, markup = json.loads(path.read_bytes()), MARKUPS[name]
    kept = source["added_tokens"][:4]
    added = [kept[0] | {"id": at, "content": x} for at, x in enumerate(markup.tokens.split(), 544)]
    path.write_text(json.dumps(source | {"added_tokens": kept + added}))
    (folder / "chat_template.jinja").write_text(markup.template)
    return folder
