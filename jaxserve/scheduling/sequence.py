"""A request's progress through the scheduler."""

from array import array

from jaxserve.config import NO_STATE, PAGE_TOKENS
from jaxserve.request import Request
from jaxserve.scheduling.pages import page_key


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.token_ids = list(request.prompt_ids)  # the prompt, then committed output
        self.num_cached_tokens: int | None = None  # the prefix hit at first admission
        self.num_scored = 0  # prompt positions whose logits have been asked for
        self.is_finished = False
        self._page_keys: list[bytes] = []

        # From admission to preemption or release.
        self.slot = -1
        self.pages = array("i")
        self.num_published_pages = 0
        self.num_prefill_tokens = 0  # more than the prompt after a preemption
        self.num_planned = 0  # tokens whose KV is written once every planned step has run
        self.num_mirrored = 0  # tokens that have KV in a draft model
        self.num_steps_in_flight = 0

        # Under a hybrid model.
        self.state = NO_STATE  # where its next row finds its recurrent state
        self.snapshots_due: list[int] = []  # positions
        self.reply_snapshot = b""  # the key of the newest that was taken while decoding

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.request.prompt_ids)

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_planned >= self.num_prefill_tokens

    @property
    def needs_step(self) -> bool:
        """False once the planned steps use up the budget. The last token needs no KV."""
        longest = self.num_prompt_tokens + max(self.request.max_tokens - 1, 0)
        return not self.is_finished and self.num_planned < longest

    @property
    def unscored(self) -> range:
        """The positions whose logits are still owed to a request for prompt logprobs."""
        if self.request.params.prompt_logprobs is None:
            return range(0)
        return range(self.num_scored, self.num_prompt_tokens - 1)

    def page_key(self, index: int) -> bytes:
        keys = self._page_keys
        while len(keys) <= index:
            start = len(keys) * PAGE_TOKENS
            tokens = self.token_ids[start : start + PAGE_TOKENS]
            assert len(tokens) == PAGE_TOKENS
            # Every picture has the same token ids.
            pictures = self.request.pictures
            digests = [p.picture.digest for p in pictures if start <= p.start < start + PAGE_TOKENS]
            keys.append(page_key(b"".join([*keys[-1:], *digests]), tokens))
        return keys[index]
