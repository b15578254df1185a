"""Turn the tokens that a step produced into a reply's reasoning, answer and finish."""

import dataclasses
from collections.abc import Sequence

from jaxserve.request import Finish, Request, StopCause, Update
from jaxserve.text.chat.reasoning import LateReasoningReader
from jaxserve.text.grammar.channels import ChannelReader
from jaxserve.text.grammar.reply_state import GrammarState, Part
from jaxserve.text.tokenizer.detokenizer import Detokenizer
from jaxserve.text.tokenizer.tokenizer import Tokenizer


class OutputProcessor:
    """Detokenizes one choice, splits its reasoning from its answer, and finds where it ends.

    Newlines that only set the think tags apart are left out of both.
    """

    def __init__(
        self, tokenizer: Tokenizer, request: Request, state: GrammarState | None = None
    ) -> None:
        self.state = state or GrammarState(request.structure)
        self._request = request
        self._answer = Detokenizer(tokenizer, request.params, request.structure)
        if request.structure.skips_newlines:
            self._answer.skip_newlines()
        without_stops = dataclasses.replace(
            request.params, stop=(), include_stop_str_in_output=False
        )
        self._reasoning = Detokenizer(tokenizer, without_stops)
        self._reasoning.skip_newlines()
        self._channels: ChannelReader | LateReasoningReader | None = None
        if request.structure.channels:
            self._channels = ChannelReader(tokenizer, request.structure)
        elif late_thinking := request.structure.late_thinking:
            self._channels = LateReasoningReader(late_thinking)
        self._num_held_newlines = 0
        self._num_tokens = len(request.earlier_ids)

    def read(self, token_ids: Sequence[int], cause: StopCause, version: int = 0) -> Update:
        """Process a step's tokens. `cause` says whether, and why, the last one ends the reply.

        Tokens after a stop string or a full reasoning chunk are dropped. `version` is that of the
        weights.
        """
        if cause is StopCause.ABORT:
            return self._held_back()
        if not token_ids:  # max_tokens is 0: only the prompt was wanted
            return Update(self._request, finish=Finish(StopCause.LENGTH))
        text = reasoning = ""
        num_reasoning_tokens, finish = 0, None
        for count, token_id in enumerate(token_ids, start=1):
            is_last = count == len(token_ids) and cause is not StopCause.NONE
            is_trigger = is_last and cause is not StopCause.LENGTH
            was_reasoning = self.state.part is Part.REASONING
            part = self.state.advance(token_id)
            self._num_tokens += 1
            piece = None
            is_header = part is Part.TAG and self._request.structure.channels
            if self._channels and (part is Part.ANSWER or is_header):
                piece = self._channels.read(token_id)
                if piece is None and self._channels.is_reasoning and part is Part.ANSWER:
                    part = Part.REASONING  # of a later block
            if part is Part.REASONING:
                reasoning += self._reasoning.push(token_id, is_last=is_last, is_trigger=is_trigger)
                num_reasoning_tokens += not is_trigger
            elif was_reasoning and self.state.part is Part.ANSWER:
                reasoning += self._reasoning.push(token_id, is_last=True, is_trigger=True)
                if not self._request.structure.is_exact:
                    self._answer.skip_newlines()
            if part is Part.ANSWER:
                may_stop = self._num_tokens > self._request.params.min_tokens
                text += self._answer.push(
                    token_id, is_last=is_last, is_trigger=is_trigger, may_stop=may_stop, piece=piece
                )
            if self._answer.stop_string is not None:
                finish = Finish(StopCause.STOP_STRING, self._answer.stop_string)
                break
            if is_last:
                finish = Finish(cause, token_id if cause is StopCause.STOP_TOKEN else None)
            elif self.state.has_full_chunk:
                finish = Finish(StopCause.FULL_CHUNK)
                break
        return Update(
            request=self._request,
            token_ids=token_ids[:count],
            text=text,
            reasoning=self._without_last_newlines(reasoning),
            num_reasoning_tokens=num_reasoning_tokens,
            finish=finish,
            weight_versions=[version] * count,
        )

    def _held_back(self) -> Update:
        """The last update of an aborted reply, with the text that had not been released yet."""
        text, reasoning = (
            part.push(0, is_last=True, may_stop=False, piece=b"")
            for part in (self._answer, self._reasoning)
        )
        reasoning, finish = self._without_last_newlines(reasoning), Finish(StopCause.ABORT)
        return Update(self._request, text=text, reasoning=reasoning, finish=finish)

    def _without_last_newlines(self, reasoning: str) -> str:
        """Hold back trailing newlines until more reasoning follows them."""
        released = reasoning.rstrip("\n")
        num_last = len(reasoning) - len(released)
        if released:
            released, self._num_held_newlines = "\n" * self._num_held_newlines + released, 0
        self._num_held_newlines += num_last
        return released
