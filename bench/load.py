"""A closed-loop load on a loopback endpoint. Every response is checked, so a fast refusal does not count as
throughput.
"""

import asyncio
import itertools
import ssl
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast
from urllib.parse import urlsplit

import httptools

from lever.common.errors import LeverError

_RESPONSE_TIMEOUT_SECONDS = 30
FIRST_ID = 1_000_000_000  # all ids are this wide, so a body keeps its length
_ids = itertools.count(FIRST_ID)


@dataclass(frozen=True)
class Target:
    """One request, and the bytes that each response to it must contain.

    A session forbids reusing an id, so with `has_unique_ids` a new id replaces `FIRST_ID` in each request.
    """

    url: str
    tls: ssl.SSLContext | None
    headers: Mapping[str, str]
    body: bytes
    expected_bytes: bytes
    has_unique_ids: bool = False

    def encode_request(self) -> bytes:
        url_parts = urlsplit(self.url)
        headers = {"Host": url_parts.netloc, "Content-Length": str(len(self.body)), **self.headers}
        lines = [f"POST {url_parts.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        return "\r\n".join(lines).encode() + self.body


@dataclass(frozen=True)
class Sample:
    calls_per_second: float
    median_microseconds: float


class _Caller(asyncio.Protocol):
    """A keep-alive connection that sends the next request as soon as it receives a response."""

    def __init__(self, target: Target) -> None:
        self.latencies: list[float] = []
        self._request = target.encode_request()
        self._request_parts = self._request.split(b'"id":%d' % FIRST_ID, 1) if target.has_unique_ids else None
        self._expected_bytes = target.expected_bytes
        self._parser = httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, deadline: float) -> None:
        self._deadline = deadline
        self._send()
        try:
            await self._done
        finally:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._done.done():
            self._done.set_exception(LeverError("the server closed a connection under load"))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        now, body, self._parts = time.perf_counter(), b"".join(self._parts), []
        self.latencies.append(now - self._sent_at)
        if self._parser.get_status_code() != 200 or self._expected_bytes not in body:
            self._done.set_exception(LeverError(f"unexpected response under load: {body[:300]!r}"))
        elif now < self._deadline:
            self._send()
        else:
            self._done.set_result(None)

    def _send(self) -> None:
        if self._request_parts:
            self._request = (b'"id":%d' % next(_ids)).join(self._request_parts)
        self._sent_at = time.perf_counter()
        self._transport.write(self._request)


async def _connect(target: Target) -> _Caller:
    loop, port = asyncio.get_running_loop(), cast(int, urlsplit(target.url).port)
    return (await loop.create_connection(lambda: _Caller(target), "127.0.0.1", port, ssl=target.tls))[1]


async def measure_connection_rate(target: Target, caller_count: int, duration_seconds: float) -> float:
    """Return calls per second when each call has its own connection and TLS handshake."""
    start, count = time.perf_counter(), 0

    async def caller() -> None:
        nonlocal count
        while not count or time.perf_counter() < start + duration_seconds:
            await (await _connect(target)).run(0)
            count += 1

    async with asyncio.timeout(duration_seconds + _RESPONSE_TIMEOUT_SECONDS):
        await asyncio.gather(*(caller() for _ in range(caller_count)))
    return count / (time.perf_counter() - start)


async def run_load(targets: Target | Sequence[Target], caller_count: int, duration_seconds: float) -> Sample:
    """Run the load. Multiple targets are assigned to the callers round-robin."""
    target_cycle = itertools.cycle([targets] if isinstance(targets, Target) else targets)
    pool = [await _connect(next(target_cycle)) for _ in range(caller_count)]
    start = time.perf_counter()
    async with asyncio.timeout(duration_seconds + _RESPONSE_TIMEOUT_SECONDS):
        await asyncio.gather(*(caller.run(start + duration_seconds) for caller in pool))
    elapsed = time.perf_counter() - start
    latencies = sorted(latency for caller in pool for latency in caller.latencies)
    return Sample(len(latencies) / elapsed, latencies[len(latencies) // 2] * 1e6)
