"""Request bodies. A field that would change the output is honoured or refused, never ignored."""

import abc
import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from jaxserve.config import MAX_LOGPROBS, NOT_TEMPLATE_VARIABLES
from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.aliases import check_unread, normalise
from jaxserve.frontend.protocols.base_schema import (
    OR_TEXT,
    Items,
    OrType,
    Schema,
    are_token_ids,
    at_most,
)
from jaxserve.frontend.protocols.message_schemas import MAX_MESSAGES, Message, check_totals
from jaxserve.frontend.protocols.structure_schemas import ResponseFormat, StructuredOutputs
from jaxserve.frontend.protocols.tool_schemas import MAX_TOOLS, ToolChoice, ToolSpec
from jaxserve.frontend.tasks.chat import ChatInput
from jaxserve.frontend.tasks.compression import Compression
from jaxserve.frontend.tasks.request_builder import FieldNames, PromptCut
from jaxserve.request import MAX_ALL_CHOICES, MAX_LISTED_IDS, Grammar, SamplingParams
from jaxserve.text.chat.prompt import Chat
from jaxserve.text.chat.reasoning import Effort
from jaxserve.text.chat.tools.call_format import ToolUse
from jaxserve.text.grammar.schemas.json_grammar import JsonAnswer

_PREFILL_MARKS = ("prefix", "partial")  # Mistral's and DeepSeek's, and Moonshot's

NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(Schema):
    model: str | None = None


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ScheduledBody(Body):
    """The fields of every request that runs on the engine, whatever the model's task."""

    cache_salt: str = ""
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None

    @pydantic.field_validator("truncate_prompt_tokens")
    @classmethod
    def _not_zero(cls, count: int | None) -> int | None:
        if count == 0:
            raise ValueError("must be at least 1, or -1 for the model's limit")
        return count


class GenerationBody(ScheduledBody):
    """The sampling, grammar and streaming fields of every route that generates.

    `None` leaves a field to generation_config.json, and then to `SamplingParams`.
    """

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Annotated[Items[str], OR_TEXT] | None = None
    stop_token_ids: Annotated[Items[int], at_most(MAX_LISTED_IDS, "ids")] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    flat_logprobs: bool | None = None  # only `LLM` has two forms of them
    return_routed_experts: bool | None = None
    logprobs_mode: str | None = None  # it must be the engine's

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    best_of: int | None = None

    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _first_bad_bias(cls, bias: Any) -> Any:
        """Refuse `logit_bias` at its first bad entry. pydantic would make an error for each."""
        if isinstance(bias, dict | list) and len(bias) > MAX_LISTED_IDS:
            raise ValueError(f"has {len(bias):,} entries; the limit is {MAX_LISTED_IDS:,}")
        if isinstance(bias, list) and all(isinstance(p, list) and len(p) == 2 for p in bias):
            bias = {str(key): -100 if value is False else value for key, value in bias}  # llama.cpp
        for key, value in bias.items() if isinstance(bias, dict) else ():
            if (
                not str(key).isdecimal()
                or type(value) not in (int, float)
                or not abs(value) < 1e300
            ):
                shown = " to ".join(map(reprlib.repr, (key, value)))
                raise ValueError(f"must map token ids to numbers, not {shown}")
        return bias

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_stop_string(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of", "is not supported, unless it is n")
        if self.response_format.type != "text" and self.structured_outputs.is_given:
            raise RequestError("structured_outputs", "cannot be combined with response_format")
        if self.prompt_logprobs and self.stream:
            raise RequestError("prompt_logprobs", "cannot be streamed")
        return self

    @property
    def needs_grammar(self) -> bool:
        return self.response_format.type != "text" or self.structured_outputs.is_given

    @property
    def prompt_cut(self) -> PromptCut | None:
        count = self.truncate_prompt_tokens
        return PromptCut(count, keeps_end=self.truncation_side != "right") if count else None

    def grammar(self) -> Grammar | JsonAnswer | None:
        return self.structured_outputs.grammar(self.response_format)

    def sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        fields = {
            field.name: vars(self).get(field.name) for field in dataclasses.fields(SamplingParams)
        }
        fields = {name: value for name, value in (fields | overrides).items() if value is not None}
        return SamplingParams(**{"max_tokens": None, **defaults, **fields})


def as_prompts(prompt: Any) -> Any:
    """Validate one prompt or a list of them, and return a list."""
    is_one = not isinstance(prompt, list) or not prompt or isinstance(prompt[0], int)
    prompts = [prompt] if is_one else prompt
    if len(prompts) > MAX_ALL_CHOICES:
        raise ValueError(f"has {len(prompts)} prompts; the limit is {MAX_ALL_CHOICES}")
    if not all(isinstance(each, str) or are_token_ids(each) for each in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


Prompts = Annotated[
    list[str | list[int]],
    pydantic.PlainValidator(as_prompts),
    pydantic.WithJsonSchema({"type": ["string", "array"]}),
]


class CompletionBody(GenerationBody):
    prompt: Prompts
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @pydantic.field_validator("logprobs", mode="before")
    @classmethod
    def _as_in_chat(cls, logprobs: Any) -> Any:
        return {False: None, True: 0}[logprobs] if isinstance(logprobs, bool) else logprobs

    @pydantic.model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens", "must be at least 1, unless echo is true")
        return self

    @property
    def echoes_text(self) -> bool:
        """Whether the prompt comes before the reply, in the text and in the logprobs alike."""
        return self.echo and not self.return_token_ids


class TemplatedBody(Body):
    """A conversation in any dialect, with the variables for its chat template."""

    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1)] = -1
    include_reasoning: bool = True
    seal_reasoning: bool = False  # hide it, but send it as an opaque string if the dialect can

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _read_switches(cls, variables: dict[str, Any]) -> dict[str, Any]:
        """Make switches booleans: to a template "false" is true, and 0 is not `false`."""
        for name, value in variables.items():
            is_switch = name == "enable_thinking"
            if isinstance(value, str) and value.lower() in ("true", "false"):
                variables[name] = value.lower() == "true"
            elif is_switch and value in (0, 1):
                variables[name] = bool(value)
            elif is_switch and value is not None:
                raise ValueError("enable_thinking must be true or false")
        return variables

    @pydantic.model_validator(mode="after")
    def _check_variables(self) -> Self:
        for name in filter(self.chat_template_kwargs.get, NOT_TEMPLATE_VARIABLES):
            raise RequestError("chat_template_kwargs", f"cannot set {name}")
        return self

    @functools.cached_property
    def chat(self) -> Chat:
        effort, variables = self.reasoning_effort, dict[str, Any]()
        if effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return self._conversation(variables | self.chat_template_kwargs)

    @abc.abstractmethod
    def _conversation(self, variables: dict[str, Any]) -> Chat: ...


class Conversation(TemplatedBody):
    """A conversation in the form of chat completions."""

    messages: Annotated[
        Items[Message],
        Field(min_length=1),
        pydantic.BeforeValidator(check_totals),
        at_most(MAX_MESSAGES, "messages"),
    ]
    tools: Annotated[Items[ToolSpec], at_most(MAX_TOOLS, "tools")] = []
    add_generation_prompt: bool = True
    add_special_tokens: bool = False  # the template writes them
    continue_final_message: bool = False

    @pydantic.model_validator(mode="after")
    def _check_template(self) -> Self:
        last = self.messages[-1]
        if last.role == "assistant" and any(map((last.model_extra or {}).get, _PREFILL_MARKS)):
            self.continue_final_message = True
        if self.continue_final_message:
            if self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set:
                raise RequestError("continue_final_message", "excludes add_generation_prompt")
            if last.tool_calls:
                raise RequestError("continue_final_message", "cannot go on from a tool call")
        return self

    def _conversation(self, variables: dict[str, Any]) -> Chat:
        return Chat(
            [message.for_template() for message in self.messages],
            [tool.for_template() for tool in self.tools],
            variables,
            self.add_generation_prompt and not self.continue_final_message,
            self.add_special_tokens,
            self.continue_final_message,
            [each for message in self.messages for each in message.attachments],
        )


class CompressionSettings(Schema):
    model_config = pydantic.ConfigDict(extra="forbid")

    chunk_tokens: Annotated[int, Field(ge=1)] = Compression.chunk_tokens
    note_tokens: Annotated[int, Field(ge=1)] = Compression.note_tokens
    note_temperature: Annotated[float, Field(ge=0, le=100)] = Compression.note_temperature


class TurnBody(GenerationBody, TemplatedBody):
    """A request for the next turn of a conversation, in any dialect."""

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    reasoning_compression: Annotated[CompressionSettings, OrType("boolean")] | None = None

    @pydantic.field_validator("reasoning_compression", mode="before")
    @classmethod
    def _true_means_defaults(cls, settings: Any) -> Any:
        if not isinstance(settings, bool | dict):
            raise ValueError("must be true, false or an object of settings")
        return {} if settings is True else None if settings is False else settings

    def chat_input(self, defaults: Mapping[str, Any], compresses: bool) -> ChatInput:
        """The request in no dialect's terms.

        `defaults` are the server's sampling defaults, and `compresses` is whether it compresses
        reasoning unasked.
        """
        asked, compression = self.reasoning_compression, None
        if asked or (compresses and "reasoning_compression" not in self.model_fields_set):
            compression = Compression(**asked.model_dump()) if asked else Compression()
        params = self.sampling_params(defaults)
        return ChatInput(
            self.chat,
            params,
            FieldNames("messages"),
            self.tool_use(),
            self.thinking_budget,
            compression,
            bool(asked),
            self.cache_salt,
            priority=self.priority,
            cut=self.prompt_cut,
        )

    @property
    def needs_grammar(self) -> bool:
        return super().needs_grammar or self.tool_use() is not None

    @property
    def thinking_budget(self) -> int | None:
        """The most tokens of reasoning, or None for no limit.

        It is 0 when thinking is off, which also stops a model whose template has no switch.
        """
        may_think = self.enable_thinking
        if may_think is None:
            may_think = self.reasoning_effort != "none"
        if not (may_think or self.chat_template_kwargs.get("enable_thinking")):
            return 0
        return None if self.thinking_token_budget < 0 else self.thinking_token_budget

    @abc.abstractmethod
    def tool_use(self) -> ToolUse | None: ...


class SingleTurnBody(TurnBody):
    """A turn in a dialect that has one choice, and no place for token ids or logprobs."""

    @pydantic.model_validator(mode="after")
    def _check_single(self) -> Self:
        asked = {"n": self.n not in (None, 1), "prompt_logprobs": self.prompt_logprobs is not None}
        asked |= {
            "return_token_ids": self.return_token_ids,
            "return_routed_experts": bool(self.return_routed_experts),
            "logprobs": bool((self.model_extra or {}).get("logprobs")),
        }
        for name in filter(asked.get, asked):
            raise RequestError(name, "is not supported here; use /v1/chat/completions")
        return self


class ChatBody(TurnBody, Conversation):
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Annotated[ToolChoice, pydantic.WithJsonSchema({"type": ["string", "object"]})] = (
        ToolChoice()
    )
    parallel_tool_calls: bool = True

    @pydantic.model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs: true")
        return self

    def sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        return super().sampling_params(
            defaults,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def chat_input(self, defaults: Mapping[str, Any], compresses: bool) -> ChatInput:
        name = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return super().chat_input(defaults, compresses)._replace(names=FieldNames("messages", name))

    def tool_use(self) -> ToolUse | None:
        closes_objects = self.structured_outputs.disable_additional_properties
        return self.tool_choice.use(self.tools, self.parallel_tool_calls, closes_objects)


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(Conversation):
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int]

    @pydantic.field_validator("tokens", mode="plain")
    @classmethod
    def _check_ids(cls, tokens: Any) -> Any:
        if not are_token_ids(tokens):
            raise ValueError("must be a list of token ids")
        return tokens


class LoadBody(Body):
    """The body of /v1/models/load."""

    model_config = pydantic.ConfigDict(extra="forbid")

    model: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    served_model_name: str | None = None


class WeightsBody(Body):
    """The body of /update_weights_from_disk."""

    model_config = pydantic.ConfigDict(extra="forbid")

    model_path: Annotated[str, Field(min_length=1)]
    weight_version: Annotated[int, Field(strict=False, ge=0, lt=2**63)] | None = None


class AdapterName(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=1024)]
    lora_int_id: int | None = None  # vLLM's; the name alone tells adapters apart


class AdapterBody(AdapterName):
    model_config = pydantic.ConfigDict(extra="forbid")

    lora_path: Annotated[str, Field(min_length=1)]
    load_inplace: bool = False


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(schema: type[AnyBody], fields: Mapping[str, Any]) -> AnyBody:
    """Normalise and validate a request's fields, or raise a RequestError for the first fault."""
    try:
        body = schema.model_validate(fields if schema is LoadBody else normalise(fields))
    except pydantic.ValidationError as error:
        raise _refusal(error) from None
    check_unread(body.model_extra or {})
    return body


def _refusal(error: pydantic.ValidationError) -> RequestError:
    first = error.errors(include_input=False)[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return cause
    field, *inner = (str(step)[:80] for step in first["loc"] or ["body"])
    where = f"at {'.'.join(inner)}: " if inner else ""
    return RequestError(field, f"{where}{cause or first['msg']}")
