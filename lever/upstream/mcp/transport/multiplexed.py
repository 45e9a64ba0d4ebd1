"""Transports that multiplex all requests over one message stream."""

import asyncio
import re
import time

from lever.common.errors import Reason
from lever.common.limits.calls import MAX_UNSENT_BYTES
from lever.common.limits.net import MAX_MESSAGE_BYTES
from lever.common.limits.upstream import INVALID_LINE_WINDOW_SECONDS, MAX_LOGGED_INVALID_LINES, READ_BATCH_DELAY_SECONDS
from lever.net.line_protocol import LineProtocol
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.upstream.mcp.transport.base import (
    FrameHandler,
    LogFunction,
    MaskFunction,
    McpTransport,
    RequestNotSentError,
    RequestParams,
    UpstreamError,
    encode_cancellation,
    ignore_frame,
    parse_request_id,
)
from lever.upstream.mcp.transport.read_throttle import split_into_batches

_NEVER_CANCELLED = ("initialize", "server/discover")  # the server may not recognize the second
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID_FIRST = re.compile(rb'\s*\{\s*(?:%b\s*,\s*)?"id"\s*:\s*(\d+)' % _VERSION)
_ID_LAST = re.compile(rb'"id"\s*:\s*(\d+)\s*(?:,\s*%b\s*)?\}\s*$' % _VERSION)


class MultiplexedTransport(McpTransport):
    """Supports many concurrent requests. A subclass passes each incoming message to `receive`."""

    def __init__(self, log_message: LogFunction, mask_text: MaskFunction) -> None:
        super().__init__(mask_text)
        self._log_message = log_message
        self._pending: dict[int | None, tuple[asyncio.Future[JsonRpcMessage], FrameHandler]] = {}
        self._invalid_line_count, self._invalid_window_start = 0, time.monotonic()

    async def request(
        self, method: str, params: RequestParams, on_frame: FrameHandler = ignore_frame
    ) -> JsonRpcMessage:
        if self.closed.done():
            raise RequestNotSentError(self.closed.result())
        request_id, message = self._encode_request(method, params)
        response_future: asyncio.Future[JsonRpcMessage] = self.closed.get_loop().create_future()
        self._pending[request_id] = response_future, on_frame
        try:
            await self._send_request(message)
            return await response_future
        except asyncio.CancelledError:
            if request_id in self._pending and method not in _NEVER_CANCELLED:
                self.post(encode_cancellation(request_id))
            raise
        finally:
            self._pending.pop(request_id, None)

    async def _send_request(self, message: bytes) -> None:
        self.post(message)

    def close(self, reason: str = "closed by lever") -> None:
        super().close(reason)
        self._fail_requests(list(self._pending), Reason.OUTCOME_UNKNOWN, reason)

    def receive(self, message: bytes) -> None:
        try:
            frames = self._decode_messages(message)
        except ValueError as error:
            self._skip_invalid_message(message, str(error))
            return
        for frame in frames:
            self._dispatch_frame(frame, message)

    def _dispatch_frame(self, frame: JsonRpcMessage, message: bytes) -> None:
        if frame.method == "notifications/progress":
            if pending := self._pending.get(parse_request_id(jsonrpc.decode_field(frame.params, "progressToken"))):
                pending[1](frame)
        elif frame.method is not None:
            self.on_message(frame)
        elif frame.result is None and frame.error is None:
            self._skip_invalid_message(message, "the response has neither `result` nor `error`")
        elif (pending := self._pending.pop(parse_request_id(jsonrpc.decode_value(frame.id)), None)) and not pending[
            0
        ].done():
            pending[0].set_result(frame)

    def _skip_invalid_message(self, message: bytes, error: str) -> None:
        if message.strip():
            self._log_invalid_line(message)
        if b'"jsonrpc"' in message and message.lstrip().startswith(b"{"):  # a log line may only quote a message
            self._fail_requests(
                _extract_edge_ids(message[:256], message[-256:]), Reason.OUTCOME_UNKNOWN, f"invalid response: {error}"
            )

    def _log_invalid_line(self, message: bytes) -> None:
        if (now := time.monotonic()) - self._invalid_window_start > INVALID_LINE_WINDOW_SECONDS:
            self._invalid_line_count, self._invalid_window_start = 0, now
        self._invalid_line_count += 1
        if self._invalid_line_count <= MAX_LOGGED_INVALID_LINES:
            self._log_message(f"skipped output that is not JSON-RPC: {self._format_for_log(message)}")
        elif self._invalid_line_count == MAX_LOGGED_INVALID_LINES + 1:
            self._log_message(f"more such output is not logged for up to {INVALID_LINE_WINDOW_SECONDS:g} s")

    def _format_for_log(self, message: bytes) -> str:
        return message.decode(errors="replace")

    def _handle_oversized_message(self, head: bytes, tail: bytes) -> None:
        """Fail the request that an oversized message responds to, or all pending requests if its id is unknown."""
        message = f"the tool sent a message larger than {MAX_MESSAGE_BYTES} bytes"
        self._log_message(message)
        self._fail_requests(_extract_edge_ids(head, tail) or list(self._pending), Reason.TOO_LARGE, message)

    def _fail_requests(self, ids: list[int | None], reason: Reason, message: str) -> None:
        for request_id in ids:
            if (pending := self._pending.pop(request_id, None)) and not pending[0].done():
                pending[0].set_exception(UpstreamError(reason, message))


def _extract_edge_ids(head: bytes, tail: bytes) -> list[int | None]:
    match = _ID_FIRST.match(head) or _ID_LAST.search(tail)
    return [int(match[1])] if match else []


class JsonLinesTransport(MultiplexedTransport, LineProtocol):
    """One message per line, over a child's pipes or a socket."""

    def __init__(self, log_message: LogFunction, mask_text: MaskFunction = bytes) -> None:
        MultiplexedTransport.__init__(self, log_message, mask_text)
        LineProtocol.__init__(self)
        self._backlog: list[bytes] = []  # in reverse order

    def data_received(self, data: bytes) -> None:
        batches = split_into_batches(data, len(self._pending))
        if self._backlog:
            self._backlog[:0] = batches
        elif len(batches) == 1:
            super().data_received(data)
        else:
            self._backlog = batches
            self.transport.pause_reading()
            self._process_next_batch()

    def _process_next_batch(self) -> None:
        if self._backlog:
            super().data_received(self._backlog.pop())
        if self._backlog:
            self.closed.get_loop().call_later(READ_BATCH_DELAY_SECONDS, self._process_next_batch)
        elif not self.closed.done():
            self.transport.resume_reading()

    def line_received(self, line: bytes) -> None:
        self.receive(line)

    def line_too_long(self, head: bytes, tail: bytes) -> None:
        self._handle_oversized_message(head, tail)

    def post(self, message: bytes) -> None:
        if self.transport.get_write_buffer_size() <= MAX_UNSENT_BYTES + MAX_MESSAGE_BYTES * 2:
            self.send_line(message)

    async def _send_request(self, message: bytes) -> None:
        if self.transport.is_closing():
            self._pending.popitem()  # this request, which has not been sent
            self.close("the tool closed its input")
            raise RequestNotSentError(self.closed.result())
        if self.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            raise RequestNotSentError("the tool is not reading its input")
        self.send_line(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("the tool closed its connection")

    def close(self, reason: str = "closed by lever") -> None:
        while self._backlog and self._pending:  # its final output may contain a response
            super().data_received(self._backlog.pop())
        self._backlog = []
        super().close(reason)
        self.transport.close()
