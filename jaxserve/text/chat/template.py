"""Render messages with the model's own Jinja template, as transformers would.

`ChatTemplate` renders. `GuardedTemplate` keeps a client's text from becoming special tokens.
"""

import contextlib
import json
import string
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxserve.errors import RequestError, StartError
from jaxserve.text.cancellation import check_wanted
from jaxserve.text.tokenizer.tokenizer import Tokenizer

RenderWith = Callable[["ChatTemplate"], str]
_ENDS_OF_LITERALS = ("'", '"', "\\", "{{", "{%")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers. Here it is only its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """`json.dumps` as a filter. Jinja's sorts keys and escapes HTML, unlike any training data."""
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
        """A copy with `change` applied to its source and to each of its special tokens."""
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
            if len(cause := str(error)) > 500:  # cut so that no part of the quoting nonce leaks
                cause = cause[:500].rstrip(string.digits)
            raise RequestError("messages", f"the chat template refused them: {cause}") from error
        return "".join(pieces)


class GuardedTemplate:
    """Renders a prompt in which only the template's own special tokens count as tokens.

    Quoting a client's strings is not enough. A template may put brackets around one, or delete a
    word from its middle, and so complete a token. So the tokens in the template's source are
    replaced by marks, and any token that a prompt then has is text.

    `exempt` tokens are written by our own code. `probes` reveal those that the template builds.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        exempt: Collection[str],
        probes: Iterable[RenderWith],
    ) -> None:
        self._tokenizer, self._quoting = tokenizer, tokenizer.quoting
        self._marked = template.rewritten(lambda text: self._quoting.marked(text, exempt))
        self._exempt = {*exempt, *self._tokens_built_in(self._marked.source)}
        for probe in probes:
            with contextlib.suppress(RequestError):
                prompt = probe(self._marked)
                self._exempt.update(token for token in self._quoting.tokens if token in prompt)

    def prompt(self, render_with: RenderWith, window: int | None) -> str:
        try:
            prompt = render_with(self._marked)
        except RequestError as error:
            raise RequestError(error.param, self._quoting.unquoted(error.reason)) from None
        self._tokenizer.check_length(len(self._quoting.unquoted(prompt)), "messages", window)
        return self._quoting.unmarked(self._quoting.quoted([prompt], self._exempt)[0])

    def _tokens_built_in(self, source: str) -> list[str]:
        """The tokens that a template may build from pieces, as Phi's does: '<|' + role + '|>'."""
        starts = {token[:end] for token in self._quoting.tokens for end in range(2, len(token))}
        pieces = [
            start
            for start in starts
            if start[:2] in source and any(start + end in source for end in _ENDS_OF_LITERALS)
        ]
        return [token for token in self._quoting.tokens if token.startswith(tuple(pieces))]
