"""Encoders for embeddings and reranking, over sequences that lie end to end.

Each module has an `Embedding`, a `Layer` and its `weights`. The embedding also returns what the
layers need to know of positions, with one entry for each of the architecture's ropes.
"""

from typing import Any

from jaxserve.models.encoders import bert, modernbert

ENCODERS: dict[str, Any] = {"bert": bert, "mpnet": bert, "modernbert": modernbert}
