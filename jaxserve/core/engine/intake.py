"""Make orders into sequences, with all that is slow done away from the engine's thread."""

import functools
import logging
from collections import deque
from collections.abc import Callable
from collections.abc import Sequence as Many

from jaxserve.core.engine import workers
from jaxserve.core.scheduling.sequence import Group, Prompt, Sequence
from jaxserve.errors import INTERNAL, EngineError, log_without_text
from jaxserve.link.messages import Order
from jaxserve.request import Request
from jaxserve.text.grammar.compiler import GrammarCompiler
from jaxserve.text.grammar.matcher import Matching
from jaxserve.text.settings import TextSettings
from jaxserve.text.stop_checker import Watch, has_masks, may_be_cut

logger = logging.getLogger(__name__)

SPARE_GRAMMARS = 64  # compiled for requests that wait. Those behind them take no such memory yet.


def sequences_of(orders: Many[Order]) -> list[Sequence]:
    """The choices of a prompt bring one list of ids between them."""
    group, prompts, sequences = Group(), dict[int, Prompt](), []
    for request_id, request in orders:
        if isinstance(request, Request):
            if (key := id(request.prompt_ids)) not in prompts:
                prompts[key] = Prompt(request)
            sequences.append(Sequence(request, request_id, group, prompts[key]))
    return sequences


class Intake:
    """Gives sequences their watches. It belongs to the engine's thread, to which `post` leads."""

    def __init__(
        self,
        text: TextSettings,
        max_num_seqs: int,
        post: Callable[[Callable[[], None]], None],
        accept: Callable[[list[Sequence], EngineError | None], None],
    ) -> None:
        self._tokenizer, self._compiler = text.tokenizer, GrammarCompiler(text.grammars.vocabulary)
        self._post, self._accept = post, accept
        self._max_compiled = max_num_seqs + SPARE_GRAMMARS
        self._uncompiled: deque[list[Sequence]] = deque()
        self._num_unfinished: dict[Group, int] = {}  # of the requests that have a compiled grammar

    def add(self, sequences: list[Sequence]) -> None:
        requests = [sequence.request for sequence in sequences]
        if any(request.structure.grammar for request in requests):
            self._uncompiled.append(sequences)
            self._compile_more()
        elif any(has_masks(request.structure) or may_be_cut(request) for request in requests):
            self._accept(sequences, self._add_watches(sequences))
        else:
            self._accept(sequences, None)

    def finished(self, sequence: Sequence) -> None:
        if (group := sequence.group) in self._num_unfinished:
            self._num_unfinished[group] -= 1
            if not self._num_unfinished[group]:
                del self._num_unfinished[group]
                self._compile_more()

    def _compile_more(self) -> None:
        while self._uncompiled and len(self._num_unfinished) < self._max_compiled:
            if sequences := [each for each in self._uncompiled.popleft() if not each.is_finished]:
                self._num_unfinished[sequences[0].group] = len(sequences)
                workers.start(self._compile, sequences)

    def _compile(self, sequences: list[Sequence]) -> None:
        self._post(functools.partial(self._accept, sequences, self._add_watches(sequences)))

    def _add_watches(self, sequences: list[Sequence]) -> EngineError | None:
        matchings: dict[int, Matching] = {}
        try:
            for sequence in sequences:
                request, key = sequence.request, id(sequence.request.structure)
                if key not in matchings and has_masks(request.structure):
                    matchings[key] = Matching(request.structure, self._compiler)
                if key in matchings or may_be_cut(request):
                    sequence.watch = Watch(request, self._tokenizer, matchings.get(key))
        except BaseException as error:  # a panic in Rust is not an Exception
            log_without_text(logger, "Preparing a request failed", error)
            return EngineError(INTERNAL)
        return None
