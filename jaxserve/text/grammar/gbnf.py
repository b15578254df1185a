"""llama.cpp's GBNF as Lark, in time that grows only with the grammar's length."""

import contextlib
import graphlib
from collections.abc import Iterator

from llguidance import gbnf_to_lark as gbnf


def as_lark(source: str) -> str:
    """`source` is Lark or GBNF."""
    if gbnf.is_lark_syntax(source):
        return source
    rules = gbnf.GrammarParser().parse(source)
    # `resolve` passes over all rules until it finds no new terminal. In this order, one pass does.
    order = graphlib.TopologicalSorter({name: set(_names(rule)) for name, rule in rules.items()})
    with contextlib.suppress(graphlib.CycleError):  # no rule that reaches a cycle is a terminal
        order.prepare()
    ordered: dict[str, gbnf.RuleNode] = {}
    while names := order.get_ready():
        ordered |= {name: rules[name] for name in names if name in rules}
        order.done(*names)
    gbnf.resolve(ordered | rules)
    return "\n".join(map(str, rules.values()))


def _names(node: gbnf.ASTNode) -> Iterator[str]:
    if isinstance(node, gbnf.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _names(child)
