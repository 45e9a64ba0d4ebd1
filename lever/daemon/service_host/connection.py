"""The service host's end of one broker connection: framing, heartbeat and request lifecycle.

Nothing is read or sent until the peer's key matches a paired fingerprint. Each line must then be unambiguous.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from lever.auth.pki.pinned_keys import get_peer_fingerprint
from lever.common.errors import LeverError, Reason
from lever.common.limits.calls import MAX_UNSENT_BYTES
from lever.common.limits.net import MAX_MESSAGE_BYTES, MAX_UNREAD_BYTES
from lever.common.limits.service_host import MAX_ENVELOPE_BYTES, MAX_LINK_REQUESTS
from lever.net.heartbeat import HEARTBEAT_TIMEOUT_MESSAGE, Heartbeat, abort_transport
from lever.net.line_protocol import LineProtocol
from lever.protocol import jsonrpc, service_host
from lever.protocol.jsonrpc import JsonRpcMessage, RawFields, RpcError
from lever.protocol.mcp import constants
from lever.protocol.mcp.request import parse_message
from lever.upstream.mcp.transport.base import MaskFunction, UpstreamError, encode_cancellation

_log = logging.getLogger(__name__)


class RequestHandler(Protocol):
    """Handles the messages of a connection."""

    @property
    def health_error(self) -> str | None: ...

    def handle_request(self, frame: JsonRpcMessage, message: dict[str, Any]) -> Awaitable[bytes]:
        """Return the response to a request. Can raise RpcError or LeverError."""

    def notify_roots_changed(self) -> None: ...

    def on_disconnect(self, detail: str, *, keep_process: bool) -> None:
        """Handle the connection's end. `keep_process` says whether the broker may reconnect to the process."""


class InboundBrokerConnection(LineProtocol):
    """`admit` receives the connection and its peer's fingerprint, and returns a handler, or None to reject the peer."""

    max_line_bytes = MAX_MESSAGE_BYTES + MAX_ENVELOPE_BYTES

    def __init__(
        self, admit: Callable[["InboundBrokerConnection", str | None], RequestHandler | None], mask: MaskFunction
    ) -> None:
        super().__init__()
        self._admit, self._mask = admit, mask
        self._handler: RequestHandler | None = None
        self._requests: dict[bytes, asyncio.Task[None]] = {}
        self._input_requests: dict[bytes, asyncio.Future[JsonRpcMessage]] = {}
        self._ids = itertools.count(1)
        self._heartbeat = Heartbeat(
            self._send_heartbeat, lambda: self._abort(f"the connection was lost: {HEARTBEAT_TIMEOUT_MESSAGE}")
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._handler = self._admit(self, get_peer_fingerprint(transport))
        if self._handler:
            self._heartbeat.start()
            self._send_heartbeat()
        else:
            self.transport.close()
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish("the broker closed the connection")

    def data_received(self, data: bytes) -> None:
        if self._handler:
            self._heartbeat.record_activity()
            super().data_received(data)

    def line_too_long(self, head: bytes, tail: bytes) -> None:
        self.close(f"the broker sent a message larger than {self.max_line_bytes} bytes")

    def line_received(self, line: bytes) -> None:
        if not (handler := self._handler):
            return
        try:
            frame, message = parse_message(line)
        except RpcError as error:
            self._reject_line(line, error)
            return
        if frame.method is None:
            if (input_request := self._input_requests.get(bytes(frame.id))) and not input_request.done():
                input_request.set_result(frame)
        elif frame.id:
            self._start_request(handler, frame, message)
        elif frame.method == constants.CANCELLED:
            if task := self._requests.get(bytes((frame.params or {}).get("requestId", b""))):
                task.cancel()
        elif frame.method == service_host.ROOTS_CHANGED:
            handler.notify_roots_changed()
        elif frame.method == service_host.BYE:
            self._finish("the broker no longer needs the process", keep_process=False)
            self.transport.close()

    def notify(self, call_id: int | None, frame: JsonRpcMessage) -> None:
        """Relay a notification. Progress and log messages are dropped while the connection is congested."""
        if (
            frame.method not in (constants.PROGRESS, constants.LOG)
            or self.transport.get_write_buffer_size() <= MAX_UNREAD_BYTES
        ):
            relayed = service_host.RelayedMessage(call_id, frame.method or "", frame.params)
            self._send(jsonrpc.encode_notification(service_host.NOTIFY, service_host.to_params(relayed)))

    async def request_input(self, call_id: int, method: str, params: RawFields) -> JsonRpcMessage:
        id = next(self._ids)
        response_future = self._input_requests[b"%d" % id] = asyncio.get_running_loop().create_future()
        try:
            if self._handler:
                self._send(
                    jsonrpc.encode_request(
                        id,
                        service_host.INPUT_REQUEST,
                        service_host.to_params(service_host.RelayedMessage(call_id, method, params)),
                    )
                )
                frame: JsonRpcMessage = await response_future
                if jsonrpc.decode_field(frame.error, "code") != service_host.NO_CLIENT_ERROR_CODE:
                    return frame
            raise UpstreamError(Reason.NO_INPUT, "no client can receive this input request")
        finally:
            del self._input_requests[b"%d" % id]
            if response_future.cancelled():
                self._send(encode_cancellation(id))

    def close(self, detail: str) -> None:
        """Cancel the active calls, send `detail` to the broker and close the connection."""
        self._send(jsonrpc.encode_notification(service_host.BYE, {"cause": self._mask_text(detail)}))
        self._finish(detail)
        self.transport.close()

    def _start_request(self, handler: RequestHandler, frame: JsonRpcMessage, message: dict[str, Any]) -> None:
        id = bytes(frame.id)
        if id in self._requests and not self._requests[id].done():
            self.close("the broker used the id of a request in flight")
        elif len(self._requests) >= MAX_LINK_REQUESTS:
            self._send_failure(frame, Reason.UNAVAILABLE, f"{MAX_LINK_REQUESTS} requests are in flight")
        else:
            task = self._requests[id] = asyncio.create_task(self._serve_request(handler, frame, message))
            task.add_done_callback(lambda _: self._requests.get(id) is task and self._requests.pop(id))

    async def _serve_request(self, handler: RequestHandler, frame: JsonRpcMessage, message: dict[str, Any]) -> None:
        try:
            self._send(await handler.handle_request(frame, message))
        except RpcError as error:
            self._send(jsonrpc.encode_error(frame.id, error))
        except LeverError as error:
            reason = error.reason if isinstance(error, UpstreamError) else Reason.UNAVAILABLE
            self._send_failure(frame, reason, " ".join(filter(None, (error.message, error.hint))))
        except Exception:
            _log.exception("a request failed")
            self._send_failure(frame, Reason.OUTCOME_UNKNOWN, "lever failed; see `lever logs` there")

    def _reject_line(self, line: bytes, error: RpcError) -> None:
        with contextlib.suppress(ValueError):
            if (frame := jsonrpc.decode_message(line)).id and frame.method:
                self._send(jsonrpc.encode_error(frame.id, error))
                return
        self.close(error.message)

    def _send_failure(self, frame: JsonRpcMessage, reason: Reason, detail: str) -> None:
        self._send(
            jsonrpc.encode_notification(
                service_host.FAILED, {"id": frame.id, "reason": reason, "cause": self._mask_text(detail)}
            )
        )

    def _send_heartbeat(self) -> None:
        health_error = self._handler.health_error if self._handler else None
        self._send(
            jsonrpc.encode_notification(
                service_host.HEARTBEAT, {"trouble": health_error and self._mask_text(health_error)}
            )
        )

    def _mask_text(self, text: str) -> str:
        return self._mask(text.encode(errors="backslashreplace")).decode(errors="replace")

    def _send(self, message: bytes) -> None:
        if not self._handler:
            return
        if self.transport.get_write_buffer_size() > MAX_UNSENT_BYTES + MAX_MESSAGE_BYTES * 2:
            self._abort("the broker is not reading")
        else:
            self.send_line(message)

    def _abort(self, detail: str) -> None:
        abort_transport(self.transport)
        self._finish(detail)

    def _finish(self, detail: str, *, keep_process: bool = True) -> None:
        handler, self._handler = self._handler, None
        if handler:
            self._heartbeat.stop()
            for task in self._requests.values():
                task.cancel()
            for input_request in self._input_requests.values():
                if not input_request.done():
                    input_request.set_exception(UpstreamError(Reason.NO_INPUT, detail))
            handler.on_disconnect(detail, keep_process=keep_process)
