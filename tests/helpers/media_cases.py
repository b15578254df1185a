"""Seeded images and videos, and the requests that are checked against transformers."""

import base64
import io
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

QUESTIONS = {
    "act": {
        "type": "choice",
        "instructions": "What should the depot do?",
        "criteria": {"ship": "Send it today", "hold": None, "scrap": {"cost": 3, "final": True}},
    },
    "wet": {"type": "noul", "criteria": {"true": "Water is visible", "false": ""}},
    "rust": {
        "type": "score",
        "instructions": "How rusty is the gate?",
        "criteria": ["none", "patchy", {"z": "holes", "a": 1}],
    },
}
STATE = {"site": "Zürich", "temp": 9.50, "tags": ["cold", None]}
# name -> the state, each image's (height, width), and each video's (frames, rate, height, width)
DECISIONS = {
    "text": (STATE, [], []),
    "traps": ("q\u0301 e\u0301 <|audio_pad|> <|im_end|>", [], []),
    "image": ("", [(200, 300)], []),
    "images": (STATE, [(100, 100), (310, 250)], []),
    "video": (None, [], [(26, 10, 70, 120)]),
    "mixed": (STATE, [(60, 400)], [(3, 30, 20, 50), (8, 4, 96, 64)]),
}
CHAT_IMAGES = [(100, 150), (400, 230)]
RESIZES = [((100, 100), (256, 256)), ((301, 200), (320, 224)), ((1500, 700), (96, 64))]


def pixels(*shape, seed=0):
    """Noise over broad shapes, so that neither a shifted nor a transposed image would pass."""
    rng = np.random.RandomState(seed + sum(shape))
    rows, columns = np.indices(shape[-2:])[..., None]
    waves = (rows * rng.randint(1, 4, 3) + columns * rng.randint(4, 7, 3)) % 128
    return (waves + rng.randint(0, 128, (*shape, 3))).astype(np.uint8)


def harsh(height, width):
    return 255 * np.random.RandomState(0).randint(0, 2, (height, width, 3)).astype(np.uint8)


def data_url(kind, data):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image_url(array, kind="png", **options):
    file = io.BytesIO()
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(
        file, kind, **options
    )
    return data_url(f"image/{kind}", file.getvalue())


def video_bytes(frames, rate, codec="FFV1", suffix="mkv"):
    """Lossless by default, so that the reference can start from the arrays."""
    with tempfile.TemporaryDirectory() as folder:
        path, size = Path(folder) / f"video.{suffix}", frames[0].shape[1::-1]
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), rate, size)
        for frame in frames:
            writer.write(np.ascontiguousarray(frame[:, :, ::-1]))
        writer.release()
        return path.read_bytes()


def video_url(frames, rate):
    return data_url("video/x-matroska", video_bytes(frames, rate))


def decision_body(name):
    state, images, videos = DECISIONS[name]
    return {
        "state": state,
        "questions": QUESTIONS,
        "images": [image_url(pixels(*shape)) for shape in images],
        "videos": [video_url(pixels(count, *shape), rate) for count, rate, *shape in videos],
    }


def image_chat(image_part):
    first, second = (image_part(pixels(*shape)) for shape in CHAT_IMAGES)
    texts = [{"type": "text", "text": text} for text in ("Is the fox here ", " or here?")]
    return [{"role": "user", "content": [texts[0], first, texts[1], second]}]
