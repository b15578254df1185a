"""Read tokenizer.json, encode strings to token ids, and decode token ids to bytes."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from jaxserve.checkpoint.source import read_json
from jaxserve.errors import RequestError, StartError, over_window
from jaxserve.text.tokenizer.quoting import Quoting

MAX_CHARACTERS = 2**22  # tokenizing takes some hundred bytes for each
# Custom tokenizer classes that we reproduce: gte-Qwen2's, which is Qwen2's with `add_eos_token`.
_KNOWN_CODE = ("tokenization_qwen.Qwen2Tokenizer", "tokenization_qwen.Qwen2TokenizerFast")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def read_tokenizer(
    folder: Path, split: str | None = None, *, for_retrieval: bool = False
) -> "Tokenizer":
    """Read a folder's tokenizer, including the tokens that only tokenizer_config.json lists.

    A retrieval model also gets the start and end tokens that only that file asks for. A language
    model does not, since an end token that is left over from its training would close its prompt.
    """
    settings = read_json(folder / "tokenizer_config.json")
    _check_tokenizer_code(settings.get("auto_map"))
    ends = {"bos": "", "eos": ""}
    for end in ends:
        if for_retrieval and settings.get(f"add_{end}_token"):
            key = f"{end}_token"
            token = settings.get(key) or read_json(folder / "special_tokens_map.json").get(key)
            if not (token := token.get("content") if isinstance(token, dict) else token):
                raise StartError(f"tokenizer_config.json: add_{key} is set, but no {key} is")
            ends[end] = token
    added = settings.get("added_tokens_decoder")
    return Tokenizer(folder / "tokenizer.json", split=split, added=added, **ends)


def _check_tokenizer_code(auto_map: Any) -> None:
    """Refuse a custom tokenizer class whose effect is unknown. A checkpoint's code is never run."""
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    for name in filter(None, classes if isinstance(classes, list) else [classes]):
        if str(name).rpartition("--")[2] not in _KNOWN_CODE:
            raise StartError(
                f"tokenizer_config.json: auto_map names the tokenizer's own code, {name!s:.80}, "
                "whose effect cannot be reproduced"
            )


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    special_ids: list[list[int]]  # before each text, and after the last
    marks_second: bool = False  # the second text's tokens are of type 1
    num_second_special: int = 0  # how many special tokens are of type 1


class MeasuredText:
    """A text that can be cut after any token. Its length is in tokens."""

    def __init__(self, text: str, encoding: tokenizers.Encoding) -> None:
        self._text, self._encoding = text, encoding

    def __len__(self) -> int:
        return len(self._encoding)

    def cut(self, count: int, *, keeps_end: bool) -> str:
        """Keep the first `count` tokens, or the last, dropping any character that is split."""
        if not 0 < count < len(self):
            return self._text if count else ""
        index = len(self) - count if keeps_end else count
        before, after = map(self._encoding.token_to_chars, (index - 1, index))
        assert before  # only special tokens have no place in the text
        assert after
        end, start = before[1], after[0]
        return self._text[end:] if keeps_end else self._text[: min(start, end)]


class Tokenizer:
    """Wraps tokenizer.json. Without that file (dummy weights) ids still work, but have no text.

    Decoding goes through each token's bytes, not the library's decoder. That makes it incremental
    and linear, and lets logprobs report the true bytes of a token that is part of a character.
    """

    def __init__(
        self,
        path: Path | None,
        *,
        split: str | None = None,
        added: Mapping[str, Any] | None = None,
        bos: str = "",
        eos: str = "",
    ) -> None:
        """`split` replaces the file's pattern, and `added` (by id) has tokens that it may lack.

        `bos` and `eos` go around every text, unless the file already puts a token there.
        """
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
            backend.no_truncation()
            backend.no_padding()
            if bos or eos:
                _add_ends(backend, bos, eos)
        except Exception as error:  # the library raises the bare Exception
            raise StartError(f"cannot read {path}: {error}") from error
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
        """Tokenize a text. One that is sure to exceed `window` tokens is refused beforehand."""
        backend = self._require_backend(param)
        is_quoted = Quoting.has_quotes(text)
        self.check_length(len(self.quoting.unquoted(text) if is_quoted else text), param, window)
        _check_text(text, param)
        if is_quoted:
            return self.quoting.encode(text, add_special_tokens=add_special_tokens)
        # The batch call releases the GIL, so a long prompt does not hold up the engine.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def frame(self, num_texts: int, *, add_special_tokens: bool) -> Frame:
        if self._backend is None:
            return Frame([[] for _ in range(num_texts + 1)])
        return _frame(self._backend, num_texts, add_special_tokens)

    def measure(self, text: str, param: str) -> MeasuredText:
        """Tokenize a text so that it can be truncated. Special tokens count as plain text."""
        self._require_backend(param)
        self.check_text(text, param)
        return MeasuredText(text, self._without_special.encode_batch([text])[0])

    @functools.cached_property
    def _without_special(self) -> tokenizers.Tokenizer:
        backend = self._require_backend()
        plain = tokenizers.Tokenizer(backend.model)  # shared, not copied
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = backend.get_added_tokens_decoder().values()
        plain.add_tokens([token for token in added if not token.special])
        return plain

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Where each token of a text starts in it."""
        (encoding,) = self._require_backend().encode_batch(
            [text], add_special_tokens=add_special_tokens
        )
        starts, end = [], 0
        for index in range(len(encoding)):  # the library may leave a token's spaces out of its span
            start, token_end = encoding.token_to_chars(index) or (end, end)
            starts.append(min(start, end))
            end = token_end
        return starts

    def check_text(self, text: str, param: str) -> None:
        self.check_length(len(text), param, None)
        _check_text(text, param)

    def check_length(self, num_characters: int, param: str, window: int | None) -> None:
        if window and (at_least := num_characters // self._longest_piece) > window:
            raise over_window(param, f"it has at least {at_least} tokens", window)
        if num_characters > MAX_CHARACTERS:
            raise RequestError(param, f"is over the limit of {MAX_CHARACTERS:,} characters")

    @functools.cached_property
    def quoting(self) -> Quoting:
        return Quoting(self._require_backend("messages"))

    def _require_backend(self, param: str = "prompt") -> tokenizers.Tokenizer:
        if self._backend is None:
            raise RequestError(param, "this model has no tokenizer.json; send token ids")
        return self._backend

    def fewest_tokens(self, text: str) -> int:
        """A cheap lower bound on a text's tokens, for a tokenizer that drops no text."""
        return len(text) // self._longest_piece

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token) if self._backend else None

    def token(self, token_id: int) -> str | None:
        """A token's string, as the vocabulary spells it."""
        return self._backend.id_to_token(token_id) if self._backend else None

    @property
    def num_tokens(self) -> int:
        return len(self._pieces)

    def added_token_id(self, token: str) -> int | None:
        return self._added_ids.get(token)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special_ids

    def token_bytes(self, token_id: int, *, skip_special: bool = False) -> bytes:
        """A token's bytes. Empty for the ids that pad a model's vocabulary past the tokenizer's."""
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
    """Apply the `split` pattern and add the missing tokens. Returns whether any were added."""
    if split:
        steps = tokenizers.pre_tokenizers
        to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = steps.Sequence(
            [steps.Split(tokenizers.Regex(split), "isolated"), to_bytes]
        )
    listed = (added[key] for key in sorted(added, key=int))
    missing = [token for token in listed if backend.token_to_id(token["content"]) is None]
    return bool(missing and backend.add_tokens([tokenizers.AddedToken(**each) for each in missing]))


def _frame(backend: tokenizers.Tokenizer, num_texts: int, add_special_tokens: bool) -> Frame:
    """Read the frame off a tiny sample. The library would pair all cut-off parts of long texts."""
    second = "a" if num_texts == 2 else None
    sample = backend.encode("a", second, add_special_tokens=add_special_tokens)
    is_special, types = sample.special_tokens_mask, sample.type_ids
    width = is_special.count(0) // num_texts  # the tokens of each text
    special_ids: list[list[int]] = [[] for _ in range(num_texts + 1)]
    for index, token_id in enumerate(sample.ids):
        if is_special[index]:
            special_ids[is_special[:index].count(0) // width].append(token_id)
    num_second_special = sum(itertools.compress(types, is_special))
    return Frame(special_ids, sum(types) > num_second_special, num_second_special)


def _add_ends(backend: tokenizers.Tokenizer, bos: str, eos: str) -> None:
    """Make the tokenizer put `bos` and `eos` around a text, where it puts no token yet."""
    before, after = ends = _frame(backend, 1, add_special_tokens=True).special_ids
    missing = [
        (ids, token) for ids, token in zip(ends, (bos, eos), strict=True) if token and not ids
    ]
    for ids, token in missing:
        if (token_id := backend.token_to_id(token)) is None:
            raise ValueError(f"it lacks {token:.80}, which tokenizer_config.json adds to each text")
        ids.append(token_id)
    if missing:
        first, last = ([f"id{token_id}" for token_id in ids] for ids in ends)
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*first, "$A", *last],
            pair=[*first, "$A", *last, *(f"{piece}:1" for piece in [*first, "$B", *last])],
            special_tokens=[(f"id{token_id}", token_id) for token_id in {*before, *after}],
        )


def _added_bytes(content: str, to_bytes: Callable[[str], bytes]) -> bytes:
    """An added token's bytes: the decoder's, unless it takes a letter such as é for one byte."""
    piece = to_bytes(content)
    is_text = piece.decode(errors="ignore").encode() == piece
    return piece if is_text or _BYTE_PIECE.fullmatch(content) else content.encode()


def _read_decoder(decoder: Mapping[str, Any]) -> tuple[Callable[[str], bytes], bool]:
    """Return how a vocabulary piece becomes bytes, and whether encoding prepends a space."""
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
    """Map characters back to the unprintable bytes that byte-level BPE writes from U+0100 on."""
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
