"""Come to the same tokens in every way that the engine has, and compare their bits."""

import random

import jax
import numpy as np

from jaxserve import LoRARequest, Model, SamplingParams
from jaxserve.request import TokenLogprobs
from tests.helpers.adapters import ADAPTED, matrix_shapes, random_adapter
from tests.helpers.llms import start
from tests.helpers.retrieval import TINY_MODELS
from tests.helpers.serving import generate_together, metric, speculation_counts
from tests.helpers.training import padded

SAMPLERS = [
    {},
    {"temperature": 0.8, "top_k": 40},
    {"temperature": 1, "top_p": 0.9, "presence_penalty": 0.5, "repetition_penalty": 1.1},
]
NUM_TOP = 3


def jobs_for(prompts, max_tokens):
    """Greedy and seeded requests in turn."""
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": NUM_TOP}
    return [(ids, common | SAMPLERS[at % 3] | {"seed": at}) for at, ids in enumerate(prompts)]


def seeded_prompts(seed, long=(45, 70)):
    """Long and short prompts of odd lengths. The last shares pages with the first."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(1, 540), k=rng.randint(*span)) for span in [long, (1, 9)] * 2]
    return [*prompts, prompts[0][: long[0] - 1] + prompts[1]]


def each_alone(engine, jobs):
    """-> for each job, the logprobs of its prompt and then of its reply."""
    replies = (
        generate_together(engine, [(ids, params | {"prompt_logprobs": NUM_TOP})])[0]
        for ids, params in jobs
    )
    return [TokenLogprobs.joined([reply.prompt_logprobs, reply.logprobs]) for reply in replies]


def assert_same_bits(got, wanted):
    """Each line holds a token's id, logprob and rank, and the ids and logprobs of the likeliest."""
    assert len(got)
    np.testing.assert_array_equal(got.lines, wanted.lines)


def check_crowd(engine, jobs, alone):
    """Decode all jobs at once, and the first until it is cached. Then score them as prompts."""
    for some in (jobs, *[jobs[:1]] * 3):
        replies = generate_together(engine, some)
        for (ids, _), got, wanted in zip(some, replies, alone, strict=False):
            assert_same_bits(got.logprobs, wanted[len(ids) - 1 :])
        if some is not jobs and replies[0].num_cached_tokens:
            break
    scoring = {"max_tokens": 0, "prompt_logprobs": NUM_TOP}
    scored = generate_together(engine, [(ids, scoring) for ids in sequences_of(jobs, alone)])
    for got, wanted in zip(scored, alone, strict=True):
        assert_same_bits(got.prompt_logprobs, wanted)


def events(engine):
    """How often the engine has taken each way that must not change a bit."""
    counts = speculation_counts(engine)
    return {
        "preemptions": metric(engine, "num_preemptions_total"),
        "cached tokens": metric(engine, "prefix_cache_hits_total"),
        "accepted drafts": counts["num_accepted_tokens"],
        "hedge wins": counts["hedge_wins"],
    }


def sequences_of(jobs, alone):
    return [[ids[0], *logprobs.token_ids] for (ids, _), logprobs in zip(jobs, alone, strict=True)]


def check_model(folder, dtype, jobs, alone, *, under_gradient=False):
    """`Model` scores the sequences in one padded batch."""
    model, params = Model.load(folder, "float32" if dtype == "auto" else dtype)
    ids, mask = padded(sequences_of(jobs, alone))

    def loss(params):
        logprobs = model.logprobs(params, ids, attention_mask=mask)
        return logprobs.sum(), logprobs

    got = (jax.jit(jax.grad(loss, has_aux=True)) if under_gradient else loss)(params)[1]
    for row, wanted in zip(np.asarray(got), alone, strict=True):
        np.testing.assert_array_equal(row[: len(wanted)], wanted.values)


def check_adapters(name, folder, max_tokens, **options):
    """Requests on four adapters and on none share two LoRA slots, and then each runs alone."""
    shapes, (modules, changes) = matrix_shapes(folder), ADAPTED[name]
    made = [random_adapter(shapes, modules, seed, **changes | {"r": 2 + seed}) for seed in range(4)]
    loras = [LoRARequest(str(i), peft_config=c, lora_tensors=t) for i, (c, t) in enumerate(made)]
    loras, prompts = [None, *loras], seeded_prompts(name, (17, 24))
    params = SamplingParams(seed=0, max_tokens=max_tokens, ignore_eos=True, logprobs=NUM_TOP)
    with start(folder, enable_lora=True, max_loras=2, **options) as llm:
        together = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
        for got, prompt, lora in reversed([*zip(together, prompts, loras, strict=True)]):
            (wanted,) = llm.generate(prompt, params, lora_request=lora, cache_salt="alone")
            assert got.outputs[0].logprobs == wanted.outputs[0].logprobs
            assert len(got.outputs[0].logprobs) == max_tokens


def check_retriever(name, folder, dtype, **options):
    """Texts of many lengths share passes, and then each has one to itself."""
    rng = random.Random(name)
    texts = ["".join(rng.choices("abc 12,", k=length)) for length in (3, 70, 1, 18, 41)]

    def results(llm, texts):
        if TINY_MODELS[name]:
            return [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)]
        return [each.outputs.score for each in llm.score("a", texts, use_tqdm=False)]

    limits = {"max_model_len": 384, "max_num_batched_tokens": 384, "max_num_seqs": 4}
    with start(folder, dtype=dtype, **limits | options) as llm:
        assert results(llm, texts) == [results(llm, [text])[0] for text in texts]
