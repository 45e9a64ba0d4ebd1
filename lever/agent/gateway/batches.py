"""JSON-RPC batches, which exist only in MCP 2025-03-26.

The gateway splits a batch, so that each message gets its own token and the broker checks it individually. The
responses return on one event stream, each as soon as it is available.
"""

import re
from dataclasses import replace

from msgspec import Raw

from lever.agent.client.request import GatewayRequest
from lever.common.limits.calls import MAX_BATCH_MESSAGES
from lever.net.http_headers import EVENT_STREAM_HEADERS, JSON_HEADERS
from lever.net.http_server import HttpExchange
from lever.protocol import jsonrpc, sse
from lever.protocol.json_size import has_too_many_values
from lever.protocol.mcp import constants

_JSON_ARRAY_START = re.compile(rb"[ \t\r\n]*\[")
_BATCH_VERSION_HEADERS = (None, constants.BATCHING_VERSION.encode())  # the header was introduced in the next revision


def split_batch(request: GatewayRequest) -> list[GatewayRequest]:
    """Return the messages of a batch, or an empty list for any other request, which the broker serves or refuses."""
    if not _JSON_ARRAY_START.match(request.body) or request.method != "POST":
        return []
    if request.headers.get(b"mcp-protocol-version") not in _BATCH_VERSION_HEADERS or has_too_many_values(request.body):
        return []
    try:
        items = jsonrpc.decode_items(request.body)
    except (ValueError, RecursionError):
        return []
    messages = [replace(request, body=bytes(item)) for item in items] if len(items) <= MAX_BATCH_MESSAGES else []
    return [] if any(message.frame.method == "initialize" for message in messages) else messages


class BatchResponseWriter:
    """The single response to a batch. Its status is delayed until there is output."""

    def __init__(self, exchange: HttpExchange) -> None:
        self.exchange = exchange
        self.rejected: list[tuple[int, bytes]] = []  # the status and body for each rejected message that has no id

    def write(self, chunk: bytes) -> None:
        if not self.exchange.started:
            self.exchange.start(200, EVENT_STREAM_HEADERS)
        self.exchange.write(chunk)

    def end(self) -> None:
        if not self.exchange.started:
            self.exchange.respond(*(self.rejected[0] if self.rejected else (202, b"")))
            return
        for _, body in self.rejected:
            self.write(_encode_error_event(None, body))
        self.exchange.end()


class BatchItemWriter:
    """Substitutes for the exchange while the response to one message of a batch is written."""

    def __init__(self, batch: BatchResponseWriter, request: GatewayRequest) -> None:
        self.started = False
        self._batch = batch
        self._id = request.frame.id if request.frame.method else None
        self._reader = sse.SseReader()

    def respond(self, status: int, body: bytes = b"", headers: bytes = JSON_HEADERS) -> None:
        if status == 200:
            self._batch.write(sse.encode_event(body))
        elif status == 404 and not self._batch.exchange.started:  # only this status makes a client start a new session
            self._batch.exchange.respond(status, body, headers)
        elif status != 202 and self._id:
            self._batch.write(_encode_error_event(self._id, body))
        elif status != 202:
            self._batch.rejected.append((status, body))

    def start(self, status: int, headers: bytes) -> None:
        self.started = True

    def write(self, chunk: bytes) -> None:
        """Forward complete events only, so that responses never interleave. A partial event sends a keep-alive."""
        self._batch.write(
            b"".join([sse.encode_event(event.data) for event in self._reader.feed(chunk)]) or sse.EMPTY_COMMENT
        )

    async def drain(self) -> None:
        await self._batch.exchange.drain()

    def end(self) -> None:
        """Do nothing: the stream ends with the batch."""


def _encode_error_event(id: jsonrpc.RequestId, body: bytes) -> bytes:
    """Encode an HTTP error's `body` (a JSON-RPC error, a refusal or plain text) as an event."""
    error = jsonrpc.decode_fields(jsonrpc.decode_fields(Raw(body)).get("error"))
    fallback_error = jsonrpc.RpcError(jsonrpc.INTERNAL_ERROR, body.decode(errors="replace"))
    return sse.encode_event(jsonrpc.encode_error(id, error or fallback_error))
