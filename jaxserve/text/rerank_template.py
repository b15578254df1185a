"""Choose the template that puts a query and a document into a decoder's prompt."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.configs.retrieval import Retrieval
from jaxserve.errors import RequestError, StartError
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.settings import TextSettings, read_special_tokens

# The prompt that Qwen3's rerankers were trained on.
QWEN3_HEAD = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: "
)
QWEN3_TAIL = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QWEN3_TEMPLATE = (
    QWEN3_HEAD + "{{ messages[0].content if messages[0].role == 'system' else 'Given a web search "
    "query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}"
    + QWEN3_TAIL
    + "\n"  # Jinja drops a template's last newline
)
PROBE = "PROBE7"  # a marker that no template contains


def with_template(head: Retrieval, text: TextSettings, folder: Path) -> Retrieval:
    """Choose the template of a decoder that reranks, or refuse the model."""
    variables = {**read_special_tokens(folder), **head.template_variables}
    if text.chat and _takes_pairs(text.chat.template, variables, head.was_trained_on_template):
        source = text.chat.template.source
    elif head.is_qwen3_reranker:
        source = QWEN3_TEMPLATE
    else:
        raise StartError(
            "this reranker has no chat template that takes messages with the roles query and "
            "document, so its prompt is unknown; give the one it was trained on as --chat-template"
        )
    if head.kind == "judge" and not head.answer_ids:
        true_id, false_id = map(text.tokenizer.token_id, ("yes", "no"))
        if true_id is None or false_id is None:
            raise StartError('tokenizer.json: this reranker needs the tokens "yes" and "no"')
        head = dataclasses.replace(head, answer_ids=(true_id, false_id))
    return dataclasses.replace(head, template=source, template_variables=variables)


def _takes_pairs(template: ChatTemplate, variables: Mapping[str, Any], takes_any: bool) -> bool:
    """Whether the template renders messages with the roles `query` and `document`.

    Unless `takes_any` is set, one that prints any role it is given does not count: that is a
    template for chat, and no reranker's prompt.
    """
    role = f"{PROBE}role"
    if not takes_any and role in _probe(template, variables, {role: "a", "document": "b"}):
        return False
    texts = {"query": f"{PROBE}query", "document": f"{PROBE}document"}
    rendered = _probe(template, variables, texts)
    return all(text in rendered for text in texts.values())


def _probe(template: ChatTemplate, variables: Mapping[str, Any], texts: Mapping[str, str]) -> str:
    try:
        return render_roles(template, variables, texts)
    except RequestError:
        return ""


def render_roles(
    template: ChatTemplate, variables: Mapping[str, Any], texts: Mapping[str, str]
) -> str:
    """Render one message for each item of `texts`, which maps a role to its content."""
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    return template.render(messages, add_generation_prompt=False, variables=variables)
