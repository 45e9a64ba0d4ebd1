"""The tool's end of the connection to the broker.

Anyone on the host can connect, so a connection must authenticate as the broker within a byte limit and a timeout,
and gets no response otherwise. Only one connection is ever authenticated, and the process exits when it closes.
"""

import asyncio
import io
import os
import signal
import sys
import threading

import uvloop

from lever.captool.dispatch import Dispatcher
from lever.captool.tool import Tool
from lever.common.limits import captool as limits
from lever.common.limits.net import MAX_UNREAD_BYTES
from lever.common.memory import tune_memory
from lever.net.line_protocol import LineProtocol
from lever.protocol import jsonrpc
from lever.protocol.captool import HELLO, CaptoolLaunch, compute_handshake_hmac, verify_handshake_hmac


def serve(tool: Tool, launch: CaptoolLaunch) -> None:
    """Listen until the broker's connection closes or the process receives a stop signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Standard output is the tool's log, so a print() should show at once and never fail an op.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    tune_memory()
    error = uvloop.run(_CaptoolServer(tool, launch).run())
    if error is not None:
        sys.exit(f"{tool.name}: {error}")


class _CaptoolServer:
    def __init__(self, tool: Tool, launch: CaptoolLaunch) -> None:
        self.launch = launch
        self.unauthenticated: dict[_CaptoolConnection, None] = {}  # oldest first
        self.broker: _CaptoolConnection | None = None
        self.stopping = asyncio.Event()
        self.tool = tool

    async def run(self) -> str | None:
        """Serve until stopped. Return an error message, or None."""
        loop, host, port = asyncio.get_running_loop(), self.launch.host, self.launch.port
        try:
            server = await loop.create_server(lambda: _CaptoolConnection(self), host, port)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            return f"cannot listen on {host}:{port}: {reason}. Free the port, or change the tool's `backend`."
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, self.stopping.set)
        loop.call_later(limits.BROKER_WAIT_TIMEOUT_SECONDS, self._stop_if_no_broker)
        await self.stopping.wait()
        _schedule_exit(limits.TOOL_EXIT_TIMEOUT_SECONDS)
        server.close()
        for connection in list(self.unauthenticated):
            connection.abort()
        if self.broker is None:
            return "stopped before a broker connected."
        self.broker.transport.close()
        if self.broker.dispatcher is not None:
            await self.broker.dispatcher.close()
        return None

    def _stop_if_no_broker(self) -> None:
        if self.broker is None:
            self.stopping.set()


class _CaptoolConnection(LineProtocol):
    max_line_bytes = limits.MAX_HELLO_BYTES

    def __init__(self, server: _CaptoolServer) -> None:
        super().__init__()
        self.dispatcher: Dispatcher | None = None  # set after authentication
        self._server = server
        self._unauthenticated_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        unauthenticated = self._server.unauthenticated
        if len(unauthenticated) >= limits.MAX_UNAUTHENTICATED_CONNECTIONS:
            next(iter(unauthenticated)).abort()
        unauthenticated[self] = None
        self._deadline = asyncio.get_running_loop().call_later(limits.HELLO_TIMEOUT_SECONDS, self.abort)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.dispatcher is None:
            self._unauthenticated_bytes += len(data)
            if self._unauthenticated_bytes > limits.MAX_HELLO_BYTES:
                self.abort()

    def line_received(self, line: bytes) -> None:
        if self.dispatcher is not None:
            self.dispatcher.receive(line)
        elif not self.transport.is_closing() and not self._authenticate(line):
            self.abort()

    def line_too_long(self, head: bytes, tail: bytes) -> None:
        self.abort()  # the broker never sends one, so the connection is broken

    def pause_writing(self) -> None:
        if self.dispatcher is not None:
            self.dispatcher.congested = True

    def resume_writing(self) -> None:
        if self.dispatcher is not None:
            self.dispatcher.congested = False

    def connection_lost(self, error: Exception | None) -> None:
        self._end_handshake()
        if self._server.broker is self:
            self._server.stopping.set()

    def abort(self) -> None:
        self._end_handshake()
        self.transport.abort()

    def _end_handshake(self) -> None:
        self._deadline.cancel()
        self._server.unauthenticated.pop(self, None)

    def _authenticate(self, line: bytes) -> bool:
        """Accept this connection as the broker's if `line` carries a valid handshake HMAC."""
        server, launch = self._server, self._server.launch
        try:
            frame = jsonrpc.decode_message(line)
        except ValueError:
            return False
        nonce = jsonrpc.decode_field(frame.params, "nonce")
        if server.broker is not None or frame.method != HELLO or not frame.id or not isinstance(nonce, str):
            return False
        if not verify_handshake_hmac(jsonrpc.decode_field(frame.params, "proof"), launch.secret, "broker", nonce):
            return False
        self._end_handshake()
        server.broker = self
        self.max_line_bytes = limits.MAX_CALL_BYTES
        self.transport.set_write_buffer_limits(MAX_UNREAD_BYTES)
        self.dispatcher = Dispatcher(server.tool, launch.tool, launch.instance, launch.public_key, self.send_line)
        self.send_line(jsonrpc.encode_result(frame.id, {"proof": compute_handshake_hmac(launch.secret, "tool", nonce)}))
        return True


def _schedule_exit(delay_seconds: float) -> None:
    """Exit after `delay_seconds`. Python waits for threads at exit, and a stuck op must not keep the tool alive."""
    timer = threading.Timer(delay_seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
