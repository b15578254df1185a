"""What the core must follow of a reply itself, because the next step depends on it."""

from collections.abc import Sequence

from jaxserve.request import Request, StopCause, Structure
from jaxserve.text.grammar.matcher import GrammarMatcher
from jaxserve.text.output_processor import OutputProcessor
from jaxserve.text.tokenizer.tokenizer import Tokenizer


class StopChecker:
    """A grammar or a thinking budget decides its masks. A stop string or a full chunk ends it."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, matching: GrammarMatcher | None
    ) -> None:
        self.cursor = matching.cursor() if matching else None
        self._processor = None
        if may_be_cut(request):
            state = self.cursor.state if self.cursor else None
            self._processor = OutputProcessor(tokenizer, request, state)

    def read(self, token_ids: Sequence[int], cause: StopCause) -> int | None:
        """-> how many of the tokens stay, if the text has ended the reply."""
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
    has_budget = structure.thinking is not None and structure.thinking.budget is not None
    return structure.grammar is not None or has_budget


def may_be_cut(request: Request) -> bool:
    thinking = request.structure.thinking
    return bool(request.params.stop or (thinking and thinking.chunk_tokens))
