"""Write and compile a request's grammar in a sandbox, and cache the outcome."""

import functools
import hashlib
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable

from jaxserve.errors import RequestError
from jaxserve.request import NO_STRUCTURE, Grammar, Structure
from jaxserve.text.cancellation import wait_for
from jaxserve.text.grammar.compiler import GrammarCompiler, Vocabulary
from jaxserve.text.grammar.lark_writer import MAX_GRAMMAR_CHARACTERS, check_size
from jaxserve.text.grammar.sandbox import MEMORY_BYTES, STACK_BYTES, Overrun, Sandbox
from jaxserve.text.grammar.schemas.json_grammar import JsonAnswer

QUICK_SECONDS, COMPILE_SECONDS = 0.5, 10
MAX_QUICK, MAX_SLOW = 8, 2  # at a time
MAX_CACHED = 256

Verdict = Grammar | RequestError | Overrun


class GrammarChecker:
    """Checks that grammars compile within limits of time, memory and stack.

    A job that is not done quickly starts again in a slow lane, so quick ones never wait long.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._sandbox = Sandbox(functools.partial(GrammarCompiler, vocabulary))
        self._quick, self._slow = threading.Semaphore(MAX_QUICK), threading.Semaphore(MAX_SLOW)
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()  # by the digest of the job

    def structure(self, grammar: Grammar | JsonAnswer | None) -> Structure:
        """Check a grammar, and return the structure of a reply that is only a match of it."""
        if grammar is None:
            return NO_STRUCTURE
        if isinstance(grammar, JsonAnswer):
            return self.written(grammar.param, grammar.checked)
        check_size(grammar.param, len(grammar.lark))
        return self.written(
            grammar.param, functools.partial(GrammarCompiler.checked, grammar=grammar)
        )

    def written(self, param: str, write: Callable[[GrammarCompiler], Grammar]) -> Structure:
        """Run `write` in the sandbox, and return the structure of a reply that matches its result.

        `write` is pickled, and may be slow. `param` is the field to blame if it passes a limit.
        """
        verdict = self._verdict(pickle.dumps(write))
        if isinstance(verdict, Overrun):
            raise RequestError(param, _reason(verdict))
        if isinstance(verdict, RequestError):
            raise pickle.loads(pickle.dumps(verdict))  # a copy, since raising adds a traceback
        eos_ids = self.vocabulary.eos_ids
        return Structure(None, verdict, eos_ids, needs_answer=True, is_exact=verdict.is_exact)

    def _verdict(self, job: bytes) -> Verdict:
        key = hashlib.blake2b(job).digest()
        if (verdict := self._verdicts.pop(key, None)) is None:
            verdict = self._run(job, self._quick, QUICK_SECONDS)
            if verdict is Overrun.TIME:
                verdict = self._run(job, self._slow, COMPILE_SECONDS)
        if not isinstance(verdict, Grammar) or len(verdict.lark) <= MAX_GRAMMAR_CHARACTERS:
            self._verdicts[key] = verdict
        if len(self._verdicts) > MAX_CACHED:
            self._verdicts.popitem(last=False)
        return verdict

    def _run(self, job: bytes, lane: threading.Semaphore, seconds: float) -> Verdict:
        wait_for(lambda timeout: lane.acquire(timeout=timeout))
        try:
            result = self._sandbox.run(job, seconds, niceness=5 * (lane is self._slow))
        finally:
            lane.release()
        if not isinstance(result, Verdict):
            raise result
        return result


def _reason(overrun: Overrun) -> str:
    return {
        Overrun.TIME: f"its grammar takes over the limit of {COMPILE_SECONDS} s to compile",
        Overrun.MEMORY: f"its grammar needs over the limit of {MEMORY_BYTES >> 20} MiB to compile",
        Overrun.PANIC: "llguidance fails on its grammar",
        Overrun.STACK: "its references, rules or groups are nested too deeply to compile within "
        f"the limit of {STACK_BYTES >> 20} MiB of stack",
    }[overrun]
