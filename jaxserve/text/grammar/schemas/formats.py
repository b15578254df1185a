"""The `format`s of strings, as regular expressions. Each admits the usual forms, and no bad one."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_DATE = (
    r"(?:\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    rf"|(?:0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_HOURS = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOURS}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_HOURS})"
_SPAN = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_URI_TEXT = rf"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_BASE64 = "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"


def _groups(least: int, most: int) -> str:
    """A regex for `least` to `most` groups of an IPv6 address."""
    joined = f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}"
    return "" if not most else joined if least else f"(?:{joined})?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))])

# llguidance has these in JSON. Ours serve for bare strings, and for the names of properties.
_BUILT_IN = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:\d+W|{_SPAN}|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_SPAN})?)",
    "email": rf"[\w%+'-]+(?:\.[\w%+'-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(?:#{_URI_TEXT})?",
}
_OTHERS = {
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _BASE64),
    "base64url": _BASE64.replace("+/", "_-"),
    "guid": _BUILT_IN["uuid"],
    "url": _BUILT_IN["uri"],
    "uri-reference": f"{_URI_TEXT}(?:#{_URI_TEXT})?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "time-delta": _BUILT_IN["duration"],
}
BUILT_IN = frozenset(_BUILT_IN)
PATTERNS = {name: f"^(?:{regex})$" for name, regex in (_BUILT_IN | _OTHERS).items()}
# Hints to a form or to a program's storage, which every string fits.
HINTS = frozenset({"", "unknown", "string", "text", "enum", "password", "binary", "textarea"})
