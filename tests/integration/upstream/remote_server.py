"""A small loopback HTTP server whose responses a test defines, and an `HttpEndpoint` that points at it."""

import asyncio
import contextlib
import functools
import json

import uvloop

from lever.net.http_headers import EVENT_STREAM_HEADERS, JSON_HEADERS
from lever.net.http_server import HttpServer, PeerInfo
from lever.protocol import sse
from lever.upstream.mcp.transport.base import UpstreamError
from lever.upstream.mcp.transport.http_endpoint import HttpEndpoint
from lever.upstream.mcp.transport.streamable_http import StreamableHttpTransport

PATH = "/k3y-in-the-path/mcp"
QUERY = "key=k3y-in-the-query"
HEADER = "k3y-in-a-header"


def run_on_uvloop(test):
    """Also fails a test that leaves a task running, or an exception that nobody took."""

    async def checked(arguments):
        unhandled = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        async with asyncio.timeout(20):
            await test(**arguments)
        assert [task for task in asyncio.all_tasks() if "/lever/" in task.get_coro().cr_code.co_filename] == []
        assert unhandled == []

    @functools.wraps(test)
    def run(**arguments):
        uvloop.run(checked(arguments))

    return run


async def wait_until(condition):
    while not (value := condition()):
        await asyncio.sleep(0.005)
    return value


async def expect_error(awaitable):
    try:
        outcome = await awaitable
    except UpstreamError as error:
        return error
    raise AssertionError(f"no fault, but {outcome}")


def mask_secret(message):
    return message.replace(b"s3cret", b"masked")


def encode_message(**fields):
    return json.dumps({"jsonrpc": "2.0", **fields}).encode()


def parse_request(exchange):
    return json.loads(exchange.body or b"{}")


def build_response(exchange, **result):
    return encode_message(id=parse_request(exchange)["id"], result=result)


def stream_messages(exchange, *messages):
    if not exchange.started:
        exchange.start(200, EVENT_STREAM_HEADERS)
    for item in messages:
        exchange.write(sse.encode_event(item))


async def respond_ok(exchange):
    exchange.respond(200, build_response(exchange, ok=True))


class ScriptedServer:
    """`handler` writes the responses. If it returns with a response unfinished, the connection is dropped."""

    def __init__(self, handler):
        self.handler = handler
        self.recorded_requests, self.client_disconnected, self.health, self.notes = [], [], [], []
        self.connections = self.sessions = 0
        self.server = HttpServer(self._handle, self._count_connection)

    def channel(self, stateless=True):
        return StreamableHttpTransport(self.site, mask_secret, stateless=stateless)

    async def open_session(self):
        channel = self.channel(stateless=False)
        await channel.request("initialize", {})
        return channel

    def get_requests(self, method):
        """The requests with this HTTP or JSON-RPC method."""
        return [item for item in self.recorded_requests if method in (item.method, parse_request(item).get("method"))]

    def _count_connection(self, transport):
        self.connections += 1
        return PeerInfo()

    async def _handle(self, exchange):
        self.recorded_requests.append(exchange)
        if parse_request(exchange).get("method") == "initialize":
            self.sessions += 1
            headers = JSON_HEADERS + b"mcp-session-id: session-%d\r\n" % self.sessions
            return exchange.respond(200, build_response(exchange, protocolVersion="2025-06-18"), headers)
        if exchange.method == "DELETE" or parse_request(exchange).get("method") == "notifications/cancelled":
            return exchange.respond(202)
        try:
            return await self.handler(exchange)
        except asyncio.CancelledError:
            self.client_disconnected.append(exchange)
            raise


@contextlib.asynccontextmanager
async def start_scripted_server(handler=respond_ok, *, auth=None, host="127.0.0.1", path=PATH, tls=None):
    created = ScriptedServer(handler)
    created.listener = await asyncio.get_running_loop().create_server(
        created.server.create_protocol, host.strip("[]"), 0, ssl=tls
    )
    created.authority = f"{host}:{created.listener.sockets[0].getsockname()[1]}"
    url = f"{'https' if tls else 'http'}://{created.authority}{path}?{QUERY}"
    created.site = HttpEndpoint(url, {"X-Key": HEADER, "Accept": "text/plain"}, created.notes.append, auth)
    created.site.on_health_change = created.health.append
    try:
        yield created
    finally:
        await created.site.close()
        created.listener.close()
        await created.server.close()
