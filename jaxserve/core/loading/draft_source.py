"""Recognise what --draft names, and refuse it before any weights are read if it does not fit."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.checkpoint.configs.block import BlockArchitecture
from jaxserve.checkpoint.configs.chain import ChainArchitecture, read_mtp
from jaxserve.checkpoint.configs.drafters import DrafterArchitecture, read_drafter
from jaxserve.checkpoint.configs.families import read_architecture
from jaxserve.checkpoint.configs.fields import with_defaults
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.source import Source, read_config
from jaxserve.config import MAX_DRAFTS, EngineConfig
from jaxserve.errors import StartError
from jaxserve.text.tokenizer.tokenizer import Tokenizer, read_tokenizer

NGRAM, MTP = "ngram", "mtp"
NGRAM_DRAFTS = 15  # with the newest token, a row that fills its bucket
PASSES = 5  # of a drafter that runs once for each draft
AUTO_HEDGES = 3


@dataclass(frozen=True)
class DraftSource:
    """The drafter that --draft names, and the length and number of its chains."""

    source: Source
    arch: Architecture | DrafterArchitecture | None  # None for prompt lookup
    max_drafts: int
    num_chains: int

    @property
    def layers(self) -> list[Architecture]:
        """The drafter's stack of layers that need KV, if it has one."""
        if isinstance(self.arch, DrafterArchitecture):
            return [self.arch.layers]
        return [self.arch] if self.arch else []

    @property
    def is_built_in(self) -> bool:
        """Whether its weights are in the target's checkpoint."""
        return self.source.model == MTP

    @property
    def state_width(self) -> int:
        """The width of the target's state that it keeps with each page, or 0."""
        return self.arch.state_width if isinstance(self.arch, ChainArchitecture) else 0


def read_draft_source(
    config: EngineConfig, target: Checkpoint, tokenizer: Tokenizer
) -> DraftSource | None:
    if config.draft is None:
        return None
    # vLLM's way to ask for a model's MTP head may name the model again.
    keys = with_defaults(read_config(target.folder)) if config.draft == config.model else {}
    is_own_head = keys.get("mtp_num_hidden_layers") or keys.get("num_nextn_predict_layers")
    source = Source(MTP if is_own_head else config.draft, flag="--draft")
    arch: Architecture | DrafterArchitecture | None = None
    if source.model == MTP:
        with blamed_on(source):
            arch = read_mtp(read_config(target.folder), target.arch)
    elif config.draft != NGRAM:
        arch = _read_checkpoint(source, target.arch, tokenizer)
    asked, default = config.num_speculative_tokens, PASSES if arch else NGRAM_DRAFTS
    if isinstance(arch, BlockArchitecture):
        default = min(arch.max_drafts, MAX_DRAFTS)
        if asked and asked > arch.max_drafts:
            raise StartError(
                f"--num-speculative-tokens {asked} is over the {arch.max_drafts} "
                f"that a block of {config.draft} drafts"
            )
    max_drafts = asked or default
    num_hedges = AUTO_HEDGES if config.hedge == "auto" else int(config.hedge)
    return DraftSource(source, arch, max_drafts, 1 + min(num_hedges, max_drafts))


def without_hedges(draft: DraftSource, config: EngineConfig) -> DraftSource:
    """The drafter with one chain, for --batch-invariant on a GPU.

    A hedge's keys lie after a gap, so attention would fold them in other blocks than a decode does.
    """
    if config.hedge != "auto" and draft.num_chains > 1:
        raise StartError("--batch-invariant cannot go with --hedge on a GPU")
    return replace(draft, num_chains=1)


@contextlib.contextmanager
def blamed_on(source: Source) -> Iterator[None]:
    """Prefix any StartError with the drafter's name, so that it is not taken for the target's."""
    try:
        yield
    except StartError as error:
        raise StartError(f"--draft {source.model}: {error}") from error


def _read_checkpoint(
    source: Source, target: Architecture, tokenizer: Tokenizer
) -> Architecture | DrafterArchitecture:
    folder = source.settings_folder()
    with blamed_on(source):
        config = read_config(folder, required=True)
        if drafter := read_drafter(config, target):
            return drafter
        arch, path = read_architecture(config), folder / "tokenizer.json"
        if path.exists() and tokenizer.has_text:
            # Equal tokenizers are enough: the sizes of one family pad vocab_size differently.
            draft_tokenizer = read_tokenizer(folder)
            for token_id in range(max(arch.vocab_size, target.vocab_size)):
                draft_bytes, target_bytes = (
                    draft_tokenizer.token_bytes(token_id),
                    tokenizer.token_bytes(token_id),
                )
                if draft_bytes != target_bytes:
                    raise StartError(
                        f"its vocabulary differs: token {token_id} is {draft_bytes!r}, "
                        f"but the target's is {target_bytes!r}"
                    )
        elif arch.vocab_size != target.vocab_size:
            raise StartError(
                f"vocab_size is {arch.vocab_size}, but the target's is {target.vocab_size}"
            )
        return arch
