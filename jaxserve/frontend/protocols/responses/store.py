"""Stored responses, in memory. Each API key sees only its own.

A response holds its whole conversation as a list of items in JSON, so it outlives the responses
that it follows. Those items are shared between the turns, and counted once. An item's id has its
response's id in it, so a reference needs no index.
"""

import functools
import json
import re
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxserve.errors import RequestError
from jaxserve.frontend.client.base import current_caller
from jaxserve.frontend.protocols import executors
from jaxserve.frontend.protocols.aliases import normalise
from jaxserve.frontend.protocols.json_reader import (
    MAX_BODY_BYTES,
    VALUE_BYTES,
    count_values,
    loads,
    read_fields,
)
from jaxserve.frontend.protocols.json_writer import Lazy
from jaxserve.frontend.protocols.reply import Json

MAX_BYTES = 2**29
MAX_AGE_SECONDS = 24 * 3600
ITEM_BYTES = 128  # of Python's own, for each item and each response
LARGE_BYTES = 2**16
MAX_PAGE_ITEMS = 100

_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})(?P<is_input>i?)(?P<index>[0-9]{1,6})")


class Resolved(NamedTuple):
    """A request with its references resolved, and what stores its response, if that is wanted."""

    fields: Json
    keep: Callable[[Json], None] | None = None


class _Stored(NamedTuple):
    body: bytes
    inputs: Sequence[bytes]
    outputs: Sequence[bytes]
    time: float


class _Shelf:
    """One key's responses, oldest first, and the bytes that they take."""

    def __init__(self) -> None:
        self.responses: OrderedDict[str, _Stored] = OrderedDict()
        self.num_bytes = 0
        self._holders: Counter[int] = Counter()  # by each item's identity

    def add(self, response_id: str, stored: _Stored) -> None:
        self.responses[response_id] = stored
        self._count(stored, 1)

    def remove(self, response_id: str) -> None:
        self._count(self.responses.pop(response_id), -1)

    def _count(self, stored: _Stored, change: int) -> None:
        for part in (stored.body, *stored.inputs, *stored.outputs):
            self._holders[id(part)] += change
            is_first_or_last = self._holders[id(part)] == max(change, 0)
            self.num_bytes += change * (8 + is_first_or_last * (len(part) + ITEM_BYTES))
            if not self._holders[id(part)]:
                del self._holders[id(part)]


class ResponseStore:
    """All keys' responses. When it is full, the key that holds the most loses its oldest."""

    def __init__(self) -> None:
        self._shelves: dict[bytes, _Shelf] = {}
        self._lock = threading.Lock()  # long replies are rendered, and so stored, on other threads

    async def resolve(self, fields: Json, hold: Callable[[int], None]) -> Resolved:
        """Put the stored items that a request refers to into its input.

        `hold` is told of the memory that they will take.
        """
        if "extra_body" in fields:  # which may hold the fields that are read here
            fields = await executors.prepared(functools.partial(normalise, fields), None)
        owner, given = current_caller.get().digest, fields.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(items, list):
            return Resolved(fields)  # which its schema refuses
        previous_id = fields.get("previous_response_id") or None
        is_stored = fields.get("store") is not False
        earlier: list[bytes] = []
        if previous_id is not None:
            previous = self._find(owner, previous_id, "previous_response_id")
            earlier = [*previous.inputs, *previous.outputs]
        parts = await executors.prepared(lambda: self._with_references(owner, items), None)
        known = [*earlier, *(part for part in parts if isinstance(part, bytes))]
        if (num_bytes := sum(map(len, known))) > MAX_BODY_BYTES:
            limit = f"the limit of {MAX_BODY_BYTES >> 20} MiB"
            raise RequestError("input", f"the stored items that it refers to are over {limit}", 413)
        if num_bytes > LARGE_BYTES:
            executors.request_executor.set(executors.LARGE)  # for the rest of this request

        def encode() -> tuple[list[bytes], bytes]:
            inputs = [*earlier, *map(_encoded, parts)] if is_stored or known else []
            return inputs, b'{"input":[%s]}' % b",".join(inputs) if known else b""

        inputs, whole = await executors.prepared(encode, None)
        if known:
            hold(
                num_bytes
                + VALUE_BYTES * await executors.prepared(lambda: count_values(whole), None)
            )
            fields = fields | await executors.prepared(lambda: read_fields(whole), None)
        keep = functools.partial(self._keep, owner, inputs) if is_stored else None
        return Resolved(fields, keep)

    def get(self, response_id: str) -> bytes:
        return self._find(current_caller.get().digest, response_id).body

    def delete(self, response_id: str) -> Json:
        self._find(owner := current_caller.get().digest, response_id)
        with self._lock:
            self._remove(owner, response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    def input_items(self, response_id: str, query: Mapping[str, str]) -> Json:
        """A page of a response's input, earlier turns included. By default the newest is first."""
        stored = self._find(current_caller.get().digest, response_id)
        limit, order = query.get("limit", "20"), query.get("order", "desc")
        if limit not in map(str, range(1, MAX_PAGE_ITEMS + 1)):
            raise RequestError("limit", f"must be from 1 to {MAX_PAGE_ITEMS}")
        if order not in ("asc", "desc"):
            raise RequestError("order", "must be asc or desc")
        stem = f"item_{response_id.removeprefix('resp_')}i"
        items = [_listed(loads(each), f"{stem}{at}") for at, each in enumerate(stored.inputs)]
        items = items[::-1] if order == "desc" else items
        if after := query.get("after"):
            starts = {item["id"]: at for at, item in enumerate(items, 1)}
            if after not in starts:
                raise RequestError("after", "no input item of this response has that id", 404)
            items = items[starts[after] :]
        page = items[: int(limit)]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        listing = {"object": "list", "first_id": None, "last_id": None, **ends}
        return listing | {"data": Lazy(page, 1), "has_more": len(items) > len(page)}

    def _with_references(self, owner: bytes, items: list[Any]) -> list[Any]:
        """The items, with the stored JSON in place of each reference."""
        return [
            self._item(owner, each.get("id")) if _is_reference(each) else each for each in items
        ]

    def _item(self, owner: bytes, item_id: Any) -> bytes:
        if not isinstance(item_id, str):
            raise RequestError("input", "an item_reference needs an id")
        match = _ITEM_ID.fullmatch(item_id)
        if match and (stored := self._lookup(owner, f"resp_{match['response']}")):
            items, index = (
                stored.inputs if match["is_input"] else stored.outputs,
                int(match["index"]),
            )
            if index < len(items):
                return items[index]
        raise _not_found("input", "Item", item_id)

    def _find(self, owner: bytes, response_id: Any, param: str | None = None) -> _Stored:
        if not isinstance(response_id, str):
            raise RequestError(param, "must be a string")
        if stored := self._lookup(owner, response_id):
            return stored
        raise _not_found(param, "Response", response_id)

    def _lookup(self, owner: bytes, response_id: str) -> _Stored | None:
        with self._lock:
            self._expire()
            return (
                self._shelves[owner].responses.get(response_id) if owner in self._shelves else None
            )

    def _keep(self, owner: bytes, inputs: list[bytes], response: Json) -> None:
        parts = _encoded(response), inputs, [*map(_encoded, response["output"])]
        with self._lock:
            shelves = self._shelves
            shelves.setdefault(owner, _Shelf()).add(
                response["id"], _Stored(*parts, time.monotonic())
            )
            self._expire()
            while sum(shelf.num_bytes for shelf in shelves.values()) > MAX_BYTES:
                fullest = max(shelves, key=lambda each: shelves[each].num_bytes)
                self._remove(fullest, next(iter(shelves[fullest].responses)))

    def _expire(self) -> None:
        oldest = time.monotonic() - MAX_AGE_SECONDS
        for owner, shelf in [*self._shelves.items()]:
            while shelf.responses and next(iter(shelf.responses.values())).time < oldest:
                self._remove(owner, next(iter(shelf.responses)))

    def _remove(self, owner: bytes, response_id: str) -> None:
        if (shelf := self._shelves.get(owner)) and response_id in shelf.responses:
            shelf.remove(response_id)
            if not shelf.responses:
                del self._shelves[owner]


def _encoded(value: Any) -> bytes:
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def _is_reference(item: Any) -> bool:
    """Whether an item only names a stored one. OpenAI lets such an item leave out its type."""
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or (
        item.get("type") is None and item.keys() - {"type"} == {"id"}
    )


def _listed(item: Json, default_id: str) -> Json:
    """An input item in the full form that a list has."""
    given = {name: value for name, value in item.items() if value is not None}
    item = {"type": "message", "status": "completed", **given}
    item["id"] = item["id"] if isinstance(item.get("id"), str) else default_id
    if isinstance(text := item.get("content"), str):
        part: Json = {"type": "input_text", "text": text}
        is_output = item.get("role") == "assistant"
        item["content"] = [part | {"type": "output_text", "annotations": []} if is_output else part]
    return item


def _not_found(param: str | None, kind: str, name: str) -> RequestError:
    kept = f"for {MAX_AGE_SECONDS // 3600} hours or until the server restarts"
    advice = f"Responses are kept {kept}, within {MAX_BYTES >> 20} MiB, and only for their own key."
    return RequestError(param, f"{kind} with id {name[:200]!r} not found. {advice}", 404)
