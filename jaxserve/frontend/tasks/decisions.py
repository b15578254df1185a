"""Check a /v1/systemone request, put its questions to the engine, and write the answers.

`Decision` is the request. `RequestMedia` reads its images and videos, and the functions at the end
turn one question's logits into its answer.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.config import EngineConfig
from jaxserve.errors import DecisionError
from jaxserve.frontend.client import PoolingClient
from jaxserve.media.data_urls import MediaError, ShapeError
from jaxserve.media.images import Image
from jaxserve.media.placeholders import expand
from jaxserve.media.videos import Video, can_read_videos
from jaxserve.request import ImageInput, PoolingPrompt
from jaxserve.text.cancellation import check_wanted
from jaxserve.text.decision_prompt import (
    InvalidQuestion,
    Question,
    media_text,
    read_question,
    render,
    state_text,
)

FIELDS = {"model", "state", "questions", "images", "videos"}
MAX_QUESTIONS = 1024
MAX_REQUEST_TOKENS = 2**21
MAX_ITEMS = 4096  # of each kind, which is as many of the smallest images as any window holds
MAX_VIDEO_TOKENS = 16_384


class Decision:
    """An accepted request, not yet started. Making one tokenizes and decodes, which is slow."""

    num_choices, num_output_tokens = 1, 0

    def __init__(self, client: PoolingClient, fields: Mapping[str, Any]) -> None:
        assert client.decision
        self._client, self._decision = client, client.decision
        if unknown := sorted(fields.keys() - FIELDS):
            raise DecisionError(f"Unknown request fields: {unknown}")
        media = RequestMedia(fields, client.vision, client.config)
        asked = _check_questions(fields.get("questions"))
        media.check_shapes()
        videos = list(media.decode_videos())
        frames = [image for video in videos for _, image in video]
        self._media_text = media_text(len(media.images), [[t for t, _ in v] for v in videos])
        self._num_pads = len(media.images) + len(frames)
        self._num_media_tokens = sum(image.num_tokens for image in media.images)
        self._num_media_tokens += sum(pair.num_tokens for pair in frames)
        self.num_input_tokens = 0

        self._questions: dict[str, Question] = {}
        encoded, invalid, state, bad_state = [], {}, "", None
        try:
            state = state_text(fields.get("state"))
        except InvalidQuestion as error:
            bad_state = str(error)
        for name, spec in asked.items():
            try:
                self._questions[name] = question = read_question(spec)
                if bad_state:
                    raise InvalidQuestion(bad_state)
                encoded += [
                    self._encode(state, permutation) for permutation in self._permutations(question)
                ]
            except InvalidQuestion as error:
                invalid[name] = str(error)
        if invalid:
            raise DecisionError({"invalid_questions": invalid})
        images = [*media.decode_images(), *frames]
        self.num_bytes = 4 * self.num_input_tokens + sum(image.frames.nbytes for image in images)
        pad_ids = (client.vision.image_id, client.vision.video_id) if client.vision else ()
        expanded = (expand(token_ids.tolist(), pad_ids, images) for token_ids in encoded)
        self._prompts = [PoolingPrompt(np.array(ids, np.int32), at) for ids, at in expanded]

    async def whole(self) -> dict[str, Any]:
        """Run the questions and return the body. Cancelling drops those that have not run."""
        client, answers = self._client, {}
        rows = iter(await asyncio.wrap_future(client.submit(self._prompts)))
        for name, question in self._questions.items():
            forward, *backward = (
                probabilities(next(rows)[: len(permutation.options)], self._decision.temperature)
                for permutation in self._permutations(question)
            )
            answers[name] = answer(
                question, (forward + backward[0][::-1]) / 2 if backward else forward
            )
        usage = {"input_tokens": self.num_input_tokens, "output_tokens": 0}
        return {"model": client.model_name, "answers": answers, "usage": usage}

    def _permutations(self, question: Question) -> list[Question]:
        """The question, and a copy with its options reversed under --permutation-average."""
        is_twice = question.kind == "choice" and len(question.options) > 1
        if is_twice and self._client.config.permutation_average:
            return [question, question._replace(options=question.options[::-1])]
        return [question]

    def _encode(self, state: str, question: Question) -> np.ndarray:
        """A question's token ids, with one pad for each image. Limits are checked early on."""
        check_wanted()
        tokenizer, window = self._client.tokenizer, self._client.limits.max_model_len
        prompt = functools.partial(render, self._decision.codes, self._media_text, state, question)
        if (at_least := tokenizer.fewest_tokens(text := prompt())) > window:
            raise _too_long(f"at least {at_least} tokens", window)
        if not self._client.config.trust_special_tokens:
            text = prompt(tokenizer.quoting)
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        num_text, num_media = len(token_ids) - self._num_pads, self._num_media_tokens
        if num_text + num_media > window:
            parts = f" ({num_text} of text, {num_media} of images and videos)" if num_media else ""
            raise _too_long(f"{num_text + num_media} tokens{parts}", window)
        self.num_input_tokens += num_text + num_media
        if self.num_input_tokens > MAX_REQUEST_TOKENS:
            raise DecisionError(
                f"the question prompts together are over the {MAX_REQUEST_TOKENS:,} tokens "
                "that a request may take; send fewer questions at a time"
            )
        return np.array(token_ids, np.int32)


def _check_questions(questions: Any) -> Mapping[str, Any]:
    if not isinstance(questions, Mapping) or not questions:
        raise DecisionError("questions must be a nonempty mapping of question IDs to questions")
    if not all(name and isinstance(name, str) for name in questions):
        raise DecisionError("question IDs must be nonempty strings")
    if len(questions) > MAX_QUESTIONS:
        raise DecisionError(
            f"there are {len(questions):,} questions, over the limit of {MAX_QUESTIONS:,}"
        )
    return questions


def _too_long(length: str, window: int) -> DecisionError:
    return DecisionError(
        f"the question prompt has {length}, over the maximum context length of {window} tokens; "
        "nothing was truncated"
    )


class RequestMedia:
    """A request's images and videos. Only their headers are read until it is asked to decode.

    Faults are refused in the same order and words as by the reference server.
    """

    def __init__(
        self, fields: Mapping[str, Any], vision: Vision | None, config: EngineConfig
    ) -> None:
        self._shape_errors: list[str] = []
        images, videos = _urls(fields, "images"), _urls(fields, "videos")
        if images and vision is None:
            raise DecisionError("This model reads text only; images are not supported.")
        if videos and vision is None:
            raise DecisionError("This model does not read videos.")
        for kind, urls, most in [
            ("images", images, config.max_images),
            ("videos", videos, config.max_videos),
        ]:
            if most is not None and len(urls) > most:
                raise DecisionError(f"This server takes at most {most} {kind} in a request.")
        if videos and not can_read_videos():
            raise DecisionError("This server does not read videos: it lacks the extra `video`.")
        self.images: list[Image] = self._open("image", Image, images, vision)
        self.videos: list[Video] = self._open("video", Video, videos, vision)

    def check_shapes(self) -> None:
        if self._shape_errors:
            raise DecisionError(self._shape_errors[0])
        if (num_tokens := sum(video.num_tokens for video in self.videos)) > MAX_VIDEO_TOKENS:
            raise DecisionError(
                f"the videos take {num_tokens:,} input tokens, over the {MAX_VIDEO_TOKENS:,} "
                "tokens a request may spend on videos; send fewer or shorter videos"
            )

    def decode_images(self) -> Iterator[ImageInput]:
        for index, image in enumerate(self.images):
            with _blaming("image", index):
                yield from image.decode(as_shown=False).parts

    def decode_videos(self) -> Iterator[list[tuple[float, ImageInput]]]:
        for index, video in enumerate(self.videos):
            with _blaming("video", index):
                yield video.decode()

    def _open(self, kind: str, reader: type, urls: list[Any], vision: Vision | None) -> list[Any]:
        items = []
        for index, url in enumerate(urls):
            with _blaming(kind, index):
                try:
                    items.append(reader(url, vision))
                except ShapeError as error:
                    self._shape_errors.append(
                        f"{kind} rejected by the processor: {kind}s[{index}]: {error}"
                    )
        return items


def _urls(fields: Mapping[str, Any], name: str) -> list[Any]:
    urls = [] if fields.get(name) is None else fields[name]
    if not isinstance(urls, list | tuple):
        raise DecisionError(f"{name} must be a list of base64 data URLs")
    if len(urls) > MAX_ITEMS:
        raise DecisionError(f"there are {len(urls):,} {name}, over the limit of {MAX_ITEMS:,}")
    return list(urls)


@contextlib.contextmanager
def _blaming(kind: str, index: int) -> Iterator[None]:
    """Turn a MediaError into a refusal that names the image or video at fault."""
    try:
        yield
    except MediaError as error:
        raise DecisionError(f"{kind}s[{index}]: {error}") from error


def probabilities(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Softmax, f32[options] -> f64[options]. It is taken in float32, as the reference's is."""
    with np.errstate(all="ignore"):
        scaled = logits / np.float32(temperature)
        weights = np.exp(scaled - scaled.max())
        shares = (weights / weights.sum()).astype(np.float64)
        return shares / shares.sum()


def answer(question: Question, shares: np.ndarray) -> dict[str, Any]:
    """The answer to one question, from the probabilities of its options."""
    kind, values = question.kind, shares.tolist()
    if not np.isfinite(shares).all():
        message = "the model's probabilities are not numbers; check its weights"
        return {"type": kind, "error": "invalid_model_output", "message": message}
    if kind == "noul":
        return {"type": kind, "noul": values[1]}
    if kind == "choice":
        return {
            "type": kind,
            "choice": question.labels[shares.argmax()],
            "probabilities": dict(zip(question.labels, values, strict=True)),
            "confidence": confidence(values),
        }
    levels = [str(level) for level in range(len(values))]
    return {
        "type": kind,
        "score": sum(level * share for level, share in enumerate(values)),
        "probabilities": dict(zip(levels, values, strict=True)),
        "confidence": confidence(values),
        "legend": dict(zip(levels, question.labels, strict=True)),
    }


def confidence(shares: list[float]) -> float:
    """One minus the entropy, as a share of the largest possible entropy."""
    if len(shares) == 1:
        return 1.0
    entropy = -sum(share * math.log(share) for share in shares if share > 0)
    return min(max(1 - entropy / math.log(len(shares)), 0.0), 1.0)
