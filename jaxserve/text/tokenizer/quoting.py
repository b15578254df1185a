"""Keep special tokens as text where a client wrote them.

Before the template runs, each is replaced by a placeholder. The special tokens in the prompt are
then the template's own. They are renamed, the placeholders are put back, and the prompt goes to a
tokenizer that knows only the new names.
"""

import functools
import re
import secrets
from collections.abc import Collection, Sequence

import tokenizers

_NONCE = f"{secrets.randbelow(10**20):020}"  # no letters, since a template may change their case
_PLACEHOLDER = re.compile(rf"[qm]{_NONCE}(\d+)[qm]", re.IGNORECASE)
_MARK = re.compile(rf"m{_NONCE}(\d+)m", re.IGNORECASE)


class Quoting:
    """Swaps one tokenizer's special tokens for stand-ins, and back.

    A stand-in is a secret nonce and the token's id between two letters: `q` for a client's text (a
    placeholder), `m` for a template's token (a mark), and `s` for a renamed token.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._special = {token.content: at for at, token in self._added.items() if token.special}
        self._starts = {text[:1] for text in self._special}

    @property
    def tokens(self) -> Collection[str]:
        return self._special.keys()

    def may_hold_token(self, text: str) -> bool:
        """A quick test that is false only if the text has no special token."""
        return any(start in text for start in self._starts)

    def placeholder(self, token: str) -> str:
        return f"q{_NONCE}{self._special[token]}q" if token in self._special else token

    def quoted(self, texts: Sequence[str], exempt: Collection[str] = ()) -> list[str]:
        """Replace special tokens, other than `exempt`, by placeholders that encode as text."""
        return self._replaced(texts, "q", exempt)

    def marked(self, text: str, exempt: Collection[str]) -> str:
        """Replace special tokens, other than `exempt`, by marks that `unmarked` restores."""
        return self._replaced([text], "m", exempt)[0]

    def unmarked(self, prompt: str) -> str:
        return _MARK.sub(lambda match: self._added[int(match[1])].content, prompt)

    @staticmethod
    def has_quotes(prompt: str) -> bool:
        return _NONCE in prompt

    def unquoted(self, prompt: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._added[int(match[1])].content, prompt)

    def encode(self, prompt: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize a prompt: its special tokens as tokens, and its placeholders as plain text."""
        (renamed,), (tokenizer, true_ids) = self._replaced([prompt], "s"), self._renamed_tokenizer
        ids = []
        for token_id in tokenizer.encode_batch_fast([self.unquoted(renamed)])[0].ids:
            if token_id in true_ids:
                ids.append(true_ids[token_id])
            elif (
                token_id in self._added and self._added[token_id].special
            ):  # in the base vocabulary
                characters = self._added[token_id].content
                ids += [
                    piece.id
                    for character in characters
                    for piece in tokenizer.model.tokenize(character)
                ]
            else:
                ids.append(token_id)
        sample = self._backend.encode("a", add_special_tokens=add_special_tokens)
        text_at = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return [*sample.ids[: text_at[0]], *ids, *sample.ids[text_at[-1] + 1 :]]

    def _replaced(
        self, texts: Sequence[str], letter: str, exempt: Collection[str] = ()
    ) -> list[str]:
        results = list(texts)
        suspects = [at for at, text in enumerate(texts) if self.may_hold_token(text)]
        for at, encoding in zip(
            suspects, self._finder.encode_batch([texts[at] for at in suspects]), strict=True
        ):
            text, pieces = texts[at], []
            for start, end in filter(None, map(encoding.token_to_chars, range(len(encoding)))):
                piece = text[start:end]
                token_id = None if piece in exempt else self._special.get(piece)
                pieces.append(piece if token_id is None else f"{letter}{_NONCE}{token_id}{letter}")
            results[at] = "".join(pieces)
        return results

    @functools.cached_property
    def _finder(self) -> tokenizers.Tokenizer:
        """A tokenizer that only splits at special tokens, in linear time and without the GIL."""
        finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        finder.add_special_tokens(list(self._special))
        return finder

    @functools.cached_property
    def _renamed_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer whose special tokens are renamed, and a map from its added ids to ours."""
        backend, tokens = self._backend, {}
        tokenizer = tokenizers.Tokenizer(backend.model)  # shared, not copied
        tokenizer.normalizer, tokenizer.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        for token_id, token in self._added.items():
            name, strips = f"s{_NONCE}{token_id}s", {"lstrip": token.lstrip, "rstrip": token.rstrip}
            renamed = tokenizers.AddedToken(name, normalized=False, **strips)
            tokens[token_id] = renamed if token.special else token
        tokenizer.add_tokens(list(tokens.values()))
        return tokenizer, {tokenizer.token_to_id(token.content): at for at, token in tokens.items()}
