"""Vision towers. Each has three stages: an embedding of patches, its blocks, and a merger.

The patches that merge into one token are consecutive. P counts patches.
"""

from collections.abc import Iterator
from typing import Any

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.tensors import Named
from jaxserve.models.vision import gemma4, qwen, siglip
from jaxserve.models.weight_maps.weight import Weight, within

# Each module has the three stages as `Embedding`, `Block` and `Merger`, and its `weights`.
TOWERS: dict[str, Any] = {
    "qwen": qwen,
    "idefics3": siglip,
    "gemma3": siglip,
    "gemma4": gemma4,
    "gemma4_unified": gemma4,
}


def vision_weights(vision: Vision, tensors: Named) -> Iterator[Weight]:
    return within("vision/", "", TOWERS[vision.kind].weights(vision, tensors))
