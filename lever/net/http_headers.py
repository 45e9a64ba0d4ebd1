"""HTTP headers: parsed into a dict with lower-case names, and written as a block of encoded lines."""

import re

from lever.common.limits.net import MAX_HEADER_BYTES

Headers = dict[bytes, bytes]

JSON_HEADERS = b"content-type: application/json\r\n"
TEXT_HEADERS = b"content-type: text/plain; charset=utf-8\r\n"
EVENT_STREAM_HEADERS = b"content-type: text/event-stream\r\ncache-control: no-store\r\nx-accel-buffering: no\r\n"

_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def encode_header(name: str | bytes, value: str | bytes) -> bytes:
    """Encode one header line. Raise ValueError if `name` or `value` could inject another header."""
    name = name.encode() if isinstance(name, str) else name
    value = value.encode() if isinstance(value, str) else value
    if not _NAME.fullmatch(name) or _CONTROL.search(value):
        raise ValueError(f"the header {name!r} contains a character that HTTP does not allow")
    return b"%b: %b\r\n" % (name, value)


def get_media_type(headers: Headers) -> bytes:
    return headers.get(b"content-type", b"").partition(b";")[0].strip().lower()


class HeadersTooLargeError(Exception):
    pass


class HeaderReader:
    """The httptools callback that requests and responses share."""

    headers: Headers
    header_bytes = 0

    def take_headers(self) -> Headers:
        """Return and reset the parsed headers. The parser reports trailers as headers, and the two must not be
        merged.
        """
        headers, self.headers, self.header_bytes = self.headers, {}, 0
        return headers

    def on_header(self, name: bytes, value: bytes) -> None:
        self.header_bytes += len(name) + len(value) + 4  # with ": " and the line break
        if self.header_bytes > MAX_HEADER_BYTES:
            raise HeadersTooLargeError
        name, value, headers = name.lower(), value.rstrip(b" \t"), self.headers
        # Repeats are joined as HTTP defines, so that a second value can never hide behind the first.
        headers[name] = headers[name] + b", " + value if name in headers else value
