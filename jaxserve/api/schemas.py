"""Request bodies. A field that would change the output is honoured or refused, never ignored."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from jaxserve.api.base_schema import Items, Schema, are_token_ids, at_most
from jaxserve.api.message_schemas import MAX_MESSAGES, Message, check_totals
from jaxserve.api.structure_schemas import MAX_TOOLS, ResponseFormat, StructuredOutputs, ToolSpec
from jaxserve.config import MAX_LOGPROBS
from jaxserve.errors import RequestError
from jaxserve.request import MAX_ALL_CHOICES, MAX_LISTED_IDS, Grammar, SamplingParams
from jaxserve.tasks.compression import Compression
from jaxserve.text.tools.call_grammar import ToolUse

logger = logging.getLogger(__name__)

# Fields of OpenAI's and vLLM's that are not implemented, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),  # in completions, as is the next
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "best_of": (1,),
    "suffix": ("",),
    "echo": (False,),  # in chat
    "top_logprobs": (0,),  # in completions
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "continue_final_message": (False,),
    "reasoning_compression": (False,),  # in completions
    "include_reasoning": (True,),
    "return_token_strs": (False,),
    "bad_words": ([],),
    "priority": (0,),
} | dict.fromkeys(
    (
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("allowed_token_ids", "logits_processors", "truncate_prompt_tokens", "prompt_embeds"),
        *("reasoning_effort", "verbosity", "web_search_options"),
        *(
            "audio",
            "chat_template",
            "documents",
            "mm_processor_kwargs",
            "cache_salt",
            "repetition_detection",
        ),
        *("max_completion_tokens", "thinking_token_budget"),  # in completions
        "enable_thinking",  # outside chat_template_kwargs
    ),
    (),
)
_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction", "parallel_tool_calls"),
}
_MAX_LOGGED_FIELDS = 256
_logged_fields: set[str] = set()

NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(Schema):
    model: str | None = None


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    """`None` leaves a field to generation_config.json, and then to SamplingParams."""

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
    stop: Items[str] | None = None
    stop_token_ids: Annotated[Items[int], at_most(MAX_LISTED_IDS, "ids")] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None

    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _first_bad_bias(cls, bias: Any) -> Any:
        """pydantic would word an error for each entry."""
        if isinstance(bias, dict) and len(bias) > MAX_LISTED_IDS:
            raise ValueError(f"has {len(bias):,} entries; the limit is {MAX_LISTED_IDS:,}")
        for key, value in bias.items() if isinstance(bias, dict) else ():
            if (
                not str(key).isdecimal()
                or type(value) not in (int, float)
                or not abs(value) < 1e300
            ):
                raise ValueError(f"must map token ids to numbers, not {key!r:.40} to {value!r:.40}")
        return bias

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_stop_string(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @pydantic.model_validator(mode="after")
    def _check_streaming(self) -> Self:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options", "needs stream: true")
        if self.prompt_logprobs and self.stream:
            raise RequestError("prompt_logprobs", "cannot be streamed")
        return self

    @property
    def has_grammar(self) -> bool:
        return self.response_format.type != "text" or self.structured_outputs is not None

    def grammar(self) -> Grammar | None:
        grammar = self.response_format.grammar()
        if grammar and self.structured_outputs:
            raise RequestError("structured_outputs", "cannot be combined with response_format")
        return self.structured_outputs.grammar() if self.structured_outputs else grammar

    def sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        given = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(SamplingParams)
        }
        given = {name: value for name, value in (given | overrides).items() if value is not None}
        return SamplingParams(**{"max_tokens": None, **defaults, **given})


class CompletionBody(GenerationBody):
    prompt: list[str | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @pydantic.field_validator("prompt", mode="plain")
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        is_one = not isinstance(prompt, list) or not prompt or isinstance(prompt[0], int)
        prompts = [prompt] if is_one else prompt
        if len(prompts) > MAX_ALL_CHOICES:
            raise ValueError(f"has {len(prompts)} prompts; the limit is {MAX_ALL_CHOICES}")
        if not all(isinstance(each, str) or are_token_ids(each) for each in prompts):
            raise ValueError("must be a string, a list of token ids, or a list of either")
        return prompts

    @pydantic.model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens", "must be at least 1, unless echo is true")
        return self


class Conversation(Body):
    messages: Annotated[
        Items[Message],
        Field(min_length=1),
        pydantic.BeforeValidator(check_totals),
        at_most(MAX_MESSAGES, "messages"),
    ]
    tools: Annotated[Items[ToolSpec], at_most(MAX_TOOLS, "tools")] = []
    add_generation_prompt: bool = True
    add_special_tokens: bool = False  # the template writes them
    chat_template_kwargs: dict[str, Any] = {}


class CompressionSettings(Schema):
    model_config = pydantic.ConfigDict(extra="forbid")

    chunk_tokens: Annotated[int, Field(ge=1)] = Compression.chunk_tokens
    note_tokens: Annotated[int, Field(ge=1)] = Compression.note_tokens
    note_temperature: Annotated[float, Field(ge=0, le=100)] = Compression.note_temperature


class ChatBody(GenerationBody, Conversation):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | ToolSpec = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: Annotated[int, Field(ge=0)] | None = None
    reasoning_compression: CompressionSettings | None = None

    @pydantic.field_validator("reasoning_compression", mode="before")
    @classmethod
    def _true_means_defaults(cls, settings: Any) -> Any:
        if not isinstance(settings, bool | dict):
            raise ValueError("must be true, false or an object of settings")
        return {} if settings is True else None if settings is False else settings

    @pydantic.field_validator("tool_choice", mode="wrap")
    @classmethod
    def _name_the_forms(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except pydantic.ValidationError:
            raise ValueError("must be none, auto, required or a named function") from None

    @pydantic.model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs: true")
        return self

    def compression(self, by_default: bool) -> Compression | None:
        if self.reasoning_compression:
            return Compression(**self.reasoning_compression.model_dump())
        is_refused = "reasoning_compression" in self.model_fields_set
        return Compression() if by_default and not is_refused else None

    def tool_use(self) -> ToolUse | None:
        tools = {spec.function.name: spec.tool() for spec in self.tools}
        if len(tools) < len(self.tools):
            raise RequestError("tools", "two functions have the same name")
        if isinstance(self.tool_choice, ToolSpec):
            name = self.tool_choice.function.name
            if name not in tools:
                raise RequestError("tool_choice", f"{name} is not among the tools")
            return ToolUse([tools[name]], "required", is_parallel=False)
        if self.tool_choice == "required" and not tools:
            raise RequestError("tool_choice", "required needs tools")
        return (
            ToolUse([*tools.values()], self.tool_choice, self.parallel_tool_calls)
            if tools
            else None
        )


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[int]

    @pydantic.field_validator("tokens", mode="plain")
    @classmethod
    def _check_ids(cls, tokens: Any) -> Any:
        if not are_token_ids(tokens):
            raise ValueError("must be a list of token ids")
        return tokens


class LoadBody(Body):
    model_config = pydantic.ConfigDict(extra="forbid")

    model: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    served_model_name: str | None = None


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(schema: type[AnyBody], fields: Mapping[str, Any]) -> AnyBody:
    try:
        body = schema.model_validate(fields)
    except pydantic.ValidationError as error:
        raise _refusal(error) from None
    for name, value in (body.model_extra or {}).items():
        if name in _UNSUPPORTED:
            if value not in _UNSUPPORTED[name]:
                raise RequestError(name, "is not supported")
        elif name not in _BOOKKEEPING:
            _log_unknown(f"{name!r:.80}")
    return body


def _refusal(error: pydantic.ValidationError) -> RequestError:
    first = error.errors(include_input=False)[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return cause
    field, *inner = map(str, first["loc"] or ["body"])
    where = f"at {'.'.join(inner)}: " if inner else ""
    return RequestError(field, f"{where}{cause or first['msg']}")


def _log_unknown(name: str) -> None:
    if name not in _logged_fields and len(_logged_fields) < _MAX_LOGGED_FIELDS:
        _logged_fields.add(name)
        logger.warning("Ignoring the unknown request field %s", name)
