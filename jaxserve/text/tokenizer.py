"""Strings to token ids, and token ids to bytes."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jaxserve.errors import RequestError, StartError, over_window
from jaxserve.text.quoting import Quoting
from jaxserve.weights.source import read_json

MAX_CHARACTERS = 2**22  # tokenizing takes some hundred bytes for each
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def read_tokenizer(folder: Path, split: str | None = None) -> "Tokenizer":
    """With the tokens that only tokenizer_config.json lists."""
    added = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    return Tokenizer(folder / "tokenizer.json", split=split, added=added)


class Tokenizer:
    """Wraps tokenizer.json. Without that file (dummy weights) ids still work, but have no text.

    Decoding goes through each token's bytes, not the library's decoder. That makes it incremental
    and linear, and lets logprobs report the true bytes of a token that is part of a character.
    """

    def __init__(
        self, path: Path | None, *, split: str | None = None, added: Mapping[str, Any] | None = None
    ) -> None:
        """`split` replaces the file's pattern, and `added` (by id) has tokens that it may lack."""
        self.source = ""
        self._backend: tokenizers.Tokenizer | None = None
        self._pieces: dict[int, bytes] = {}
        self._added_ids: dict[str, int] = {}
        self._special_ids: set[int] = set()
        self.adds_leading_space = False
        self._longest_piece = 1
        if path is None:
            return
        try:
            self.source = source = path.read_text(encoding="utf-8-sig")
            self._backend = backend = tokenizers.Tokenizer.from_str(source)
            if _amend(backend, split, added or {}):
                self.source = backend.to_str()
        except Exception as error:  # the library raises the bare Exception
            raise StartError(f"cannot read {path}: {error}") from error
        backend.no_truncation()
        backend.no_padding()
        to_bytes, self.adds_leading_space = _read_decoder(json.loads(source).get("decoder") or {})
        vocabulary = backend.get_vocab(with_added_tokens=False)
        self._pieces = {token_id: to_bytes(piece) for piece, token_id in vocabulary.items()}
        for token_id, token in backend.get_added_tokens_decoder().items():
            self._pieces[token_id] = _added_bytes(token.content, to_bytes)
            self._added_ids[token.content] = token_id
            if token.special:
                self._special_ids.add(token_id)
        self._longest_piece = max(map(len, self._pieces.values()), default=1)

    @property
    def has_text(self) -> bool:
        return self._backend is not None

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool,
        param: str = "prompt",
        window: int | None = None,
    ) -> list[int]:
        """A text that is sure to be over the `window` is refused unread."""
        backend = self._required(param)
        is_quoted = Quoting.has_quotes(text)
        self.check_length(len(self.quoting.unquoted(text) if is_quoted else text), param, window)
        _check_text(text, param)
        if is_quoted:
            return self.quoting.encode(text, add_special_tokens=add_special_tokens)
        # The batch call releases the GIL, so a long prompt does not hold up the engine.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_cut(
        self, texts: Sequence[str], longest: int | None, *, add_special_tokens: bool, param: str
    ) -> tokenizers.Encoding:
        """One text or a pair. Over `longest`, the longer loses its end, and special tokens stay."""
        backend = self._required(param)
        self.check_length(sum(map(len, texts)), param, None)
        _check_text("".join(texts), param)
        parts = [backend.encode_batch_fast([text], add_special_tokens=False)[0] for text in texts]
        if longest is not None:
            room = longest - add_special_tokens * backend.num_special_tokens_to_add(len(parts) > 1)
            if room < 1:
                raise RequestError(param, f"{longest} tokens leave no room beside the special ones")
            for count, part in enumerate(sorted(parts, key=len)):
                part.truncate(room // (len(parts) - count))
                room -= len(part)
        return backend.post_process(parts[0], parts[1] if parts[1:] else None, add_special_tokens)

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Where each token of a text starts in it."""
        (found,) = self._required().encode_batch([text], add_special_tokens=add_special_tokens)
        starts, end = [], 0
        for index in range(len(found)):  # the library may leave a token's spaces out of its span
            start, own_end = found.token_to_chars(index) or (end, end)
            starts.append(min(start, end))
            end = own_end
        return starts

    def check_length(self, num_characters: int, param: str, window: int | None) -> None:
        if window and (at_least := num_characters // self._longest_piece) > window:
            raise over_window(param, f"it has at least {at_least} tokens", window)
        if num_characters > MAX_CHARACTERS:
            raise RequestError(param, f"is over the limit of {MAX_CHARACTERS:,} characters")

    @functools.cached_property
    def quoting(self) -> Quoting:
        return Quoting(self._required("messages"))

    def _required(self, param: str = "prompt") -> tokenizers.Tokenizer:
        if self._backend is None:
            raise RequestError(param, "this model has no tokenizer.json; send token ids")
        return self._backend

    def fewest_tokens(self, text: str) -> int:
        """A bound that is quick to find, for a tokenizer that drops no text."""
        return len(text) // self._longest_piece

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token) if self._backend else None

    def token(self, token_id: int) -> str | None:
        """As the vocabulary spells it."""
        return self._backend.id_to_token(token_id) if self._backend else None

    @property
    def num_tokens(self) -> int:
        return len(self._pieces)

    def added_token_id(self, token: str) -> int | None:
        return self._added_ids.get(token)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special_ids

    def token_bytes(self, token_id: int, *, skip_special: bool = False) -> bytes:
        """Empty for the ids that pad a model's vocabulary beyond its tokenizer's."""
        if skip_special and token_id in self._special_ids:
            return b""
        return self._pieces.get(token_id, b"")

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of a whole prompt, special tokens included."""
        pieces = bytearray()  # `join` would take 80 bytes for each, and hold the GIL
        for token_id in token_ids:
            pieces += self.token_bytes(token_id)
        text = pieces.decode(errors="replace")
        return text.removeprefix(" ") if self.adds_leading_space else text


def _check_text(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(param, "holds a lone surrogate, which is not text") from error


def _amend(backend: tokenizers.Tokenizer, split: str | None, added: Mapping[str, Any]) -> bool:
    """-> whether it has gained tokens."""
    if split:
        steps = tokenizers.pre_tokenizers
        to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = steps.Sequence(
            [steps.Split(tokenizers.Regex(split), "isolated"), to_bytes]
        )
    listed = (added[key] for key in sorted(added, key=int))
    missing = [token for token in listed if backend.token_to_id(token["content"]) is None]
    return bool(missing and backend.add_tokens([tokenizers.AddedToken(**each) for each in missing]))


def _added_bytes(content: str, to_bytes: Callable[[str], bytes]) -> bytes:
    """As the decoder has it, unless that would take a letter such as é for a single byte."""
    piece = to_bytes(content)
    is_text = piece.decode(errors="ignore").encode() == piece
    return piece if is_text or _BYTE_PIECE.fullmatch(content) else content.encode()


def _read_decoder(decoder: Mapping[str, Any]) -> tuple[Callable[[str], bytes], bool]:
    """-> how a vocabulary piece becomes bytes, and whether encoding puts a space before a text."""
    steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
    if steps.keys() == {"ByteLevel"}:
        return _byte_level_bytes, False
    if steps.keys() == {"WordPiece"}:
        mark = steps["WordPiece"].get("prefix", "##")
        return lambda piece: (
            piece[len(mark) :] if piece.startswith(mark) else f" {piece}"
        ).encode(), True
    spaces = steps.keys() & {"Replace", "Metaspace"}
    if spaces and steps.keys() - spaces <= {"ByteFallback", "Fuse", "Strip"}:
        prepends = steps.get("Metaspace", {"prepend_scheme": "never"}).get("prepend_scheme")
        return _sentencepiece_bytes, "Strip" in steps or prepends != "never"
    raise StartError(f"tokenizer.json: decoder {', '.join(map(str, steps))} is not supported")


def _byte_level_table() -> dict[int, int]:
    """Byte-level BPE writes unprintable bytes as the characters from U+0100 on, in order."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + rank: byte for rank, byte in enumerate(unprintable)}


_BYTE_LEVEL = _byte_level_table()


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:  # a special token that the vocabulary lists as plain text
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
