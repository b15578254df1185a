"""The grammar of an answer that is JSON."""

from typing import NamedTuple

from jaxserve.errors import RequestError
from jaxserve.request import Grammar
from jaxserve.text.grammar.compiler import GrammarCompiler
from jaxserve.text.grammar.lark_writer import BOUNDED_WHITESPACE, check_size, check_width, json_rule
from jaxserve.text.grammar.schemas.alternatives import Schema
from jaxserve.text.grammar.schemas.rewriting import Policy, enforced


class JsonAnswer(NamedTuple):
    """It is sent to the sandbox, and writes its grammar there."""

    param: str
    schema: Schema
    policy: Policy
    whitespace: str | None = BOUNDED_WHITESPACE

    def checked(self, compiler: GrammarCompiler) -> Grammar:
        def compiled(schema: Schema) -> Grammar:
            # Models that think were trained to leave a blank line before they answer.
            lark = f"start: /\\n\\n?/? value\nvalue: {json_rule(schema, self.whitespace)}"
            check_size(self.param, len(lark))
            is_tight = self.whitespace != BOUNDED_WHITESPACE
            return compiler.checked(Grammar(self.param, lark, may_force_far=is_tight))

        check_width(self.param, self.schema)
        try:
            return enforced(self.schema, self.policy, compiled)
        except RequestError as error:
            raise RequestError(self.param, error.reason) from None
