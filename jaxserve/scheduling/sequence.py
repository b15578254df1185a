"""A request in the scheduler: what changes only on events. `Slots` has what each step changes."""

from array import array

import numpy as np

from jaxserve.config import NO_STATE, PAGE_TOKENS
from jaxserve.request import Request
from jaxserve.scheduling.pages import page_key
from jaxserve.text.watch import Watch


class Sequence:
    def __init__(self, request: Request, request_id: int = 0) -> None:
        self.request, self.request_id = request, request_id
        self.watch: Watch | None = None
        # The prompt and then the committed output. While it runs, this is its slot's whole line.
        self.token_ids = np.array(request.prompt_ids, np.int32)
        self.num_cached_tokens: int | None = None  # the prefix hit at first admission
        self.num_scored = 0  # prompt positions whose logits have been asked for
        self.is_finished = False
        self._page_keys: list[bytes] = []

        # From admission to preemption or release.
        self.slot = -1
        self.pages = array("i")
        self.num_prefill_tokens = 0  # more than the prompt after a preemption
        self.num_mirrored = 0  # tokens that have KV in a draft model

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

    def page_key(self, index: int) -> bytes:
        """The page's tokens must be committed."""
        keys = self._page_keys
        while len(keys) <= index:
            start = len(keys) * PAGE_TOKENS
            # Every picture has the same token ids.
            pictures = self.request.pictures
            digests = [p.picture.digest for p in pictures if start <= p.start < start + PAGE_TOKENS]
            tokens = self.token_ids[start : start + PAGE_TOKENS]
            keys.append(page_key(b"".join([*keys[-1:], *digests]), tokens))
        return keys[index]
