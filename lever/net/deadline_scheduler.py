"""Deadlines that are set and cleared on every request and rarely expire.

An event loop timer costs more than the rest of a small call, so all deadlines share one and expire up to a tick
late.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_TICK_INTERVAL_SECONDS = 0.1


class DeadlineScheduler(Generic[T]):
    """Calls `on_expiry` with each key whose deadline has passed. A key has at most one deadline."""

    def __init__(self, on_expiry: Callable[[T], None]) -> None:
        self._on_expiry = on_expiry
        self._deadlines: dict[T, float] = {}
        self._is_tick_scheduled = False

    def set_deadline(self, key: T, timeout_seconds: float) -> None:
        self._deadlines[key] = time.monotonic() + timeout_seconds
        if not self._is_tick_scheduled:
            self._schedule_tick()

    def clear_deadline(self, key: T) -> None:
        self._deadlines.pop(key, None)

    def _schedule_tick(self) -> None:
        self._is_tick_scheduled = True
        asyncio.get_running_loop().call_later(_TICK_INTERVAL_SECONDS, self._expire_deadlines)

    def _expire_deadlines(self) -> None:
        self._is_tick_scheduled = False
        if self._deadlines:
            self._schedule_tick()
        now = time.monotonic()
        for key in [key for key, deadline in self._deadlines.items() if deadline <= now]:
            if self._deadlines.pop(key, None) is not None:
                self._on_expiry(key)
