"""Requests as the scheduler holds them, and the queue in which they wait.

A `Sequence` is one choice of a request. It has what changes only now and then, as at admission, and
`Slots` has what each step changes.
"""

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxserve.config import NO_STATE, PAGE_TOKENS
from jaxserve.core.scheduling.pages import page_key
from jaxserve.request import Lane, Request
from jaxserve.text.stop_checker import StopChecker


class Group:
    """The choices of one request, which share its place in the queue and its part of the engine."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.num_turn_tokens = 0  # admitted for it since it last went to the back of the queue


class Prompt:
    """The token ids and page keys that the choices of one prompt share.

    It is hashed once, and not on the engine's thread.
    """

    def __init__(self, request: Request, adapter_digest: bytes = b"") -> None:
        """`adapter_digest` stands for the adapter's id, which only this process knows."""
        self.token_ids = np.array(request.prompt_ids, np.int32)
        # What else goes into each page's key. Token ids alone do not tell images apart.
        self._digests: dict[int, bytes] = defaultdict(bytes)
        self._digests[0] = request.lane.owner + request.cache_key
        if request.adapter_id:
            self._digests[0] += adapter_digest or request.adapter_id.to_bytes(8)
        if request.params.return_routed_experts:  # only such requests record a page's experts
            self._digests[0] += b"routed"
        for start, image in request.images:
            self._digests[start // PAGE_TOKENS] += image.digest
        self.page_keys: list[bytes] = []
        self.add_keys(self.page_keys, self.token_ids, len(self.token_ids) // PAGE_TOKENS)

    def add_keys(self, keys: list[bytes], token_ids: np.ndarray, num_pages: int) -> None:
        """Extend `keys` to the first `num_pages` of `token_ids`, which start with the prompt."""
        for index in range(len(keys), num_pages):
            before = (keys[-1] if keys else b"") + self._digests.get(index, b"")
            keys.append(page_key(before, token_ids[index * PAGE_TOKENS :][:PAGE_TOKENS]))


class Sequence:
    """One choice of a request, from when it is submitted until it finishes."""

    def __init__(
        self,
        request: Request,
        request_id: int = 0,
        group: Group | None = None,
        prompt: Prompt | None = None,
    ) -> None:
        self.request, self.request_id, self.lane = request, request_id, request.lane
        self.group, self._prompt = group or Group(), prompt or Prompt(request)
        self.stop_checker: StopChecker | None = None
        # The prompt and then the committed output. While it runs, a view of its slot's whole array.
        self.token_ids = self._prompt.token_ids
        self.num_cached_tokens: int | None = None  # the prefix hit at first admission
        self.num_scored = 0  # prompt positions whose logits have been asked for
        self.num_passes = 0  # times it was overtaken while its adapter waited for a turn
        self.is_finished = False
        self.is_held = False  # it sits out until its mask, its images or its KV are ready
        self.is_long = False  # for LongRoPE; settled whenever it starts to wait
        self.has_tried_restore = False  # since it last started to wait
        self._page_keys = self._prompt.page_keys.copy()

        # From admission to preemption or release.
        self.slot = -1
        self.pages = array("i")
        self.num_prefill_tokens = 0  # more than the prompt after a preemption
        self.admitted_ns = 0  # by the wall clock
        self.num_mirrored = 0  # tokens that have KV in a draft model
        self.is_stale = False  # older weights wrote some of its KV, so no other may find its pages

        # Under a hybrid model.
        self.state = NO_STATE  # where its next row finds its recurrent state
        self.snapshots_due: list[int] = []  # positions
        self.reply_snapshot = b""  # the key of the newest that was taken while decoding

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.request.prompt_ids)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still owed to a request for prompt logprobs."""
        if self.request.params.prompt_logprobs is None:
            return range(0)
        return range(self.num_scored, self.num_prompt_tokens - 1)

    @property
    def num_skippable_pages(self) -> int:
        """How many of its pages may come from a cache. A token whose logits are wanted must run."""
        unscored = self.unscored
        return (unscored.start if unscored else len(self.token_ids) - 1) // PAGE_TOKENS

    @property
    def num_admission_entries(self) -> int:
        """About how many numbers are uploaded to the device when it is admitted."""
        params, num_tokens = self.request.params, self.num_prefill_tokens
        num_ids = len(params.logit_bias) + len(params.stop_token_ids)
        return len(self.pages) + num_ids + num_tokens * (params.repetition_penalty != 1)

    def page_key(self, index: int) -> bytes:
        """The cache key of one of its pages, whose tokens must be committed."""
        if index >= len(self._page_keys):
            self._prompt.add_keys(self._page_keys, self.token_ids, index + 1)
        return self._page_keys[index] + b"long" * self.is_long + b"stale" * self.is_stale


class Waiting:
    """The queue of sequences that wait for a slot, by lane and then by request.

    A lane's requests are in the order of their turns. Any sequence can leave in constant time.
    """

    def __init__(self, rank: Callable[[Lane], Any]) -> None:
        """`rank` puts the lanes in order. Those that tie take turns."""
        self._rank = rank
        self._lanes: OrderedDict[Lane, OrderedDict[Group, OrderedDict[Sequence, None]]]
        self._lanes = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def __iter__(self) -> Iterator[Sequence]:
        groups = (choices for groups in self._lanes.values() for choices in groups.values())
        return (sequence for choices in groups for sequence in choices)

    def heads(self) -> Iterator[Sequence]:
        """The first waiting sequence of each request, lane by lane."""
        lanes = sorted(self._lanes, key=self._rank) if len(self._lanes) > 1 else self._lanes
        return (next(iter(choices)) for lane in lanes for choices in self._lanes[lane].values())

    def add(self, sequence: Sequence, *, goes_first: bool) -> None:
        groups = self._lanes.setdefault(sequence.lane, OrderedDict())
        choices = groups.setdefault(sequence.group, OrderedDict())
        choices[sequence] = None
        if goes_first:
            choices.move_to_end(sequence, last=False)
            groups.move_to_end(sequence.group, last=False)

    def end_turn(self, sequence: Sequence, *, of_its_request: bool) -> None:
        """Send an admitted sequence's lane to the back, and perhaps its request's other choices."""
        if groups := self._lanes.get(sequence.lane):
            self._lanes.move_to_end(sequence.lane)
            if of_its_request and sequence.group in groups:
                groups.move_to_end(sequence.group)

    def discard(self, sequence: Sequence) -> None:
        if (groups := self._lanes.get(sequence.lane)) and (choices := groups.get(sequence.group)):
            choices.pop(sequence, None)
            if not choices:
                del groups[sequence.group]
            if not groups:
                del self._lanes[sequence.lane]
