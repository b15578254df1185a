"""The replies of the routes that embed and score. Each is an accepted request, not yet started."""

import base64
import time
import uuid
from typing import Any

import numpy as np

from jaxserve.frontend.client import AnyClient
from jaxserve.frontend.protocols.json_writer import json_list
from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.retrieval.schemas import EmbeddingsBody, RerankBody, ScoreBody
from jaxserve.frontend.tasks.retrieval import Embedding, Scoring


class _RetrievalReply:
    num_choices, num_output_tokens = 1, 0

    def __init__(self, model_name: str, task: Embedding | Scoring, width: int) -> None:
        self._task, self._model_name = task, model_name
        self.num_input_tokens = task.num_tokens
        self.num_bytes = 4 * (task.num_tokens + width * len(task.prompts))

    def _envelope(self, prefix: str, **content: Any) -> Json:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.num_input_tokens)
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "model": self._model_name,
            **content,
            "usage": usage,
        }


class EmbeddingsReply(_RetrievalReply):
    def __init__(self, client: AnyClient, body: EmbeddingsBody) -> None:
        task = Embedding(client, body.input, body.options)
        super().__init__(
            body.model or client.model_name, task, client.retrieval.width if client.retrieval else 1
        )
        self._is_base64 = body.encoding_format == "base64"

    async def whole(self) -> Json:
        rows = await self._task.run()
        data = (
            {"object": "embedding", "index": at, "embedding": self._encoded(row)}
            for at, row in enumerate(rows)
        )
        return self._envelope("embd", object="list", data=json_list(data, len(rows), 8))

    def _encoded(self, row: np.ndarray) -> Any:
        return (
            base64.b64encode(row.astype("<f4").tobytes()).decode()
            if self._is_base64
            else row.tolist()
        )


class RerankReply(_RetrievalReply):
    def __init__(self, client: AnyClient, body: RerankBody) -> None:
        pairs = ((body.query, document) for document in body.documents)
        super().__init__(body.model or client.model_name, Scoring(client, pairs, body.options), 1)
        self._body = body

    async def whole(self) -> Json:
        body, scores = self._body, await self._task.run()
        best = np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
        results = (
            {"index": at, "relevance_score": float(scores[at])}
            | ({"document": {"text": body.documents[at]}} if body.return_documents else {})
            for at in best
        )
        return self._envelope("rerank", results=json_list(results, len(best)))


class ScoreReply(_RetrievalReply):
    def __init__(self, client: AnyClient, body: ScoreBody) -> None:
        task = Scoring(client, body.pairs, body.options)
        super().__init__(body.model or client.model_name, task, 1)

    async def whole(self) -> Json:
        scores = (await self._task.run()).tolist()
        data = [{"object": "score", "index": at, "score": x} for at, x in enumerate(scores)]
        return self._envelope("score", object="list", created=int(time.time()), data=data)
