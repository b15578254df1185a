"""The fixed prompt that Qwen3's rerankers were trained on."""

from jaxserve.errors import RequestError
from jaxserve.text.tokenizer import Tokenizer

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_HEAD = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_TAIL = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def judging_prompt(
    tokenizer: Tokenizer, instruction: str, query: str, document: str, longest: int | None
) -> list[int]:
    """Over `longest`, the texts lose their end. Ones that come wrapped are not wrapped again."""
    texts = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    if query.startswith(_HEAD):
        texts = query.removeprefix(_HEAD) + document.removesuffix(_TAIL)
    tokenizer.check_length(len(texts), "documents", None)
    (quoted,) = tokenizer.quoting.quoted([texts.encode(errors="replace").decode()])
    head, middle, tail = (
        tokenizer.encode(text, add_special_tokens=False) for text in (_HEAD, quoted, _TAIL)
    )
    if longest is not None and longest <= len(head) + len(tail):
        raise RequestError("truncate_prompt_tokens", "leaves no room beside the model's own prompt")
    return [*head, *middle[: longest and longest - len(head) - len(tail)], *tail]
