"""Each vision tower against transformers, from a chat's images to its reply's logprobs."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from jaxserve import LoRARequest, SamplingParams
from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.source import Source
from jaxserve.media import images
from tests.helpers.adapters import matrix_shapes, random_adapter
from tests.helpers.kernels import of_backend
from tests.helpers.llms import start
from tests.helpers.media_cases import image_url, pixels
from tests.helpers.serving import need_native_kernels
from tests.helpers.vision import (
    NUM_OUTPUT,
    SHAPES,
    SMOLVLM,
    SMOLVLM_SHAPES,
    TINY_MODELS,
    chat,
    stored,
    write_vision_model,
)

GREEDY = SamplingParams(
    temperature=0, max_tokens=NUM_OUTPUT, ignore_eos=True, logprobs=0, flat_logprobs=True
)
SMALL = {"max_model_len": 256, "max_num_seqs": 4}


def image_chat(shapes=SHAPES):
    return chat(lambda array: {"type": "image_url", "image_url": {"url": image_url(array)}}, shapes)


def assert_matches(output, wanted, atol=1e-4):
    (choice,) = output.outputs
    assert output.prompt_token_ids == wanted["prompt_ids"]
    np.testing.assert_allclose(choice.logprobs.logprobs, wanted["logprobs"], atol=atol, rtol=0)
    assert choice.token_ids == wanted["output_ids"]


@pytest.mark.parametrize("name", TINY_MODELS)
def test_it_matches_and_no_chunk_hit_or_draft_changes_a_bit(tmp_path, name):
    """Steps of 8 tokens would end inside each image, and so does a hit on a shorter chat."""
    need_native_kernels()
    folder, other = write_vision_model(name, tmp_path), image_chat([SHAPES[0], (61, 37)])
    with start(folder, max_num_batched_tokens=256, **SMALL) as llm:
        (whole,) = llm.chat(image_chat(), GREEDY, use_tqdm=False)
    assert_matches(whole, stored(name)["replies"][0])
    drafts = {"draft": "ngram", "adaptive_speculation": False, "hedge": 1}
    with start(folder, max_num_batched_tokens=8, **SMALL | drafts) as llm:
        unlike, *together = llm.chat([other, image_chat(), image_chat()], GREEDY, use_tqdm=False)
        (cached,) = llm.chat(image_chat(), GREEDY, use_tqdm=False)
    assert cached.num_cached_tokens > 0
    for output in (*together, cached):
        np.testing.assert_array_equal(
            output.outputs[0].logprobs.logprobs, whole.outputs[0].logprobs.logprobs
        )
    assert unlike.outputs[0].cumulative_logprob != whole.outputs[0].cumulative_logprob


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma4", {"tensor_parallel_size": 2}),
        of_backend("triton", "gemma3", {"attention_backend": "pallas"}),
    ],
)
def test_other_kernels_and_meshes_match(tmp_path, name, options):
    with start(
        write_vision_model(name, tmp_path), max_num_batched_tokens=8, **SMALL | options
    ) as llm:
        assert_matches(llm.chat(image_chat(), GREEDY)[0], stored(name)["replies"][0])


def test_experts_may_be_stacked_with_their_inputs_first_as_qwen_publishes_them(tmp_path):
    path = write_vision_model("qwen3_vl_moe", tmp_path) / "model.safetensors"
    tensors = load_file(path)
    for name in (stacked := [name for name in tensors if ".experts." in name]):
        tensors[name] = tensors[name].swapaxes(1, 2).copy()
    assert stacked
    save_file(tensors, path)
    with start(tmp_path, **SMALL) as llm:
        assert_matches(llm.chat(image_chat(), GREEDY)[0], stored("qwen3_vl_moe")["replies"][0])


def test_images_reach_a_quantised_model_with_an_adapter(tmp_path):
    need_native_kernels()
    folder = write_vision_model("qwen3_vl", tmp_path)
    shapes = {k: v for k, v in matrix_shapes(folder).items() if "language_model" in k}
    config, tensors = random_adapter(shapes)
    lora = LoRARequest("a", peft_config=config, lora_tensors=tensors)
    chats = [image_chat(), image_chat(), image_chat([SHAPES[0], (61, 37)])]
    with start(folder, quantization="int8", enable_lora=True, **SMALL) as llm:
        together = llm.chat(chats, GREEDY, lora_request=[None, lora, lora])
        (alone,) = llm.chat(image_chat(), GREEDY, lora_request=lora, cache_salt="alone")
    plain, adapted, other = (each.outputs[0].logprobs.logprobs[0] for each in together)
    assert plain == pytest.approx(stored("qwen3_vl")["replies"][0]["logprobs"][0], abs=0.1)
    assert plain != adapted == alone.outputs[0].logprobs.logprobs[0] != other


def test_a_checkpoint_that_was_saved_without_its_tower_serves_text(tmp_path):
    path = write_vision_model("gemma3", tmp_path) / "model.safetensors"
    save_file({k: v for k, v in load_file(path).items() if "language_model" in k}, path)
    with start(tmp_path, max_num_batched_tokens=8, **SMALL) as llm:
        assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == NUM_OUTPUT
        with pytest.raises(ValueError, match="reads text only"):
            llm.chat(image_chat(), GREEDY)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_an_image_of_any_shape_has_the_tokens_that_its_header_promised(tmp_path, name):
    whole = read_checkpoint(Source(str(write_vision_model(name, tmp_path)))).vision
    for vision in (whole, whole.within(1100)):
        for shape in [(1, 1), (1, 190), (190, 1), (33, 34), (300, 299)]:
            image = images.Image(image_url(pixels(*shape)), vision)
            parts = image.decode(as_shown=True).parts
            assert sum(part.num_tokens for part in parts) == image.num_tokens
            assert 0 < max(part.num_tokens for part in parts) <= vision.max_tokens


def test_what_is_transparent_is_white(tmp_path):
    vision = read_checkpoint(Source(str(write_vision_model("gemma3", tmp_path)))).vision
    (part,) = images.Image(image_url(Image.new("RGBA", (9, 9))), vision).decode(as_shown=True).parts
    assert part.frames.min() == 255


@pytest.mark.hub
def test_smolvlm_matches_on_its_real_weights():
    """One image of five tiles. `python -m tests.checks.vision_speed` checks the larger ones."""
    with start(SMOLVLM, max_model_len=1024, max_num_batched_tokens=128, max_num_seqs=1) as llm:
        (output,) = llm.chat(image_chat(SMOLVLM_SHAPES[:1]), GREEDY, use_tqdm=False)
    assert_matches(output, stored(SMOLVLM)["replies"][0], atol=1e-3)
