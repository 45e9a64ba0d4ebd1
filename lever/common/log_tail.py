"""Read the end of a log that is rotated as it grows, and follow it."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from lever.common.limits.cli import FOLLOW_POLL_INTERVAL_SECONDS
from lever.common.limits.processes import MAX_LOG_FILE_BYTES


def tail_log(
    path: Path, line_count: int, *, follow: bool, is_writer_active: Callable[[], bool] | None = None
) -> Iterator[str]:
    """Yield the last `line_count` lines of `path.1` and `path` together.

    With `follow`, yield every later line too, until `is_writer_active` returns false.
    """
    with contextlib.closing(_RotatingLogReader(path)) as reader:
        yield from deque(reader.read_new_lines(), maxlen=line_count)
        while follow:
            time.sleep(FOLLOW_POLL_INTERVAL_SECONDS)
            follow = is_writer_active is None or is_writer_active()
            yield from reader.read_new_lines()


class _RotatingLogReader:
    """Keeps the last two files open, to read lines written just before a rotation and to recognize the files
    afterwards.
    """

    def __init__(self, path: Path) -> None:
        self._paths_newest_first = (path, Path(f"{path}.1"))
        self._files: list[BinaryIO] = []

    def read_new_lines(self) -> Iterator[str]:
        # Check for successors first: nothing is appended to a file once it has one.
        successors = self._open_successors()
        unread = self._files[-1:] + successors
        self._files += successors
        for file in unread:
            yield from _read_lines(file)
        while len(self._files) > len(self._paths_newest_first):
            self._files.pop(0).close()

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _open_successors(self) -> list[BinaryIO]:
        """Open and return the files that are newer than those already open, oldest first."""
        successors: list[BinaryIO] = []
        for path in self._paths_newest_first:
            with contextlib.suppress(FileNotFoundError):
                file = path.open("rb")
                if any(
                    os.path.sameopenfile(file.fileno(), open_file.fileno()) for open_file in self._files + successors
                ):
                    file.close()
                    break
                successors.insert(0, file)
        return successors


def _read_lines(file: BinaryIO) -> Iterator[str]:
    if os.fstat(file.fileno()).st_size < file.tell():  # the owner emptied it
        file.seek(0)
    while line := file.readline(MAX_LOG_FILE_BYTES):
        yield line.decode(errors="replace").rstrip("\r\n")
