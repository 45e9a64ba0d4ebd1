"""The HTTP channels against servers built on the `mcp` SDK."""

import asyncio
import contextlib
import socket
from typing import Annotated

import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import Field

from lever.protocol import jsonrpc
from lever.protocol.mcp import constants
from lever.protocol.mcp.param_headers import parse_param_headers
from lever.upstream.mcp.transport.base import SessionExpiredError
from lever.upstream.mcp.transport.http_endpoint import HttpEndpoint
from lever.upstream.mcp.transport.http_sse import open_sse_transport
from lever.upstream.mcp.transport.streamable_http import StreamableHttpTransport
from tests.integration.upstream.remote_server import expect_error, run_on_uvloop, wait_until


class InMemoryEventStore(EventStore):
    def __init__(self):
        self.stored = []

    async def store_event(self, stream_id, message):
        self.stored.append((stream_id, message))
        return str(len(self.stored))

    async def replay_events_after(self, last_event_id, send_callback):
        expected = self.stored[int(last_event_id) - 1][0]
        for number, (stream_id, message) in enumerate(self.stored, 1):
            if number > int(last_event_id) and stream_id == expected and message:
                await send_callback(EventMessage(message, str(number)))
        return expected


@contextlib.asynccontextmanager
async def serve_sdk_app(path, **options):
    tool, events = MCPServer("sdk", log_level="ERROR"), []

    @tool.tool()
    async def echo(zone: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Zone"})], ctx: Context) -> str:
        await ctx.report_progress(1)
        if "event_store" in options:
            await ctx.close_sse_stream()
        return zone

    @tool.tool()
    async def wait() -> None:
        events.append("started")
        try:
            await asyncio.Future()
        finally:
            events.append("cancelled")

    app = tool.sse_app() if path == "/sse" else tool.streamable_http_app(**options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = HttpEndpoint(f"http://127.0.0.1:{listener.getsockname()[1]}{path}", {}, events.append)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield site, events
        finally:
            await site.close()
            await wait_until(lambda: not server.server_state.tasks)
            server.should_exit = True
            await task


async def perform_handshake(channel):
    hello = {"protocolVersion": constants.HANDSHAKE_VERSIONS[0], "capabilities": {}, "clientInfo": constants.LEVER_INFO}
    assert (await channel.request("initialize", hello)).result
    await channel.send_ordered_notification(jsonrpc.encode_notification("notifications/initialized"))
    channel.listen()


async def assert_echo_works(channel, meta):
    received = []
    params = {"name": "echo", "arguments": {"zone": " é "}, "_meta": meta | {"progressToken": "mine"}}
    frame = await channel.request("tools/call", params, received.append)
    assert jsonrpc.decode_field(frame.result, "structuredContent") == {"result": " é "}
    assert [item.method for item in received] == ["notifications/progress"]


@pytest.mark.parametrize("kind", ["stateless", "handshake", "old"])
@run_on_uvloop
async def test_calls_progress_and_cancellation(kind):
    async with serve_sdk_app("/sse" if kind == "old" else "/mcp/") as (site, events):
        if kind == "old":
            channel = await open_sse_transport(site, events.append, bytes)
        else:
            channel = StreamableHttpTransport(site, bytes, stateless=kind == "stateless")
        meta = constants.build_request_meta() if kind == "stateless" else {}
        if not meta:
            await perform_handshake(channel)
        listed = jsonrpc.decode_field((await channel.request("tools/list", {"_meta": meta})).result, "tools")
        channel.param_headers = {
            op["name"]: parse_param_headers(jsonrpc.encode_raw(op["inputSchema"])) for op in listed
        }
        await asyncio.gather(*(assert_echo_works(channel, meta) for _ in range(5)))

        call = asyncio.create_task(channel.request("tools/call", {"name": "wait", "_meta": meta}))
        await wait_until(lambda: events)
        call.cancel()
        await wait_until(lambda: events == ["started", "cancelled"])


@run_on_uvloop
async def test_resumption_and_a_lost_session():
    async with serve_sdk_app("/mcp", event_store=InMemoryEventStore(), retry_interval=10) as (site, _):
        channel = StreamableHttpTransport(site, bytes, stateless=False)
        await perform_handshake(channel)
        await assert_echo_works(channel, {})
        await (await site.send("DELETE", site.target, channel._session.headers)).read()
        assert isinstance(await expect_error(channel.request("ping", {})), SessionExpiredError)
        await perform_handshake(channel)
        await assert_echo_works(channel, {})
