"""Detect a connection that drops all packets, which TCP alone takes many minutes to do."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable

from lever.common.limits.service_host import HEARTBEAT_INTERVAL_SECONDS, MAX_MISSED_HEARTBEATS

HEARTBEAT_TIMEOUT_MESSAGE = f"no data was received for {HEARTBEAT_INTERVAL_SECONDS * MAX_MISSED_HEARTBEATS:g} s"


class Heartbeat:
    """Counts intervals instead of elapsed time, so that a stall of this process is not mistaken for a peer timeout."""

    def __init__(self, send_heartbeat: Callable[[], None], on_timeout: Callable[[], None]) -> None:
        self._send_heartbeat, self._on_timeout = send_heartbeat, on_timeout
        self._missed_count = 0
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_INTERVAL_SECONDS, self._on_tick)

    def record_activity(self) -> None:
        """Reset the missed count. Any byte counts, since a large message on a slow link delays the heartbeats behind
        it.
        """
        self._missed_count = 0

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _on_tick(self) -> None:
        self._missed_count += 1
        if self._missed_count > MAX_MISSED_HEARTBEATS:
            self._on_timeout()
        else:
            self.start()
            self._send_heartbeat()


def abort_transport(transport: asyncio.Transport) -> None:
    """Reset the connection. After a normal close, the kernel would keep trying to deliver buffered data."""
    if not transport.is_closing() and (sock := transport.get_extra_info("socket")):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()
