"""How many tokens a text, or each of a pair, keeps when the input is too long."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from jaxserve.errors import RequestError

T = TypeVar("T")


class Truncation(NamedTuple):
    longest: int  # tokens of a whole input
    may_cut_any: bool  # or only a text that has a limit of its own
    limits: Sequence[int]  # of each text, or 0
    keeps_end: bool = False

    def counts(self, lengths: Sequence[int], room: int) -> list[int]:
        """-> the tokens that each text keeps, which are over `room` if it may not be cut to fit.

        The longer text is cut first, and then both alike.
        """
        limited = [min(n, limit or n) for n, limit in zip(lengths, self.limits, strict=True)]
        if sum(limited) <= room:
            return limited
        if room < len(lengths):
            if self.may_cut_any:
                cause = f"{self.longest} tokens leave no room beside the model's own"
                raise RequestError("truncate_prompt_tokens", cause)
            return limited
        fitted = limited.copy()
        for rank, index in enumerate(sorted(range(len(limited)), key=limited.__getitem__)):
            fitted[index] = min(limited[index], room // (len(limited) - rank))
            room -= fitted[index]
        is_allowed = self.may_cut_any or all(
            limit or count == whole
            for limit, count, whole in zip(self.limits, fitted, limited, strict=True)
        )
        return fitted if is_allowed else limited

    def cut(self, items: Sequence[T], count: int) -> Sequence[T]:
        return items[len(items) - count :] if self.keeps_end else items[:count]
