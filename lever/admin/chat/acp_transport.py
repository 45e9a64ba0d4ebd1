"""An agent's standard streams, as a transport for the Agent Client Protocol library.

The library's own reader accepts lines of any length at any rate. This one limits both, and the write buffer.
"""

import asyncio
import time
from collections import deque
from typing import Any

import msgspec

from lever.common.limits import chat as limits
from lever.net.line_protocol import LineProtocol
from lever.protocol import jsonrpc


class AcpTransport(LineProtocol):
    """`limit_error` names the limit that the agent exceeded, if that is why the transport closed."""

    max_line_bytes = limits.MAX_LINE_BYTES

    def __init__(self) -> None:
        super().__init__()
        self.limit_error: str | None = None
        self._lines: deque[bytes] = deque()
        self._data_available = asyncio.Event()
        self._is_closed = False
        self._next_read_at = 0.0  # when the input so far would have been read at the allowed rates

    def data_received(self, data: bytes) -> None:
        self.transport.pause_reading()  # until `receive` has processed this data
        self._add_read_delay(len(data) / limits.MAX_BYTES_PER_SECOND)
        super().data_received(data)
        self._data_available.set()

    def line_received(self, line: bytes) -> None:
        self._lines.append(line)

    def line_too_long(self, head: bytes, tail: bytes) -> None:
        self._set_limit_error(f"sent a message of more than {self.max_line_bytes} bytes")

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self._data_available.set()

    async def send(self, message: dict[str, Any]) -> None:
        if self.transport.get_write_buffer_size() > limits.MAX_UNREAD_BYTES:
            self._set_limit_error("does not read its input")
        else:
            self.send_line(jsonrpc.encode(message))

    async def receive(self) -> dict[str, Any] | None:
        """Return the next message, or None at the end of the stream. Other output, such as a banner, is skipped."""
        while self.limit_error is None:
            delay_seconds = self._next_read_at - time.monotonic()
            await asyncio.sleep(delay_seconds if delay_seconds > limits.MAX_BURST_SECONDS else 0)
            if self._lines:
                self._add_read_delay(1 / limits.MAX_LINES_PER_SECOND)
                if (message := _parse_message(self._lines.popleft())) is not None:
                    return message
            elif self._is_closed:
                break
            else:
                self._data_available.clear()
                self.transport.resume_reading()
                await self._data_available.wait()
        return None

    async def close(self) -> None:
        self._lines.clear()
        self.connection_lost(None)

    def _add_read_delay(self, delay_seconds: float) -> None:
        self._next_read_at = max(self._next_read_at, time.monotonic()) + delay_seconds

    def _set_limit_error(self, error: str) -> None:
        self.limit_error = self.limit_error or error
        self._data_available.set()


def _parse_message(line: bytes) -> dict[str, Any] | None:
    try:
        message = msgspec.json.decode(line, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None
    is_valid = isinstance(message.get("method", ""), str) and isinstance(message.get("error", {}), dict)
    return message if is_valid and isinstance(message.get("id"), str | int | None) else None
