"""The request line and headers of an HTTP/1 request (RFC 9112), from a peer that is not trusted."""

import re
from dataclasses import dataclass

HTTP_PORT = 80
REQUEST_LINE = re.compile(rb"([A-Z-]+) ([!-~\x80-\xff]+) (HTTP/1\.[01])\r?\n")
_HEAD_END = re.compile(rb"\n\r?\n")


@dataclass(frozen=True, slots=True)
class RequestHead:
    method: bytes
    target: bytes
    version: bytes
    headers: tuple[tuple[bytes, bytes], ...]

    def get_values(self, lowercase_name: bytes) -> list[bytes]:
        return [value for name, value in self.headers if name.lower() == lowercase_name]

    def encode(self) -> bytes:
        lines = (b" ".join((self.method, self.target, self.version)), *map(b": ".join, self.headers))
        return b"\r\n".join(lines) + b"\r\n\r\n"


def find_head_end(data: bytes) -> int | None:
    """Return the offset after the empty line that ends the head, or None if it has not arrived."""
    match = _HEAD_END.search(data)
    return match.end() if match else None


def parse_head(data: bytes) -> RequestHead:
    """Parse a complete head, or raise ValueError."""
    if not (line := REQUEST_LINE.match(data)):
        raise ValueError("the request head is not HTTP/1, or exceeds the size limit")
    fields = (field.partition(b":") for field in data[line.end() :].splitlines() if field)
    return RequestHead(line[1], line[2], line[3], tuple((name.strip(), value.strip()) for name, _, value in fields))
