"""Translate a schema's `pattern` from JavaScript's or Python's syntax into llguidance's.

That syntax has no assertions. A lookahead at a pattern's start is a second pattern that the string
must match, so it is kept if it is positive, or has one of a few simple forms.
"""

import re
from collections.abc import Iterator

ANY = r"[\s\S]"
_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|u[0-9A-Fa-f]{4}|x[0-9A-Fa-f]{2}|.)"
_PIECE = re.compile(
    rf"{_ESCAPE}|\[\^?(?:\\.|[^\]\\])*\]|\(\?(?:<?[=!]|P?<\w+>|[a-z-]*[:)])|\{{\d*,\d*\}}|\{{\d+\}}|.",
    re.DOTALL,
)
_SPELLINGS = {
    "[^]": ANY,
    "{": r"\{",
    "}": r"\}",
    r"\A": "^",
    r"\Z": "$",
    r"\z": "$",
    r"\0": r"\x00",
}
_SPELLINGS |= {r"\<": "<", r"\>": ">"}
_EDGES = ((slice(1), "^"), (slice(-1, None), "$"))
MAX_OPENED = 64  # alternatives that groups are multiplied out into
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")

Pieces = list[str]


def translated(pattern: str) -> tuple[list[str], bool]:
    """Return patterns that must all match, and whether together they equal the given one."""
    pieces, conditions = list(map(_normalise, _PIECE.findall(pattern))), []
    is_exact = True
    if pieces[:1] == ["^"] and len(_options(pieces)) == 1:
        while pieces[1:2] in (["(?="], ["(?!"]):
            end = _group_end(pieces, 1)
            body = pieces[2:end]
            if pieces[1] == "(?=":
                conditions.append(
                    [p for o in _options(body) for p in ["|", "^", *_without_caret(o)]][1:]
                )
            else:
                opposites = [_opposite(_without_caret(option)) for option in _options(body)]
                conditions += [[each] for each in opposites if each]
                is_exact &= all(opposites)
            del pieces[1 : end + 1]
    kept = [list(_without_assertions(each)) for each in [pieces, *conditions]]
    return ["".join(each) for each in kept], is_exact and kept == [pieces, *conditions]


def whole_match(pattern: str) -> str:
    """A regex for whole strings. A pattern's alternatives match anywhere, unless anchored."""
    flags = re.match(r"\(\?([is]+)\)", pattern)
    pending = _options(_PIECE.findall(pattern[flags.end() if flags else 0 :]))
    options: list[str] = []
    while pending:
        pieces = pending.pop(0)
        if len(pending) + len(options) < MAX_OPENED and (opened := _opened(pieces)):
            pending += opened
            continue
        start, end = ("" if pieces[at] == [edge] else "(?s:.*)" for at, edge in _EDGES)
        options.append(start + "".join(pieces[not start : len(pieces) - (not end)]) + end)
    return f"(?{flags[1]}:{'|'.join(options)})" if flags else "|".join(options)


def _opened(pieces: Pieces) -> list[Pieces]:
    """Multiply out the first group that hides an anchor, if there is one that does not repeat."""
    start = 0
    while start < len(pieces):
        end = _group_end(pieces, start)
        inside, after = pieces[start + 1 : end], pieces[end + 1 :]
        is_once = not after or after[0][0] not in "*+?{"
        if pieces[start] in ("(", "(?:") and {"^", "$"} & {*inside} and is_once:
            return [[*pieces[:start], *option, *after] for option in _options(inside)]
        start = end + 1
    return []


def _normalise(piece: str) -> str:
    if piece in _SPELLINGS:
        return _SPELLINGS[piece]
    if piece.startswith("{,"):
        return "{0" + piece[1:]
    if piece.startswith("["):  # here a class may hold classes, and operators on them
        return "[" + re.sub(r"\\.|[\[&~]", _in_class, piece[1:], flags=re.DOTALL)
    return piece


def _in_class(match: re.Match[str]) -> str:
    piece = match[0]
    return {r"\b": r"\x08", r"\0": r"\x00"}.get(piece, piece) if piece[1:] else "\\" + piece


def _nesting(piece: str) -> int:
    return piece.startswith("(") - piece.endswith(")") * (not piece.startswith("\\"))


def _group_end(pieces: Pieces, start: int) -> int:
    depth = 0
    for index in range(start, len(pieces)):
        if not (depth := depth + _nesting(pieces[index])):
            return index
    return len(pieces)


def _options(pieces: Pieces) -> list[Pieces]:
    """Split a pattern at its top-level `|`."""
    options: list[Pieces] = [[]]
    depth = 0
    for piece in pieces:
        depth += _nesting(piece)
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    return options


def _without_caret(pieces: Pieces) -> Pieces:
    return pieces[1:] if pieces[:1] == ["^"] else pieces


def _without_assertions(pieces: Pieces) -> Iterator[str]:
    resume = 0
    for index, piece in enumerate(pieces):
        if index >= resume and piece in _LOOKAROUNDS:
            resume = _group_end(pieces, index) + 1
        elif index >= resume and piece not in (r"\b", r"\B"):
            yield piece


def _opposite(pieces: Pieces) -> str | None:
    """A pattern for the strings that do not start with a match of the pieces."""
    match pieces:
        case [".", "*", one] if _is_character(one):
            return f"^{_any_but(one)}*$"
        case [".", "*", one, again] if one == again and _is_character(one):
            return f"^(?:{one}?{_any_but(one)})*{one}?$"
        case [one, "*", "$"] if _is_character(one):
            return _any_but(one)
    is_whole = pieces[-1:] == ["$"]
    characters = pieces[: len(pieces) - is_whole]
    if not pieces or len(pieces) > 32 or not all(map(_is_character, characters)):
        return None
    rest = f"{ANY}+" if is_whole else None
    for one in reversed(characters):
        rest = f"(?:{_any_but(one)}{ANY}*{f'|{one}{rest}' if rest else ''})?"
    return f"^{rest}$"


def _is_character(piece: str) -> bool:
    return piece[0] not in "^$.|?*+(){" and not re.fullmatch(r"\\[bBk1-9]", piece)


def _any_but(character: str) -> str:
    return f"[^{re.escape(character) if len(character) == 1 else character}]"
