"""The registry of the broker's process groups, which ensures that none outlives the broker.

Each group is registered with the watchdog, which terminates it when the broker dies, and is written to disk in case
the watchdog also dies. An id read from disk may have been reused by an unrelated process, so it is signalled only
after its identity is verified.
"""

import asyncio
import contextlib
import os
import resource
import secrets
import subprocess
import sys
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, cast

from lever.common.files import ensure_private_directory
from lever.common.limits.processes import (
    KILL_TIMEOUT_SECONDS,
    PS_TIMEOUT_SECONDS,
    TERMINATE_GRACE_SECONDS,
    WATCHDOG_RESTART_DELAY_SECONDS,
)
from lever.sandbox.process import watchdog

PROC_DIRECTORY = Path("/proc")


def reap_in_thread(process: "subprocess.Popen[bytes]") -> asyncio.Future[int]:
    """Reap `process` in a dedicated thread, which works on every system and event loop. Return a future of its exit
    code.
    """
    loop = asyncio.get_running_loop()
    exited: asyncio.Future[int] = loop.create_future()

    def wait_for_exit() -> None:
        code = process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(exited.set_result, code)

    threading.Thread(target=wait_for_exit, name=f"wait-{process.pid}", daemon=True).start()
    return exited


@contextlib.contextmanager
def tag_child_processes() -> Iterator[int]:
    """Yield a tag that every process started inside the block, and each of its descendants, inherits."""
    with contextlib.ExitStack() as exit_stack:
        process_tag = watchdog.NO_TAG
        if sys.platform == "linux":
            original_limits, new_tag = resource.getrlimit(watchdog.TAG_RLIMIT), 1 << 62 | secrets.randbits(62)
            with contextlib.suppress(OSError, ValueError):  # the hard limit is lower, or a container forbids it
                resource.setrlimit(watchdog.TAG_RLIMIT, (new_tag, original_limits[1]))
                exit_stack.callback(resource.setrlimit, watchdog.TAG_RLIMIT, original_limits)
                process_tag = new_tag
        yield process_tag


async def terminate_groups(groups: Collection[int], tags: Collection[int]) -> None:
    for delay_seconds in watchdog.terminate_process_groups(groups, tags, TERMINATE_GRACE_SECONDS, KILL_TIMEOUT_SECONDS):
        await asyncio.sleep(delay_seconds)


class ProcessGroupRegistry:
    """Tracks the active groups in memory, in the watchdog, and as one file each in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tags: dict[int, int] = {}  # by group
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._closing = False

    async def open(self) -> None:
        records = list(ensure_private_directory(self._directory).iterdir())
        await terminate_groups(*await asyncio.to_thread(_find_orphaned_groups, records))
        for path in records:
            path.unlink(missing_ok=True)
        self._watchdog_task = asyncio.create_task(self._supervise_watchdog(self._start_watchdog()))

    async def close(self) -> None:
        self._closing = True
        if self._watchdog is not None:
            self._watchdog.kill()
            await self._watchdog_task

    async def add(self, group: int, tag: int) -> None:
        """Record a group whose leader has just started."""
        self._tags[group] = tag
        self._notify_watchdog(b"+%d %d\n" % (group, tag))
        start_time = await asyncio.to_thread(_read_start_time, group)
        with contextlib.suppress(OSError):  # on a full disk, the watchdog still tracks the group
            (self._directory / str(group)).write_text(f"{_read_boot_id()}\n{start_time or ''}\n{tag}")

    def remove(self, group: int) -> None:
        self._tags.pop(group, None)
        self._notify_watchdog(b"-%d\n" % group)
        with contextlib.suppress(OSError):
            (self._directory / str(group)).unlink()

    def _start_watchdog(self) -> "subprocess.Popen[bytes]":
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, str(TERMINATE_GRACE_SECONDS)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        os.set_blocking(cast(IO[bytes], self._watchdog.stdin).fileno(), False)
        for group_and_tag in self._tags.items():
            self._notify_watchdog(b"+%d %d\n" % group_and_tag)
        return self._watchdog

    async def _supervise_watchdog(self, process: "subprocess.Popen[bytes]") -> None:
        while True:
            await asyncio.shield(reap_in_thread(process))
            cast(IO[bytes], process.stdin).close()
            if not self._closing:
                await asyncio.sleep(WATCHDOG_RESTART_DELAY_SECONDS)
            if self._closing:
                return
            with contextlib.suppress(OSError):  # out of processes or descriptors: retry
                process = self._start_watchdog()

    def _notify_watchdog(self, line: bytes) -> None:
        if self._watchdog is None or self._watchdog.stdin is None or self._watchdog.stdin.closed:
            return
        try:
            os.write(self._watchdog.stdin.fileno(), line)
        except OSError:  # the watchdog is dead or blocked; its replacement receives the full state
            self._watchdog.kill()


def _find_orphaned_groups(records: list[Path]) -> tuple[list[int], list[int]]:
    """Return the recorded groups whose leader still runs, and the tags of all groups from this boot."""
    groups, tags = [], []
    for record in records:
        with contextlib.suppress(OSError, ValueError):
            group = int(record.name)
            boot_id, start_time, tag = record.read_text().split("\n")
            if boot_id == _read_boot_id():
                tags.append(int(tag))
                if group > 1 and start_time == _read_start_time(group):
                    groups.append(group)
    return groups, tags


def _read_boot_id() -> str:
    """Return the boot id. Linux measures process start times from boot."""
    try:
        return (PROC_DIRECTORY / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _read_start_time(pid: int) -> str | None:
    try:
        if PROC_DIRECTORY.is_dir():
            return (PROC_DIRECTORY / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        command = ["/bin/ps", "-o", "lstart=", "-p", str(pid)]
        return subprocess.check_output(command, env={"TZ": "UTC"}, text=True, timeout=PS_TIMEOUT_SECONDS).strip()
    except (OSError, IndexError, subprocess.SubprocessError):
        return None
