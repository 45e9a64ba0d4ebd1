"""Decodes backslash escapes, percent-encoding, HTML character references and line wrapping, one layer at a time."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate

from lever.common.limits.secrets import MAX_MASKED_ESCAPE_LEVELS

Span = tuple[int, int]

# JSON's escapes, and the two more that Python's and JavaScript's own printing adds.
BACKSLASH_ESCAPE = re.compile(
    rb"""(\\(?:["\\/bfnrt']|u[dD][89abAB]H{2}\\u[dD][c-fC-F]H{2}|uH{4}|xH{2}))""".replace(b"H", b"[0-9a-fA-F]")
)
_WEB_ESCAPE = re.compile(rb"(%[0-9a-fA-F]{2}|&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z]{2,16});)")
_LINE_BREAK = re.compile(rb"(\r\n|\n)")
_CONTROL_CHARACTERS = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t"}

# Common encoders leave these characters as they are.
UNRESERVED_RUN = re.compile(rb"[.0-9A-Z_a-z-]+")
# The code of an unreserved character, or of the backslash that could begin an escape of one.
_HEX = rb"(?P<hex>2[dDeE]|3[0-9]|[46][1-9a-fA-F]|5[0-9aAcCfF]|7[0-9aA])"
_DECIMAL = rb"(?P<decimal>4[5689]|5[0-7]|6[5-9]|[78][0-9]|9[025789]|1[01][0-9]|12[0-2])"
# Each pattern starts with its trigger byte, so that `re` can skip to it.
_UNRESERVED_ESCAPES = (
    (b"\\", re.compile(rb"\\(?<!\\\\)\\*+(?:u00|x)" + _HEX)),
    (b"%", re.compile(rb"%(?:25)*+" + _HEX)),
    (b"&", re.compile(rb"&(?:amp;)*+#(?:[xX]0*+%b|0*+%b);" % (_HEX, _DECIMAL))),
)


class Layer:
    """`source` with each match of `pattern` decoded."""

    def __init__(self, source: bytes, pattern: re.Pattern[bytes]) -> None:
        self._encoded = pattern.split(source)  # literal text and escapes alternate
        self._decoded = self._encoded.copy()
        self._decoded[1::2] = map(_decode_escape, self._encoded[1::2])
        self.data = b"".join(self._decoded)

    def map_to_source(self, span: Span) -> Span:
        """Return the range of `source` that `span` of `data` came from. It never splits an escape."""
        return self._locate_byte(span[0])[0], self._locate_byte(span[1] - 1)[1]

    @cached_property
    def _offsets(self) -> list[list[int]]:
        return [list(accumulate(map(len, parts), initial=0)) for parts in (self._encoded, self._decoded)]

    def _locate_byte(self, offset: int) -> Span:
        encoded_offsets, decoded_offsets = self._offsets
        index = bisect_right(decoded_offsets, offset) - 1
        if index % 2:
            return encoded_offsets[index], encoded_offsets[index + 1]
        start = encoded_offsets[index] + offset - decoded_offsets[index]
        return start, start + 1


def decode_layers(data: bytes) -> Iterator[Layer]:
    """Yield successive decodings of `data`, each of the previous one, until nothing is left to decode."""
    for _ in range(MAX_MASKED_ESCAPE_LEVELS):
        for pattern in (BACKSLASH_ESCAPE, _WEB_ESCAPE, _LINE_BREAK):
            if pattern.search(data) and (layer := Layer(data, pattern)).data != data:
                break
        else:
            return
        yield layer
        data = layer.data


def restore_unreserved(data: bytes) -> bytes:
    """Decode only escapes of unreserved characters, at any depth. Return `data` itself if it has none."""
    for _ in range(MAX_MASKED_ESCAPE_LEVELS):
        previous = data
        for trigger, pattern in _UNRESERVED_ESCAPES:
            if trigger in data:
                data = pattern.sub(_decode_unreserved, data)
        if data is previous:
            break
    return data


def _decode_unreserved(match: re.Match[bytes]) -> bytes:
    return bytes([int(match["hex"], 16) if match["hex"] else int(match["decimal"])])


@lru_cache(maxsize=4096)
def _decode_escape(escape: bytes) -> bytes:
    if escape.endswith(b"\n"):
        return b""
    if escape.startswith(b"%"):
        return bytes.fromhex(escape[1:].decode())
    if escape.startswith(b"&"):
        import html  # its entity table is slow to import

        return html.unescape(escape.decode()).encode()
    kind = escape[1:2]
    if kind not in b"ux":
        return _CONTROL_CHARACTERS.get(kind, kind)
    units = bytes.fromhex(escape.replace(escape[:2], b"").decode())
    return units if kind == b"x" else units.decode("utf-16-be", "replace").encode()
