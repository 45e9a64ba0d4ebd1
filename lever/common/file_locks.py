"""File locks. The kernel releases a lock when its process exits, so unlike a pid file it is never stale."""

import contextlib
import errno
import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lever.common.errors import LeverError

_LOCK_POLL_INTERVAL_SECONDS = 0.02
# From a file system that cannot lock a directory, such as NFS. The lock file then excludes other writers by itself.
_FLOCK_UNSUPPORTED = (errno.EBADF, errno.ENOLCK, errno.EOPNOTSUPP)

# The layout of C's `struct flock`, and the indexes of its lock type and pid fields.
_FLOCK_FORMAT, _TYPE_INDEX, _PID_INDEX = ("hhqqi4x", 0, 4) if sys.platform == "linux" else ("qqihh", 3, 2)


class LockHeldError(LeverError):
    """Another process held the lock at `path` for the whole timeout."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message, "Wait for it to finish, then try again.")
        self.path = path


def wait_until(condition: Callable[[], bool], timeout_seconds: float) -> bool:
    """Poll `condition` until it is true. Return False if `timeout_seconds` elapses first."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_LOCK_POLL_INTERVAL_SECONDS)
    return True


@contextlib.contextmanager
def acquire_file_lock(path: Path, timeout_seconds: float) -> Iterator[int]:
    """Lock `path`, waiting at most `timeout_seconds`, and yield its file descriptor."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not wait_until(lambda: _try_lock(descriptor), timeout_seconds):
            raise LockHeldError(path, f"process {get_lock_holder_pid(path)} holds {path}")
        yield descriptor
    finally:
        os.close(descriptor)


def get_lock_holder_pid(path: Path) -> int | None:
    """Return the pid that holds the lock, or None. The pid is not positive if the process is in another namespace."""
    query = [0] * 5
    query[_TYPE_INDEX] = fcntl.F_WRLCK
    try:
        with path.open("rb") as file:
            lock_info = struct.unpack(
                _FLOCK_FORMAT, fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(_FLOCK_FORMAT, *query))
            )
    except FileNotFoundError:
        return None
    return None if lock_info[_TYPE_INDEX] == fcntl.F_UNLCK else int(lock_info[_PID_INDEX])


@contextlib.contextmanager
def lock_directory(path: Path, timeout_seconds: float) -> Iterator[None]:
    """Hold an exclusive `flock` on the directory `path`. Unlike a lock file, it survives deletion of the contents."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not wait_until(lambda: _try_flock(descriptor, fcntl.LOCK_EX), timeout_seconds):
            raise LockHeldError(path, f"another process holds the lock on {path}")
        yield
    finally:
        os.close(descriptor)


def is_directory_locked(path: Path) -> bool:
    """Return whether a process is inside `lock_directory(path)`."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        return not _try_flock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _try_flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
    return True


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
