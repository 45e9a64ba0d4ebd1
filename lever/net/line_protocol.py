"""Newline-delimited JSON: the framing of stdio servers and captool tools."""

import asyncio
from typing import cast

from lever.common.limits.net import MAX_MESSAGE_BYTES
from lever.protocol.jsonrpc import remove_line_breaks

_EDGE_BYTES = 256


class LineProtocol(asyncio.Protocol):
    """Delivers complete lines. A line over `max_line_bytes` is discarded as it arrives, and only its two ends are
    reported.
    """

    max_line_bytes = MAX_MESSAGE_BYTES
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0

    def line_received(self, line: bytes) -> None:
        raise NotImplementedError

    def line_too_long(self, head: bytes, tail: bytes) -> None:
        raise NotImplementedError

    def send_line(self, message: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.writelines((remove_line_breaks(message), b"\n"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        start = 0
        while (end := data.find(b"\n", start)) >= 0:
            line, start = data[start:end], end + 1
            if self._parts or len(line) > self.max_line_bytes:
                self._finish_line(line)
            else:
                self.line_received(line)
        if start < len(data):
            self._buffer_part(data[start:])

    def _buffer_part(self, part: bytes) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > self.max_line_bytes:
            joined = b"".join(self._parts)
            self._parts = [joined[:_EDGE_BYTES], joined[-_EDGE_BYTES:]]

    def _finish_line(self, last_part: bytes) -> None:
        self._buffer_part(last_part)
        parts, size, self._parts, self._size = self._parts, self._size, [], 0
        if size > self.max_line_bytes:
            self.line_too_long(*parts)
        else:
            self.line_received(b"".join(parts))
