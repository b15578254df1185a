"""The sampler's stages as one function, and a float64 sampler written from the documented order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.core.sampling.sampler import apply_penalties, find_top_k_top_p, sample
from jaxserve.core.sampling.verifier import node_states, read_logits, verify
from jaxserve.request import Request, SamplingParams, StopPolicy
from tests.helpers.slots import PLAIN, admitted_slots

VOCAB = 45  # not a whole number of words
PROMPT, OUTPUT, STOPS = [1, 2, 3, 44], [3, 4, 4, 5], [0, 33]
EVERYTHING = SamplingParams(
    temperature=1.4,
    top_k=12,
    top_p=0.9,
    min_p=0.02,
    repetition_penalty=1.3,
    frequency_penalty=0.2,
    presence_penalty=0.3,
    logit_bias={4: 3.0, 7: -1.0, 33: 9.0},
    min_tokens=5,
)


def slots_for(all_params):
    stops = StopPolicy(None, frozenset(STOPS), frozenset(STOPS))
    requests = [Request(PROMPT, params, stops, 99, (7, at)) for at, params in enumerate(all_params)]
    return admitted_slots(requests, VOCAB, OUTPUT)


def cutoffs(logits, state, ops=PLAIN):
    small, wide = (find_top_k_top_p(ops, logits, state, is_small=kind) for kind in (True, False))
    return jnp.minimum(small, wide)


@functools.partial(jax.jit, static_argnums=3)
def step(logits, slots, chains, sample=sample):
    """Every stage of the sampler, for every node -> the new slots, and what was verified."""
    state = node_states(slots, chains, jnp.arange(len(logits)))
    logits = apply_penalties(logits, state)
    chosen = sample(PLAIN, logits, state, cutoffs(logits, state))
    return verify(*read_logits(PLAIN, logits), chosen, slots, chains)[::2]


def distribution(logits, params, output=OUTPUT):
    z = logits.astype(float)
    for token_id, bias in params.logit_bias.items():
        z[token_id] += bias
    if len(output) < params.min_tokens:
        z[STOPS] = -np.inf
    for token_id in {*PROMPT, *output}:
        z[token_id] *= params.repetition_penalty ** (-1 if z[token_id] > 0 else 1)
    for token_id in set(output):
        z[token_id] -= params.frequency_penalty * output.count(token_id) + params.presence_penalty
    p = np.exp((z - z.max()) / params.temperature)
    p[p < params.min_p] = 0
    order = np.argsort(-p)
    p[order[params.top_k or VOCAB :]] = 0
    mass_before = (np.cumsum(p[order]) - p[order]) / p.sum()
    p[order[1:][mass_before[1:] >= params.top_p + (params.top_p == 1)]] = 0
    return p / p.sum()
