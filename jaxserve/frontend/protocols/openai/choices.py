"""What completions and chat completions share: choices in an envelope, whole or in chunks."""

import abc
import asyncio
import base64
import contextlib
import io
import itertools
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxserve.config import VERSION
from jaxserve.frontend.protocols.json_writer import json_list
from jaxserve.frontend.protocols.reply import IDS_PER_PIECE, Json, OnEnd, Reply
from jaxserve.frontend.protocols.schemas import StreamOptions
from jaxserve.request import TokenLogprob, Update

# These are null when unasked, as in vLLM, since OpenAI's SDK raises for a field that is absent.
NO_PROMPT_FIELDS: Json = {"prompt_token_ids": None, "prompt_logprobs": None}


class ChoicesReply(Reply):
    """A reply in OpenAI's form, with a list of `choices` and their `usage`."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    @property
    def _envelope(self) -> Json:
        return {
            "id": self.id,
            "created": self._created,
            "model": self._model_name,
            "system_fingerprint": f"jaxserve-{VERSION}",
        }

    def render(self, updates: Sequence[Update]) -> Json:
        for update in updates:
            self._count(update)
        content = self._whole_content(updates)
        return {**self._envelope, "object": self.OBJECT, **content, "usage": self._usage()}

    async def chunks(self, on_end: OnEnd) -> AsyncGenerator[list[Json], None]:
        options = self._body.stream_options or StreamOptions()
        envelope = {**self._envelope, "object": self.CHUNK_OBJECT}
        async with contextlib.aclosing(self.batches(on_end)) as batches:
            async for batch in batches:
                chunks, is_long = [], False
                for update in batch:
                    if not (update.token_ids or update.finish or update.is_first):
                        continue
                    self._count(update)
                    contents: Iterable[Json] = self._chunk_contents(update)
                    if is_long := update.is_first and self._has_long_prompt:
                        contents = await asyncio.to_thread(list, contents)
                    for content in contents:
                        if options.include_usage:
                            content["usage"] = (
                                self._usage() if options.continuous_usage_stats else None
                            )
                        chunks.append({**envelope, **content})
                    if is_long:
                        yield chunks
                        chunks = []
                if chunks or not is_long:
                    yield chunks
        if options.include_usage:
            yield [{**envelope, "choices": [], "usage": self._usage()}]

    @abc.abstractmethod
    def _whole_content(self, updates: Sequence[Update]) -> Json:
        """A whole reply's `choices` and the fields beside it, from one merged update per choice."""

    @abc.abstractmethod
    def _chunk_contents(self, update: Update) -> Iterator[Json]:
        """`choices` and the fields beside it, for each chunk that one update becomes."""

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.num_input_tokens,
            "completion_tokens": self.num_output_tokens,
            "total_tokens": self.num_input_tokens + self.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
        }

    def _choice(self, update: Update, **content: Any) -> Json:
        finish = update.finish
        choice = {
            "index": update.request.index,
            **content,
            "finish_reason": finish.finish_reason if finish else None,
            "stop_reason": finish.stop_reason if finish else None,
        }
        if self._body.return_token_ids:
            by_token = {"token_ids": update.token_ids, "weight_versions": update.weight_versions}
            if update.request.params.logprobs is not None:
                by_token["forced"] = update.logprobs.forced
            for name, values in by_token.items():
                choice[name] = json_list(values, len(values), IDS_PER_PIECE)
        if update.routed_experts is not None:
            np.save(file := io.BytesIO(), update.routed_experts)
            choice["routed_experts"] = base64.b64encode(file.getbuffer()).decode()
        return choice

    def _prompt_fields(self, update: Update) -> Json:
        """The prompt's ids and logprobs, if asked for. They go out once, with the first update."""
        fields = NO_PROMPT_FIELDS.copy()
        if self._body.return_token_ids:
            prompt_ids = update.request.prompt_ids
            fields["prompt_token_ids"] = json_list(prompt_ids, len(prompt_ids), IDS_PER_PIECE)
        if self._body.prompt_logprobs is not None:
            ranked = itertools.chain([None], map(self._logprobs_by_id, update.prompt_logprobs))
            fields["prompt_logprobs"] = json_list(ranked, 1 + len(update.prompt_logprobs))
        return fields

    def _logprobs_by_id(self, token: TokenLogprob) -> Json:
        top = token.top[: self._body.prompt_logprobs]
        entries = [(token.token_id, token.logprob, token.rank)]
        entries += [(token_id, logprob, rank) for rank, (token_id, logprob) in enumerate(top, 1)]
        return {
            str(token_id): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": self._token_name(token_id),
            }
            for token_id, logprob, rank in entries
        }

    def _token_name(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)
