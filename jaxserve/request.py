"""The records that enter and leave the engine."""

import enum
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxserve.config import MAX_LOGPROBS
from jaxserve.errors import RequestError

MAX_CHOICES = 128
MAX_ALL_CHOICES = 2048  # of a request: its prompts times n
MAX_REPLY_VALUES = 2**24  # tokens and their logprobs, over all choices
MAX_PROMPT_TOKENS = 2**23  # of all of a request's prompts
MAX_LISTED_IDS = 2**18  # in logit_bias, or in stop_token_ids
MAX_STOP_CHARACTERS = 1024
MAX_STOP_STRINGS = 64  # each is searched for after every token, on the thread that all share

# Inclusive. The open-ended ones are bounded so that no logit can leave float32's range.
_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, MAX_CHOICES),
    "temperature": (0, 100),
    "top_k": (-1, 2**63),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "max_tokens": (0, 2**63),
    "min_tokens": (0, 2**63),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}


@dataclass
class SamplingParams:
    """How a reply is sampled and when it stops. The fields and defaults are those of vLLM's class.

    A value that is out of range raises a ValueError which names the field.
    """

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    flat_logprobs: bool = False
    return_routed_experts: bool | None = None  # None leaves it to the engine's flag

    def __post_init__(self) -> None:
        if self.stop is None or isinstance(self.stop, str):  # as vLLM's users write it
            self.stop = [self.stop] if self.stop else ()
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                wanted = f"at least {low}" if high == 2**63 > value else f"from {low} to {high}"
                raise RequestError(name, f"must be {wanted}, not {value}")
        if len(self.stop) > MAX_STOP_STRINGS:
            raise RequestError(
                "stop", f"has {len(self.stop)} strings; the limit is {MAX_STOP_STRINGS}"
            )
        if any(len(stop) > MAX_STOP_CHARACTERS for stop in self.stop):
            raise RequestError(
                "stop", f"a string is over the limit of {MAX_STOP_CHARACTERS} characters"
            )
        if "" in self.stop:
            raise RequestError("stop", "a stop string cannot be empty")


class StopPolicy(NamedTuple):
    """Which tokens end a reply."""

    eos_id: int | None = None  # the primary EOS, unless it is ignored
    stop_ids: frozenset[int] = frozenset()  # explicit ones, and the EOS ids unless they are ignored
    early_ids: frozenset[int] = frozenset()  # what cannot be sampled before min_tokens


class Grammar(NamedTuple):
    """A grammar in Lark, which may refer to `parts` as @name. Errors name the field `param`."""

    param: str
    lark: str
    parts: tuple[tuple[str, str], ...] = ()
    is_exact: bool = False  # every character counts, so none may be trimmed from the reply
    may_be_gbnf: bool = False  # until it has been checked
    may_force_far: bool = False  # long text; not a single regex, or JSON with optional space


class Thinking(NamedTuple):
    """The tokens and limits of a think block, which the prompt or the reply's first token opens."""

    open_id: int
    close_id: int
    is_open: bool
    budget: int | None = None  # tokens between the tags
    call_id: int | None = None  # opens a tool call, which closes the block too
    chunk_tokens: int | None = None  # the request ends if it thinks for this many
    lead_ids: tuple[int, ...] = ()  # come before `open_id`, or before an answer
    is_lead_matched: bool = False  # by the answer's grammar, which otherwise starts after them
    label_ids: tuple[int, ...] = ()  # follow `open_id`, and are no part of the reasoning

    @property
    def opening(self) -> list[int]:
        return [*self.lead_ids, self.open_id, *self.label_ids]


class Channels(NamedTuple):
    """The tokens that frame Harmony's messages, and whether the prompt ends in a header."""

    start_id: int
    channel_id: int
    message_id: int
    end_id: int
    is_in_header: bool = True


class CallStart(NamedTuple):
    """How an answer turns from content to tool calls."""

    tags: Sequence[str]  # sorted
    excludes_content: bool  # the answer is either calls or content, which may then hold a tag


class Structure(NamedTuple):
    """The form of a reply: reasoning, if any, and then an answer that may have a grammar."""

    thinking: Thinking | None = None
    grammar: Grammar | None = None
    eos_ids: Sequence[int] = ()  # which may end a reply that matches the grammar
    needs_answer: bool = False  # the reply may not end in its reasoning
    is_exact: bool = False  # newlines at the answer's start are kept
    visible_ids: frozenset[int] = frozenset()  # decoded even if they are special
    call_start: CallStart | None = None
    channels: Channels | None = None
    late_thinking: Thinking | None = None  # the tags of blocks that may come inside the answer

    @property
    def skips_newlines(self) -> bool:
        """Whether newlines at the very start of a reply are left out of its text."""
        return self.needs_answer and not self.is_exact


NO_STRUCTURE = Structure()


@dataclass(frozen=True, eq=False)
class ImageInput:
    """An image, or two frames of a video, at the size that the vision tower gets."""

    frames: np.ndarray  # u8[1 or 2, height, width, 3]
    grid: tuple[int, int]  # rows and columns of tokens
    digest: bytes

    @property
    def num_tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class ImagePlaceholder(NamedTuple):
    """An image's place in a prompt."""

    start: int
    image: ImageInput

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens


class Lane(NamedTuple):
    """Whose a request is and how urgent, which decides its turn at the engine.

    A priority above 0 yields to every lower one. One below 0 goes first only among its owner's
    requests, or any key could starve the others by asking for it.
    """

    owner: bytes = b""  # a digest of the API key
    priority: int = 0

    @property
    def level(self) -> int:
        return max(self.priority, 0)

    def outranks(self, other: "Lane") -> bool:
        if self.owner == other.owner:
            return self.priority < other.priority
        return self.level < other.level


DEFAULT_LANE = Lane()


@dataclass(frozen=True, eq=False)
class PoolingPrompt:
    """A decision's question, a text to embed or a pair to score, checked against the model."""

    token_ids: np.ndarray  # i32[tokens]
    images: Sequence[ImagePlaceholder] = ()
    num_second: int = 0  # how many of its last tokens have BERT's second token type


@dataclass(frozen=True, eq=False)
class PoolingRequest:
    prompts: Sequence[PoolingPrompt]
    lane: Lane = DEFAULT_LANE


@dataclass(frozen=True, eq=False)
class Request:
    """One choice for one prompt, checked against the model: the engine can always finish it."""

    prompt_ids: Sequence[int]
    params: SamplingParams
    stops: StopPolicy
    max_tokens: int
    noise_key: tuple[int, int]  # the sampler's random key: a hash of the seed and the choice
    index: int = 0  # among the choices of the whole reply
    structure: Structure = NO_STRUCTURE
    images: Sequence[ImagePlaceholder] = ()
    earlier_ids: Sequence[int] = ()  # output of the reply so far, for noise, penalties, min_tokens
    goes_first: bool = False  # it continues a reply, whose KV would go cold in the queue
    cache_key: bytes = b""  # it shares cached pages only with requests that have the same
    adapter_id: int = 0  # of a LoRA adapter that the core has loaded; no id is used twice
    lane: Lane = DEFAULT_LANE  # it shares cached pages only with its owner's requests


class Adapter(NamedTuple):
    """A loaded LoRA adapter, as the core's client knows it."""

    name: str
    id: int
    path: str | None


@dataclass(frozen=True, eq=False)
class LoRARequest:
    """A LoRA adapter for `LLM`'s methods to generate with.

    Give either `lora_path`, a PEFT folder or hub id, or both `lora_tensors` and `peft_config` for
    an adapter in memory.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] | None = None
    lora_tensors: Any = field(default=None, kw_only=True, repr=False)
    peft_config: Mapping[str, Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        in_memory = [self.lora_tensors is not None, self.peft_config is not None]
        if in_memory != [not self.lora_path] * 2:
            raise ValueError("a LoRARequest takes lora_path, or else lora_tensors and peft_config")


class StopCause(enum.IntEnum):
    """Why a reply ended. The device decides all but the last three."""

    NONE = 0
    EOS = 1
    STOP_TOKEN = 2
    LENGTH = 3
    FAULT = 4  # the model's logits were not numbers, or a failed grammar allowed no token
    STOP_STRING = 5
    FULL_CHUNK = 6
    ABORT = 7  # by a pause


class Finish(NamedTuple):
    """How a reply ended. `stop_reason` is the stop token or stop string that ended it, if any."""

    cause: StopCause
    stop_reason: int | str | None = None

    @property
    def finish_reason(self) -> str:
        return {StopCause.LENGTH: "length", StopCause.ABORT: "abort"}.get(self.cause, "stop")


class TokenLogprob(NamedTuple):
    """A token's logprob and rank (from 1), and the likeliest (id, logprob) pairs there."""

    token_id: int
    logprob: float
    rank: int
    top: Sequence[tuple[int, float]]


class TokenLogprobs(Sequence[TokenLogprob]):
    """A sequence of `TokenLogprob` that is stored in one array, since a reply may hold millions.

    lines: i32[tokens, FIRST_TOP + 2 * top]. A line has a token's id, the bits of its logprob, its
    rank and whether it was forced, and then an id and a logprob for each of the likeliest.
    """

    __slots__ = ("lines",)
    FIRST_TOP = 4

    def __init__(self, lines: np.ndarray) -> None:
        self.lines = lines

    @classmethod
    def joined(cls, parts: Iterable["TokenLogprobs"]) -> "TokenLogprobs":
        """Concatenate the parts, keeping as many top logprobs as the narrowest part has."""
        lines = [part.lines for part in parts if part]
        width = min((each.shape[1] for each in lines), default=0)
        return cls(np.concatenate([each[:, :width] for each in lines])) if lines else NO_LOGPROBS

    @property
    def token_ids(self) -> list[int]:
        return self.lines[:, 0].tolist()

    @property
    def values(self) -> list[float]:
        return self.lines[:, 1].view(np.float32).tolist()

    @property
    def forced(self) -> list[bool]:
        return self.lines[:, 3].astype(bool).tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenLogprobs) and np.array_equal(self.lines, other.lines)

    def __hash__(self) -> int:
        return hash(self.lines.tobytes())

    def __len__(self) -> int:
        return len(self.lines)

    def __iter__(self) -> Iterator[TokenLogprob]:
        return map(self.__getitem__, range(len(self.lines)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return TokenLogprobs(self.lines[index])
        line = self.lines[index]
        ints, floats = line.tolist(), line.view(np.float32).tolist()
        top = zip(ints[self.FIRST_TOP :: 2], floats[self.FIRST_TOP + 1 :: 2], strict=True)
        return TokenLogprob(ints[0], floats[1], ints[2], [*top])


NO_LOGPROBS = TokenLogprobs(np.zeros((0, TokenLogprobs.FIRST_TOP), np.int32))


@dataclass(frozen=True, slots=True)
class Update:
    """What one step added to one request. The first update also has the prompt's results."""

    request: Request
    token_ids: Sequence[int] = ()
    text: str = ""
    reasoning: str = ""
    num_reasoning_tokens: int = 0
    logprobs: TokenLogprobs = NO_LOGPROBS
    finish: Finish | None = None
    is_first: bool = False
    num_cached_tokens: int = 0
    prompt_logprobs: TokenLogprobs = NO_LOGPROBS  # from the second prompt token on
    weight_versions: Sequence[int] = ()  # of the weights that chose each token
    # In the last update, i16[tokens, layers, K]: for the prompt and all but the reply's last token.
    routed_experts: np.ndarray | None = None
