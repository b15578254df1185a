"""Check prompts and sampling parameters against the model, and build the engine's requests."""

import copy
import dataclasses
import hashlib
import random
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxserve.errors import RequestError, over_window
from jaxserve.frontend.client import GenerationClient
from jaxserve.request import (
    MAX_PROMPT_TOKENS,
    MAX_REPLY_VALUES,
    NO_STRUCTURE,
    Adapter,
    ImagePlaceholder,
    Request,
    SamplingParams,
    StopPolicy,
    Structure,
)
from jaxserve.text.cancellation import check_wanted


class FieldNames(NamedTuple):
    """What the client's API calls these fields, for error messages."""

    prompt: str = "prompt"
    max_tokens: str = "max_tokens"


class PromptCut(NamedTuple):
    """How a request wants its prompt truncated."""

    num_tokens: int  # or -1 for as many as leave room for the reply
    keeps_end: bool

    def apply(
        self, token_ids: list[int], window: int, max_tokens: int | None, num_added: int = 0
    ) -> list[int]:
        """The first `num_added` tokens, such as a BOS that the tokenizer added, always stay."""
        if self.num_tokens > window:
            raise RequestError("truncate_prompt_tokens", f"is over the model's {window}")
        count = self.num_tokens
        if count < 0:
            count = window - (max_tokens if max_tokens is not None and max_tokens < window else 1)
        if not self.keeps_end or not num_added < count < len(token_ids):
            return token_ids[:count]
        return token_ids[:num_added] + token_ids[num_added - count :]


_PLAIN_NAMES = FieldNames()


class RequestBuilder:
    """Makes the `Request`s for one model, or for one of its adapters."""

    def __init__(self, client: GenerationClient, cuts_to_window: bool = False) -> None:
        """`cuts_to_window` clamps a `max_tokens` that passes the window, instead of refusing it."""
        self._cuts_to_window = cuts_to_window or client.config.clamp_max_tokens
        self.client = client
        self._seeds = random.Random(client.config.seed)
        self.model_name, self._adapter_id = client.model_name, 0

    def with_adapter(self, adapter: Adapter) -> "RequestBuilder":
        """A copy whose requests use that adapter. It draws on the same stream of seeds."""
        builder = self.named(adapter.name)
        builder._adapter_id = adapter.id
        return builder

    def named(self, model_name: str) -> "RequestBuilder":
        """A copy whose replies carry that model name."""
        builder = copy.copy(self)
        builder.model_name = model_name
        return builder

    @property
    def has_adapter(self) -> bool:
        return self._adapter_id != 0

    def prepare(
        self,
        prompts: Iterable[Sequence[int]],
        params: SamplingParams,
        *,
        structure: Structure = NO_STRUCTURE,
        images: Sequence[ImagePlaceholder] = (),
        default_max_tokens: int | None = None,
        names: FieldNames = _PLAIN_NAMES,
        may_pass_window: bool = False,
        num_prompts: int = 1,
        cache_salt: str = "",
        priority: int = 0,
    ) -> list[Request]:
        """`params.n` requests for each prompt, or a RequestError if any could not finish."""
        vocab_size, lane = self.client.arch.vocab_size, self.client.lane(priority)
        params = self._capped(params)
        check_ids("logit_bias", params.logit_bias, vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > (most := self.client.config.max_logprobs):
                raise RequestError(name, f"asks for more alternatives than --max-logprobs, {most}")
        if params.return_routed_experts is None:
            by_default = self.client.config.enable_return_routed_experts
            params = dataclasses.replace(params, return_routed_experts=by_default)
        elif params.return_routed_experts and not self.client.arch.expert_layers:
            raise RequestError("return_routed_experts", "this model has no experts")
        stops = self.stop_policy(params)
        requests: list[Request] = []
        salt = cache_salt.encode(errors="surrogatepass")
        cache_key = hashlib.blake2b(salt, digest_size=16, person=b"salt").digest() if salt else b""
        per_token = 1 if params.logprobs is None else 2 + params.logprobs
        longest, num_tokens = MAX_REPLY_VALUES // (num_prompts * params.n * per_token), 0
        for prompt_ids in prompts:
            check_wanted()
            if (num_tokens := num_tokens + len(prompt_ids)) > MAX_PROMPT_TOKENS:
                limit = f"the limit of {MAX_PROMPT_TOKENS:,} tokens"
                raise RequestError(names.prompt, f"the prompts together are over {limit}")
            room = self._room(names, len(prompt_ids), params)
            max_tokens = self._budget(params, min(room, longest), default_max_tokens)
            if max_tokens > room and not (may_pass_window or self._cuts_to_window):
                cause = f"{max_tokens} is over the {room} that a prompt of {len(prompt_ids)} leaves"
                raise over_window(names.max_tokens, cause, room + len(prompt_ids), by_prompt=False)
            if min(max_tokens, room) > longest and not self._cuts_to_window:
                raise RequestError(
                    names.max_tokens,
                    f"{max_tokens} is over the {longest} that each of these choices may have; "
                    f"the limit of a reply is {MAX_REPLY_VALUES:,} tokens and logprobs",
                )
            check_ids(names.prompt, prompt_ids, vocab_size)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            for choice in range(params.n):
                key = noise_key(f"{seed:x}/{choice}")
                requests.append(
                    Request(
                        prompt_ids,
                        params,
                        stops,
                        min(max_tokens, room, longest),
                        key,
                        len(requests),
                        structure,
                        images,
                        cache_key=cache_key,
                        adapter_id=self._adapter_id,
                        lane=lane,
                    )
                )
        return requests

    def _capped(self, params: SamplingParams) -> SamplingParams:
        """As in vLLM, `max_new_tokens` in --override-generation-config limits every reply."""
        override = self.client.config.override_generation_config or {}
        most = override.get("max_new_tokens") and self.client.text.default_max_tokens
        if not most or max(params.max_tokens or 0, params.min_tokens) <= most:
            return params
        return dataclasses.replace(params, max_tokens=most)

    def _room(self, names: FieldNames, num_prompt_tokens: int, params: SamplingParams) -> int:
        window = self.client.limits.max_model_len
        room = window - num_prompt_tokens
        if not num_prompt_tokens:
            raise RequestError(names.prompt, "must hold at least one token")
        if room < (0 if params.max_tokens == 0 else 1):
            cause = f"{num_prompt_tokens} tokens leave no room for a reply"
            raise over_window(names.prompt, cause, window)
        return room

    def _budget(self, params: SamplingParams, room: int, default: int | None) -> int:
        """A reply's `max_tokens`. A default shrinks to `room`, but a client's number does not."""
        asked = params.max_tokens
        if asked is None:
            default = self.client.text.default_max_tokens or default or room
            asked = min(max(default, params.min_tokens), room)
        if params.min_tokens > asked:
            raise RequestError("min_tokens", f"{params.min_tokens} is over max_tokens, {asked}")
        return asked

    def stop_policy(self, params: SamplingParams) -> StopPolicy:
        vocab_size, eos_ids = self.client.arch.vocab_size, self.client.text.eos_ids
        check_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        explicit = frozenset(params.stop_token_ids)
        with_eos = explicit.union(eos_ids)
        if params.min_tokens and len(with_eos) == vocab_size:
            raise RequestError("min_tokens", "cannot be met when every token is a stop token")
        if params.ignore_eos or not eos_ids:
            return StopPolicy(None, explicit, with_eos)
        return StopPolicy(eos_ids[0], with_eos, with_eos)


def check_ids(param: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise RequestError(param, f"id {token_id} is not in the vocabulary of {vocab_size}")


def noise_key(name: str) -> tuple[int, int]:
    """Hash a name to a random key, so that choice 1 of one seed is not choice 0 of the next."""
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    return struct.unpack("<2I", digest)
