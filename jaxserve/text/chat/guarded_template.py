"""Tell the special tokens that a template wrote from those that came about in the prompt.

Quoting a client's strings is not enough. A template may put brackets around one, or delete a word
from its middle, and so complete a token. So the tokens in the template's source are replaced by
marks, and any token that a prompt then has is text.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable

from jaxserve.errors import RequestError
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.tokenizer.tokenizer import Tokenizer

Prompting = Callable[[ChatTemplate], str]
_ENDS_OF_LITERALS = ("'", '"', "\\", "{{", "{%")


class GuardedTemplate:
    """`exempt` tokens are written by our own code. `probes` show those that the template builds."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        exempt: Collection[str],
        probes: Iterable[Prompting],
    ) -> None:
        self._tokenizer, self._quoting = tokenizer, tokenizer.quoting
        self._marked = template.rewritten(lambda text: self._quoting.marked(text, exempt))
        self._exempt = {*exempt, *self._begun_in(self._marked.source)}
        for probe in probes:
            with contextlib.suppress(RequestError):
                prompt = probe(self._marked)
                self._exempt.update(token for token in self._quoting.tokens if token in prompt)

    def prompt(self, prompting: Prompting, window: int | None) -> str:
        try:
            prompt = prompting(self._marked)
        except RequestError as error:
            raise RequestError(error.param, self._quoting.unquoted(error.reason)) from None
        self._tokenizer.check_length(len(self._quoting.unquoted(prompt)), "messages", window)
        return self._quoting.unmarked(self._quoting.quoted([prompt], self._exempt)[0])

    def _begun_in(self, source: str) -> list[str]:
        """The tokens that it may build from pieces, as Phi's does with '<|' + role + '|>'."""
        starts = {token[:end] for token in self._quoting.tokens for end in range(2, len(token))}
        pieces = [
            start
            for start in starts
            if start[:2] in source and any(start + end in source for end in _ENDS_OF_LITERALS)
        ]
        return [token for token in self._quoting.tokens if token.startswith(tuple(pieces))]
