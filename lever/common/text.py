"""Escaping and case folding of untrusted text from agents and tools."""

import re
from collections.abc import Callable

_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# These characters are invisible, although Unicode classifies them as letters, marks or symbols.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that untrusted `text` prints as one inert line in a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_invisible_characters(text: str, quote: Callable[[str], str] = ascii) -> str:
    """Escape every invisible character in `text`, for content that the owner reviews."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else quote(char)[1:-1] for char in text)
    return _INVISIBLE.sub(lambda match: quote(match[0])[1:-1], text)


def fold_case(name: str) -> str:
    """Normalize `name` so that names a case-insensitive decoder might confuse, such as Turkish and ASCII i, are
    equal.
    """
    return name.lower() if name.isascii() else name.casefold().upper().casefold().replace("i\u0307", "i")
