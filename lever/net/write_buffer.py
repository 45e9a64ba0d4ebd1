"""The write side of an HTTP connection.

A large message is written in chunks as the transport has capacity. TLS would accept it all at once, apply no
backpressure, and retain a buffer of that size for the lifetime of the connection.
"""

import asyncio
from collections import deque

from lever.common.limits.net import WRITE_CHUNK_BYTES

_TLS_RECORD_BYTES = 16384  # what one TLS record holds


class WriteBuffer:
    """A chunked write queue. Its protocol sets `paused`, and calls `resume` when the transport is writable again."""

    __slots__ = ("_transport", "paused", "unsent")

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self.paused = False
        self.unsent: deque[bytes | memoryview] = deque()
        self._transport = transport

    def send(self, head: bytes, body: bytes) -> None:
        if self.unsent or len(body) > WRITE_CHUNK_BYTES:
            view = memoryview(body)
            self.unsent.append(head)
            self.unsent.extend(
                view[offset : offset + WRITE_CHUNK_BYTES] for offset in range(0, len(body), WRITE_CHUNK_BYTES)
            )
            self._flush()
        elif len(body) < _TLS_RECORD_BYTES:
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))

    def resume(self) -> None:
        self.paused = False
        self._flush()

    def close(self) -> None:
        """Write the remaining data, and close the transport once it is sent."""
        while self.unsent and not self._transport.is_closing():
            self._transport.write(self.unsent.popleft())
        self._transport.close()

    def _flush(self) -> None:
        while self.unsent and not self.paused and not self._transport.is_closing():
            self._transport.write(self.unsent.popleft())
