"""The kinds of server that between them answer every route, each on a tiny checkpoint."""

from tests.helpers.adapters import matrix_shapes, random_adapter, write_adapter
from tests.helpers.awkward import ADAPTERS, COMPLETIONS, DECISIONS, EMBEDDINGS, RERANK
from tests.helpers.retrieval import write_retriever
from tests.helpers.serving import TINY, edited_copy

_RETRIEVERS = {"embedder": "bert", "scorer": "bert-scorer", "judge": "Qwen3-Reranker"}
_FOUR_TOKENS = {"prompt": "a", "temperature": 0, "max_tokens": 4, "min_tokens": 4}
_QUESTION = {"type": "noul", "instructions": "Is it late?"}
# A kind of server -> a short request that it answers.
SHORT_REQUESTS = {
    "generator": (COMPLETIONS, _FOUR_TOKENS),
    "adapters": (COMPLETIONS, _FOUR_TOKENS | {"model": ADAPTERS[0]}),
    "embedder": (EMBEDDINGS, {"input": "Oslo is in Norway."}),
    "scorer": (RERANK, {"query": "Where is Oslo?", "documents": ["In Norway."]}),
    "judge": (RERANK, {"query": "Where is Oslo?", "documents": ["In Norway."]}),
    "decider": (DECISIONS, {"state": "It is noon.", "questions": {"late": _QUESTION}}),
}


def write_model(kind, folder, window=None):
    """-> its folder, and its adapters' by name. `window` is for a model that generates."""
    if kind == "decider":
        return TINY.with_name("tiny-d3"), {}
    model = write_retriever(name, folder / name) if (name := _RETRIEVERS.get(kind)) else TINY
    if window and kind in ("generator", "adapters", "judge"):
        model = edited_copy(model, folder / f"long-{model.name}", max_position_embeddings=window)
    return model, {
        name: str(write_adapter(folder / name, *random_adapter(matrix_shapes(TINY), seed=seed)))
        for seed, name in enumerate(ADAPTERS if kind == "adapters" else ())
    }


def server_flags(kind, folder, kv_cache_tokens, window=None):
    """The adapters have one LoRA slot between them."""
    model, adapters = write_model(kind, folder, window)
    flags = ["--model", model]
    if kind in ("generator", "adapters", "judge"):
        flags += ["--kv-cache-tokens", str(kv_cache_tokens)]
    if kind == "decider":
        flags += ["--max-model-len", "2048"]
    if adapters:
        flags += ["--enable-lora", "--lora-modules", *map("=".join, adapters.items())]
    return flags
