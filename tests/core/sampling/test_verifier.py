"""The verifier as a pure function: what it keeps, and the distribution of what it says."""

import numpy as np
import pytest
from scipy import stats

from jaxserve.core.sampling.sampler import sample
from jaxserve.core.sampling.verifier import Chains, rank_chains
from jaxserve.request import StopCause
from tests.helpers.sampling import EVERYTHING, OUTPUT, VOCAB, distribution, slots_for, step

GO, STOP, LENGTH = StopCause.NONE, StopCause.STOP_TOKEN, StopCause.LENGTH


def ranked(second_chain_causes):
    """The lead matches 2 drafts and the hedge all 4."""
    drafts = np.array([[[1, 2, 9, 9], [1, 2, 3, 4]]])
    chosen = np.array([[[1, 2, 3, 0, 0], [1, 2, 3, 4, 5]]])
    causes = np.array([[[*second_chain_causes[:3], GO, GO], second_chain_causes]])
    kept, winner = rank_chains(drafts, chosen, causes)
    return kept[0].tolist(), winner[0]


def test_the_longest_chain_wins():
    assert ranked([GO] * 5) == ([3, 5], 1)
    assert ranked([GO, GO, GO, STOP, GO]) == ([3, 4], 1)


@pytest.mark.parametrize("terminal", [StopCause.EOS, STOP, LENGTH])
def test_tokens_after_a_terminal_cannot_win_the_hedge(terminal):
    assert ranked([GO, GO, terminal, GO, GO]) == ([3, 3], 0)
    assert ranked([terminal, GO, GO, GO, GO]) == ([1, 1], 0)


COUNT = 6000
TABLE = np.random.default_rng(2).standard_normal((VOCAB + 1, VOCAB), np.float32)  # by last token
FIRST = distribution(TABLE[-1], EVERYTHING)
GUESSES = np.argsort(-FIRST)[:3]


def second(first):
    return distribution(TABLE[first], EVERYTHING, [*OUTPUT, first])


def verify_many(nodes_per_row, node, depth, chain, sample=sample):
    """Three one-draft chains, for many seeds. A node's logits follow from its last token."""
    row = np.arange(COUNT)
    last_tokens = np.where(depth, GUESSES[chain], -1)
    chains = Chains(
        slot=row,
        drafts=np.tile(GUESSES[:, None], (COUNT, 1, 1)),
        node=row[:, None, None] * nodes_per_row + node,
        chain=(row[:, None] * 3 + chain).ravel(),
        depth=np.tile(depth, COUNT),
    )
    logits, slots = np.tile(TABLE[last_tokens], (COUNT, 1)), slots_for([EVERYTHING] * COUNT)
    _, verified = step(logits, slots, chains, sample)
    return np.asarray(verified.token_ids), np.asarray(verified.kept).max(axis=1)


def p_value(token_ids, num_kept):
    """Over pairs of tokens where a draft was accepted, and over single tokens elsewhere."""
    wanted = np.zeros((VOCAB, VOCAB + 1))
    wanted[:, -1] = FIRST
    for guess in GUESSES:
        wanted[guess] = FIRST[guess] * np.append(second(guess), 0)
    seen = np.zeros_like(wanted)
    np.add.at(seen, (token_ids[:, 0], np.where(num_kept == 2, token_ids[:, 1], -1)), 1)
    if seen[wanted == 0].any():
        return 0
    return stats.chisquare(seen[wanted > 0], COUNT * wanted[wanted > 0]).pvalue


def test_hedged_tokens_follow_the_targets_distribution():
    node, depth, chain = [[0, 1], [0, 2], [0, 3]], np.array([0, 1, 1, 1]), np.array([0, 0, 1, 2])
    assert p_value(*verify_many(4, np.array(node), depth, chain)) > 1e-3


def test_chains_that_draw_independent_noise_fail_that_test():
    """Here each chain has a first node of its own, so the noise alone makes them agree."""
    layout = 6, np.arange(6).reshape(3, 2), np.tile([0, 1], 3), np.repeat(np.arange(3), 2)
    assert p_value(*verify_many(*layout)) > 1e-3

    def sample_independently(ops, logits, state, cutoff):
        chain = np.tile(layout[3], COUNT).astype(np.uint32)
        return sample(
            ops, logits, state._replace(noise_key=state.noise_key.at[:, 0].add(chain)), cutoff
        )

    token_ids, _ = verify_many(*layout, sample_independently)
    seen = np.bincount(token_ids[:, 0], minlength=VOCAB)
    assert stats.chisquare(seen[FIRST > 0], COUNT * FIRST[FIRST > 0]).pvalue < 1e-9


def test_slots_advance_by_the_kept_tokens_only():
    said = [7, 8, 33, 9]  # 33 is a stop id
    logits = 50 * np.eye(VOCAB, dtype=np.float32)[said]
    depth = np.arange(4)
    chains = Chains(np.arange(1), np.array([[said[:3]]]), depth[None, None], 0 * depth, depth)
    before = slots_for([EVERYTHING])
    after, verified = step(logits, before, chains)
    assert (verified.kept.tolist(), verified.cause.tolist()) == ([[3]], [STOP])
    assert np.flatnonzero(after.counts - before.counts).tolist() == [7, 8, 33]
    assert (after.num_output[0], after.last_token[0]) == (len(OUTPUT) + 3, 33)
