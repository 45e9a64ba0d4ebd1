"""The broker's ends of a child's pipes. Neither class blocks, whatever the child does."""

import asyncio
import contextlib
import fcntl
import os
import sys
import termios
from typing import IO, Any, cast

from lever.common.limits.processes import (
    FINAL_OUTPUT_TIMEOUT_SECONDS,
    MAX_FINAL_OUTPUT_BYTES,
    OUTPUT_READ_BYTES,
    OUTPUT_READ_DELAY_SECONDS,
)
from lever.sandbox.process.log_file import LogLineBuffer


class PipeLogReader:
    """Copies a pipe to a log, at a bounded rate."""

    def __init__(self, pipe: IO[bytes], line_buffer: LogLineBuffer) -> None:
        self._pipe = pipe
        self._line_buffer = line_buffer
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe.fileno(), False)
        self._watch_pipe()

    def drain(self) -> None:
        """Log the data currently in the pipe, including any incomplete line."""
        self._read_chunk()
        self._line_buffer.flush()

    def close(self) -> None:
        self.drain()
        self._loop.remove_reader(self._pipe.fileno())
        self._pipe.close()

    def _watch_pipe(self) -> None:
        if not self._pipe.closed:
            self._loop.add_reader(self._pipe.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        self._loop.remove_reader(self._pipe.fileno())
        if self._read_chunk():
            self._loop.call_later(OUTPUT_READ_DELAY_SECONDS, self._watch_pipe)

    def _read_chunk(self) -> bool:
        """Read one chunk, and return False at EOF."""
        try:
            data = os.read(self._pipe.fileno(), OUTPUT_READ_BYTES)
        except BlockingIOError:
            return True
        self._line_buffer.feed(data)
        return bool(data)


class StdioTransport(asyncio.Transport):
    """A child's stdin and stdout as one transport.

    It uses two pipes instead of a socket, because a server may reopen /dev/stdin, or treat a readable stdout as a
    disconnect.
    """

    def __init__(self, protocol: asyncio.Protocol) -> None:
        super().__init__()
        self.protocol = protocol
        self._writer: asyncio.WriteTransport | None = None
        self._reader: asyncio.ReadTransport | None = None
        self._stdin: IO[bytes] | None = None
        self._written_bytes = 0
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def connect(self, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        loop = asyncio.get_running_loop()
        self._stdin = stdin
        self._writer, _ = await loop.connect_write_pipe(lambda: _StdinProtocol(self.protocol), stdin)
        await loop.connect_read_pipe(lambda: _StdoutProtocol(self), stdout)

    def on_reader_connected(self, reader: asyncio.ReadTransport) -> None:
        self._reader = reader
        self.protocol.connection_made(self)

    def on_reader_closed(self, exc: Exception | None) -> None:
        self._ended.set_result(None)
        self.write_eof()
        self.protocol.connection_lost(exc)

    def drain(self) -> None:
        """Deliver the data currently in stdout, even if reading is paused: it may contain the child's final
        response.
        """
        if self._reader and not self._reader.is_closing():
            with contextlib.suppress(BlockingIOError):
                if data := os.read(self._reader.get_extra_info("pipe").fileno(), MAX_FINAL_OUTPUT_BYTES):
                    self.protocol.data_received(data)

    async def finish(self) -> None:
        """Deliver an exited child's final output, then close, even if another process still holds the pipes."""
        await asyncio.wait([self._ended], timeout=FINAL_OUTPUT_TIMEOUT_SECONDS)
        self.abort()

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        if self._writer and not self._writer.is_closing():
            self._written_bytes += len(data)
            self._writer.write(data)

    def has_been_read(self) -> bool:
        """Return whether the child has read any input. Return True if the system cannot report it."""
        if self._stdin is None or self.is_closing():
            return True
        try:
            unread_bytes = int.from_bytes(fcntl.ioctl(self._stdin, termios.FIONREAD, bytes(4)), sys.byteorder)
        except (OSError, ValueError):
            return True
        return unread_bytes + self.get_write_buffer_size() < self._written_bytes

    def write_eof(self) -> None:
        if self._writer:
            self._writer.close()

    def get_write_buffer_size(self) -> int:
        return self._writer.get_write_buffer_size() if self._writer else 0

    def pause_reading(self) -> None:
        if self._reader and not self._reader.is_closing():
            self._reader.pause_reading()

    def resume_reading(self) -> None:
        if self._reader and not self._reader.is_closing():
            self._reader.resume_reading()

    def is_closing(self) -> bool:
        return self._writer is None or self._writer.is_closing()

    def close(self) -> None:
        self.write_eof()
        if self._reader:
            self._reader.close()

    def abort(self) -> None:
        if self._writer and self._writer.get_write_buffer_size():
            self._writer.abort()
        self.close()


class _StdinProtocol(asyncio.Protocol):
    def __init__(self, protocol: asyncio.Protocol) -> None:
        self._protocol = protocol

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


class _StdoutProtocol(asyncio.Protocol):
    def __init__(self, transport: StdioTransport) -> None:
        self._transport = transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport.on_reader_connected(cast(asyncio.ReadTransport, transport))

    def data_received(self, data: bytes) -> None:
        self._transport.protocol.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport.on_reader_closed(exc)
