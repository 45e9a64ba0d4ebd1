"""Serves the network of one jail or sandbox from outside it: a DNS stub, redirected TCP connections and a proxy.

Invariant: the only path out is `serve_client`, which authorizes and audits. No name is resolved here.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from ipaddress import IPv4Address, ip_address

from lever.auth.policy.egress_rules import (
    ANY_PUBLIC,
    LOCAL_ADDRESSES,
    LOCALHOST,
    NO_PORT,
    EgressRule,
    HostPort,
    IpAddress,
    authorize_tunnel,
    parse_host_port,
    refuse_unlisted,
)
from lever.common.errors import Refusal
from lever.common.limits import egress as limits
from lever.common.limits.net import MAX_BACKLOG_CONNECTIONS
from lever.net.namespace import dns, netlink, redirects
from lever.net.namespace.listeners import Sockets, close_sockets
from lever.net.namespace.socket_clients import RedirectedClient, RejectedClient, read_proxy_request
from lever.net.sockets import wait_until_ready
from lever.net.tunnel import TunnelClient

_log = logging.getLogger(__name__)
_SIOCGSKNS, _SO_ORIGINAL_DST, _SOCKADDR_BYTES = 0x894C, 80, 28


class NamespaceNetwork:
    """Owns `sockets`, which `export_sockets` created.

    Args:
        serve_client: Authorizes, audits and relays one client.
        reserved_ports: Loopback ports that stay inside the namespace even if they are listed.
        report_unlisted: Called with each destination that `routes` does not list.
    """

    def __init__(
        self,
        sockets: Sockets,
        routes: Sequence[EgressRule],
        serve_client: Callable[[TunnelClient], Awaitable[None]],
        reserved_ports: Collection[int],
        report_unlisted: Callable[[HostPort], None] | None = None,
    ) -> None:
        self._sockets, self._routes, self._serve_client = sockets, routes, serve_client
        self._reserved_ports = {*reserved_ports, sockets["proxy"].getsockname()[1]}
        self._report_unlisted = report_unlisted
        self._addresses = dns.SyntheticAddresses()
        self._tasks: set[asyncio.Task[None]] = set()
        self._connection_slots = asyncio.Semaphore(limits.NAMESPACE_CONNECTIONS)
        self.warning = ""  # why only the proxy works, if so
        for sock in sockets.values():
            sock.setblocking(False)
        self._start_task(self._accept_connections(sockets["proxy"], self._serve_proxy_request))
        try:
            self._enable_redirects()
        except (OSError, KeyError) as error:
            self.warning = (
                f"cannot redirect connections with nftables ({error}), so only programs that use HTTPS_PROXY reach "
                "the hosts under `egress`; see docs/egress.md"
            )

    def update_routes(self, routes: Sequence[EgressRule]) -> None:
        """Apply a new `egress` list before returning."""
        is_changed, self._routes = routes != self._routes, routes
        if is_changed and not self.warning:
            try:
                redirects.install_rules(self._sockets["rules"], routes, self._reserved_ports)
            except OSError as error:
                _log.warning("the redirect rules of a jail were not updated: %s", error)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*self._tasks, return_exceptions=True)
        finally:
            # Closing a netfilter socket can wait for an RCU grace period.
            await asyncio.to_thread(close_sockets, self._sockets)

    def _enable_redirects(self) -> None:
        sockets = self._sockets
        _check_foreign_namespace(sockets["routes"])
        _check_foreign_namespace(sockets["rules"])
        redirects.subscribe_to_rejections(sockets["log"])
        redirects.install_rules(sockets["rules"], self._routes, self._reserved_ports)
        self._listen_for_redirects(LOCAL_ADDRESSES[0])
        with contextlib.suppress(OSError, KeyError):  # IPv6 is disabled
            self._listen_for_redirects(LOCAL_ADDRESSES[1])
        _bind_once(sockets["dns"], LOCAL_ADDRESSES[0], dns.PORT)
        for route in self._routes:  # a client may have cached these addresses from a previous broker
            self._addresses.assign_address(route.target.host)
        self._start_task(_poll_socket(sockets["dns"], self._answer_query))
        self._start_task(_poll_socket(sockets["log"], self._audit_rejections))

    def _listen_for_redirects(self, loopback: IpAddress) -> None:
        listener = self._sockets[f"tcp{loopback.version}"]
        _bind_once(listener, loopback, redirects.LISTENER_PORT)
        listener.listen(MAX_BACKLOG_CONNECTIONS)
        redirects.add_default_route(self._sockets["routes"], loopback.version)
        self._start_task(self._accept_connections(listener, self._serve_redirected))

    def _start_task(self, coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept_connections(
        self, listener: socket.socket, serve: Callable[[socket.socket], Coroutine[None, None, None]]
    ) -> None:
        async def accept_connection() -> None:
            connection = listener.accept()[0]
            connection.setblocking(False)
            try:
                await self._connection_slots.acquire()
            except BaseException:
                connection.close()
                raise
            task = self._start_task(serve(connection))
            task.add_done_callback(lambda _: connection.close())
            task.add_done_callback(lambda _: self._connection_slots.release())

        await _poll_socket(listener, accept_connection)

    async def _serve_proxy_request(self, connection: socket.socket) -> None:
        if client := await read_proxy_request(connection):
            await self._serve_connected(client)

    async def _serve_redirected(self, connection: socket.socket) -> None:
        level, start, end = (
            (socket.IPPROTO_IP, 4, 8) if connection.family == socket.AF_INET else (socket.IPPROTO_IPV6, 8, 24)
        )
        try:
            destination = connection.getsockopt(level, _SO_ORIGINAL_DST, _SOCKADDR_BYTES)
        except OSError:  # the client has already reset the connection
            return
        target = self._get_target(ip_address(destination[start:end]), int.from_bytes(destination[2:4]))
        await self._serve_connected(RedirectedClient(connection, target))

    async def _serve_connected(self, client: TunnelClient) -> None:
        target = client.target
        if (
            self._report_unlisted
            and isinstance(target, HostPort)
            and isinstance(authorize_tunnel(self._routes, target), Refusal)
        ):
            self._report_unlisted(target)
        await self._serve_client(client)

    def _get_target(self, address: IpAddress, port: int) -> HostPort:
        """Return the destination as the client named it."""
        localhost = HostPort(LOCALHOST, port)
        if address in LOCAL_ADDRESSES and any(route.target == localhost for route in self._routes):
            return localhost
        return HostPort(self._addresses.get_name(address) or str(address), port)

    async def _audit_rejections(self) -> None:
        for address, port in redirects.parse_rejections(self._sockets["log"].recv(netlink.RECEIVE_BYTES)):
            await self._audit_unlisted(self._get_target(address, port))

    async def _audit_unlisted(self, target: HostPort) -> None:
        if self._report_unlisted:
            self._report_unlisted(target)
        await self._serve_client(RejectedClient(target, refuse_unlisted(target)))

    async def _answer_query(self) -> None:
        data, sender = self._sockets["dns"].recvfrom(dns.QUERY_BYTES)
        if query := dns.parse_query(data):
            self._sockets["dns"].sendto(dns.encode_response(query, await self._resolve_query(query)), sender)

    async def _resolve_query(self, query: dns.Query) -> IPv4Address | None:
        try:
            target = HostPort(parse_host_port(query.name).host, NO_PORT)
        except ValueError:
            return None
        is_listed = any(route.target != ANY_PUBLIC and route.covers_host(target) for route in self._routes)
        if target.host == LOCALHOST or (target.host.endswith(f".{LOCALHOST}") and not is_listed):  # RFC 6761, 6.3
            return IPv4Address("127.0.0.1")
        if target.addresses or query.record_type == dns.TYPE_PTR:
            return None
        if any(route.covers_host(target) for route in self._routes):
            return self._addresses.assign_address(target.host)
        if query.record_type != dns.TYPE_AAAA:  # resolvers send it together with a query of type A
            await self._audit_unlisted(target)
        return None


async def _poll_socket(source: socket.socket, handle_event: Callable[[], Awaitable[None]]) -> None:
    """Call `handle_event` whenever `source` is readable, at a rate that cannot starve the event loop."""
    while True:
        await wait_until_ready(source)
        with contextlib.suppress(OSError):  # an aborted connection, an overflowed queue or no free descriptor
            await handle_event()
        await asyncio.sleep(1 / limits.NAMESPACE_EVENTS_PER_SECOND)


def _bind_once(unbound: socket.socket, address: IpAddress, port: int) -> None:
    if not unbound.getsockname()[1]:  # otherwise a previous broker bound it
        unbound.bind((str(address), port))


def _check_foreign_namespace(netlink_socket: socket.socket) -> None:
    """Raise OSError for a socket in this process's own network namespace, which must never be reconfigured."""
    descriptor = fcntl.ioctl(netlink_socket, _SIOCGSKNS)
    try:
        if os.path.samestat(os.fstat(descriptor), os.stat("/proc/self/ns/net")):
            raise OSError("the socket is in the broker's own network namespace")
    finally:
        os.close(descriptor)
