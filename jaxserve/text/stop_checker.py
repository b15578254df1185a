"""The core's view of a reply's text: what it must know before it can plan the next step."""

from collections.abc import Sequence

from jaxserve.request import Request, StopCause, Structure
from jaxserve.text.grammar.matcher import GrammarMatcher
from jaxserve.text.output_processor import OutputProcessor
from jaxserve.text.tokenizer.tokenizer import Tokenizer


class StopChecker:
    """Follows one choice's tokens in the core.

    It advances the cursor from which a grammar's or a thinking budget's masks are computed, and
    finds the stop string or full reasoning chunk that ends the reply.
    """

    def __init__(
        self, request: Request, tokenizer: Tokenizer, matcher: GrammarMatcher | None
    ) -> None:
        self.cursor = matcher.cursor() if matcher else None
        self._processor = None
        if may_be_cut(request):
            state = self.cursor.state if self.cursor else None
            self._processor = OutputProcessor(tokenizer, request, state)

    def read(self, token_ids: Sequence[int], cause: StopCause) -> int | None:
        """Take a step's tokens. Returns how many to keep if the text ends the reply, else None."""
        if self.cursor:
            self.cursor.mask = None
        if self._processor:
            update = self._processor.read(token_ids, cause)
            return len(update.token_ids) if update.finish else None
        assert self.cursor
        for token_id in token_ids:
            self.cursor.state.advance(token_id)
        return None


def has_masks(structure: Structure) -> bool:
    """Whether sampling needs token masks, for a grammar or a thinking budget."""
    has_budget = structure.thinking is not None and structure.thinking.budget is not None
    return structure.grammar is not None or has_budget


def may_be_cut(request: Request) -> bool:
    """Whether a stop string or a full reasoning chunk may end the request."""
    thinking = request.structure.thinking
    return bool(request.params.stop or (thinking and thinking.chunk_tokens))
