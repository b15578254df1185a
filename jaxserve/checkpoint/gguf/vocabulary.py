"""A GGUF file's vocabulary as a tokenizer.json, and the settings that go beside one."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from jaxserve.errors import StartError

Fields = dict[str, Any]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# A file names one end of text, and a chat model stops at others too.
_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<|return|>",
)
_ADDED = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN
_TEMPLATES = {"default": "", "tool_use": ".tool_use"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _by_word(letters: str, digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    """The settings of a byte-level tokenizer that a file implies by a name, and does not store."""

    pattern: str | None = None
    then_as_gpt2: bool = False
    composes: bool = False  # text is brought to NFC
    prefers_words: bool = False  # a word in the vocabulary is not built from merges
    adds_bos: bool = False


_QWEN2 = _Splitting(_by_word(r"\p{L}", r"\p{N}"), composes=True)
_LLAMA3 = _Splitting(_by_word(r"\p{L}", r"\p{N}{1,3}"), prefers_words=True, adds_bos=True)
_SPLITTINGS = {
    **dict.fromkeys(["gpt-2", "olmo"], _Splitting(then_as_gpt2=True)),
    **dict.fromkeys(["smollm", "refact"], _Splitting(r"\p{N}", then_as_gpt2=True)),
    "dbrx": _Splitting(_LLAMA3.pattern),
    "smaug-bpe": _LLAMA3._replace(adds_bos=False),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "qwen35": _Splitting(_by_word(r"\p{L}\p{M}", r"\p{N}"), composes=True),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    "tekken": _Splitting(_by_case("", r"\p{N}"), prefers_words=True, adds_bos=True),
    "gpt-4o": _Splitting(_by_case(f"{_SUFFIX}?", r"\p{N}{1,3}"), prefers_words=True),
}


def text_files(fields: Fields, *, needs_tokenizer: bool = True) -> dict[str, Any]:
    """The tokenizer's files and generation_config.json, each as text or a JSON object.

    Unless `needs_tokenizer`, a tokenizer that cannot be built is left out.
    """
    metadata = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    try:
        tokenizer = make_tokenizer(metadata)
    except Exception:  # `tokenizers` raises the bare Exception
        if needs_tokenizer:
            raise
        tokenizer = None
    tokens = metadata.get("tokens", [])
    named = {
        f"{k}_token": tokens[metadata[f"{k}_token_id"]]
        for k in ("bos", "eos")
        if tokens and f"{k}_token_id" in metadata
    }
    added = {tokens[id]: id for id, kind in enumerate(_token_types(metadata)) if kind in _ADDED}
    ends = [metadata.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    ends = [each for each in [*ends, *map(added.get, _ENDS)] if each is not None]
    if "<|return|>" in added:  # in Harmony, the other token ends only a message
        ends = [each for each in ends if each != added.get("<|end|>")]
    sampling = {to: fields.get(f"general.sampling.{key}") for key, to in _SAMPLING.items()}
    templates = {
        name: fields.get(f"tokenizer.chat_template{end}") for name, end in _TEMPLATES.items()
    }
    if tokenizer:
        adds_bos = tokenizer.encode("").ids[:1] == [metadata.get("bos_token_id")]
    else:
        adds_bos = "bos_token" in named and _adds_bos(metadata, by_default=False)
    for name, source in templates.items():  # exporters take it out, since llama.cpp adds it
        if source and adds_bos and not any(x in source for x in ("bos_token", named["bos_token"])):
            templates[name] = "{{ bos_token }}" + source
    return {
        **({"tokenizer.json": tokenizer.to_str()} if tokenizer else {}),
        "tokenizer_config.json": named | {"chat_template": templates},
        "generation_config.json": sampling
        | {"eos_token_id": ends, "suppress_tokens": metadata.get("suppress_tokens")},
    }


def make_tokenizer(metadata: Fields) -> Tokenizer:
    """Build the tokenizer. `metadata` has the keys without their prefix `tokenizer.ggml.`."""
    tokens, kinds = metadata["tokens"], _token_types(metadata)
    count = len(tokens)
    while kinds[count - 1] == TokenType.UNUSED:  # they pad the table, and have no text
        count -= 1
    vocabulary = {token: index for index, token in enumerate(tokens[:count])}
    makers = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece}
    if metadata["model"] not in makers:
        raise StartError(
            f"tokenizer.ggml.model = {metadata['model']} is not supported; "
            "use gpt2, llama or gemma4, or give --tokenizer"
        )
    tokenizer, adds_bos = makers[metadata["model"]](metadata, vocabulary)

    def strips(token: str) -> bool:
        """Whether a token absorbs the space after it, as Phi-3's turn tokens do.

        Its files do not say so.
        """
        is_phi3 = (metadata.get("general.architecture"), metadata["model"]) == ("phi3", "llama")
        return is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")

    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips(token),
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in _ADDED
        ]
    )
    wanted = {"bos": _adds_bos(metadata, by_default=adds_bos), "eos": metadata.get("add_eos_token")}
    if ids := {name: metadata[f"{name}_token_id"] for name, is_added in wanted.items() if is_added}:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if piece in (*ids, "$A")],
            special_tokens=[{"id": k, "ids": [i], "tokens": [tokens[i]]} for k, i in ids.items()],
        )
    return tokenizer


def _token_types(metadata: Fields) -> list[int]:
    """Each token's type. As in llama.cpp, an end of turn that is marked as text is corrected."""
    tokens = metadata.get("tokens", [])
    kinds = metadata.get("token_type") or [TokenType.NORMAL] * len(tokens)
    return [
        TokenType.CONTROL if token in _ENDS and kind == TokenType.NORMAL else kind
        for token, kind in zip(tokens, kinds, strict=True)
    ]


def _adds_bos(metadata: Fields, *, by_default: bool) -> bool:
    """Whether a text starts with BOS. For Gemma it must, though some of its files say otherwise."""
    is_gemma = str(metadata.get("general.architecture")).startswith("gemma")
    return (is_gemma and "bos_token_id" in metadata) or bool(
        metadata.get("add_bos_token", by_default)
    )


def _byte_level(metadata: Fields, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    if not (splitting := _SPLITTINGS.get(metadata.get("pre", ""))):
        supported = ", ".join(_SPLITTINGS)
        raise StartError(
            f"tokenizer.ggml.pre = {metadata.get('pre')} is not supported; use one of {supported}, "
            "or give --tokenizer"
        )
    merges: list[Any] = [tuple(merge.split(" ", 1)) for merge in metadata["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.prefers_words))
    first = [splitters.Split(Regex(splitting.pattern), "isolated")] if splitting.pattern else []
    to_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=splitting.then_as_gpt2)
    tokenizer.pre_tokenizer = splitters.Sequence([*first, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, splitting.adds_bos


def _sentencepiece(metadata: Fields, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """A SentencePiece vocabulary as a BPE tokenizer, and whether it adds BOS by default.

    Unless merges are listed, any two pieces that make a third may merge, the best score first.
    """
    listed = metadata["merges"] if metadata["model"] == "gemma4" else ()
    merges: list[Any] = [tuple(merge.split(" ", 1)) for merge in listed] or [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -metadata["scores"][vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    has_prefix = metadata.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * has_prefix, normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * has_prefix])
    return tokenizer, True
