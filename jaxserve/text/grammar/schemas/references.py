"""Find what a `$ref` names within its own document. Nothing is ever fetched."""

import functools
import urllib.parse
from collections.abc import Mapping
from typing import Any


class References:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root

    def target(self, ref: str, base: Any) -> tuple[Any, Any]:
        """Resolve `ref`, and return the target (None if there is none) and the target's base.

        A base is the nearest enclosing schema with an `$id`.
        """
        address, _, fragment = urllib.parse.unquote(ref).partition("#")
        if address:
            base = self._named.get(address, self._named.get(address.rpartition("/")[2]))
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}"), base
        if (target := _pointed_at(base, fragment)) is None and not address:
            return _pointed_at(self._root, fragment), self._root
        return target, base

    @functools.cached_property
    def _named(self) -> dict[str, Any]:
        """The document's schemas, by their ids and anchors."""
        named: dict[str, Any] = {}
        pending: list[Any] = [self._root]
        while pending:
            if isinstance(part := pending.pop(), list):
                pending += part
            elif isinstance(part, Mapping):
                pending += part.values()
                for key, start in {
                    "$id": "",
                    "id": "",
                    "$anchor": "#",
                    "$dynamicAnchor": "#",
                }.items():
                    if isinstance(name := part.get(key), str):
                        name = start + name.removesuffix("#")
                        named[name] = part
                        named.setdefault(name.rpartition("/")[2], part)
        return named


def _pointed_at(part: Any, pointer: str) -> Any:
    """Follow a JSON pointer. None if it leads nowhere."""
    for step in pointer.split("/")[1:]:
        if isinstance(part, list):
            part = {str(index): item for index, item in enumerate(part)}
        if not isinstance(part, Mapping):
            return None
        part = part.get(step.replace("~1", "/").replace("~0", "~"))
    return part
