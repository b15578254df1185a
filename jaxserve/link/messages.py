"""The messages between the core, which owns the device, and its client. All can be pickled."""

import enum
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.config import EngineConfig, Limits
from jaxserve.errors import EngineError, RequestError
from jaxserve.request import Adapter, PoolingRequest, Request

Failure = RequestError | EngineError  # of one request
CoreRequest = tuple[int, Request | PoolingRequest]  # under an id that the client chose


class CoreOptions(NamedTuple):
    """What a core's process is started with."""

    config: EngineConfig
    profile_dir: Path | None = None
    takes_updates: bool = False


class ModelSet(NamedTuple):
    """The models of one server, for a process that divides the device's memory among them."""

    configs: Sequence[EngineConfig]
    shared: Mapping[str, Any]  # the fields as they were given for all of them
    max_loaded: int


class ModelPlan(NamedTuple):
    """What a server knows of a model that it has not loaded."""

    config: EngineConfig
    name: str
    task: str = "generate"
    max_model_len: int | None = None
    reads_images: bool = False


@dataclass(frozen=True)
class ModelCard:
    """All that a client knows of the loaded model."""

    config: EngineConfig
    name: str
    checkpoint: Checkpoint
    limits: Limits
    num_compilations: int
    placement: Mapping[str, str]  # its device, dtype and kernels, for people to read
    text: Any  # the tokenizer and template that the core read, for a client in the same process
    adapters: Sequence[Adapter]  # those that were loaded at the start

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `text`, which a client reads for itself, and what the hub has answered."""
        checkpoint = self.checkpoint._replace(source=replace(self.checkpoint.source))
        return vars(self) | {"text": None, "checkpoint": checkpoint}


class Logprobs(NamedTuple):
    """The logprobs of N tokens: numpy on the host, traced arrays on the device."""

    logprob: Any  # f32[N]
    rank: Any  # i32[N], from 1
    is_forced: Any  # i32[N], 1 if no other token was allowed
    top_ids: Any  # i32[N, MAX_LOGPROBS]
    top_logprobs: Any  # f32[N, MAX_LOGPROBS]

    def take(self, index: Any) -> "Logprobs":
        return Logprobs._make(column[index] for column in self)


class Tokens(NamedTuple):
    """What one step added to R requests. Lists cross between processes faster than small arrays."""

    request_ids: list[int]
    token_ids: list[list[int]]  # K+1 for each request, of which the first `counts` are valid
    counts: list[int]  # 0 for a request that had already ended
    causes: list[int]  # the device's StopCause for each one's last token
    logprobs: Logprobs | None  # of the tokens of the requests that asked, end to end
    weight_version: int


class Rounds(NamedTuple):
    """The counts of one step's speculation, taken after stop conditions have cut the drafts."""

    num_rounds: int
    num_drafts: int
    num_verified: int
    num_hedged: int
    num_hedge_wins: int
    num_accepted: list[int]  # at each place in a chain


class CoreEvent(enum.Enum):
    """What may happen to a request besides tokens, and the value that comes with it."""

    ADMITTED = enum.auto()  # the number of its prompt's tokens that were cached, and the time
    PROMPT_SCORED = enum.auto()  # the Logprobs of its next prompt tokens
    PROMPT_READ = enum.auto()  # nothing; it wanted no tokens, and has ended
    ROUTED = enum.auto()  # its tokens' routed experts, just before it ends
    READ_OUT = enum.auto()  # the logits or the embedding of each of its pooling prompts
    ABORTED = enum.auto()  # nothing
    FAILED = enum.auto()  # a Failure


class Gauges(NamedTuple):
    """The core's current state, for the metrics."""

    num_running: int
    num_waiting: int
    kv_usage: float
    num_compilations: int
    num_replicas: int = 1  # that take requests


@dataclass
class CoreOutput:
    """What the engine has done since its last output. The events came before the tokens."""

    events: list[tuple[int, CoreEvent, Any]] = field(default_factory=list)
    tokens: Tokens | None = None
    ended: list[int] = field(default_factory=list)  # the requests of which nothing more comes
    rounds: Rounds | None = None
    step_tokens: list[int] = field(default_factory=list)  # of each step that was launched
    num_preempted: int = 0
    num_restored_tokens: int = 0  # whose KV came back from the host or the disk
    gauges: Gauges | None = None
    time: float = 0.0  # of `time.monotonic`, which all processes share


Listener = Callable[[CoreOutput], None]


def ignore_output(output: CoreOutput) -> None:
    """The listener of a core that has no client yet."""


class CoreLink(Protocol):
    """The interface to the core, in the same process or in another. Any thread may call it."""

    stopped: Future[EngineError]  # set with the reason, when the core serves no more

    @property
    def submit(self) -> Callable[[Sequence[CoreRequest]], None]:
        """Queue requests together, so that they can share a step and a prefix."""

    @property
    def abort(self) -> Callable[[Sequence[int]], None]:
        """Drop the requests with these ids, wherever they are, unless they have ended."""

    def listen(self, listener: Listener) -> None:
        """Send every later output to `listener`, which must be quick."""

    def call(self, operation: str, *args: Any) -> Future[Any]:
        """Start the method of `Core` with that name. Once started, it cannot be cancelled."""
