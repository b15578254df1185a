"""From a decision model's logits to the answer of one question."""

import math
from typing import Any

import numpy as np

from jaxserve.text.questions import Question


def probabilities(logits: np.ndarray, temperature: float) -> np.ndarray:
    """logits: f32[options]. The softmax is taken in float32, as the reference's is -> f64."""
    with np.errstate(all="ignore"):
        scaled = logits / np.float32(temperature)
        weights = np.exp(scaled - scaled.max())
        shares = (weights / weights.sum()).astype(np.float64)
        return shares / shares.sum()


def answer(question: Question, shares: np.ndarray) -> dict[str, Any]:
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
    """One minus the entropy's share of the most that it could be."""
    if len(shares) == 1:
        return 1.0
    entropy = -sum(share * math.log(share) for share in shares if share > 0)
    return min(max(1 - entropy / math.log(len(shares)), 0.0), 1.0)
