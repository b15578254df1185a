"""What passes between the core, which owns the device, and its client. All of it can be pickled."""

import enum
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.checkpoint.configs.decision import DecisionConfig
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.retrieval import Retrieval
from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.config import MAX_QUEUED_REQUESTS, SWAP_WAIT_SECONDS, EngineConfig, Limits
from jaxserve.errors import EngineError, RequestError
from jaxserve.request import Adapter, PoolingPrompt, Request

Failure = RequestError | EngineError  # of one request
CoreRequest = tuple[int, Request | Sequence[PoolingPrompt]]  # under an id that the client chose


class ServerOptions(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 0
    api_key: str | None = None
    enable_admin: bool = False
    has_profiler: bool = False
    max_queued: int = MAX_QUEUED_REQUESTS
    swap_wait_seconds: float = SWAP_WAIT_SECONDS
    allowed_origins: Sequence[str] = ()
    access_log: bool = False
    metrics_prefix: str = "jaxserve"
    admin_key: str | None = None
    allowed_hosts: Sequence[str] = ()
    echoes_request_ids: bool = False


@dataclass(frozen=True)
class ModelCard:
    """All that a client knows of the loaded model."""

    config: EngineConfig
    name: str
    folder: Path  # with its tokenizer and template
    arch: Architecture
    vision: Vision | None
    limits: Limits
    num_compilations: int
    decision: DecisionConfig | None = None
    retrieval: Retrieval | None = None
    template: str | None = None  # its source
    text: Any = None  # what the core read from the folder, for a client in its own process to share
    adapters: Sequence[Adapter] = ()  # that it started with


class Logprobs(NamedTuple):
    """The raw logprobs of N tokens: numpy on the host, traced arrays on the device."""

    logprob: Any  # f32[N]
    rank: Any  # i32[N], from 1
    top_ids: Any  # i32[N, MAX_LOGPROBS]
    top_logprobs: Any  # f32[N, MAX_LOGPROBS]

    def take(self, index: Any) -> "Logprobs":
        return Logprobs._make(column[index] for column in self)


class Tokens(NamedTuple):
    """What one step added to R requests. Lists cross between processes faster than small arrays."""

    request_ids: list[int]
    token_ids: list[list[int]]  # K+1 for each, of which the first `counts` are its own
    counts: list[int]  # 0 for one that had ended before
    causes: list[int]  # the device's StopCause for each one's last token
    logprobs: Logprobs | None  # of the tokens of the requests that asked, end to end


class Rounds(NamedTuple):
    """One step's speculation, counted after every stop."""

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
    READ_OUT = enum.auto()  # the logits or the embedding of each of its packed prompts
    ABORTED = enum.auto()  # nothing
    FAILED = enum.auto()  # a Failure


class Gauges(NamedTuple):
    num_running: int
    num_waiting: int
    kv_usage: float
    num_compilations: int


@dataclass
class CoreOutput:
    """What has happened since the last one. The news come before the tokens."""

    event: list[tuple[int, CoreEvent, Any]] = field(default_factory=list)
    tokens: Tokens | None = None
    rounds: Rounds | None = None
    step_tokens: list[int] = field(default_factory=list)  # of each step that was launched
    num_preempted: int = 0
    gauges: Gauges | None = None
    time: float = 0.0  # of `time.monotonic`, which all processes share


Listener = Callable[[CoreOutput | EngineError], None]


class CoreLink(Protocol):
    """The core as a client has it, in the same process or in another. Any thread may call it."""

    card: ModelCard
    listener: Listener  # must be quick. An error is the last that it hears.
    stopped: Future[EngineError]

    def submit(self, requests: Sequence[CoreRequest]) -> None:
        """Queue them together, so that they can share a step and a prefix."""

    def abort(self, request_ids: Sequence[int]) -> None:
        """Drop the requests wherever they are. Those that have ended are passed over."""

    def replace(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        """Swap the model, with no request running. After a StartError the old one still serves."""

    def sleep(self, level: int) -> None:
        """Free the pools, and at level 2 the weights. No request may come until `wake_up`."""

    def wake_up(self) -> None: ...

    def load_adapter(self, name: str, source: Any) -> int:
        """From a path, or in one process from memory -> its id. A bad one raises a StartError."""

    def drop_adapter(self, adapter_id: int) -> None:
        """Requests that the engine has taken up still finish with it."""
