"""Run the vision tower, and lay its output and M-RoPE's positions into a batch.

The tower's blocks share one program for each length, so that fine buckets stay quick to compile.
Its output waits on the host for as long as the image's request lives: an image is encoded when
first needed, and neither chunks, preemptions nor further questions encode it again.
"""

import functools
import operator
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.config import Limits
from jaxserve.core.runtime.compiling.compiler import Call, Compiler, Stage
from jaxserve.core.runtime.compiling.transfers import Staging
from jaxserve.core.runtime.compiling.warmup import WarmupShape
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.models.decoder import ImageEmbeddings
from jaxserve.models.views import PackedView
from jaxserve.models.vision import TOWERS
from jaxserve.models.vision.parts import Patches
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.operations import Operations
from jaxserve.request import ImageInput, ImagePlaceholder
from pallas_kernels import PackedRows

PASS_IMAGES, PASS_TOKENS = 32, 2048  # a larger image has a pass to itself
MAX_STAGED_TOKENS = 4096  # buffers for longer passes would hold too much memory


class Span(NamedTuple):
    """The part of a sequence that one row holds, with all of the sequence's images."""

    images: Sequence[ImagePlaceholder]
    start: int
    num_tokens: int


class VisionEncoder:
    def __init__(self, compiler: Compiler, vision: Vision, ops: Operations, limits: Limits) -> None:
        self.params: Params = {}
        self._vision = vision
        self._dtype = ops.dtype
        self._buckets = Buckets(min(vision.max_tokens, limits.max_model_len), 64, halves=True)
        tower = TOWERS[vision.kind]
        modules = (stage(vision, ops) for stage in (tower.Embedding, tower.Block, tower.Merger))
        self._embed, self._block, self._merge = (Stage(compiler, each) for each in modules)
        self._places, self._embeddings = Staging(compiler), Staging(compiler)
        self._features = weakref.WeakKeyDictionary[ImageInput, np.ndarray]()

    def inputs(self, spans: Sequence[Span], num_tokens: int, leading: Any = ()) -> ImageEmbeddings:
        """The image embeddings and M-RoPE shifts of a batch, after encoding any missing image.

        `spans` lie end to end, after the decodes' tokens, whose shifts are `leading`.
        """
        places, pieces, first = np.zeros((4, num_tokens), np.int32), [], len(leading)
        places[:3, :first] = leading
        for images, start, count in spans:
            _fill_shifts(places[:3, first : first + count], images, start)
            for placeholder in images:
                if overlap := _overlap(placeholder, start, count):
                    pieces.append((placeholder.image, first + placeholder.start - start, overlap))
            first += count
        while not all(self.has_encoded(image) for image, _, _ in pieces):
            deque(self.next_pass(image for image, _, _ in pieces), maxlen=0)
        dims = num_tokens, 1 + len(self._vision.deep_blocks), self._vision.out_width
        embeddings = np.zeros(dims, self._dtype)
        for image, origin, overlap in pieces:
            at = slice(origin + overlap.start, origin + overlap.stop)
            places[3, at] = image.num_tokens - np.array(overlap)
            embeddings[at] = self._features[image][overlap.start : overlap.stop]
        if num_tokens > MAX_STAGED_TOKENS:
            return ImageEmbeddings._make([places, embeddings])
        # Embeddings are read only where there is an image, so a step of text uploads none.
        stage = self._embeddings.put if pieces else self._embeddings.any_like
        return ImageEmbeddings(self._places.put(places), stage(embeddings))

    def warmup_shapes(self) -> Iterator[WarmupShape]:
        for length in self._buckets.lengths:
            yield WarmupShape(functools.partial(self._compile, length))

    def has_encoded(self, image: ImageInput) -> bool:
        return image in self._features

    def forget(self) -> None:
        self._features.clear()

    def next_pass(self, images: Iterable[ImageInput]) -> Iterator[Any]:
        """Encode the first images that need it, as many as fit.

        It pauses after launching each block, and yields its output.
        """
        waiting = [image for image in dict.fromkeys(images) if not self.has_encoded(image)]
        if not waiting:
            return
        ends = np.cumsum([image.num_tokens for image in waiting[:PASS_IMAGES]])
        count = max(int((ends <= min(PASS_TOKENS, self._buckets.lengths[-1])).sum()), 1)
        for output in self._run(operator.call, waiting[:count], self._buckets.pad(ends[count - 1])):
            yield output
        parts = np.split(np.stack(output, axis=1), ends[:count])
        self._features.update(zip(waiting[:count], map(np.copy, parts), strict=False))

    def _compile(self, num_tokens: int) -> Any:
        return [*self._run(Stage.compile_only, [], num_tokens)][-1]

    def _run(self, call: Call, images: list[ImageInput], num_tokens: int) -> Iterator[Any]:
        """Yields each block's output, and last the features: the final ones, and any deep ones."""
        patches, rows = _pack(self._vision, images, num_tokens * self._vision.merge**2)
        x, rotation = call(self._embed, self.params["embedding"], patches)
        view, deep = PackedView(rows), []
        for index in range(self._vision.depth):
            x = call(self._block, self.params[f"blocks_{index}"], x, rotation, view)
            if index in self._vision.deep_blocks:
                deep.append(call(self._merge, self.params[f"merger_{index}"], x))
            yield x
        yield [call(self._merge, self.params["merger"], x), *deep]


def _overlap(placeholder: ImagePlaceholder, start: int, count: int) -> range:
    """Which of an image's tokens, counted from its first, lie in a row."""
    return range(
        max(start - placeholder.start, 0), min(start + count, placeholder.end) - placeholder.start
    )


def _fill_shifts(shift: np.ndarray, images: Sequence[ImagePlaceholder], start: int) -> None:
    """Add M-RoPE's offsets from each token's index to `shift`, i32[3, tokens from `start`].

    An image takes as many positions as its longer side.
    """
    for placeholder in images:
        image = placeholder.image
        if overlap := _overlap(placeholder, start, shift.shape[1]):
            index = np.array(overlap)
            places = np.stack([0 * index, *np.divmod(index, image.grid[1])])
            shift[:, index + placeholder.start - start] += places - index
        shift[:, max(placeholder.end - start, 0) :] += max(image.grid) - image.num_tokens


def _pack(vision: Vision, images: list[ImageInput], count: int) -> tuple[Patches, PackedRows]:
    """Cut images into patches, and lay them end to end, padded to `count` patches."""
    pixels = np.zeros((count, vision.patch_values), np.uint8)
    places, last_places = np.zeros((2, 2, count), np.int32)
    starts, lengths = np.zeros((2, PASS_IMAGES), np.int32)
    side, merge, first = vision.patch_side, vision.merge, 0
    for index, image in enumerate(images):
        (rows, columns), length = image.grid, image.num_tokens * merge**2
        patches = slice(first, first + length)
        cut = image.frames.reshape(-1, rows, merge, side, columns, merge, side, 3)
        # A still image fills all frames.
        by_patch = pixels[patches].reshape(rows, columns, merge, merge, 3, -1, side, side)
        by_patch[:] = cut.transpose(1, 4, 2, 5, 7, 0, 3, 6)
        corner, within = np.indices((rows, columns, merge, merge)).reshape(2, 2, length)
        places[:, patches] = corner * merge + within
        last_places[:, patches] = np.array(image.grid)[:, None] * merge - 1
        starts[index], lengths[index], first = first, length, patches.stop
    return Patches._make([pixels, places, last_places]), PackedRows._make([starts, lengths])
