"""The target's states that a chain drafter will read in later steps."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.config import PAGE_TOKENS
from jaxserve.models.views import StepView


class TargetStates(NamedTuple):
    """Each KV page has the state of its newest token.

    So a request finds the state before its next token in its own pages, even after a prefix hit.
    """

    by_page: Array  # [N, state_width]
    by_node: Array  # [max nodes, state_width], of the last step's decodes and drafts

    def newest(self, view: StepView) -> Array:
        """The state before each row's first token, [R, state_width]."""
        rows = view.whole.rows
        column = jnp.maximum(rows.context_len - rows.query_len - 1, 0) // PAGE_TOKENS
        pages = rows.page_table.at[jnp.arange(len(column)), column].get(mode="clip")
        return self.by_page.at[pages].get(mode="clip")

    def after(self, view: StepView, states: Array) -> tuple["TargetStates", Array]:
        """Record a step's states, [T, state_width]. Also return the state before each token.

        The pages of a row with drafts are left wrong, until `keep` knows which drafts stay.
        """
        rows, token = view.whole.rows, jnp.arange(len(states))
        states = states.astype(self.by_page.dtype)
        # Without the barrier, XLA would copy the array to keep its old values.
        old, by_page = lax.optimization_barrier((self.newest(view), self.by_page))
        first = jnp.where(rows.query_len > 0, rows.query_start, 2 * len(states) + 1)
        is_last = jnp.zeros(len(states), bool).at[first + rows.query_len - 1].set(True, mode="drop")
        by_node = self.by_node.at[: len(states)].set(states[: len(self.by_node)])
        new = TargetStates(by_page, by_node).written(view.whole.write_at, is_last, states)

        # A row that starts a page may follow one that another row of this step has just filled.
        starts_page = (rows.context_len - rows.query_len) % PAGE_TOKENS == 0
        newest = jnp.where(starts_page[:, None], new.newest(view), old)
        parent = token - 1 - jnp.where(view.positions == view.fork, view.gap, 0)
        before = states[parent].at[first].set(newest, mode="drop")
        return new, jnp.where((view.whole.is_live & (view.positions > 0))[:, None], before, 0)

    def written(self, places: Array, is_last: Array, states: Array) -> "TargetStates":
        """Write the states of the tokens that end their page or their row.

        places: i32[T] in the KV pool, past its end for padding; is_last: bool[T].
        """
        page, offset = jnp.divmod(places, PAGE_TOKENS)
        page = jnp.where(is_last | (offset == PAGE_TOKENS - 1), page, len(self.by_page))
        return self._replace(by_page=self.by_page.at[page].set(states, mode="drop"))
