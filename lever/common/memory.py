"""Memory settings for a long-running process that forwards messages."""

import asyncio
import ctypes
import gc

from lever.common.limits import MIB
from lever.common.limits.net import GC_THRESHOLD_BYTES, TRIM_INTERVAL_SECONDS

_REUSED_BYTES = 16 * MIB


def tune_memory() -> None:
    """Tune the allocator and the garbage collector. Call once, after start-up."""
    # glibc keeps freed blocks up to the largest size that it has freed, and returns others to the kernel. Freeing one
    # large block first spares each large message its page faults. The block is never touched, so it costs nothing.
    bytes(_REUSED_BYTES)
    gc.freeze()  # objects created at start-up are permanent and need not be scanned again


class GcTrigger:
    """Triggers garbage collection by the total size of finished requests.

    A cancelled or failed request can remain in a reference cycle through its traceback. Python collects by object
    count, not size, so an agent could accumulate large requests that no longer count against its quota.
    """

    def __init__(self) -> None:
        self._released_bytes = 0
        self._timer: asyncio.Handle | None = None

    def record_released_bytes(self, size: int) -> None:
        loop = asyncio.get_running_loop()
        self._released_bytes += size
        if self._released_bytes >= GC_THRESHOLD_BYTES:
            self._released_bytes = 0
            loop.call_soon(gc.collect)  # once the request's task is over
        if self._timer is None:
            self._timer = loop.call_later(TRIM_INTERVAL_SECONDS, self._collect_garbage)

    def _collect_garbage(self) -> None:
        self._released_bytes, self._timer = 0, None
        gc.collect()


async def trim_memory_periodically() -> None:
    """Periodically return freed blocks to the kernel, so that one burst does not keep the process large."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it
    while trim:
        await asyncio.sleep(TRIM_INTERVAL_SECONDS)
        trim(0)
