"""Reasoning as the opaque string that a client sends back. It is encoded, not encrypted."""

import base64

_PREFIX = "jaxserve1:"


def sealed(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unsealed(signature: str) -> str:
    """Empty for one that another server made."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
