"""Turn a plan into device work, without waiting for it, and read the results later."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import Limits, pages_for
from jaxserve.core.runtime import model_programs
from jaxserve.core.runtime.adapter_bank import AdapterBank
from jaxserve.core.runtime.compiling.compiler import Compiler, Program
from jaxserve.core.runtime.compiling.transfers import NO_TOKEN, Download, in_blocks
from jaxserve.core.runtime.compiling.warmup import WarmupShape, bucket_shapes
from jaxserve.core.runtime.kv_compaction import keep
from jaxserve.core.runtime.model_runner import ModelRunner
from jaxserve.core.runtime.model_state import SlotView, allocator
from jaxserve.core.runtime.sampler.sampler_runner import Sampled, Sampler, UploadedNodes
from jaxserve.core.runtime.sampler.slot_init import Admitted
from jaxserve.core.runtime.step_inputs import Work
from jaxserve.core.runtime.vision_encoder import VisionEncoder
from jaxserve.core.sampling.state import SamplerState
from jaxserve.core.scheduling.plan import Plan
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.link.messages import Failure, Logprobs
from jaxserve.models.drafters.served import Model
from jaxserve.ops.sharding import shape_on

SCORE_ROWS = 64  # prompt positions that reach the vocabulary at a time
ROUTING_TOKENS = 256  # whose routed experts are downloaded at a time
TABLE_ENTRIES = 512  # page table entries that are written at a time


@dataclass
class Step:
    """A launched plan."""

    plan: Plan
    nodes: UploadedNodes | None
    scored: list[Download]  # prompt logprobs, in blocks
    routing: list[Download]  # its tokens' routed experts, in blocks, if any request wants them
    sampled: Sampled | None = None
    grammar_failures: Mapping[int, Failure] = field(default_factory=dict)  # by row


class Outcome(NamedTuple):
    """The device's results for the R rows of a step that sample."""

    token_ids: np.ndarray  # i32[R, K+1]
    counts: np.ndarray  # i32[R]; 0 if the row had ended on the device
    causes: np.ndarray  # i32[R]
    winner: np.ndarray  # i32[R], among the row's chains
    lead_counts: np.ndarray  # i32[R], what the lead chain alone would have kept
    logprobs: Logprobs | None  # by node


class StepRunner(ModelRunner):
    """The target model, and the sampler and page table of the requests that it runs."""

    def __init__(
        self,
        compiler: Compiler,
        model: Model,
        limits: Limits,
        scheduler: Scheduler,
        encoder: VisionEncoder | None,
        bank: AdapterBank | None,
        logprobs_mode: str,
    ) -> None:
        super().__init__(compiler, model, limits, encoder, bank)
        self._slots, self._windows = scheduler.slots, scheduler.windows
        self.sampler = Sampler(compiler, self.ops, limits, model.arch.vocab_size, logprobs_mode)
        table = limits.max_num_seqs, pages_for(limits.max_model_len)
        self._table_shapes = [shape_on(self.ops.mesh, table, jnp.int32) for _ in scheduler.pools]
        self._page_tables = [*self._table_shapes]
        self._new_tables = allocator(compiler.hosts, self._table_shapes)
        self._write_pages = Program(compiler, model_programs.write_pages, donate=(0,))
        self._score_block = Program(compiler, model_programs.score, model, logprobs_mode)
        self._read_routing = Program(compiler, model_programs.read_routing)
        self._keeps_every_draft = bool(limits.num_states or self.state.target_states)
        self._keep = Program(
            compiler, keep, model, self.nodes_shape, donate=(0,), outputs=self.state_shardings
        )

    @property
    def slots(self) -> SamplerState:
        return self.sampler.slots

    def allocate(self) -> None:
        super().allocate()
        self.sampler.allocate()
        self._page_tables = self._new_tables()

    def release(self) -> None:
        super().release()
        self.sampler.release()
        self._page_tables = [*self._table_shapes]

    def slot_view(self) -> SlotView:
        """What the model reads of the slots, after bringing the page tables up to date."""
        if self._slots.stale_tables:
            self._write_table(0, self._slots.new_table_entries())
        if self._windows and self._windows.new_entries:
            self._write_table(1, self._windows.new_table_entries())
        slots = self.slots
        return SlotView(
            slots.last_token, slots.drafts, slots.length, slots.is_done, tuple(self._page_tables)
        )

    def launch(self, plan: Plan) -> Step:
        """Launch the model. Masks can be filled while it runs, before `verify`."""
        if plan.admitted:
            self.sampler.admit(
                [
                    Admitted(
                        sequence.slot,
                        sequence.request,
                        sequence.token_ids[
                            sequence.num_prompt_tokens : sequence.num_prefill_tokens
                        ].tolist(),
                    )
                    for sequence in plan.admitted
                ]
            )
        self._run(plan)
        scored = self._score(_score_targets(plan))
        nodes = self.head(plan, wants=self.sampler.wants) if plan.num_nodes else None
        routing = self._routing(plan.num_tokens) if self._wants_routing(plan) else []
        return Step(plan, nodes, scored, routing)

    def apply_masks(self, masks: Mapping[int, np.ndarray]) -> None:
        """Apply grammar masks, by node, to the logits of the step that was launched last."""
        self.logits = self.sampler.apply_masks(self.logits, masks)

    def verify(self, step: Step) -> None:
        """Launch the rest of the step: sampling, verification and KV compaction."""
        if step.nodes:
            step.sampled, drafts = self._sample(step.nodes), step.plan.drafts
            if drafts and (self._keeps_every_draft or drafts.num_placed[:, 1:].any()):
                self._keep_drafts(step.nodes)

    def wait(self, step: Step) -> tuple[Outcome | None, Logprobs | None]:
        """Wait for a step, and return its outcome and the logprobs of its scored prompt tokens."""
        blocks = [download.wait() for download in step.scored]
        prompts = Logprobs._make(map(np.concatenate, zip(*blocks, strict=True))) if blocks else None
        if not step.sampled:
            return None, prompts
        count, logprobs = len(step.plan.sampling), step.sampled.logprobs
        token_ids, kept, winner, causes = (field[:count] for field in step.sampled.verified.wait())
        by_node = logprobs.wait() if logprobs else None
        return Outcome(token_ids, kept.max(axis=1), causes, winner, kept[:, 0], by_node), prompts

    def warmup_shapes(self) -> Iterator[WarmupShape]:
        """Every shape that a step can launch, with the slowest to compile first."""
        limits, nothing = self.limits, Plan()
        yield from bucket_shapes(self.token_buckets, functools.partial(self._run, nothing))
        yield from bucket_shapes(
            self.node_buckets, lambda count: self._sample(self.head(nothing, count))
        )
        for count in self.sampler.buckets.lengths:
            yield WarmupShape(functools.partial(self._warm_up_sampler, count))
        if self.bank:
            yield WarmupShape(self.bank.prepare)
        yield WarmupShape(lambda: self.sampler.admit([]))
        yield WarmupShape(lambda: self._write_table(0, np.full((3, 1), NO_TOKEN)))
        yield WarmupShape(lambda: self._score(np.zeros((2, 1), np.int32)))
        if self.state.routing is not None:
            yield WarmupShape(lambda: self._routing(1))
        if limits.max_drafts and (limits.num_chains > 1 or self._keeps_every_draft):
            yield WarmupShape(lambda: self._keep_drafts(self.head(nothing)))
        if self.encoder:
            yield from self.encoder.warmup_shapes()

    def _warm_up_sampler(self, count: int) -> Sampled:
        nodes = self.head(Plan())._replace(num_wanting=[count] * len(Work))
        self.logits = self.sampler.warm_up_masks(self.logits)
        return self._sample(nodes)

    def _write_table(self, kind: int, entries: np.ndarray) -> None:
        for block in in_blocks(entries, TABLE_ENTRIES):
            self._page_tables[kind] = self._write_pages(None, self._page_tables[kind], block)

    def _run(self, plan: Plan, at_least: int = 0) -> Array:
        return self.forward(plan, self.slot_view(), at_least, self._slots)

    def _sample(self, nodes: UploadedNodes) -> Sampled:
        self.logits, sampled = self.sampler.run(self.logits, nodes)
        return sampled

    def _keep_drafts(self, nodes: UploadedNodes) -> None:
        inputs = self.slot_view(), self.sampler.paths, nodes.packed
        self.state = self._keep(None, self.state, *inputs)

    def _wants_routing(self, plan: Plan) -> bool:
        if self.state.routing is None:
            return False
        slots = [*plan.decodes, *(prefill.sequence.slot for prefill in plan.prefills)]
        return bool(self._slots.wants_routing[slots].any())

    def _routing(self, num_tokens: int) -> list[Download]:
        blocks = in_blocks(np.arange(num_tokens)[None], ROUTING_TOKENS)
        return [self._read_routing(None, self.state.routing, block).start() for block in blocks]

    def _score(self, targets: Any) -> list[Download]:
        return [
            self._score_block(None, self.head_inputs, block).start()
            for block in (() if targets is None else in_blocks(targets, SCORE_ROWS))
        ]


def _score_targets(plan: Plan) -> np.ndarray | None:
    """i32[2, positions to score]: each one's index in the step, and the id that follows it."""
    targets, first_token = [], plan.num_decode_tokens
    for sequence, start, num_tokens, _, scored, _ in plan.prefills:
        if scored:
            positions = np.array(scored)
            targets.append([positions + first_token - start, sequence.token_ids[positions + 1]])
        first_token += num_tokens
    return np.concatenate(targets, axis=1) if targets else None
