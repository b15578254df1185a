"""Grammars for llguidance: written from what a request asks for, compiled once, and copied."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from jaxserve.errors import RequestError
from jaxserve.request import NO_STRUCTURE, Grammar, Structure

# Enough for a newline and deep indentation. Unbounded, a model can pad an object for ever.
BOUNDED_WHITESPACE = r"[ ]|\r?\n[ \t]{0,20}"
ANY_TEXT = "/(?s:.*)/"
MAX_CACHED = 256
MAX_GRAMMAR_CHARACTERS = 2**18


def json_rule(schema: Mapping[str, Any], whitespace: str | None = BOUNDED_WHITESPACE) -> str:
    """The body of a Lark rule for JSON that fits the schema. No keyword is passed over."""
    options: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
    options |= {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def regex_rule(pattern: str) -> str:
    """A pattern that is not text, or ends in half an escape, is left for the compiler to refuse."""
    pattern = pattern.encode(errors="backslashreplace").decode()
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        pattern += "x"  # the converter would drop the backslash
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/" if pattern else '""'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def from_json_schema(
    param: str, schema: Mapping[str, Any], whitespace: str | None = BOUNDED_WHITESPACE
) -> Grammar:
    """Models that think were trained to leave a blank line before they answer."""
    return Grammar(param, f"start: /\\n\\n?/? value\nvalue: {json_rule(schema, whitespace)}")


def from_regex(param: str, pattern: str) -> Grammar:
    return Grammar(param, f"start: {regex_rule(pattern)}", is_exact=True)


def from_choices(param: str, choices: Sequence[str]) -> Grammar:
    return Grammar(param, f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}", (), True)


def from_lark_or_gbnf(param: str, source: str) -> Grammar:
    _check_size(param, source)
    try:
        return Grammar(param, any_to_lark(source), is_exact=True)
    except Exception as error:  # the converter raises the bare Exception
        raise RequestError(param, f"the grammar is neither Lark nor GBNF: {error}") from error


def _check_size(param: str, *sources: str) -> None:
    if sum(map(len, sources)) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            param, f"its grammar is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters"
        )


class GrammarCompiler:
    """Compiling releases the GIL, and belongs on the thread that prepares a request."""

    def __init__(self, tokenizer_path: Path, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self.compile = functools.lru_cache(MAX_CACHED)(self._compile)
        self._eos_ids = eos_ids
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._added_tokens: list[str] = []
        self._obstacle = "it has no EOS token to end a match with"
        try:
            if eos_ids:
                source = tokenizer_path.read_text(encoding="utf-8-sig")
                added = json.loads(source).get("added_tokens") or []
                self._added_tokens = [token["content"] for token in added]
                self._vocabulary = llguidance.LLTokenizer(source, vocab_size, list(eos_ids))
        except (OSError, ValueError) as error:  # the model can still serve other requests
            self._obstacle = f"its tokenizer.json cannot be used: {error}"

    def structure(self, grammar: Grammar | None) -> Structure:
        """For a reply that is nothing but a match of the grammar, if there is one."""
        if grammar is None:
            return NO_STRUCTURE
        self.compile(grammar)  # so that one which cannot be enforced is refused
        return Structure(None, grammar, self._eos_ids, needs_answer=True, is_exact=grammar.is_exact)

    def _compile(self, grammar: Grammar) -> llguidance.LLMatcher:
        """-> a matcher at the grammar's start, which is shared: copy it before use."""
        if self._vocabulary is None:
            raise RequestError(
                grammar.param, f"needs a grammar, and for this model {self._obstacle}"
            )
        _check_size(grammar.param, grammar.lark, *(lark for _, lark in grammar.parts))
        parts = [{"name": name, "lark_grammar": lark} for name, lark in grammar.parts]
        lark = grammar.lark
        if any(token in text for token in self._added_tokens for text in (lark, str(parts))):
            # Forced text is tokenized for the model, here into a token that text cannot match.
            lark += '\n%llguidance {"no_forcing": true}'
        source = json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some grammars only fail here
        if matcher.is_error():
            raise RequestError(grammar.param, f"cannot be enforced: {summarise(matcher)}")
        return matcher


def summarise(matcher: llguidance.LLMatcher) -> str:
    """A failed matcher's complaint, without the excerpt of our own Lark text that follows it."""
    first, *rest = matcher.get_error().splitlines()
    detail = next((line.removeprefix("error:") for line in rest if line.startswith("error:")), "")
    return f"{first:.300}{detail:.200}"
