"""A FIFO lock that serves the owner first, and whose waiters leave the queue when they are cancelled."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

from lever.captool import Call, Refused
from lever_tool_whisper.limits import CANCEL_POLL_INTERVAL_SECONDS


class PriorityLock:
    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._sequence = itertools.count()
        self._is_locked = False
        self.waiting: set[tuple[bool, int]] = set()

    @contextlib.contextmanager
    def acquire(self, call: Call, *, high_priority: bool = False) -> Iterator[None]:
        with self._condition:
            queue_key = (not high_priority, next(self._sequence))
            self.waiting.add(queue_key)
            while not call.cancelled and (self._is_locked or min(self.waiting) != queue_key):
                self._condition.wait(CANCEL_POLL_INTERVAL_SECONDS)
            self.waiting.remove(queue_key)
            if call.cancelled:
                raise Refused("cancelled: The call was cancelled.")
            self._is_locked = True
        try:
            yield
        finally:
            with self._condition:
                self._is_locked = False
                self._condition.notify_all()
