"""The broker's side of a tool sandbox's network: outbound connections, and inbound ones to an HTTP server."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable

from lever.common.errors import LeverError
from lever.common.limits.net import CONNECT_TIMEOUT_SECONDS
from lever.net.byte_stream import ByteStream, relay_streams
from lever.net.http_client import describe_connection_error
from lever.net.namespace.listeners import Sockets, receive_sockets
from lever.net.namespace.server import NamespaceNetwork
from lever.net.sockets import wait_until_ready

_CONNECT_POLL_INTERVAL_SECONDS = 0.02


class SandboxNetworkBridge:
    """Connects to `lever.sandbox.tool.init`, which inherits `sandbox_socket`. The tool listens on `address`."""

    def __init__(self, serve_network: Callable[[Sockets], NamespaceNetwork], address: tuple[str, int] | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._port_socket = _reserve_port(address) if address else None
        self._socket, self.sandbox_socket = socket.socketpair()
        self._socket.setblocking(False)
        self._network: NamespaceNetwork | None = None
        self._servers: list[asyncio.Server] = []
        self._socket_waiters: deque[asyncio.Future[socket.socket | None]] = deque()
        self._tasks = {self._loop.create_task(self._start_servers(serve_network))}

    def request_stop(self) -> None:
        """Make the init process send SIGTERM to the tool."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._loop.remove_reader(self._socket.fileno())
        for sock in filter(None, (self._socket, self.sandbox_socket, self._port_socket)):
            sock.close()
        if self._network:
            await self._network.close()

    async def _start_servers(self, serve_network: Callable[[Sockets], NamespaceNetwork]) -> None:
        await wait_until_ready(self._socket)
        if not (sockets := receive_sockets(self._socket)):
            return
        self._network = serve_network(sockets)
        self._loop.add_reader(self._socket.fileno(), self._receive_socket)
        with contextlib.suppress(OSError):
            self._socket.send(b"s")  # the tool starts only now, so that its first connection is served
        if self._port_socket:
            # Listen only once the tool does, since that is how the launcher detects readiness.
            while (probe_connection := await self._connect_to_tool()) is None:
                await asyncio.sleep(_CONNECT_POLL_INTERVAL_SECONDS)
            probe_connection.close()
            self._servers.append(await self._loop.create_server(self._accept, sock=self._port_socket))

    def _accept(self) -> ByteStream:
        local = ByteStream()
        self._tasks = {task for task in self._tasks if not task.done()} | {
            self._loop.create_task(self._relay_connection(local))
        }
        return local

    async def _relay_connection(self, local: ByteStream) -> None:
        try:
            with contextlib.suppress(OSError):
                if connection := await asyncio.wait_for(self._connect_to_tool(), CONNECT_TIMEOUT_SECONDS):
                    await relay_streams(
                        local,
                        (await self._loop.create_connection(ByteStream, sock=connection))[1],
                        idle_timeout_after_half_close=True,
                    )
        finally:
            local.close()

    async def _connect_to_tool(self) -> socket.socket | None:
        try:
            self._socket.send(b"c")
        except OSError:
            return None
        return await self._expect_socket()

    def _expect_socket(self) -> asyncio.Future[socket.socket | None]:
        self._socket_waiters.append(self._loop.create_future())
        return self._socket_waiters[-1]

    def _receive_socket(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        except ConnectionError:
            data, descriptors = b"", []
        if not data:
            self._loop.remove_reader(self._socket.fileno())
        received_socket = socket.socket(fileno=descriptors[0]) if descriptors else None
        if self._socket_waiters and not (waiter := self._socket_waiters.popleft()).done():
            waiter.set_result(received_socket)
        elif received_socket:
            received_socket.close()


def _reserve_port(address: tuple[str, int]) -> socket.socket:
    port_socket = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    port_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        port_socket.bind(address)
    except OSError as error:
        port_socket.close()
        raise LeverError(
            f"cannot listen on port {address[1]}: {describe_connection_error(error)}", "Check `backend`."
        ) from None
    return port_socket
