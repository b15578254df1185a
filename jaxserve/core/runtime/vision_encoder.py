"""Run the vision tower, and lay its output and M-RoPE's positions into a batch.

The tower's blocks share one program for each length, so that fine buckets stay quick to compile.
Its output waits on the host for as long as the picture's request lives: a picture is encoded when
first needed, and neither chunks, preemptions nor further questions encode it again.
"""

import functools
import operator
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxserve.checkpoint.configs.vision import FRAMES, MERGE, Vision
from jaxserve.config import Limits
from jaxserve.core.runtime.compiling.compiler import Call, Compiler, Stage
from jaxserve.core.runtime.compiling.transfers import Staging
from jaxserve.core.runtime.compiling.warmup import Trial
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.models.decoder import Pictures
from jaxserve.models.views import PackedView
from jaxserve.models.vision import Merger, PatchEmbedding, Patches, VisionBlock
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.operations import Operations
from jaxserve.request import Picture, Placed
from pallas_kernels import PackedRows

PASS_PICTURES, PASS_TOKENS = 32, 2048  # a larger picture has a pass to itself
MAX_STAGED_TOKENS = 4096  # buffers for longer passes would hold too much memory


class Span(NamedTuple):
    """A row's part of its sequence."""

    pictures: Sequence[Placed]
    start: int
    num_tokens: int


class PictureEncoder:
    def __init__(
        self, compiler: Compiler, vision: Vision, ops: Operations, params: Params, limits: Limits
    ) -> None:
        self.params = params
        self._vision = vision
        self._dtype = ops.dtype
        self._buckets = Buckets(min(vision.max_tokens, limits.max_model_len), 64, halves=True)
        modules = PatchEmbedding(vision), VisionBlock(ops), Merger()
        self._embed, self._block, self._merge = (Stage(compiler, each) for each in modules)
        self._places, self._embeddings = Staging(compiler), Staging(compiler)
        self._features = weakref.WeakKeyDictionary[Picture, np.ndarray]()

    def inputs(self, spans: Sequence[Span], num_tokens: int, leading: Any = ()) -> Pictures:
        """For rows that lie end to end in a batch, after tokens whose shifts are `leading`."""
        places, pieces, first = np.zeros((4, num_tokens), np.int32), [], len(leading)
        places[:3, :first] = leading
        for pictures, start, count in spans:
            _fill_shifts(places[:3, first : first + count], pictures, start)
            for placed in pictures:
                if own := _overlap(placed, start, count):
                    pieces.append((placed.picture, first + placed.start - start, own))
            first += count
        while not all(self.has_encoded(picture) for picture, _, _ in pieces):
            deque(self.next_pass(picture for picture, _, _ in pieces), maxlen=0)
        embeddings = np.zeros((num_tokens, self._vision.out_width), self._dtype)
        for picture, origin, own in pieces:
            at = slice(origin + own.start, origin + own.stop)
            places[3, at], embeddings[at] = 1, self._features[picture][own.start : own.stop]
        if num_tokens > MAX_STAGED_TOKENS:
            return Pictures._make([places, embeddings])
        # Embeddings are read only where there is a picture, so a step of text uploads none.
        stage = self._embeddings.put if pieces else self._embeddings.any_like
        return Pictures(self._places.put(places), stage(embeddings))

    def trials(self) -> Iterator[Trial]:
        for length in self._buckets.lengths:
            yield Trial(functools.partial(self._compile, length))

    def has_encoded(self, picture: Picture) -> bool:
        return picture in self._features

    def next_pass(self, pictures: Iterable[Picture]) -> Iterator[Any]:
        """Encode the first pictures that need it, as many as fit.

        It pauses after launching each block, and yields its output.
        """
        waiting = [picture for picture in dict.fromkeys(pictures) if not self.has_encoded(picture)]
        if not waiting:
            return
        ends = np.cumsum([picture.num_tokens for picture in waiting[:PASS_PICTURES]])
        count = max(int((ends <= min(PASS_TOKENS, self._buckets.lengths[-1])).sum()), 1)
        for output in self._run(operator.call, waiting[:count], self._buckets.pad(ends[count - 1])):
            yield output
        parts = np.split(np.asarray(output), ends[:count])
        self._features.update(zip(waiting[:count], map(np.copy, parts), strict=False))

    def _compile(self, num_tokens: int) -> Any:
        return [*self._run(Stage.compile_only, [], num_tokens)][-1]

    def _run(self, call: Call, pictures: list[Picture], num_tokens: int) -> Iterator[Any]:
        """Yields each block's output, and last the features."""
        patches, rows = _pack(self._vision, pictures, num_tokens * MERGE**2)
        x, rotation = call(self._embed, self.params["embedding"], patches)
        view = PackedView(rows)
        for index in range(self._vision.depth):
            x = call(self._block, self.params[f"blocks_{index}"], x, rotation, view)
            yield x
        yield call(self._merge, self.params["merger"], x)


def _overlap(placed: Placed, start: int, count: int) -> range:
    """The picture's own tokens that a row holds."""
    return range(max(start - placed.start, 0), min(start + count, placed.end) - placed.start)


def _fill_shifts(shift: np.ndarray, pictures: Sequence[Placed], start: int) -> None:
    """shift: i32[3, tokens from `start`]. A picture takes as many positions as its longer side."""
    for placed in pictures:
        picture = placed.picture
        if own := _overlap(placed, start, shift.shape[1]):
            index = np.array(own)
            places = np.stack([0 * index, *np.divmod(index, picture.grid[1])])
            shift[:, index + placed.start - start] += places - index
        shift[:, max(placed.end - start, 0) :] += max(picture.grid) - picture.num_tokens


def _pack(vision: Vision, pictures: list[Picture], count: int) -> tuple[Patches, PackedRows]:
    pixels = np.zeros((count, vision.patch_values), np.uint8)
    places, last_places = np.zeros((2, 2, count), np.int32)
    starts, lengths = np.zeros((2, PASS_PICTURES), np.int32)
    side, first = vision.patch_side, 0
    for index, picture in enumerate(pictures):
        (rows, columns), length = picture.grid, picture.num_tokens * MERGE**2
        own = slice(first, first + length)
        cut = picture.frames.reshape(-1, rows, MERGE, side, columns, MERGE, side, 3)
        # A still image fills both frames.
        by_patch = pixels[own].reshape(rows, columns, MERGE, MERGE, 3, FRAMES, side, side)
        by_patch[:] = cut.transpose(1, 4, 2, 5, 7, 0, 3, 6)
        corner, within = np.indices((rows, columns, MERGE, MERGE)).reshape(2, 2, length)
        places[:, own] = corner * MERGE + within
        last_places[:, own] = np.array(picture.grid)[:, None] * MERGE - 1
        starts[index], lengths[index], first = first, length, own.stop
    return Patches._make([pixels, places, last_places]), PackedRows._make([starts, lengths])
