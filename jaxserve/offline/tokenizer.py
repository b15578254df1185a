"""What `LLM.get_tokenizer` returns."""

from collections.abc import Iterable
from typing import Any

from jaxserve.frontend.protocols import schemas
from jaxserve.frontend.protocols.service import Service
from jaxserve.frontend.tasks.chat import encode_chat
from jaxserve.offline.arguments import plain
from jaxserve.text.settings import read_special_tokens

_UNSUPPORTED = (
    "return_tensors",
    "return_dict",
    "padding",
    "truncation",
    "return_assistant_tokens_mask",
)


class LLMTokenizer:
    """The engine's own tokenizer and template, under the names that transformers gives them."""

    def __init__(self, service: Service) -> None:
        self._service, self._tokenizer = service, service.client.tokenizer
        special = read_special_tokens(service.client.card.checkpoint.folder)
        self.bos_token, self.eos_token, self.pad_token = tokens = [
            special.get(f"{kind}_token") for kind in ("bos", "eos", "pad")
        ]
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            self._tokenizer.token_id(token) if token else None for token in tokens
        )

    def __len__(self) -> int:
        return self._tokenizer.num_tokens

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, param="text")

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        ids = plain(token_ids)
        ids = [ids] if isinstance(ids, int) else ids
        is_special = self._tokenizer.is_special
        return self._tokenizer.decode(
            [i for i in ids if not (skip_special_tokens and is_special(i))]
        )

    def batch_decode(
        self, sequences: Iterable[Any], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(each, skip_special_tokens) for each in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        find = self._tokenizer.token_id
        return find(tokens) if isinstance(tokens, str) else [*map(find, tokens)]

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        def find(token_id: int) -> str | None:
            return self._tokenizer.token(token_id) if 0 <= token_id < 2**32 else None

        ids = plain(ids)
        return find(ids) if isinstance(ids, int) else [*map(find, ids)]

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Any = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """Render a conversation as token ids, or as their text if `tokenize` is false.

        With `add_generation_prompt` they are what `LLM.chat` sends.

        `variables` go to the template.
        """
        for name in filter(variables.get, _UNSUPPORTED):
            raise ValueError(f"{name} is not supported; this returns one list of ids")
        fields = {
            "messages": conversation,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": variables,
        }
        chat = schemas.parse(schemas.Conversation, plain(fields)).chat
        ids = encode_chat(self._service.builder.client, chat)[0]
        return ids if tokenize else self._tokenizer.decode(ids)
