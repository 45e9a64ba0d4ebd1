"""Fair scheduling: prevent one peer from slowing the others on the server's single thread.

A request costs one unit plus one per `COST_UNIT_BYTES` transferred or, if greater, one per `COST_UNIT_SECONDS` of
CPU time. A peer's *load* is its concurrent requests times its average cost per request. While a peer's load is
several times the lowest active load, it is throttled to `THROTTLED_UNITS_PER_SECOND`. Requests are delayed, never
rejected, and a lone peer or peers of similar load are never throttled.
"""

import time
import types
from collections.abc import Awaitable, Callable, Generator, Hashable
from typing import Any, TypeVar

from lever.common.limits import net as limits

T = TypeVar("T")


class PeerUsage:
    """One peer's resource usage. The server adds the bytes it sends to `uncharged_bytes`."""

    def __init__(self) -> None:
        self.uncharged_bytes = 0
        self.uncharged_seconds = 0.0
        self.connections: set[Hashable] = set()  # these three cover the current window
        self.request_count = 0
        self.cost_units = 0.0
        self.load = self.last_request_at = self.next_allowed_at = 0.0
        self.is_throttled = False

    @types.coroutine
    def run_timed(self, handler: Callable[[T], Awaitable[None]], request: T) -> Generator[Any, None, None]:
        """Await `handler(request)` and charge its CPU time, excluding time spent waiting."""
        start = time.thread_time()
        coroutine, error = handler(request).__await__(), None
        while True:
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration:
                return
            finally:
                error = None
                self.uncharged_seconds += time.thread_time() - start
            try:
                yield awaited
            except BaseException as thrown:  # a cancellation, which is forwarded to the handler
                error = thrown
            start = time.thread_time()


class FairScheduler:
    def __init__(self) -> None:
        self.is_contended = False  # whether several peers are active, so that CPU time is worth measuring
        self._active_peers: set[PeerUsage] = set()
        self._window_end = 0.0

    def schedule_request(self, usage: PeerUsage, connection: Hashable, size: int, now: float) -> float:
        """Count a request of `size` bytes and return its delay in seconds."""
        # the uncharged cost accrued slowly
        if now - max(usage.last_request_at, usage.next_allowed_at) > limits.ACTIVE_WINDOW_SECONDS:
            usage.uncharged_bytes, usage.uncharged_seconds = 0, 0.0
        units = max(
            1 + (size + usage.uncharged_bytes) / limits.COST_UNIT_BYTES,
            usage.uncharged_seconds / limits.COST_UNIT_SECONDS,
        )
        usage.uncharged_bytes, usage.uncharged_seconds, usage.last_request_at = 0, 0.0, now
        usage.connections.add(connection)
        usage.request_count += 1
        usage.cost_units += units
        if now >= self._window_end or usage not in self._active_peers:
            self._active_peers.add(usage)
            self._update_loads(now)
        if not usage.is_throttled:
            return 0.0
        start = max(usage.next_allowed_at, now - limits.THROTTLED_BURST_SECONDS)
        usage.next_allowed_at = start + units / limits.THROTTLED_UNITS_PER_SECOND
        return max(start - now, 0.0)

    def _update_loads(self, now: float) -> None:
        window_ended = now >= self._window_end
        for usage in list(self._active_peers):
            load = (
                len(usage.connections) * usage.cost_units / usage.request_count if usage.request_count else usage.load
            )
            # Load decays slowly, because a throttled peer uses fewer connections per window.
            usage.load = max(load, usage.load * (limits.LOAD_DECAY_FACTOR if window_ended else 1))
            if window_ended:
                usage.connections, usage.request_count, usage.cost_units = set(), 0, 0.0
            if now - max(usage.last_request_at, usage.next_allowed_at) > limits.ACTIVE_WINDOW_SECONDS:
                usage.load, usage.is_throttled = 0.0, False
                self._active_peers.remove(usage)
        if window_ended:
            self._window_end = now + limits.LOAD_UPDATE_INTERVAL_SECONDS
        self.is_contended = len(self._active_peers) > 1
        min_load = min(usage.load for usage in self._active_peers)
        for usage in self._active_peers:
            usage.is_throttled = usage.load > min_load * limits.THROTTLE_LOAD_RATIO
