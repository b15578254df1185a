"""Render messages with the model's own Jinja template, as transformers would."""

import json
import string
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxserve.errors import RequestError, StartError
from jaxserve.text.cancellation import check_wanted


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers. Here it is only its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"chat template, line {error.lineno}: {error.message}") from error
        self.source = source
        self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        self._special_tokens = special_tokens

    def rewritten(self, change: Callable[[str], str]) -> "ChatTemplate":
        """With that change to its source and to the tokens that it is given."""
        tokens = {name: change(token) for name, token in self._special_tokens.items()}
        return ChatTemplate(change(self.source), tokens)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        context = {
            "documents": None,
            **self._special_tokens,
            "add_generation_prompt": add_generation_prompt,
            **(variables or {}),
            "messages": messages,
            "tools": tools,
        }
        pieces = []
        try:
            for piece in self._template.generate(context):
                check_wanted()  # some templates take time by the square of the messages
                pieces.append(piece)
        except Exception as error:  # a template is a program, and can fail in any way
            if len(cause := str(error)) > 500:  # with no half of a quoted token's secret
                cause = cause[:500].rstrip(string.digits)
            raise RequestError("messages", f"the chat template refused them: {cause}") from error
        return "".join(pieces)
