"""Build the token ids that a retrieval model reads, cutting texts that are too long.

`FramedPrompts` puts texts between special tokens, and `TemplatedPrompts` into a chat template. Each
object serves one request, and tokenizes a query once however many documents it meets.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxserve.checkpoint.configs.retrieval import Retrieval
from jaxserve.errors import RequestError
from jaxserve.request import PoolingPrompt
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.rerank_template import PROBE, QWEN3_HEAD, QWEN3_TAIL, render_roles
from jaxserve.text.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")
_WRAPPED_QUERY = re.compile(re.escape(QWEN3_HEAD) + r"(.*?)\n<Query>: (.*?)\n?", re.DOTALL)
_JOIN_TOKENS = 8  # at most so many are saved where texts meet their template's own
_JOIN_CHARACTERS = 8  # no token is changed by text that far beyond the start of the next word

_compiled_template = functools.lru_cache(4)(lambda source: ChatTemplate(source, {}))


class Truncation(NamedTuple):
    """How many tokens a text, or each of a pair, keeps when the input is too long."""

    longest: int  # tokens of a whole input
    may_cut_any: bool  # or only a text that has a limit of its own
    limits: Sequence[int]  # of each text, or 0
    keeps_end: bool = False

    def counts(self, lengths: Sequence[int], room: int) -> list[int]:
        """The tokens that each text keeps. Their sum is over `room` if they may not be cut to fit.

        The longer text is cut first, and then both alike.
        """
        limited = [min(n, limit or n) for n, limit in zip(lengths, self.limits, strict=True)]
        if sum(limited) <= room:
            return limited
        if room < len(lengths):
            if self.may_cut_any:
                cause = f"{self.longest} tokens leave no room beside the model's own"
                raise RequestError("truncate_prompt_tokens", cause)
            return limited
        fitted = limited.copy()
        for rank, index in enumerate(sorted(range(len(limited)), key=limited.__getitem__)):
            fitted[index] = min(limited[index], room // (len(limited) - rank))
            room -= fitted[index]
        is_allowed = self.may_cut_any or all(
            limit or count == whole
            for limit, count, whole in zip(self.limits, fitted, limited, strict=True)
        )
        return fitted if is_allowed else limited

    def cut(self, items: Sequence[T], count: int) -> Sequence[T]:
        return items[len(items) - count :] if self.keeps_end else items[:count]


class FramedPrompts:
    """A text or a pair between the tokenizer's special tokens, for an encoder or an embedder."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        head: Retrieval,
        truncation: Truncation,
        add_special_tokens: bool,
        params: Sequence[str],
    ) -> None:
        """`params` names the request field of each text, for errors."""
        self._truncation, self._params = truncation, params
        self._frame = tokenizer.frame(len(params), add_special_tokens=add_special_tokens)
        self._encode = functools.lru_cache(2)(
            lambda text, param: tokenizer.encode(
                text.lower() if head.lowers_case else text, add_special_tokens=False, param=param
            )
        )
        self._with_prefix = functools.lru_cache(1)(head.prefix.__add__)

    def of_texts(self, first: str, *others: str) -> PoolingPrompt:
        texts = zip((self._with_prefix(first), *others), self._params, strict=True)
        return self._framed([self._encode(text, param) for text, param in texts])

    def of_ids(self, token_ids: Sequence[int]) -> PoolingPrompt | None:
        """The prompt for these ids, or None if they lack this tokenizer's special tokens."""
        before, after = self._frame.special_ids
        start, end = len(before), len(token_ids) - len(after)
        if end < start or [*token_ids[:start]] != before or [*token_ids[end:]] != after:
            return None
        return self._framed([token_ids[start:end]])

    def _framed(self, texts: Sequence[Sequence[int]]) -> PoolingPrompt:
        frame, truncation = self._frame, self._truncation
        room = truncation.longest - sum(map(len, frame.special_ids))
        counts = truncation.counts([*map(len, texts)], room)
        token_ids = [*frame.special_ids[0]]
        for text, count, after in zip(texts, counts, frame.special_ids[1:], strict=True):
            token_ids += truncation.cut(text, count)
            token_ids += after
        num_second = frame.num_second_special + counts[-1] * frame.marks_second
        return PoolingPrompt(np.array(token_ids, np.int32), (), num_second)


class TemplatedPrompts:
    """A query and a document in a decoder's template. Special tokens in them stay text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        head: Retrieval,
        truncation: Truncation,
        variables: Mapping[str, Any],
    ) -> None:
        """`variables` are the request's, its `instruction` among them."""
        self._tokenizer, self._head, self._truncation = tokenizer, head, truncation
        self._template: ChatTemplate = _compiled_template(head.template)
        for name in variables.keys() - self._template.variables - {"instruction"}:
            raise RequestError("chat_template_kwargs", f"this model's template has no {name:.80}")
        self._quoted: Callable[[str, str], str] = functools.lru_cache(4)(self._quote)
        self._variables = dict(head.template_variables) | {
            name: self._quoted(value, "chat_template_kwargs") if isinstance(value, str) else value
            for name, value in variables.items()
            if name != "instruction"
        }
        self._instruction: str = variables.get("instruction", "")
        probed = {"query": "a", "document": "b"}
        if self._instruction and PROBE not in self._render(PROBE, probed):
            raise RequestError("instruction", "this model's template takes none")
        self._measured = functools.lru_cache(2)(tokenizer.measure)
        self._read_query = functools.lru_cache(1)(self._unwrap)
        self._encoder = _PrefixEncoder(tokenizer)

    def of_texts(self, query: str, document: str) -> PoolingPrompt:
        """The prompt for one pair. If it is too long the texts are cut, and never the template."""
        bare_query, instruction, num_fixed = self._read_query(query)
        if bare_query != query:
            document = document.removeprefix("<Document>: ").removesuffix(QWEN3_TAIL)
        texts = {
            "query": self._measured(bare_query, "query"),
            "document": self._measured(document, "documents"),
        }
        truncation, lengths = self._truncation, [*map(len, texts.values())]
        room = truncation.longest - num_fixed
        counts = truncation.counts(lengths, room + _JOIN_TOKENS)
        while True:
            kept = {
                role: self._quoted(text.cut(count, keeps_end=truncation.keeps_end), "documents")
                for (role, text), count in zip(texts.items(), counts, strict=True)
            }
            token_ids = self._encoder.encode(self._render(instruction, kept))
            if len(token_ids) <= truncation.longest:
                break
            # Tokens merge where texts meet, and a template may show a text twice.
            smaller_room = min(room, sum(counts) * room // max(len(token_ids) - num_fixed, 1))
            if sum(fewer := truncation.counts(lengths, smaller_room)) >= sum(counts):
                break
            counts = fewer
        while len(token_ids) > 1 and token_ids[-1] == self._head.pad_id:
            token_ids = token_ids[:-1]
        return PoolingPrompt(token_ids)

    def _unwrap(self, query: str) -> tuple[str, str, int]:
        """The bare query, its instruction, and the count of tokens around the two texts.

        Clients of other engines put Qwen3's prompt around the texts themselves.
        """
        instruction = self._instruction
        if wrapped := _WRAPPED_QUERY.fullmatch(query):
            instruction, query = wrapped.groups()
        empty = self._render(instruction, {"query": "", "document": ""})
        return query, instruction, len(_encode(self._tokenizer, empty))

    def _render(self, instruction: str, texts: dict[str, str]) -> str:
        """Fill the template. vLLM's take the instruction as a variable, and others as a message."""
        variables, system = self._variables, self._quoted(instruction, "instruction")
        if instruction and "instruction" in self._template.variables:
            variables = variables | {"instruction": system}
        elif system := system or self._head.prefix:
            texts = {"system": system} | texts
        return render_roles(self._template, variables, texts)

    def _quote(self, text: str, param: str) -> str:
        self._tokenizer.check_text(text, param)
        return self._tokenizer.quoting.quoted([text])[0]


class _PrefixEncoder:
    """Tokenizes the common prefix of its first two prompts only once, if that changes no token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = functools.partial(_encode, tokenizer)
        self._first_prompt, self._num_prompts = "", 0
        self._prefix, self._prefix_ids = "", np.zeros(0, np.int32)
        self._split = 0  # where in the prefix those ids end

    def encode(self, prompt: str) -> np.ndarray:
        self._num_prompts += 1
        if self._split and prompt.startswith(self._prefix):
            return np.concatenate([self._prefix_ids, self._encode(prompt[self._split :])])
        token_ids = self._encode(prompt)
        if self._num_prompts == 1:
            self._first_prompt = prompt
        elif self._num_prompts == 2:
            self._find_prefix(prompt, token_ids)
        return token_ids

    def _find_prefix(self, prompt: str, token_ids: np.ndarray) -> None:
        pairs = enumerate(zip(self._first_prompt, prompt, strict=False))
        length = next((at for at, (one, other) in pairs if one != other), len(self._first_prompt))
        shared = prompt[:length][:-_JOIN_CHARACTERS]
        for split in sorted([shared.rfind("\n") + 1, max(shared.rfind(" "), 0)], reverse=True):
            prefix_ids, rest = self._encode(prompt[:split]), self._encode(prompt[split:])
            if np.array_equal(np.concatenate([prefix_ids, rest]), token_ids):
                self._prefix, self._prefix_ids = prompt[: split + _JOIN_CHARACTERS], prefix_ids
                self._split = split
                return


def _encode(tokenizer: Tokenizer, prompt: str) -> np.ndarray:
    return np.array(tokenizer.encode(prompt, add_special_tokens=False, param="documents"), np.int32)
