"""Raw byte streams, and a relay between two of them with backpressure."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import cast

from lever.common.limits import egress as limits
from lever.common.limits.net import IDLE_TIMEOUT_SECONDS

_LENGTH_BYTES = 4


class ByteStream(asyncio.Protocol):
    """One connection whose two directions close independently.

    asyncio cannot half-close TLS. Over TLS, where both ends are lever, data is sent in length-prefixed frames and an
    empty frame marks EOF.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._frame_remaining = 0  # bytes remaining in the current frame
        self._ended = self._lost = self._paused = False
        self._data_available, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._abort_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._framed = not self.transport.can_write_eof()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._data_available.set()
        if len(self._buffer) > limits.MAX_UNSENT_BYTES and not self._paused:
            self._paused = True
            self.transport.pause_reading()

    def eof_received(self) -> bool:
        self._ended, self._lost = not self._framed, self._framed
        self._data_available.set()
        return self._ended

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._data_available.set()
        self._writable.set()
        if self._abort_timer:
            self._abort_timer.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def read(self) -> bytes:
        """Return the next bytes, or empty bytes at EOF. Raise ConnectionError if the connection is lost first."""
        if not self._framed:
            return await self.read_raw(limits.MAX_UNSENT_BYTES)
        self._frame_remaining = self._frame_remaining or int.from_bytes(await self.read_exactly(_LENGTH_BYTES))
        data = (
            await self.read_raw(min(self._frame_remaining, limits.MAX_UNSENT_BYTES)) if self._frame_remaining else b""
        )
        self._frame_remaining -= len(data)
        return data

    async def read_raw(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes` received bytes, ignoring framing."""
        while not self._buffer and not self._ended:
            if self._lost:
                raise ConnectionResetError("the connection was lost")
            self._data_available.clear()
            if self._paused and not self.transport.is_closing():
                self._paused = False
                self.transport.resume_reading()
            await self._data_available.wait()
        data = bytes(self._buffer[:max_bytes])
        del self._buffer[:max_bytes]
        return data

    async def read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (chunk := await self.read_raw(size - len(data))):
                raise ConnectionResetError("the connection closed before the end of the stream")
            data += chunk
        return data

    async def send(self, data: bytes) -> bool:
        """Send `data`, or EOF if it is empty. Return whether the connection is still open."""
        if self.transport.is_closing():
            return False
        if self._framed:
            self.transport.write(len(data).to_bytes(_LENGTH_BYTES) + data)
        elif data:
            self.transport.write(data)
        else:
            self.transport.write_eof()
        await self._writable.wait()
        return True

    def close(self) -> None:
        """Close once buffered data is sent, or abort after the idle timeout."""
        if not self.transport.is_closing():
            self._abort_timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self.transport.abort)
            self.transport.close()


# Given a function that reads one side, returns the first bytes to forward, or raises to forward none.
PrefaceReader = Callable[[Callable[[], Awaitable[bytes]]], Awaitable[bytes]]
# Relays one direction to its end, and calls its argument whenever bytes have moved.
Direction = Callable[[Callable[[], None]], Awaitable[None]]


async def run_directions(directions: Iterable[Direction], *, idle_timeout_after_half_close: bool = False) -> None:
    """Run the directions until all have ended or one raises.

    Raises TimeoutError after the idle timeout. With `idle_timeout_after_half_close`, that timeout starts only once
    one direction has ended.
    """
    loop, has_ended = asyncio.get_running_loop(), False

    def extend_deadline() -> None:
        if (has_ended or not idle_timeout_after_half_close) and not timeout.expired():
            timeout.reschedule(
                loop.time() + (limits.HALF_CLOSED_TIMEOUT_SECONDS if has_ended else limits.TUNNEL_IDLE_TIMEOUT_SECONDS)
            )

    async def run_direction(direction: Direction) -> None:
        nonlocal has_ended
        await direction(extend_deadline)
        has_ended = True
        extend_deadline()

    tasks: list[asyncio.Task[None]] = []
    async with asyncio.timeout(None) as timeout:
        try:
            extend_deadline()
            tasks += (loop.create_task(run_direction(direction)) for direction in directions)
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


async def relay_streams(
    local: ByteStream,
    remote: ByteStream,
    read_preface: PrefaceReader | None = None,
    *,
    idle_timeout_after_half_close: bool = False,
) -> None:
    """Pass bytes in both directions until both directions have ended or one side fails, then close both.

    Raises TimeoutError as `run_directions` does.
    """
    try:
        await run_directions(
            (partial(_pump, local, remote, read_preface), partial(_pump, remote, local, None)),
            idle_timeout_after_half_close=idle_timeout_after_half_close,
        )
    except ConnectionError:
        pass
    except BaseException:
        local.transport.abort()
        remote.transport.abort()
        raise
    finally:
        local.close()
        remote.close()


async def _pump(
    source: ByteStream, sink: ByteStream, preface_reader: PrefaceReader | None, report_progress: Callable[[], None]
) -> None:
    data = await (preface_reader(source.read) if preface_reader else source.read())
    # A closed sink may have sent final bytes, which the other direction still delivers.
    while await sink.send(data) and data:
        report_progress()
        data = await source.read()
