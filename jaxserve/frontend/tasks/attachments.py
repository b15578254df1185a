"""Put a conversation's images into its prompt, and a note in the place of what cannot be read.

A client sends its whole history each time, so a refusal of anything in it would never end. Only
what the user has just attached is refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxserve.errors import AttachmentError, RequestError, over_window
from jaxserve.frontend.client import GenerationClient
from jaxserve.media.data_urls import MediaError
from jaxserve.media.images import Decoded, Image
from jaxserve.media.placeholders import expand, image_text, template_mark
from jaxserve.request import ImagePlaceholder
from jaxserve.text.cancellation import check_wanted
from jaxserve.text.chat.prompt import Attachment, Chat

LOW_DETAIL_PIXELS = 512 * 512
MAX_ALL_PIXELS = 2**27
LEFT_OUT = "[An attachment ({}) was left out here, since you cannot be shown it.]"


class Attachments:
    """A conversation's decoded images. None is decoded unless they all fit the window."""

    def __init__(self, client: GenerationClient, chat: Chat) -> None:
        self._client, self._chat = client, chat
        self._roles = [
            (at, message["role"])
            for at, message in enumerate(chat.messages)
            for _ in _attachment_indices(message)
        ]
        turns = [*enumerate(chat.messages[:-1] if chat.continues else chat.messages)]
        self._newest = max(
            (at for at, each in turns if each["role"] in ("user", "assistant")), default=-1
        )
        images = self._opened()
        self._check_window(0, {index: image.num_tokens for index, image in images.items()})
        self._images: dict[int, Decoded] = {}
        for index, image in images.items():
            check_wanted()
            try:
                self._images[index] = image.decode(as_shown=True)
            except MediaError as error:
                self._leave_out(index, error)

    @property
    def chat(self) -> Chat:
        """The conversation with one image part for each image, and a note for each one left out."""
        numbered = iter(enumerate(self._chat.attachments))
        return self._chat._replace(
            messages=[self._with_notes(each, numbered) for each in self._chat.messages]
        )

    def written(self, prompt: str) -> str:
        """The rendered prompt, with the model's own text for each image in place of its mark."""
        if not (self._images and (vision := self._client.vision)):
            return prompt
        first, *rest = prompt.split(template_mark(vision, self._text_of))
        self._check_count(len(rest), len(self._images))
        texts = (image_text(vision, image.tiles, self._text_of) for image in self._images.values())
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def placed(self, token_ids: list[int]) -> tuple[list[int], list[ImagePlaceholder]]:
        """Expand the pad token that `token_ids` has for each part, and say where each lies."""
        if not (self._images and (vision := self._client.vision)):
            return token_ids, []
        parts = [part for image in self._images.values() for part in image.parts]
        self._check_count(token_ids.count(vision.image_id), len(parts))
        sizes = {at: sum(x.num_tokens for x in image.parts) for at, image in self._images.items()}
        self._check_window(len(token_ids) - len(parts), sizes)
        return expand(token_ids, [vision.image_id], parts)

    def _text_of(self, token_id: int) -> str:
        if not (text := self._client.tokenizer.token(token_id)):
            raise RequestError("messages", f"the tokenizer lacks the images' token {token_id}")
        return text

    def _check_count(self, num_marks: int, num_images: int) -> None:
        if num_marks != num_images:
            raise RequestError(
                "messages",
                f"the prompt has {num_marks} image placeholders for {num_images} images; "
                "either the text holds a literal one, or the chat template does not write them",
            )

    def _opened(self) -> dict[int, Image]:
        """Open the images without decoding them, newest first, so that a limit drops the oldest."""
        images: dict[int, Image] = {}
        num_pixels, most = 0, self._client.config.max_images
        for index, attachment in reversed([*enumerate(self._chat.attachments)]):
            check_wanted()
            try:
                image = self._open(attachment, self._roles[index][1])
                if len(images) == most:
                    raise MediaError(f"is over the limit of {most} in --limit-mm-per-prompt")
                if num_pixels + image.num_pixels > MAX_ALL_PIXELS:
                    limit = f"the limit of {MAX_ALL_PIXELS:,} pixels"
                    raise MediaError(f"the images together are over {limit}, once scaled")
            except MediaError as error:
                self._leave_out(index, error)
            else:
                images[index], num_pixels = image, num_pixels + image.num_pixels
        return dict(reversed(images.items()))

    def _open(self, attachment: Attachment, role: str) -> Image:
        if (vision := self._client.vision) is None:
            raise MediaError("is not supported, since this model reads text only")
        if attachment.kind != "image" or role == "assistant":
            raise MediaError("is not supported; send its text, or images of it")
        is_low = attachment.detail == "low"
        return Image(attachment.url, vision.within(LOW_DETAIL_PIXELS) if is_low else vision)

    def _leave_out(self, index: int, cause: MediaError) -> None:
        """Let an unreadable attachment become a note, unless the user has just attached it."""
        attachment = self._chat.attachments[index]
        if self._roles[index] == (self._newest, "user") and not attachment.is_from_tool:
            raise AttachmentError("messages", f"{attachment.kind} {index}: {cause}") from cause

    def _check_window(self, num_tokens: int, sizes: Mapping[int, int]) -> None:
        window = self._client.limits.max_model_len
        for index, size in sizes.items():
            if (num_tokens := num_tokens + size) > window:
                raise over_window(
                    "messages", f"image {index} brings it to {num_tokens} tokens", window
                )

    def _with_notes(
        self, message: Mapping[str, Any], numbered: Iterator[tuple[int, Attachment]]
    ) -> Mapping[str, Any]:
        if not (places := _attachment_indices(message)):
            return message
        parts = [*message["content"]]
        for at, (index, attachment) in zip(places, numbered, strict=False):
            if index not in self._images:
                parts[at] = {"type": "text", "text": LEFT_OUT.format(attachment.kind)}
        is_text = all("text" in part for part in parts)
        return {
            **message,
            "content": "\n".join(part["text"] for part in parts) if is_text else parts,
        }


def _attachment_indices(message: Mapping[str, Any]) -> Sequence[int]:
    parts = message["content"] if isinstance(message["content"], list) else []
    return [at for at, part in enumerate(parts) if "text" not in part]
