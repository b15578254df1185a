"""The reasoning efforts that a chat template takes, and the nearest one for each of the others."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

from jaxserve.errors import RequestError
from jaxserve.text.chat.template import ChatTemplate

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


def nearest_efforts(template: ChatTemplate, trained: Sequence[str] = ()) -> dict[str, str]:
    """`trained` has those that the model knows, if its template prints whatever it is given.

    A tie goes to the higher effort, and no wish to think becomes `none`.
    """
    if "reasoning_effort" not in template.source:
        return {}
    taken = [each for each in trained or EFFORTS if _takes(template, each)]
    nearest = {}
    for rank, effort in enumerate(EFFORTS):
        options = [each for each in reversed(taken) if each != "none" or effort == "none"]
        distances = [abs(EFFORTS.index(each) - rank) for each in options]
        nearest[effort] = options[distances.index(min(distances))] if options else effort
    return nearest


def _takes(template: ChatTemplate, effort: str) -> bool:
    """Some refuse an effort that they do not know, and some take it for their highest."""

    def prompt(value: str) -> str | None:
        variables = {"reasoning_effort": value, "enable_thinking": effort != "none"}
        try:
            return template.render([{"role": "user", "content": "Hi"}], variables=variables)
        except RequestError:
            return None

    is_named = re.search(f"[\"']{effort}[\"']", template.source) is not None
    return (found := prompt(effort)) is not None and (is_named or found != prompt("unheard"))
