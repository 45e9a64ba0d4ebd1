"""The broker's transport to a service host. No data is sent or read until the peer's key matches its fingerprint."""

import asyncio
from collections.abc import Callable

from lever.auth.pki.pinned_keys import LinkKey, get_peer_fingerprint
from lever.common.errors import LeverError, Reason
from lever.common.limits.service_host import HANDSHAKE_TIMEOUT_SECONDS, MAX_ERROR_MESSAGE_CHARS
from lever.config.schema import ServiceHostConfig
from lever.net.heartbeat import HEARTBEAT_TIMEOUT_MESSAGE, Heartbeat, abort_transport
from lever.net.http_client import describe_connection_error
from lever.protocol import jsonrpc, service_host
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.upstream.mcp.transport.base import LogFunction, MaskFunction, parse_request_id
from lever.upstream.mcp.transport.multiplexed import JsonLinesTransport

_FORWARDED_REASONS = (Reason.UNAVAILABLE, Reason.NO_INPUT, Reason.TOO_LARGE)
_HEARTBEAT_MESSAGE, _BYE_MESSAGE = (
    jsonrpc.encode_notification(service_host.HEARTBEAT),
    jsonrpc.encode_notification(service_host.BYE),
)


class ServiceHostTransport(JsonLinesTransport):
    def __init__(
        self, remote: ServiceHostConfig, key: LinkKey, log_message: LogFunction, mask_text: MaskFunction
    ) -> None:
        super().__init__(log_message, mask_text)
        self.on_health_change: Callable[[str | None], None] = lambda health_error: None
        self.name = f"the service host {remote.name}"
        self._remote, self._key = remote, key
        self._peer_fingerprint: str | None = None
        self._has_received_data = False
        self._health_error: str | None = None
        self._heartbeat = Heartbeat(
            lambda: self.post(_HEARTBEAT_MESSAGE),
            lambda: self._abort_link(f"the connection to {self.name} was lost: {HEARTBEAT_TIMEOUT_MESSAGE}"),
        )

    async def connect(self) -> None:
        remote = self._remote
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: self, remote.host, remote.port, ssl=self._key.client_context)
        except OSError as error:
            message = (
                f"cannot reach {self.name} at {remote.host} port {remote.port}: {describe_connection_error(error)}."
            )
            raise LeverError(message, "Check that `lever service-host serve` runs there, and its `listen`.") from None
        if self._peer_fingerprint != remote.fingerprint:
            raise LeverError(
                f"{self.name} presented the key {self._peer_fingerprint}, which is not its `fingerprint` in the "
                "config.",
                "Run `lever service-host pair` there to see its fingerprint; if it is this one, correct the config.",
            )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._peer_fingerprint = get_peer_fingerprint(transport)
        if self._peer_fingerprint == self._remote.fingerprint:
            self._heartbeat.start()
        else:
            self._abort_link("the service host presented a different key")

    def data_received(self, data: bytes) -> None:
        if not self.closed.done():
            self._has_received_data = True
            self._heartbeat.record_activity()
            super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        pairing_hint = f"Run `lever service-host pair {self._key.fingerprint}` there."
        self._abort_link(
            f"{self.name} closed the connection"
            if self._has_received_data
            else f"{self.name} rejected this broker. {pairing_hint}"
        )

    def close(self, reason: str = "closed by lever") -> None:
        """Close gracefully, which lets the service host stop the process."""
        if not self.closed.done():
            self.post(_BYE_MESSAGE)
        self._heartbeat.stop()
        super().close(reason)

    def _abort_link(self, reason: str) -> None:
        """Close and discard unsent data, so that a call reported as lost cannot arrive when the network recovers."""
        if not self.closed.done():
            abort_transport(self.transport)
            self.close(reason)

    def _dispatch_frame(self, frame: JsonRpcMessage, message: bytes) -> None:
        if frame.method == service_host.HEARTBEAT:
            if (health_error := self._get_remote_message(frame, "trouble")) != self._health_error:
                self._health_error = health_error
                self.on_health_change(health_error)
        elif frame.method == service_host.BYE:
            self._abort_link(self._get_remote_message(frame, "cause") or f"{self.name} closed the connection")
        elif frame.method == service_host.FAILED:
            reported_reason = jsonrpc.decode_field(frame.params, "reason")
            reason = Reason(reported_reason) if reported_reason in _FORWARDED_REASONS else Reason.OUTCOME_UNKNOWN
            self._fail_requests(
                [parse_request_id(jsonrpc.decode_field(frame.params, "id"))],
                reason,
                self._get_remote_message(frame, "cause") or self.name,
            )
        else:
            super()._dispatch_frame(frame, message)

    def _get_remote_message(self, frame: JsonRpcMessage, key: str) -> str | None:
        text = jsonrpc.decode_field(frame.params, key)
        return f"{self.name} says: {text[:MAX_ERROR_MESSAGE_CHARS]}" if isinstance(text, str) else None
