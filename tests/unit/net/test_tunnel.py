"""A tunnel's outer end, with a resolver that knows only loopback."""

import asyncio
import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest
import uvloop

from lever.auth.policy.egress_rules import parse_egress_rule
from lever.common.limits import egress as limits
from lever.net import connect_proxy
from lever.net.http_server import HttpServer
from lever.net.tunnel import ReservedPorts, Tunnel, TunnelQuota


@pytest.fixture
def resolver(monkeypatch):
    resolver = SimpleNamespace(queried_names=[], may_respond=threading.Event())

    def getaddrinfo(name, *_, **__):
        resolver.queried_names.append(name)
        if name.startswith(b"slow"):
            resolver.may_respond.wait()
        return [] if name.startswith(b"missing") else [(0, 0, 0, "", ("::ffff:127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield resolver
    resolver.may_respond.set()


def run_through_tunnel(listed, script):
    """Run `script(request_tunnel)` and return how often the site was reached.

    `request_tunnel(host)` returns the response head and a reader.
    """

    async def main():
        quota, reached = TunnelQuota(), []

        async def serve(exchange):
            routes = [parse_egress_rule(f"{host}:{port}") for host in listed]
            client = connect_proxy.ExchangeClient(exchange)
            if (refusal := await Tunnel(client.target, quota, lambda: routes, ReservedPorts()).run(client)) is not None:
                client.refuse(refusal)

        async def request_tunnel(host):
            reader, writer = await asyncio.open_connection(*proxy_server.sockets[0].getsockname())
            stack.callback(writer.close)
            writer.write(f"CONNECT {host}:{port} HTTP/1.1\r\n\r\n".encode())
            return await reader.readuntil(b"\r\n\r\n"), reader

        def accept(_, writer):
            reached.append(writer)
            stack.callback(writer.close)

        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(15):
            http, site = HttpServer(serve), await asyncio.start_server(accept, "127.0.0.1")
            port = site.sockets[0].getsockname()[1]
            proxy_server = await asyncio.get_running_loop().create_server(http.create_protocol, "127.0.0.1")
            stack.callback(site.close), stack.callback(proxy_server.close), stack.push_async_callback(http.close)
            await script(request_tunnel)
        return len(reached)

    return uvloop.run(main())


@pytest.mark.parametrize(
    ("listed", "host", "expected"),
    [
        (["a.test", "127.0.0.1"], "a.test", b" 200 "),
        (["a.test"], "a.test", b"address_not_allowed"),
        (["missing.test"], "missing.test", b"was not found"),
    ],
)
def test_a_name_is_resolved_once_and_its_address_is_checked(resolver, listed, host, expected):
    async def script(request_tunnel):
        assert expected in (await request_tunnel(host))[0]

    assert run_through_tunnel(listed, script) == (expected == b" 200 ")
    assert resolver.queried_names == [host.encode()]


def test_tunnels_are_counted_and_an_idle_one_ends(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TUNNELS_PER_CLIENT", 1)
    monkeypatch.setattr(limits, "TUNNEL_IDLE_TIMEOUT_SECONDS", 0.5)

    async def script(request_tunnel):
        _, first = await request_tunnel("localhost")
        assert b"over_limit" in (await request_tunnel("localhost"))[0]
        assert await first.read() == b""
        assert b" 200 " in (await request_tunnel("localhost"))[0]

    assert run_through_tunnel(["localhost"], script) == 2


def test_slow_lookups_hold_up_only_their_own_holder(resolver):
    async def main():
        slow = TunnelQuota()
        waiting = [asyncio.create_task(slow.resolve_host(f"slow{n}.test")) for n in range(50)]
        await asyncio.sleep(0)
        assert await TunnelQuota().resolve_host("a.test")
        assert len(resolver.queried_names) <= limits.MAX_LOOKUPS_PER_CLIENT + 1 and not any(
            task.done() for task in waiting
        )
        resolver.may_respond.set()
        assert all(await asyncio.gather(*waiting))

    uvloop.run(main())
