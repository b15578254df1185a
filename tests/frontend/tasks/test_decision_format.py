"""The worked examples of D3's format: prompts, answers, and the sizes of images."""

import hashlib
import json
import os

import numpy as np
import pytest
from PIL import Image as Pillow

from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.configs.decision import MAX_IMAGE_PIXELS, MIN_IMAGE_PIXELS
from jaxserve.checkpoint.source import Source
from jaxserve.frontend.tasks.decisions import answer
from jaxserve.media.images import Image
from jaxserve.media.resize import fit_grid, resize
from jaxserve.media.videos import Video, sample_indices
from jaxserve.text.decision_prompt import media_text, read_question, render, state_text
from tests.frontend.tasks.test_decisions import ORACLE
from tests.helpers.media_cases import (
    QUESTIONS,
    RESIZES,
    STATE,
    data_url,
    harsh,
    image_url,
    pixels,
    video_bytes,
)
from tests.helpers.random_qwen3_5 import TINY_D3

VISION = read_checkpoint(Source(str(TINY_D3))).vision


@pytest.mark.parametrize(
    ("name", "state", "num_images", "num_bytes", "digest"),
    [
        ("act", STATE, 0, 481, "a80e30ed15d57951"),
        ("wet", "", 1, 448, "069767fa07869af9"),
        ("rust", "", 1, 448, "d8fcc28164d078af"),
    ],
)
def test_the_worked_prompts(name, state, num_images, num_bytes, digest):
    question = read_question(QUESTIONS[name])
    prompt = render("ABC", media_text(num_images, []), state_text(state), question).encode()
    assert (len(prompt), hashlib.sha256(prompt).hexdigest()[:16]) == (num_bytes, digest)


def test_falsy_values_and_floats_are_worded_as_the_reference_does():
    states = [None, "", {}, 0, False, [1.0, 1e16, 0.00001]]
    assert list(map(state_text, states)) == [
        "(empty)",
        "(empty)",
        "{}",
        "0",
        "false",
        "[1.0, 1e+16, 1e-05]",
    ]
    question = read_question({"type": "choice", "instructions": 0, "criteria": {"a": "", "b": 0}})
    assert question[1:3] == ("Choose the best matching option.", ["a: ", "b: 0"])


def test_confidence_is_entropy_and_a_tie_goes_to_the_earliest():
    act, _, rust = map(read_question, QUESTIONS.values())
    assert answer(act, np.array([0.7, 0.2, 0.1]))["confidence"] == pytest.approx(0.270153, abs=1e-6)
    scored = answer(rust, np.array([0.1, 0.6, 0.3]))
    assert (scored["score"], scored["confidence"]) == pytest.approx((1.2, 0.182655), abs=1e-6)
    assert answer(act, np.array([0, 0.5, 0.5]))["choice"] == "hold"


def test_the_255th_option_has_the_last_code():
    codes = (TINY_D3 / "decision_config.json").read_text()
    question = read_question({"type": "choice", "criteria": dict.fromkeys(map(str, range(255)))})
    assert "\nJT: 254\n\n" in render(json.loads(codes)["codes"], "", "", question)


@pytest.mark.parametrize(
    ("size", "wanted"),
    [
        ((100, 100), (256, 256)),
        ((300, 200), (320, 224)),
        ((640, 480), (640, 480)),
        ((1280, 1280), (1280, 1280)),
        ((2000, 1500), (1472, 1088)),
        ((400, 432), (384, 448)),  # halves go to even
    ],
)
def test_the_size_of_an_image(size, wanted):
    assert fit_grid(*size, 32, MIN_IMAGE_PIXELS, MAX_IMAGE_PIXELS) == (
        wanted[0] / 32,
        wanted[1] / 32,
    )


def test_resizing_gives_torchvisions_very_pixels():
    for (source, (height, width)), digest in zip(RESIZES, ORACLE["resizes"], strict=True):
        resized = resize(harsh(*source), (height, width))
        assert hashlib.sha256(resized.tobytes()).hexdigest() == digest


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGBA", "png"), ("P", "png"), ("L", "jpeg"), ("CMYK", "jpeg"), ("RGB", "webp")],
)
def test_every_colour_mode_becomes_rgb_whatever_the_url_calls_it(mode, kind):
    url = image_url(Pillow.new("RGB", (64, 96), (102, 102, 102)).convert(mode), kind)
    image = Image(url.replace(kind, "jpg", 1), VISION).decode(as_shown=False).parts[0]
    assert (image.frames.shape, np.abs(image.frames - 102.0).max() <= 2) == (
        (1, 96, 64, 3),
        True,
    )


def test_the_worked_video():
    assert sample_indices(90, 30) == [0, 18, 36, 53, 71, 89]
    frames = [np.full((720, 1280, 3), 2 * index, np.uint8) for index in range(90)]
    pairs = Video(data_url("video/mp4", video_bytes(frames, 30, "mp4v", "mp4")), VISION).decode()
    assert [image.frames.shape for _, image in pairs] == [(2, 320, 576, 3)] * 3
    assert "OPENCV_FFMPEG_CAPTURE_OPTIONS" not in os.environ
    greys = [frame.mean() for _, image in pairs for frame in image.frames]
    np.testing.assert_allclose(greys, [0, 36, 72, 106, 142, 178], atol=5)
    groups = (f"<{t} seconds><|vision_start|><|video_pad|><|vision_end|>" for t in (0.3, 1.5, 2.7))
    wanted = f"<|vision_start|>{''.join(groups)}<|vision_end|>"
    assert media_text(0, [[seconds for seconds, _ in pairs]]) == wanted


def test_a_video_that_is_cut_short_keeps_the_frames_that_it_has():
    data = video_bytes(pixels(40, 64, 64), 10)
    video = Video(data_url("video/webm", data[: len(data) // 2]), VISION)
    assert (video.num_tokens, len(video.decode())) == (16, 2)
