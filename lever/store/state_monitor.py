"""Detects that the state was deleted or replaced under the process that has it open.

Such a process would write its audit records and revocations to unlinked files, and no command could reach it. After
the first failed check, every later one fails too.
"""

import asyncio
import contextlib
import math
import os
import secrets
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path

from lever.common.limits.store import STATE_CHECK_SECONDS, STATE_POLL_SECONDS
from lever.store.audit.retention import get_last_id
from lever.store.database import StoreError, execute, get_wal_path, set_lock_waiting
from lever.store.state_paths import StatePaths

_APPLICATION_ID_OFFSET, _APPLICATION_ID_BYTES = 68, 4  # in SQLite's file header


class StateLostError(StoreError):
    """A state file is no longer the one that this process opened."""


class StateMonitor:
    """Close it after the database: closing any descriptor of a file drops the process's POSIX locks on it."""

    def __init__(self) -> None:
        self._inodes: dict[str, tuple[int, int] | None] = {}
        self._database: _DatabaseMonitor | None = None
        self._checked_at = -math.inf
        self._lost_path: str | None = None

    def track_files(self, paths: Iterable[Path]) -> None:
        """Require each of `paths` to keep its inode. One that does not exist is tracked from when it does."""
        self._inodes |= {str(path): _get_inode(str(path)) for path in paths}

    def track_store(self, state_paths: StatePaths, db: sqlite3.Connection) -> None:
        """Track the keys, the lock and both databases, and detect that `db` is overwritten in place."""
        self.track_files(
            [
                state_paths.database,
                get_wal_path(state_paths.database),
                state_paths.keys,
                state_paths.lock_file,
                state_paths.evidence,
            ]
        )
        self._database = _DatabaseMonitor(state_paths.database, db)

    def check_state(self) -> None:
        """Raise StateLostError if a tracked file was deleted, replaced or overwritten."""
        self._lost_path = self._lost_path or self._find_lost_path()
        if self._lost_path:
            raise StateLostError(
                f"{self._lost_path} was deleted or replaced while in use, so lever stopped serving",
                "Restore the state from a backup if that was not intended, then start lever again.",
            )
        self._checked_at = time.monotonic()

    def check_state_throttled(self) -> None:
        """Run `check_state` at most once in STATE_CHECK_SECONDS, for the call path."""
        if self._lost_path or time.monotonic() - self._checked_at > STATE_CHECK_SECONDS:
            self.check_state()

    async def wait_until_stopped(self, stopping: asyncio.Event) -> None:
        """Return when `stopping` is set, or raise StateLostError."""
        while not stopping.is_set():
            if self._database and not self._lost_path and self._database.has_lost_records():
                self._lost_path = str(self._database.path)
            self.check_state()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STATE_POLL_SECONDS):
                    await stopping.wait()

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _find_lost_path(self) -> str | None:
        for path, expected_inode in self._inodes.items():
            inode = _get_inode(path)
            if expected_inode is None:
                self._inodes[path] = inode
            elif inode != expected_inode:
                return path
        return str(self._database.path) if self._database and self._database.is_overwritten() else None


class _DatabaseMonitor:
    """Detects `cp` and `truncate`, which keep the inode, by a random `application_id` that is new at each start."""

    def __init__(self, path: Path, db: sqlite3.Connection) -> None:
        self.path = path
        self._db = db
        self._last_id = get_last_id(db)
        self._descriptor = os.open(path, os.O_RDONLY)
        nonce = secrets.randbits(31)
        self._nonce = nonce.to_bytes(_APPLICATION_ID_BYTES, "big")
        set_lock_waiting(db, False)
        with contextlib.suppress(StoreError):  # a full disk must not prevent the start
            execute(db, f"PRAGMA application_id = {nonce}")
            execute(db, "PRAGMA wal_checkpoint(PASSIVE)")
        set_lock_waiting(db, True)
        self._expected_id = self._read_application_id()  # a reader can delay the checkpoint of the nonce

    def is_overwritten(self) -> bool:
        application_id = self._read_application_id()
        if application_id == self._nonce:
            self._expected_id = application_id
        return application_id != self._expected_id

    def has_lost_records(self) -> bool:
        """Return whether the last audit id has decreased, as it does when a copy from this same run is restored."""
        previous_id = self._last_id
        with contextlib.suppress(StoreError):
            self._last_id = get_last_id(self._db)
        return self._last_id < previous_id

    def close(self) -> None:
        os.close(self._descriptor)

    def _read_application_id(self) -> bytes:
        return os.pread(self._descriptor, _APPLICATION_ID_BYTES, _APPLICATION_ID_OFFSET)


def _get_inode(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
