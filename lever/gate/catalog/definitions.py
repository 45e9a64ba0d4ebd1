"""Canonicalize and diff definitions, which are untrusted text from a server. No I/O.

Key order, whitespace and escapes are ignored. The spelling of numbers is significant, and so are duplicate keys,
since clients differ on which one they read.
"""

import difflib
import hashlib
import json
import re
from dataclasses import dataclass
from json.encoder import encode_basestring
from operator import itemgetter

import msgspec

from lever.common.limits.catalog import MAX_DIFF_LINES
from lever.common.text import escape_invisible_characters


@dataclass(frozen=True, slots=True)
class Definition:
    text: bytes
    digest: str


class _CanonicalJson(str):
    """JSON that is in its final form."""

    __slots__ = ()


def _encode_value(value: object) -> str:
    if isinstance(value, _CanonicalJson):
        return value
    if isinstance(value, str):
        return encode_basestring(value)
    return f"[{','.join(map(_encode_value, value))}]" if isinstance(value, list) else json.dumps(value)


def _encode_object(pairs: list[tuple[str, object]]) -> _CanonicalJson:
    members = [f"{encode_basestring(key)}:{_encode_value(value)}" for key, value in sorted(pairs, key=itemgetter(0))]
    return _CanonicalJson(f"{{{','.join(members)}}}")


_decode_canonical = json.JSONDecoder(
    object_pairs_hook=_encode_object, parse_int=_CanonicalJson, parse_float=_CanonicalJson
).decode
_TO_LINE_BREAK = re.compile(r"(?:[^\\]|\\[^n])*+(?:\\n|\\?$)")


def canonicalize_definition(data: bytes) -> Definition:
    """Return the canonical form and digest of `data`. JSON nested too deeply to rewrite is used unchanged."""
    try:
        text = _encode_value(_decode_canonical(data.decode())).encode(errors="backslashreplace")
    except (ValueError, RecursionError):
        text = data
    return Definition(text, hashlib.sha256(text).hexdigest())


def diff_definitions(old: bytes | None, new: bytes) -> list[str]:
    """Return diff lines prefixed with `-`, `+` or a space, with `...` between hunks. Invisible characters are
    escaped.
    """
    before, after = _format_lines(old) if old else [], _format_lines(new)
    if before == after:
        return [f" {line}" for line in after]
    if max(len(before), len(after)) > MAX_DIFF_LINES:
        return [*(f"-{line}" for line in before), *(f"+{line}" for line in after)]
    lines = list(difflib.unified_diff(before, after, lineterm=""))[3:]  # past the names of files and the first range
    return ["..." if line.startswith("@@") else line for line in lines]


def _format_lines(text: bytes) -> list[str]:
    """Format `text` as indented JSON lines, also splitting at the line breaks inside strings."""
    try:
        text = msgspec.json.format(text, indent=2)
    except (msgspec.DecodeError, RecursionError):
        return [escape_invisible_characters(text.decode(errors="backslashreplace"))]
    lines = text.decode(errors="backslashreplace").split("\n")
    return [escape_invisible_characters(part) for line in lines for part in _TO_LINE_BREAK.findall(line) if part]
