"""Prometheus series, under the names that vLLM's dashboards know."""

import collections
import time
from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from jaxserve.config import PAGE_TOKENS, Limits
from jaxserve.link.messages import CoreOutput
from jaxserve.request import Request


def _one_two_five(first_power: int, last_power: int) -> list[float]:
    return [float(f"{d}e{power}") for power in range(first_power, last_power) for d in (1, 2, 5)]


_SECONDS = _one_two_five(-3, 4)
_COUNTS = _one_two_five(0, 6)
_COMPRESSION_TOTALS = {
    "requests": "Replies that ended under reasoning compression",
    "think_closed": "Those whose think block was closed",
    "eos_in_think": "Those that emitted EOS inside it",
    "n_chunks": "Chunks of thinking",
    "thinking_tokens": "Tokens of thinking",
    "summary_tokens": "Tokens generated for notes",
    "answer_tokens": "Tokens of answers",
    "state_tokens": "Tokens kept as notes",
    "summary_truncated": "Notes that met their limit",
    "summary_empty": "Notes that came out empty",
    "summary_fallbacks": "Notes replaced by the end of their chunk",
}


class Metrics:
    """The series of one loaded model, in a registry of their own."""

    def __init__(self, model_name: str, limits: Limits, prefix_caching: bool) -> None:
        self.registry = CollectorRegistry()
        self.prefix_caching = prefix_caching
        self._num_compilations = 0
        self._labels = {"model_name": model_name, "engine": "0"}
        gauge, counter, histogram = self._gauge, self._counter, self._histogram

        self.running = gauge("num_requests_running", "Requests that hold a slot")
        self.waiting = gauge("num_requests_waiting", "Requests in the queue")
        self.replicas = gauge("replicas", "Replicas that take requests")
        self.replicas.set(1)
        self.swapping = gauge("swap_in_progress", "1 while a swap holds new requests")
        self.held = gauge("num_requests_waiting_for_swap", "Requests that a swap holds")
        self.kv_usage = gauge("kv_cache_usage_perc", "Share of pages held by requests, 0 to 1")
        gauge(
            "cache_config_info",
            "The KV cache's settings, as labels",
            block_size=str(PAGE_TOKENS),
            num_gpu_blocks=str(limits.num_pages),
            enable_prefix_caching=str(prefix_caching),
        ).set(1)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self.generation_tokens = counter("generation_tokens", "Tokens generated")
        self.preemptions = counter("num_preemptions", "Requests sent back to the queue")
        self.prefix_queries = counter("prefix_cache_queries", "Prompt tokens looked up")
        self.prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in the cache")
        self._restored = counter("external_prefix_cache_hits", "Tokens read from host or disk")
        self.tokens_by_key = collections.Counter[tuple[str, str]]()  # by kind and key label
        self.compilations = counter("compilations", "Programs compiled or read from the disk cache")
        endings = self._series(Counter, "request_success", "Requests ended", ["finished_reason"])
        self.endings = {
            reason: endings.labels(**self._labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }

        self._rounds = counter("spec_decode_num_drafts", "Rounds: steps of one request with drafts")
        self._drafts = counter("spec_decode_num_draft_tokens", "Drafts verified in lead chains")
        self._verified = counter("spec_decode_num_verified_tokens", "Drafts verified in all chains")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Tokens that drafts added")
        self._hedge_rounds = counter("spec_decode_hedge_rounds", "Rounds with a hedge")
        self._hedge_wins = counter("spec_decode_hedge_wins", "Rounds that a hedge made longer")
        name = "spec_decode_num_accepted_tokens_per_pos"
        by_position = self._series(Counter, name, "The same, by place in a chain", ["position"])
        self._accepted_at = [
            by_position.labels(**self._labels, position=position)
            for position in range(limits.max_drafts)
        ]

        self._compression = {
            name: counter(f"reasoning_compression_{name}", text)
            for name, text in _COMPRESSION_TOTALS.items()
        }

        self.time_to_first_token = histogram("time_to_first_token_seconds", "Arrival to token 1")
        self.inter_token_latency = histogram("inter_token_latency_seconds", "Between two steps")
        self.time_per_token = histogram("request_time_per_output_token_seconds", "After token 1")
        self.latency = histogram("e2e_request_latency_seconds", "Arrival to finish")
        self.queue_time = histogram("request_queue_time_seconds", "Arrival to admission")
        self.inference_time = histogram("request_inference_time_seconds", "Admission to finish")
        self.prefill_time = histogram("request_prefill_time_seconds", "Admission to token 1")
        self.decode_time = histogram("request_decode_time_seconds", "Token 1 to finish")
        self.request_prompt_tokens = histogram("request_prompt_tokens", "Prompt length")
        self.request_generation_tokens = histogram("request_generation_tokens", "Reply length")
        self.iteration_tokens = histogram("iteration_tokens_total", "Tokens in one step")
        self.params_n = histogram("request_params_n", "The n that was asked for")
        self.params_max_tokens = histogram("request_params_max_tokens", "The reply's budget")

    def count_output(self, output: CoreOutput) -> None:
        """Record the parts of a core output that belong to no single request."""
        if gauges := output.gauges:
            self.running.set(gauges.num_running)
            self.waiting.set(gauges.num_waiting)
            self.replicas.set(gauges.num_replicas)
            self.kv_usage.set(gauges.kv_usage)
            self.count_compilations(gauges.num_compilations)
        self.preemptions.inc(output.num_preempted)
        if output.num_restored_tokens:
            self._restored.inc(output.num_restored_tokens)
        for num_tokens in output.step_tokens:
            self.iteration_tokens.observe(num_tokens)
        if rounds := output.rounds:
            self._rounds.inc(rounds.num_rounds)
            self._drafts.inc(rounds.num_drafts)
            self._verified.inc(rounds.num_verified)
            self._accepted.inc(sum(rounds.num_accepted))
            self._hedge_rounds.inc(rounds.num_hedged)
            self._hedge_wins.inc(rounds.num_hedge_wins)
            for position, count in zip(self._accepted_at, rounds.num_accepted, strict=False):
                position.inc(count)

    def count_for_key(self, label: str, num_prompt_tokens: int, num_generated: int) -> None:
        if label:
            counts = {("prompt", label): num_prompt_tokens, ("generation", label): num_generated}
            self.tokens_by_key.update(counts)

    def count_compilations(self, total: int) -> None:
        """Raise the counter to the core's running total."""
        self.compilations.inc(max(total - self._num_compilations, 0))
        self._num_compilations = max(total, self._num_compilations)

    def count_compression(self, totals: Mapping[str, int]) -> None:
        for name, total in self._compression.items():
            total.inc(1 if name == "requests" else totals[name])

    def _series(
        self, kind: type, name: str, text: str, extra: Sequence[str] = (), **options: Any
    ) -> Any:
        labels = [*self._labels, *extra]
        return kind(f"jaxserve:{name}", text, labels, registry=self.registry, **options)

    def _gauge(self, name: str, text: str, **extra: str) -> Gauge:
        return self._series(Gauge, name, text, list(extra)).labels(**self._labels, **extra)

    def _counter(self, name: str, text: str) -> Counter:
        return self._series(Counter, name, text).labels(**self._labels)

    def _histogram(self, name: str, text: str) -> Histogram:
        buckets = _SECONDS if name.endswith("_seconds") else _COUNTS
        return self._series(Histogram, name, text, buckets=buckets).labels(**self._labels)


class RequestClock:
    """Times one request from arrival to finish, and records that in the metrics."""

    def __init__(self, metrics: Metrics, request: Request, key_label: str) -> None:
        self._metrics, self._key_label = metrics, key_label
        self._request = request
        self._arrived = time.monotonic()
        self._admitted = self._first_token = self._last_token = 0.0
        self._num_tokens = 0

    def admitted(self, num_cached_tokens: int, now: float) -> None:
        if self._admitted:  # back from a preemption
            return
        self._admitted = now
        if self._metrics.prefix_caching:
            self._metrics.prefix_queries.inc(len(self._request.prompt_ids))
            self._metrics.prefix_hits.inc(num_cached_tokens)

    def produced(self, num_tokens: int, now: float) -> None:
        metrics = self._metrics
        if self._first_token:
            metrics.inter_token_latency.observe(now - self._last_token)
        else:
            self._first_token = now
            metrics.time_to_first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(len(self._request.prompt_ids))
        self._last_token = now
        self._num_tokens += num_tokens

    def ended(self, reason: str) -> None:
        metrics, request = self._metrics, self._request
        metrics.endings[reason].inc()
        if self._first_token:
            metrics.count_for_key(self._key_label, len(request.prompt_ids), self._num_tokens)
        if reason in ("abort", "error"):
            return
        decode_seconds = self._last_token - self._first_token
        metrics.latency.observe(self._last_token - self._arrived)
        metrics.queue_time.observe(self._admitted - self._arrived)
        metrics.inference_time.observe(self._last_token - self._admitted)
        metrics.prefill_time.observe(self._first_token - self._admitted)
        metrics.decode_time.observe(decode_seconds)
        if self._num_tokens > 1:
            metrics.time_per_token.observe(decode_seconds / (self._num_tokens - 1))
        metrics.request_prompt_tokens.observe(len(request.prompt_ids))
        metrics.request_generation_tokens.observe(self._num_tokens)
        metrics.params_n.observe(request.params.n)
        metrics.params_max_tokens.observe(request.max_tokens)
