"""Choose a request's replica, from the prompts that each has been sent and the work that it has."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeVar

from jaxserve.config import PAGE_TOKENS, Limits
from jaxserve.request import PoolingRequest, Request

MUCH_BUSIER = 8  # a replica is so with this many more requests than another, and twice as many


def page_keys(request: Request | PoolingRequest) -> list[int]:
    """A hash of each whole page of the prompt with all before it, as the prefix cache has them."""
    if isinstance(request, PoolingRequest):
        return []
    keys, ids = (
        [hash((request.lane.owner, request.cache_key, request.adapter_id))],
        request.prompt_ids,
    )
    images = {start // PAGE_TOKENS: image.digest for start, image in request.images}
    for page in range(len(ids) // PAGE_TOKENS):
        tokens = ids[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
        keys.append(hash((keys[-1], images.get(page), *tokens)))
    return keys[1:]


class Destination:
    """A replica as the router sees it. Its cache is a guess: the pages that it was sent last."""

    def __init__(self, limits: Limits, has_prefix_cache: bool) -> None:
        self.load = 0  # unfinished requests
        self.num_new_pages = 0  # that it has ever been sent
        self.capacity, self.num_slots = limits.num_pages * has_prefix_cache, limits.max_num_seqs
        self._uses: OrderedDict[int, int] = OrderedDict()  # by key, the least recent first

    def num_matched(self, keys: Sequence[int]) -> int:
        return next((at for at, key in enumerate(keys) if key not in self._uses), len(keys))

    def is_common(self, key: int) -> bool:
        """Whether several prompts have had that page. Where a conversation left off, one has."""
        return self._uses[key] > 1

    def remember(self, keys: Sequence[int]) -> None:
        self.num_new_pages += len(keys) - self.num_matched(keys)
        for key in reversed(keys):  # so that a prefix loses its end first
            self._uses[key] = self._uses.pop(key, 0) + 1
        while len(self._uses) > self.capacity:
            self._uses.popitem(last=False)

    def forget(self) -> None:
        self._uses.clear()


Replica = TypeVar("Replica", bound=Destination)


def choose(replicas: Sequence[Replica], keys: Sequence[int]) -> Replica:
    """The replica with the longest part of the prefix, unless it is much busier than another.

    A common prefix, such as a system prompt, is worth computing once more on each replica. So it
    draws requests only while its holder is about as busy, and its cache as full, as the others.
    """
    idlest = min(replicas, key=lambda each: (each.load, each.num_new_pages))
    holder = max(
        replicas, key=lambda each: (each.num_matched(keys), -each.load, -each.num_new_pages)
    )
    num_matched, excess = holder.num_matched(keys), holder.load - idlest.load
    if num_matched and holder.is_common(keys[num_matched - 1]):
        is_fuller = holder.num_new_pages - idlest.num_new_pages > holder.capacity // 16
        return idlest if excess > 1 or (is_fuller and num_matched < len(keys)) else holder
    return idlest if excess > max(idlest.load, min(MUCH_BUSIER, holder.num_slots)) else holder
