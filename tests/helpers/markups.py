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


def section(calls, call, gap="", tags=None):
    first, last = tags or (BEGIN_CALLS, END_CALLS)
    return first + gap.join(call % dumps(each) for each in calls) + last


def tagged(calls, call, argument, gap=""):
    def arguments(values):
        texts = {key: x if isinstance(x, str) else dumps(x) for key, x in values.items()}
        return "".join(argument % pair for pair in texts.items())

    return gap.join(call % arguments(each) for each in calls)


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
THINK = "<think>{}</think>"
BEGIN_CALLS, END_CALLS, BEGIN_CALL, SEPARATOR, END_CALL = DEEPSEEK_TOKENS = [
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "sep", "call end")
]
DEEPSEEK = Markup(
    " ".join([*DEEPSEEK_TOKENS, "<think>", "</think>"]),
    "{% for m in messages %}{{ m.role }}: {{ m.content or '' }}{% for call in m.tool_calls %}"
    + BEGIN_CALLS
    + "{{ call.function.name + call.function.arguments }}{% endfor %}\n{% endfor %}{{ thinking }}",
    lambda calls: section(calls, f"{BEGIN_CALL}f{SEPARATOR}%s{END_CALL}"),
    THINK,
)
GLM = Markup(
    "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <think> </think>",
    "{# <tool_call></arg_key><arg_value> #}{{ tools }}" + ROLES,
    lambda calls: tagged(
        calls, "<tool_call>f%s</tool_call>", "<arg_key>%s</arg_key><arg_value>%s</arg_value>"
    ),
    THINK,
)
MARKUPS = {
    "deepseek": DEEPSEEK,
    "deepseek-fenced": DEEPSEEK._replace(
        template="{# ```json #}"
        + DEEPSEEK.template.replace("m.tool_calls", "m.tool_calls if m.content is none"),
        calls=lambda calls: section(
            calls, f"{BEGIN_CALL}function{SEPARATOR}f\n```json\n%s\n```{END_CALL}", "\n"
        ),
    ),
    "kimi": Markup(
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|> <think> </think>",
        "{# <|tool_calls_section_begin|> #}{{ tools }}{{ messages[-1].tool_call_id }}" + ROLES,
        lambda calls: section(
            calls,
            "<|tool_call_begin|>functions.f:10<|tool_call_argument_begin|>%s<|tool_call_end|>",
            tags=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        ),
        THINK,
    ),
    "glm": GLM,
    "glm-lines": GLM._replace(
        template="{# <tool_call><arg_key> #}{{ tools }}" + ROLES,
        calls=lambda calls: tagged(
            calls,
            "<tool_call>f\n%s</tool_call>",
            "<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>\n",
            "\n",
        ),
        thought="\n" + THINK,
    ),
    "minimax": Markup(
        "<minimax:tool_call> </minimax:tool_call> <think> </think>",
        "{# <minimax:tool_call> #}{{ tools }}" + ROLES,
        lambda calls: "<minimax:tool_call>\n{}</minimax:tool_call>".format(
            tagged(
                calls, '<invoke name="f">\n%s</invoke>\n', '<parameter name="%s">%s</parameter>\n'
            )
        ),
        THINK,
    ),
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
