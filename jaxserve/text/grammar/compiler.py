"""Compile a grammar with llguidance, which may take any time, memory and stack that it needs.

A request's grammar is first compiled in a sandbox. Only one that passes is compiled in the core.
"""

import contextlib
import functools
import graphlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import llguidance
from llguidance import gbnf_to_lark as gbnf

from jaxserve.errors import RequestError
from jaxserve.request import Grammar
from jaxserve.text.grammar.forcing import Scout, Spelling
from jaxserve.text.grammar.lark_writer import MAX_GRAMMAR_CHARACTERS, MAX_WIDTH, check_size

MAX_LARK_CHARACTERS = 4 * MAX_GRAMMAR_CHARACTERS  # a tool's rules are longer than its schema
_HTML = re.compile(r"</?(?!think>)[a-z]+[1-6]?>")
_ROW_ITEMS = 4 * MAX_WIDTH + 1000  # an optional property takes four
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=_ROW_ITEMS, step_max_items=40 * _ROW_ITEMS, verbose_errors=False
)


class Vocabulary(NamedTuple):
    source: str  # of tokenizer.json
    size: int
    eos_ids: Sequence[int]


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        source, size, eos_ids = vocabulary
        self._eos_ids, self.num_mask_words = eos_ids, -(-size // 32)
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._added_tokens: list[str] = []
        self._unusable_reason = "it has no EOS token to end a match with"
        try:
            if eos_ids:
                tokenizer_json = _for_llguidance(json.loads(source), size)
                self._added_tokens = [token["content"] for token in tokenizer_json["added_tokens"]]
                self._vocabulary = llguidance.LLTokenizer(
                    json.dumps(tokenizer_json), size, list(eos_ids)
                )
        except ValueError as error:  # the model can still serve other requests
            self._unusable_reason = f"its tokenizer.json cannot be used: {error}"

    def checked(self, grammar: Grammar) -> Grammar:
        """The grammar as Lark, or a RequestError if it cannot be enforced."""
        if grammar.may_be_gbnf:
            try:
                grammar = grammar._replace(lark=as_lark(grammar.lark), may_be_gbnf=False)
            except (RecursionError, MemoryError):
                raise
            except Exception as error:  # the converter raises the bare Exception
                reason = f"the grammar is neither Lark nor GBNF: {error!s:.300}"
                raise RequestError(grammar.param, reason) from error
        self.compile(grammar)
        return grammar

    def compile(self, grammar: Grammar, *, forces: bool = True) -> llguidance.LLMatcher:
        """Compile a grammar, and return a matcher at its start. This releases the GIL."""
        if self._vocabulary is None:
            raise RequestError(
                grammar.param, f"needs a grammar, and for this model {self._unusable_reason}"
            )
        lark, texts = grammar.lark, [grammar.lark, *(lark for _, lark in grammar.parts)]
        check_size(grammar.param, sum(map(len, texts)), MAX_LARK_CHARACTERS)
        parts = [{"name": name, "lark_grammar": lark} for name, lark in grammar.parts]
        if not forces or any(token in text for token in self._added_tokens for text in texts):
            # Forced text would be tokenized into an added token, which a literal cannot match.
            lark += '\n%llguidance {"no_forcing": true}'
        source = json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some grammars only fail here
        if matcher.is_error():
            raise RequestError(grammar.param, f"cannot be enforced: {summarise(matcher)}")
        return matcher

    def scout(self, grammar: Grammar) -> Scout | None:
        """A scout for a grammar that could force a very long text, and None for any other."""
        if not grammar.may_force_far:
            return None
        return Scout(self.compile(grammar, forces=False), self._probe_tokens)

    @functools.cached_property
    def _probe_tokens(self) -> Spelling:
        assert self._vocabulary
        return Spelling(self._vocabulary, self._eos_ids)


def _for_llguidance(tokenizer_json: dict[str, Any], size: int) -> dict[str, Any]:
    """Drop from tokenizer.json the added tokens that llguidance would mishandle.

    Gemma 3 has a token beyond its model's table, and HTML tags that would count as special.
    """
    words = tokenizer_json["model"].get("vocab")

    def is_kept(token: dict[str, Any]) -> bool:
        is_html = _HTML.fullmatch(token["content"]) and token["content"] in words
        return token["id"] < size and (token["special"] or not is_html)

    return tokenizer_json | {
        "added_tokens": [*filter(is_kept, tokenizer_json.get("added_tokens") or [])]
    }


def summarise(matcher: llguidance.LLMatcher) -> str:
    """A failed matcher's error, without the excerpt of our own Lark text that follows it."""
    first, *rest = matcher.get_error().splitlines()
    if "symbols.len() < u16::MAX" in first:
        return "its grammar is over the limit of 65,525 symbols"
    first = re.sub(r"^at \d+\(\d+\): (?=failed to compile JSON)|; consider making .*", "", first)
    detail = next((line.removeprefix("error:") for line in rest if line.startswith("error:")), "")
    return f"{first.removesuffix(' <non-verbose/>'):.300}{detail:.200}"


def as_lark(source: str) -> str:
    """Convert llama.cpp's GBNF to Lark, in linear time. A source that is Lark is returned as is."""
    if gbnf.is_lark_syntax(source):
        return source
    rules = gbnf.GrammarParser().parse(source)
    # `resolve` passes over all rules until it finds no new terminal. In this order, one pass does.
    order = graphlib.TopologicalSorter(
        {name: set(_referenced_rules(rule)) for name, rule in rules.items()}
    )
    with contextlib.suppress(graphlib.CycleError):  # no rule that reaches a cycle is a terminal
        order.prepare()
    ordered: dict[str, gbnf.RuleNode] = {}
    while names := order.get_ready():
        ordered |= {name: rules[name] for name in names if name in rules}
        order.done(*names)
    gbnf.resolve(ordered | rules)
    return "\n".join(map(str, rules.values()))


def _referenced_rules(node: gbnf.ASTNode) -> Iterator[str]:
    if isinstance(node, gbnf.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _referenced_rules(child)
