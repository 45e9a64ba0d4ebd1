"""Tunnel clients on sockets accepted in a jail or sandbox: redirected connections, and requests to its proxy."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Awaitable, Callable

from lever.auth.policy.egress_rules import HostPort, parse_host_port
from lever.common.errors import Reason, Refusal
from lever.common.limits.net import MAX_HEADER_BYTES, REQUEST_TIMEOUT_SECONDS
from lever.net import connect_proxy
from lever.net.byte_stream import PrefaceReader
from lever.net.namespace.listeners import reset_on_close
from lever.net.sockets import read_socket, splice_sockets
from lever.protocol.http_head import HTTP_PORT, RequestHead, find_head_end, parse_head

_HTTP_URL = re.compile(rb"http://([^/?#]+)/?(.*)", re.IGNORECASE)
_FINAL_STATUS_LINE = re.compile(rb"^HTTP/1\.[01] [2-5][0-9][0-9].*\n", re.MULTILINE)
_REPLACED_HEADERS = (b"host", b"keep-alive", b"proxy-authorization", b"proxy-connection")
_CLOSE_HEADER = b"connection: close\r\n"


class RedirectedClient:
    """A connection whose program does not know of the broker, so a refusal is a TCP reset."""

    def __init__(self, connection: socket.socket, target: HostPort) -> None:
        self._connection = connection
        self.target: HostPort | Refusal = target
        self.label = str(target)

    def refuse(self, refusal: Refusal) -> None:
        reset_on_close(self._connection)

    async def relay(self, server: socket.socket, preface_reader: PrefaceReader) -> None:
        with server:
            await splice_sockets(self._connection, server, preface_reader)


class RejectedClient:
    """A DNS query or a connection attempt that fails inside the namespace. It remains only to be audited."""

    def __init__(self, target: HostPort, refusal: Refusal) -> None:
        self.target: HostPort | Refusal = refusal
        self.label = str(target)

    def refuse(self, refusal: Refusal) -> None:
        """Do nothing: there is no connection."""

    async def relay(self, server: socket.socket, preface_reader: PrefaceReader) -> None:
        server.close()


class ProxyClient:
    """A CONNECT request, or one request for an http:// URL. Only its namespace reaches it, so it needs no password."""

    def __init__(self, connection: socket.socket, received: bytes) -> None:
        self._connection = connection
        self._is_connect = self._is_open = False
        self._server_preface_reader: PrefaceReader | None = None
        self.target: HostPort | Refusal
        self.label = "proxy request"
        head_end = find_head_end(received) or 0
        self._pending = received[head_end:]
        try:
            self.target = self._read_target(parse_head(received[:head_end]))
            self.label = str(self.target)
        except ValueError as error:
            self.target = Refusal(Reason.BAD_REQUEST, f"The proxy request is invalid: {error}.")

    def _read_target(self, head: RequestHead) -> HostPort:
        if head.method == b"CONNECT":
            self._is_connect = True
            return parse_host_port(head.target.decode("latin-1"))
        if not (url := _HTTP_URL.fullmatch(head.target)):
            raise ValueError("expected CONNECT or an http:// URL")
        headers = [(name, value) for name, value in head.headers if name.lower() not in _REPLACED_HEADERS]
        if not head.get_values(b"upgrade"):
            # The connection leads to one server, so the client must not reuse it for a URL of another.
            headers = [(name, value) for name, value in headers if name.lower() != b"connection"]
            headers.append((b"Connection", b"close"))
        self._server_preface_reader = _add_close_header
        forwarded = RequestHead(head.method, b"/" + url[2], head.version, ((b"Host", url[1]), *headers))
        self._pending = forwarded.encode() + self._pending
        return parse_host_port(url[1].decode("latin-1"), HTTP_PORT)

    def refuse(self, refusal: Refusal) -> None:
        if self._is_open:
            return
        status, body, headers = connect_proxy.describe_refusal(refusal)
        phrase = refusal.error if refusal.error.isascii() and refusal.error.isprintable() else "Refused"
        headers += _CLOSE_HEADER + b"content-length: %d\r\n" % len(body)
        with contextlib.suppress(OSError):
            self._connection.send(b"HTTP/1.1 %d %b\r\n%b\r\n%b" % (status, phrase.encode(), headers, body))

    async def relay(self, server: socket.socket, preface_reader: PrefaceReader) -> None:
        async def read_preface(read: Callable[[], Awaitable[bytes]]) -> bytes:
            async def read_pending_first() -> bytes:
                pending, self._pending = self._pending, b""
                return pending or await read()

            return await preface_reader(read_pending_first)

        self._is_open = True
        with server:
            if self._is_connect:
                with contextlib.suppress(OSError):
                    self._connection.send(b"HTTP/1.1 200 OK\r\n\r\n")
            await splice_sockets(self._connection, server, read_preface, self._server_preface_reader)


async def read_proxy_request(connection: socket.socket) -> ProxyClient | None:
    """Read a request's head. Return None if the client disconnects or times out first."""
    received = b""
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            while find_head_end(received) is None and len(received) <= MAX_HEADER_BYTES:
                if not (data := await read_socket(connection)):
                    return None
                received += data
    except OSError:
        return None
    return ProxyClient(connection, received)


async def _add_close_header(read: Callable[[], Awaitable[bytes]]) -> bytes:
    return _FINAL_STATUS_LINE.sub(lambda line: line[0] + _CLOSE_HEADER, await read(), count=1)
