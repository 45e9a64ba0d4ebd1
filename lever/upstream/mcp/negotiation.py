"""Detect which era of MCP a server supports, and open a client for it.

`server/discover` is sent first, as the specification requires. A handshake-era server may return any error or no
response, so `initialize` follows after a short timeout, and the first to succeed decides. The timeout starts once
the server reads its input, so a slow start does not affect the result.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from lever.common.errors import LeverError
from lever.common.limits.calls import DISCOVER_TIMEOUT_SECONDS
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import RawFields
from lever.protocol.mcp import constants, input_requests
from lever.upstream.mcp.client import UpstreamClient, UpstreamRpcError, require_result
from lever.upstream.mcp.dual_era_client import DualEraClient
from lever.upstream.mcp.handshake_client import HandshakeClient
from lever.upstream.mcp.stateless_client import StatelessClient
from lever.upstream.mcp.transport.base import HttpRejectedError, LogFunction, MaskFunction, McpTransport, UpstreamError
from lever.upstream.mcp.transport.http_endpoint import HttpEndpoint
from lever.upstream.mcp.transport.http_sse import open_sse_transport
from lever.upstream.mcp.transport.streamable_http import StreamableHttpTransport

_NOT_STREAMABLE = (400, 404, 405)  # statuses with which an HTTP+SSE server rejects a POST to its stream


@dataclass(frozen=True, slots=True)
class ConnectionOptions:
    """`protocol` is auto, stateless or handshake."""

    relay: frozenset[str]
    shared: bool
    protocol: str


async def open_stream_client(
    transport: McpTransport,
    options: ConnectionOptions,
    *,
    handshake_first: bool = False,
    reading: asyncio.Future[None] | None = None,
) -> UpstreamClient:
    """Open a client over a single message stream, such as a child's pipes.

    Args:
        handshake_first: Try `initialize` first, for a server that exited on the probe.
        reading: Completes once the server starts reading its input.
    """
    handshake_client = HandshakeClient(transport, options.relay, shared=options.shared)
    if handshake_first and options.protocol == "auto":
        try:
            await handshake_client.open()
        except UpstreamRpcError:
            return StatelessClient(transport, options.relay, await _discover_server(transport, options))
        return handshake_client
    discovery = await _negotiate_era(
        options, lambda: _discover_server(transport, options), handshake_client.open, reading, is_single_stream=True
    )
    return handshake_client if discovery is None else StatelessClient(transport, options.relay, discovery)


async def open_http_client(
    endpoint: HttpEndpoint,
    options: ConnectionOptions,
    log_message: LogFunction,
    mask_text: MaskFunction,
    *,
    sse: bool = False,
) -> UpstreamClient:
    def create_handshake_client(transport: McpTransport | None = None) -> HandshakeClient:
        return HandshakeClient(
            transport or StreamableHttpTransport(endpoint, mask_text, stateless=False),
            options.relay,
            shared=options.shared,
        )

    async def open_sse_client() -> UpstreamClient:
        sse_client = create_handshake_client(await open_sse_transport(endpoint, log_message, mask_text))
        await sse_client.open()
        return sse_client

    if sse:
        return await open_sse_client()
    transport, handshake_client = (
        StreamableHttpTransport(endpoint, mask_text, stateless=True),
        create_handshake_client(),
    )
    try:
        discovery = await _negotiate_era(options, lambda: _discover_server(transport, options), handshake_client.open)
    except HttpRejectedError as error:
        if error.status not in _NOT_STREAMABLE or options.protocol == "stateless":
            raise
        try:
            return await open_sse_client()
        except UpstreamError:
            raise error from None
    (transport if discovery is None else handshake_client).close()
    if discovery is None:
        return handshake_client
    stateless_client = StatelessClient(transport, options.relay, discovery)
    return DualEraClient(stateless_client, create_handshake_client) if options.protocol == "auto" else stateless_client


async def _discover_server(transport: McpTransport, options: ConnectionOptions) -> RawFields:
    response = await transport.request(
        "server/discover",
        {"_meta": constants.build_request_meta(input_requests.build_client_capabilities(options.relay))},
    )
    result = require_result(response, "server/discover")
    versions = jsonrpc.decode_field(result, "supportedVersions")
    if not isinstance(versions, list) or constants.STATELESS_VERSION not in versions:
        raise LeverError(f"the server does not support MCP {constants.STATELESS_VERSION}")
    return result


def _has_succeeded(attempt: asyncio.Future[Any]) -> bool:
    return attempt.done() and attempt.exception() is None


async def _negotiate_era(
    options: ConnectionOptions,
    discover: Callable[[], Awaitable[RawFields]],
    run_handshake: Callable[[], Awaitable[None]],
    input_started: asyncio.Future[None] | None = None,
    *,
    is_single_stream: bool = False,
) -> RawFields | None:
    """Return the result of `server/discover`, or None after a handshake."""
    if options.protocol != "auto":
        return await (discover() if options.protocol == "stateless" else run_handshake())
    attempts: list[asyncio.Future[Any]] = [asyncio.ensure_future(discover())]
    try:
        probe: asyncio.Future[RawFields] = attempts[0]
        if input_started:
            await asyncio.wait([*attempts, input_started], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([probe], timeout=DISCOVER_TIMEOUT_SECONDS)
        if _has_succeeded(probe):
            return probe.result()
        attempts.append(handshake := asyncio.ensure_future(run_handshake()))
        await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
        if not _has_succeeded(probe):
            await asyncio.wait([handshake])
        # A successful handshake binds its stream to that era, regardless of the probe's result.
        if not _has_succeeded(handshake) and (is_single_stream or not _has_succeeded(probe)):
            await asyncio.wait(attempts, timeout=DISCOVER_TIMEOUT_SECONDS)  # wait briefly for the other response
        return probe.result() if _has_succeeded(probe) and not _has_succeeded(handshake) else handshake.result()
    finally:
        for attempt in attempts:
            if not attempt.cancel() and not attempt.cancelled():
                attempt.exception()  # mark the exception as retrieved
