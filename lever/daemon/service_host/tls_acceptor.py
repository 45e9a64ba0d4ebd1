"""Accepts TLS connections. An unauthenticated peer costs at most one handshake, with a timeout of a few seconds.

OpenSSL bounds the size of each handshake message. When there are too many pending handshakes, the oldest from the
busiest address is dropped, so that a flood cannot delay a broker at another address.
"""

import asyncio
import contextlib
import socket
import ssl
from collections import Counter
from collections.abc import Callable

from lever.common.errors import LeverError
from lever.common.limits.net import MAX_BACKLOG_CONNECTIONS
from lever.common.limits.service_host import (
    ACCEPT_RETRY_DELAY_SECONDS,
    HANDSHAKE_TIMEOUT_SECONDS,
    MAX_UNAUTHENTICATED_CONNECTIONS,
)
from lever.net.http_client import describe_connection_error


class TlsAcceptor:
    def __init__(
        self,
        listen_address: tuple[str, int],
        tls_context: ssl.SSLContext,
        protocol_factory: Callable[[], asyncio.Protocol],
    ) -> None:
        family = socket.AF_INET6 if ":" in listen_address[0] else socket.AF_INET
        try:
            self._socket = socket.create_server(listen_address, family=family, backlog=MAX_BACKLOG_CONNECTIONS)
        except OSError as error:
            message = (
                f"cannot listen on {listen_address[0]} port {listen_address[1]}: {describe_connection_error(error)}"
            )
            raise LeverError(message, "Stop the program that uses the port, or change `listen`.") from None
        self._socket.setblocking(False)
        self._tls, self._protocol = tls_context, protocol_factory
        self._pending_handshakes: dict[asyncio.Task[None], str] = {}  # oldest first, each with its address
        self._accept_task = asyncio.create_task(self._accept_connections())

    async def close(self) -> None:
        tasks = [self._accept_task, *self._pending_handshakes]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._socket.close()

    async def _accept_connections(self) -> None:
        while True:
            try:
                sock, address = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:
                await asyncio.sleep(ACCEPT_RETRY_DELAY_SECONDS)
                continue
            if len(self._pending_handshakes) >= MAX_UNAUTHENTICATED_CONNECTIONS:
                self._evict_handshake()
            task = asyncio.create_task(self._run_handshake(sock))
            self._pending_handshakes[task] = address[0]
            task.add_done_callback(lambda finished_task: self._pending_handshakes.pop(finished_task, None))
            await asyncio.sleep(0)  # the task now owns the socket

    def _evict_handshake(self) -> None:
        [(busiest_address, _)] = Counter(self._pending_handshakes.values()).most_common(1)
        oldest_task = next(task for task, address in self._pending_handshakes.items() if address == busiest_address)
        del self._pending_handshakes[oldest_task]
        oldest_task.cancel()

    async def _run_handshake(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                self._protocol, sock, ssl=self._tls, ssl_handshake_timeout=HANDSHAKE_TIMEOUT_SECONDS
            )
