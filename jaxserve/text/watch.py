"""What the core must follow of a reply itself, because the next step depends on it."""

from collections.abc import Sequence

from jaxserve.request import Request, StopCause
from jaxserve.text.grammar_state import GrammarState
from jaxserve.text.output_processor import OutputProcessor
from jaxserve.text.settings import TextSettings


class Watch:
    """A grammar or a thinking budget decides its masks. A stop string or a full chunk ends it."""

    def __init__(self, request: Request, text: TextSettings) -> None:
        """This may compile a grammar, which is slow."""
        grammar = request.structure.grammar
        self.state = GrammarState(request.structure, grammar and text.grammars.compile(grammar))
        self._processor = None
        if _may_be_cut(request):
            self._processor = OutputProcessor(text.tokenizer, request, self.state)

    @staticmethod
    def is_needed(request: Request) -> bool:
        structure = request.structure
        has_budget = structure.thinking is not None and structure.thinking.budget is not None
        return structure.grammar is not None or has_budget or _may_be_cut(request)

    def read(self, token_ids: Sequence[int], cause: StopCause) -> int | None:
        """-> how many of the tokens stay, if the text has ended the reply."""
        if self._processor is None:
            for token_id in token_ids:
                self.state.advance(token_id)
            return None
        update = self._processor.read(token_ids, cause)
        return len(update.token_ids) if update.finish else None


def _may_be_cut(request: Request) -> bool:
    thinking = request.structure.thinking
    return bool(request.params.stop or (thinking and thinking.chunk_tokens))
