"""Starts the console process, and restarts it when it exits.

The broker binds the listening socket and keeps it open, but never accepts on it. No other program can therefore bind
the port during a restart and receive the session tokens of open pages.
"""

import asyncio
import logging
import socket
import sys
from pathlib import Path

from lever.common.backoff import get_backoff_delay
from lever.common.errors import LeverError
from lever.common.limits import console as limits
from lever.common.limits.net import MAX_BACKLOG_CONNECTIONS
from lever.net.http_client import describe_connection_error
from lever.net.tunnel import ReservedPorts
from lever.sandbox.process.log_file import RotatingLogFile
from lever.sandbox.process.manager import ChildProcess, ProcessManager

_log = logging.getLogger(__name__)


class _ReadinessProtocol(asyncio.Protocol):
    """Resolves `ready` when the console writes to its stdout."""

    def __init__(self) -> None:
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        if not self.ready.done():
            self.ready.set_result(None)


class ConsoleSupervisor:
    def __init__(self, process_manager: ProcessManager, reserved_ports: ReservedPorts) -> None:
        self._process_manager = process_manager
        self._reserved_ports = reserved_ports
        # No masker is needed: the process holds no credential of a tool, and logs no request.
        self._log_file = RotatingLogFile(process_manager.state_paths.get_log_path("lever.console"))
        self._lock = asyncio.Lock()
        self._listener: socket.socket | None = None
        self._process: ChildProcess | None = None
        self._restart_task: asyncio.Task[None] | None = None

    async def ensure_running(self, configured_port: int | None) -> int:
        """Start the console unless it runs on `configured_port`, and return its port. None accepts any port.

        Raises:
            LeverError: The port is in use, or the process did not start. A console on another port keeps running.
        """
        async with self._lock:
            listener = self._listener
            if listener is None or configured_port not in (None, _get_port(listener)):
                listener = self._open_listener(configured_port or 0)
                try:
                    process = await self._start_process(listener)
                except BaseException:
                    self._close_listener(listener)
                    raise
                await self._stop()
                self._listener, self._process = listener, process
                self._restart_task = asyncio.create_task(self._restart_on_exit(listener))
            else:
                await self._replace_exited_process(listener)
            return _get_port(listener)

    async def close(self) -> None:
        await self._stop()
        self._log_file.close()

    async def _stop(self) -> None:
        if self._restart_task:
            self._restart_task.cancel()
            await asyncio.wait([self._restart_task])
        if self._process:
            await self._process.stop()
        if self._listener:
            self._close_listener(self._listener)
        self._listener = self._process = self._restart_task = None

    def _open_listener(self, port: int) -> socket.socket:
        try:
            listener = socket.create_server(("127.0.0.1", port), backlog=MAX_BACKLOG_CONNECTIONS)
        except OSError as error:
            raise LeverError(
                f"the console cannot listen on 127.0.0.1 port {port}: {describe_connection_error(error)}",
                "Stop the program that uses the port, or change `broker.console_port` and run `lever reload`.",
            ) from None
        self._reserved_ports.add(_get_port(listener))
        return listener

    def _close_listener(self, listener: socket.socket) -> None:
        self._reserved_ports.discard(_get_port(listener))
        listener.close()

    async def _start_process(self, listener: socket.socket) -> ChildProcess:
        admin_socket = self._process_manager.state_paths.admin_socket.absolute()
        argv = [sys.executable, "-I", "-m", "lever.console.main", str(listener.fileno()), str(admin_socket)]
        protocol = _ReadinessProtocol()
        process = await self._process_manager.spawn(
            argv, cwd=Path("/"), env={}, log=self._log_file, protocol=protocol, fds=[listener.fileno()]
        )
        try:
            await asyncio.wait(
                [protocol.ready, process.lifecycle_task],
                timeout=limits.START_TIMEOUT_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if protocol.ready.done():
                return process
            timeout_message = f"was not ready within {limits.START_TIMEOUT_SECONDS:g} s"
            raise LeverError(
                f"the console process {process.describe_exit() if process.exited.done() else timeout_message}",
                f"See {self._log_file.path}.",
            )
        except BaseException:
            process.request_stop()
            raise

    async def _replace_exited_process(self, listener: socket.socket) -> None:
        if self._process and self._process.exited.done():
            _log.warning("restarting the console process, which %s", self._process.describe_exit())
            self._process = await self._start_process(listener)

    async def _restart_on_exit(self, listener: socket.socket) -> None:
        failure_count = 0
        while self._process:
            await asyncio.wait([self._process.exited])
            await asyncio.sleep(
                get_backoff_delay(failure_count, limits.RESTART_DELAY_SECONDS, limits.MAX_RESTART_DELAY_SECONDS)
            )
            try:
                async with self._lock:
                    await self._replace_exited_process(listener)
                failure_count = 0
            except LeverError as error:
                _log.error("%s", error.message)
                failure_count += 1


def _get_port(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
