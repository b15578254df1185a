"""Each kind of engine compiles nothing once it is ready, with its real buckets and warm-up.

The traffic must also launch every program that warm-up compiled. That proves that it reaches every
bucket, so a shape that warm-up forgets cannot go unnoticed.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest

from jaxserve.core.runtime.compiling.compiler import Compiler
from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.request import ImageInput, ImagePlaceholder, PoolingPrompt
from tests.helpers import drafters
from tests.helpers.adapters import matrix_shapes, random_adapter, write_adapter
from tests.helpers.families import write_family
from tests.helpers.media_cases import image_url, pixels
from tests.helpers.random_qwen3_5 import TINY_D3, write_qwen3_5
from tests.helpers.retrieval import write_retriever
from tests.helpers.serving import TINY, Served, edited_copy, start_engine, wait_until_stored
from tests.helpers.speculating import draft_flag

TOKEN_SIDE = 32  # in pixels, of an image's token
# Nine rows are one more than the sampler's smallest bucket, and so are five rows with drafts.
GENERATING = {"max_model_len": 192, "max_num_seqs": 9, "max_num_batched_tokens": 16}
DRAFTING = GENERATING | {"max_num_seqs": 5, "num_speculative_tokens": 2, "hedge": 1}
DRAFTING |= {"adaptive_speculation": False}
OFFLOADING = GENERATING | {"kv_offloading_size": 0.01}
POOLING = {"max_model_len": 192, "max_num_batched_tokens": 192, "max_num_seqs": 2}

PROMPT = [5, 5, 6, 5, 5, 7, 5, 5]  # prompt lookup finds a draft in it, and a hedge
REPEATING = {"logit_bias": {5: 100}}
SAMPLER_OPTIONS = [
    {},
    {"temperature": 1, "top_k": 5, "logprobs": 2, "prompt_logprobs": 1},
    {"temperature": 1, "top_p": 0.9, "min_p": 0.01, "seed": 1, "stop_token_ids": [541]},
    {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 1, "min_tokens": 2},
    REPEATING | {"structured_outputs": {"regex": "[^z]*"}},
]


def send_text(served, **fields):
    """Prompts that end on both sides of each bucket's edge, and then crowds with each option."""
    limits = served.engine.limits
    for length in range(1, limits.max_num_batched_tokens + 2):
        served.complete([100 + length] * length, max_tokens=2, **fields)
    for num_rows in (1, 2, 3, limits.max_num_seqs):
        for options in SAMPLER_OPTIONS:
            served.complete([PROMPT] * num_rows, max_tokens=16, ignore_eos=True, **options | fields)
    if served.engine.card.checkpoint.arch.expert_layers:
        served.complete(PROMPT, max_tokens=2, return_routed_experts=True)


def send_text_and_images(served):
    send_text(served)
    for columns in (8, 12, 16, 17):
        url = image_url(pixels(8 * TOKEN_SIDE, columns * TOKEN_SIDE))
        part = {"type": "image_url", "image_url": {"url": url}}
        served.chat([{"role": "user", "content": [part]}], max_tokens=2)


def send_text_to_an_adapter(served):
    served.complete(PROMPT, max_tokens=2)
    send_text(served, model="adapter")


def send_text_and_evict_it(served):
    """Stored pages come back eight at a time. They go out so too, if the store has lost them."""
    send_text(served)
    engine = served.engine.core.engine
    for change in (engine.clear_cache, engine.worker.kv_store.forget, engine.clear_cache):
        served.complete([9] * 150, max_tokens=2)
        wait_until_stored(served.engine)
        engine.between_steps(change).result()


def send_prompts(served, with_images=False):
    """To the engine itself, since a decision's template alone is longer than the least bucket."""
    for length in (1, 64, 65, 96, 97, 128, 129, 192):
        frames = np.zeros((1, TOKEN_SIDE, length * TOKEN_SIDE, 3), np.uint8)
        images = [ImagePlaceholder(0, ImageInput(frames, (1, length), b""))] * with_images
        prompts = [PoolingPrompt(np.full(length, 5, np.int32), each) for each in (images, [])]
        served.engine.submit(prompts).result(300)


def hybrid(folder):
    sizes = {"shortest_edge": 4096, "longest_edge": 160 * TOKEN_SIDE**2}
    source = write_qwen3_5(folder / "source")
    model = edited_copy(source, folder / "model", "preprocessor_config.json", size=sizes)
    return DRAFTING | {"model": model, "draft": "ngram"}


def with_adapter(folder):
    adapter = write_adapter(folder, *random_adapter(matrix_shapes(TINY)))
    return GENERATING | {"enable_lora": True, "lora_modules": (("adapter", str(adapter)),)}


def with_mtp(folder):
    model = drafters.write_target(drafters.case("mtp"), folder)
    return DRAFTING | {"model": model, "draft": "mtp", "language_model_only": True}


def drafting(name):
    return lambda _: DRAFTING | {"draft": draft_flag(name)}


# A kind of engine -> its options, given a folder for its files, and the traffic that it gets.
KINDS = {
    "plain": (lambda _: GENERATING, send_text),
    "plain on XLA's kernels": (lambda _: GENERATING | {"native_kernels": False}, send_text),
    "offloading": (lambda _: OFFLOADING, send_text_and_evict_it),
    "n-gram": (drafting("ngram"), send_text),
    "draft model": (drafting("model"), send_text),
    "DFlash": (drafting("tiny-dflash"), send_text),
    "DSpark": (drafting("tiny-dspark"), send_text),
    "MTP": (with_mtp, send_text),
    "hybrid": (hybrid, send_text_and_images),
    "experts": (lambda at: GENERATING | {"model": write_family("qwen3_moe", at)}, send_text),
    "LoRA": (with_adapter, send_text_to_an_adapter),
    "BERT encoder": (lambda at: POOLING | {"model": write_retriever("bert", at)}, send_prompts),
    "decisions": (
        lambda _: POOLING | {"model": TINY_D3},
        lambda served: send_prompts(served, with_images=True),
    ),
}


@contextlib.contextmanager
def recorded_compiles():
    """-> a dict that fills with each executable's program and variant."""
    compiled = {}

    def record(compiler, program, variant, lowered, compile_program=Compiler.compile):
        executable = compile_program(compiler, program, variant, lowered)
        compiled[executable] = f"{program.name} for {variant!s:.200}"
        return executable

    with mock.patch.object(Compiler, "compile", record):
        yield compiled


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_compiles_after_ready_under_traffic_that_reaches_every_program(tmp_path, kind):
    def launch(name, executable, arrays):
        launched.add(executable)
        return executable(*arrays)

    (options, send_traffic), launched = KINDS[kind], set()
    with (
        recorded_compiles() as compiled,
        Served(start_engine(warm=True, all_buckets=True, **options(tmp_path))) as served,
    ):
        warm, before = {*compiled}, num_compilations()
        served.engine.core.engine.runner.compiler.launch = launch
        send_traffic(served)
    assert [compiled[executable] for executable in compiled.keys() - warm] == []
    assert num_compilations() == before  # which also counts what JAX compiles outside a Program
    unreached = [compiled[executable] for executable in warm - launched]
    # A step of text uploads no image embeddings, and no step as short as these holds an image.
    assert set(unreached) <= {"stage for (1, 1, 64)", "stage for (4, 1, 64)"}
