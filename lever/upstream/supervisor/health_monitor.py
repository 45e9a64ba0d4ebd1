"""Refresh a connected tool's listing, and detect when a degraded tool recovers."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from lever.common.backoff import get_backoff_delay
from lever.common.errors import LeverError, format_error_line
from lever.common.limits import calls as limits
from lever.common.limits.upstream import (
    IDLE_RELIST_INTERVAL_SECONDS,
    LIVENESS_IDLE_THRESHOLD_SECONDS,
    MAX_SPURIOUS_CHANGE_NOTIFICATIONS,
)
from lever.config.schema import ToolConfig
from lever.protocol import jsonrpc
from lever.upstream.mcp.client import UpstreamClient, UpstreamRpcError
from lever.upstream.mcp.listing import ToolListing, read_listing
from lever.upstream.mcp.transport.base import HttpRejectedError, UpstreamError


class HealthMonitor:
    """`on_listing` receives each listing and whether the tool announced it, and returns whether it changed.

    `pending_refresh` is set from a change notification until the new listing is read.
    """

    def __init__(
        self,
        on_listing: Callable[[ToolListing, bool], bool],
        on_health_change: Callable[[], None],
        get_tool: Callable[[], ToolConfig],
    ) -> None:
        self.pending_refresh: asyncio.Future[None] | None = None
        self.health_error: str | None = None
        self._on_listing, self._on_health_change = on_listing, on_health_change
        self._get_tool = get_tool  # a reload can change its timeout
        self._unchanged_read_count = 0  # consecutive reads, without a pause, that found no change
        self._unresponsive_since: float | None = None
        self._was_announced = False
        self._wake = asyncio.Event()

    def refresh_listing(self, *, was_announced: bool = False) -> None:
        self._was_announced |= was_announced
        self._wake.set()
        if self.pending_refresh is None and self._unchanged_read_count < MAX_SPURIOUS_CHANGE_NOTIFICATIONS:
            self.pending_refresh = asyncio.get_running_loop().create_future()

    def schedule_liveness_check(self, upstream: UpstreamClient) -> None:
        """After a call is abandoned, check that the tool still responds if it has also been idle."""
        if time.monotonic() - upstream.transport.last_message_at > LIVENESS_IDLE_THRESHOLD_SECONDS:
            self._wake.set()

    def set_health_error(self, message: str | None) -> None:
        if message != self.health_error:
            if self.health_error is None or message is None:
                self._wake.set()
            self.health_error = message
            self._on_health_change()

    async def run(self, upstream: UpstreamClient, interval_seconds: float | None) -> None:
        """Read the listing on request, and also every `interval_seconds`."""
        failure_count = 1
        while True:
            retry_delay_seconds = get_backoff_delay(
                failure_count, limits.HEALTH_RETRY_INITIAL_SECONDS / 2, limits.RESTART_DELAY_MAX_SECONDS / 2
            )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    self._wake.wait(), retry_delay_seconds if self.health_error else interval_seconds
                )
            self._wake.clear()
            await self._read_listing(upstream)
            failure_count = failure_count + 1 if self.health_error else 0
            has_spurious_notifications = self._unchanged_read_count >= MAX_SPURIOUS_CHANGE_NOTIFICATIONS
            await asyncio.sleep(
                IDLE_RELIST_INTERVAL_SECONDS if has_spurious_notifications else limits.RELIST_DELAY_SECONDS
            )
            if not self._wake.is_set():
                self._unchanged_read_count = 0

    def release_waiters(self) -> None:
        """Release the tasks that are waiting for a listing."""
        if self.pending_refresh:
            self.pending_refresh.set_result(None)
        self.pending_refresh = None

    async def _read_listing(self, upstream: UpstreamClient) -> None:
        was_announced, self._was_announced = self._was_announced, False
        pending_refresh, started_at = self.pending_refresh, time.monotonic()
        try:
            async with asyncio.timeout(limits.HEALTH_PROBE_TIMEOUT_SECONDS):
                listing = await read_listing(upstream)
        except TimeoutError:
            self.set_health_error(
                f"the server did not return its listing within {limits.HEALTH_PROBE_TIMEOUT_SECONDS:g} s"
            )
            self._close_if_unresponsive(upstream, started_at)
        except LeverError as error:
            self.set_health_error(format_error_line(error))
            if not self._get_tool().command and _is_server_replaced(error):
                upstream.close(self.health_error or "")
        else:
            self.set_health_error(None)
            self._unchanged_read_count = (
                0 if self._on_listing(listing, was_announced) else self._unchanged_read_count + 1
            )
        if pending_refresh and not upstream.closed.done():  # otherwise waiters keep waiting for the next run
            self.release_waiters()
            if self._was_announced:  # it changed again during the read
                self.refresh_listing()

    def _close_if_unresponsive(self, upstream: UpstreamClient, requested_at: float) -> None:
        """Close a server that is unresponsive beyond the call timeout. A single-threaded server is unresponsive during
        a call.
        """
        if self._unresponsive_since is None or self._unresponsive_since < upstream.transport.last_message_at:
            self._unresponsive_since = max(requested_at, upstream.transport.last_message_at)
        idle_seconds = time.monotonic() - self._unresponsive_since
        if self._get_tool().command and idle_seconds > self._get_tool().timeout:
            upstream.close(f"the server has not responded for {idle_seconds:.0f} s")


def _is_server_replaced(error: LeverError) -> bool:
    """Return whether `error` shows that a different server is responding. A busy or degraded one keeps its session and
    calls.
    """
    if isinstance(error, UpstreamRpcError):
        return bool(jsonrpc.decode_field(error.frame.error, "code") != jsonrpc.INTERNAL_ERROR)
    return not error.is_transient if isinstance(error, HttpRejectedError) else not isinstance(error, UpstreamError)
