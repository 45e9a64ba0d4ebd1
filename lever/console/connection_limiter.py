"""Limits the number and idle time of the console's connections.

uvicorn has no timeout for an unfinished request, and its `limit_concurrency` counts idle connections, so any local
peer could lock the owner out. Here a new connection evicts the least recently used one that has no authenticated
request in progress.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from lever.common.limits.net import MAX_PEER_CONNECTIONS, REQUEST_TIMEOUT_SECONDS

ClientAddress = tuple[str, int]  # the `client` of an ASGI scope


class ConnectionLimiter:
    def __init__(
        self, max_connections: int = MAX_PEER_CONNECTIONS, timeout_seconds: float = REQUEST_TIMEOUT_SECONDS
    ) -> None:
        self._max_connections, self._timeout_seconds = max_connections, timeout_seconds
        self._transports: dict[ClientAddress, asyncio.Transport] = {}
        self._timers: dict[ClientAddress, asyncio.TimerHandle] = {}  # of evictable connections, oldest first

    def create_protocol_class(self) -> type[asyncio.Protocol]:
        """Return a uvicorn protocol that reports to this limiter.

        It is based on h11, because uvicorn's httptools protocol does not limit the size of headers.
        """
        limiter = self

        class LimitedProtocol(H11Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(cast(asyncio.Transport, transport))
                limiter._add(self.client, self.transport)

            def connection_lost(self, exc: Exception | None) -> None:
                limiter._remove(self.client, self.transport)
                super().connection_lost(exc)

        return LimitedProtocol

    def restart_timeout(self, client: ClientAddress) -> None:
        self._cancel_timeout(client)
        if client in self._transports:
            self._timers[client] = asyncio.get_running_loop().call_later(self._timeout_seconds, self._abort, client)

    @contextlib.contextmanager
    def protect(self, client: ClientAddress) -> Iterator[None]:
        """Exempt the connection of `client` from eviction and timeout during an authenticated request."""
        self._cancel_timeout(client)
        try:
            yield
        finally:
            self.restart_timeout(client)

    def _add(self, client: ClientAddress | None, transport: asyncio.Transport) -> None:
        if client is None:  # the peer has already reset the connection
            transport.abort()
            return
        self._transports[client] = transport
        self.restart_timeout(client)
        if len(self._transports) > self._max_connections:
            self._abort(next(iter(self._timers)))

    def _remove(self, client: ClientAddress | None, transport: asyncio.Transport) -> None:
        if client is not None and self._transports.get(client) is transport:
            self._cancel_timeout(client)
            del self._transports[client]

    def _abort(self, client: ClientAddress) -> None:
        self._cancel_timeout(client)
        self._transports.pop(client).abort()

    def _cancel_timeout(self, client: ClientAddress) -> None:
        if timer := self._timers.pop(client, None):
            timer.cancel()
