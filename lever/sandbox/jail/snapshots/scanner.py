"""Builds the manifest of a directory, and stores the content of each file that changed since an earlier manifest.

Every directory is opened relative to its parent's descriptor with `O_NOFOLLOW`, since an agent may be writing. No
ignore file is read: an agent could edit one to hide changes, and an ignored file may be the only copy of its data.
"""

import contextlib
import os
import stat
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from lever.common.limits import runs as limits
from lever.sandbox.jail.snapshots.manifest import Manifest, Row, build_row, join_path
from lever.sandbox.jail.snapshots.repository import BlobWriter, SnapshotRepository

_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_RESERVED_NAMES = {".git": "git's own data", ".lever-state": "lever's state"}
_GENERATED_NAMES = frozenset(
    {
        "node_modules",
        "__pycache__",
        ".tox",
        ".nox",
        ".gradle",
        ".next",
        ".nuxt",
        ".turbo",
        ".parcel-cache",
        ".terraform",
    }
)
_GENERATED_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")  # in the directory
_BUILD_FILES = {"target": ("pom.xml", "Cargo.toml"), "build": ("build.gradle", "build.gradle.kts")}  # beside it
_GENERATED_REASON = "dependencies, build output or a cache"
_SECOND_NS = 10**9
# A second write within one tick of the file system's clock leaves the timestamps unchanged.
_FINE_TICK_NS, _COARSE_TICK_NS = _SECOND_NS // 50, 2 * _SECOND_NS


class _PendingFile(NamedTuple):
    directory: str
    name: str
    status: os.stat_result
    row: Row


class ScanResult(NamedTuple):
    manifest: Manifest
    read_count: int  # of files whose metadata differed from the earlier manifest


def scan_directory(
    repository: SnapshotRepository, root_fd: int, excluded: Collection[str], previous: Manifest, *, is_final: bool
) -> ScanResult:
    """Take a snapshot. The caller holds the lock on `repository`.

    Args:
        excluded: Relative paths to skip without mention, because the agent cannot write to them.
        previous: A directory that it covers stays covered, whatever marker file the agent has put in it.
        is_final: `previous` is the run's baseline, so a directory that it left out is left out again.
    """
    scanner = _Scanner(excluded, previous, previous.left_out if is_final else {})
    with open_subdirectory(root_fd, ".") as descriptor:
        scanner.scan_tree(descriptor, "", 0)
    _store_files(repository, root_fd, scanner.pending_files)
    return ScanResult(scanner.manifest, len(scanner.pending_files))


@contextlib.contextmanager
def open_subdirectory(root_fd: int, path: str) -> Iterator[int]:
    """Yield a descriptor for the relative `path`. Raises `NotADirectoryError` if any component is a symlink."""
    descriptor = os.dup(root_fd)
    try:
        for name in filter(None, path.split("/")):
            parent_fd, descriptor = descriptor, os.open(name, _DIRECTORY_FLAGS, dir_fd=descriptor)
            os.close(parent_fd)
        yield descriptor
    finally:
        os.close(descriptor)


class _Scanner:
    def __init__(self, excluded: Collection[str], previous: Manifest, left_out_before: dict[str, str]) -> None:
        self.manifest = Manifest({}, {}, time.time_ns())
        self.pending_files: list[_PendingFile] = []
        self._excluded = frozenset(excluded)
        self._special_names = {*_RESERVED_NAMES, *map(os.path.basename, excluded)}
        self._previous = previous
        self._left_out_before = left_out_before
        self._entry_count = 0

    def scan_tree(self, descriptor: int, directory: str, depth: int) -> None:
        names = os.listdir(descriptor)
        if directory not in self._previous.listings and directory and any(map(names.__contains__, _GENERATED_MARKERS)):
            self.manifest.left_out[directory] = _GENERATED_REASON
            return
        self._entry_count += len(names)
        rows, subdirectory_rows = self._read_rows(descriptor, directory, names)
        self.manifest.listings[directory] = rows
        for name, row in sorted(subdirectory_rows.items()):
            path = join_path(directory, name)
            if reason := self._find_exclusion(path, name, rows, depth):
                self.manifest.left_out[path] = reason
                continue
            try:
                child_fd = os.open(name, _DIRECTORY_FLAGS, dir_fd=descriptor)
                try:
                    self.scan_tree(child_fd, path, depth + 1)
                finally:
                    os.close(child_fd)
            except (FileNotFoundError, NotADirectoryError):  # it has just been removed or replaced
                continue
            except OSError as error:
                self.manifest.left_out[path] = f"unreadable: {error.strerror}"
            if path in self.manifest.listings:
                rows[name] = row

    def _read_rows(self, descriptor: int, directory: str, names: list[str]) -> tuple[dict[str, Row], dict[str, Row]]:
        """Return the rows of the files and of the subdirectories. This loop dominates the time of a snapshot."""
        rows, subdirectory_rows, pending_files = {}, {}, []
        previous_rows = self._previous.listings.get(directory, {})
        settled_ns = self._previous.scanned_ns - _COARSE_TICK_NS
        if not self._special_names.isdisjoint(names):
            names = [name for name in names if not self._skip_special_path(directory, name)]
        for name in names:
            try:
                status = os.lstat(name, dir_fd=descriptor)
            except FileNotFoundError:
                continue
            row, ctime_ns = previous_rows.get(name), status.st_ctime_ns
            if (
                row
                and row[3] == ctime_ns
                and row[2] == status.st_mtime_ns
                and row[1] == status.st_size
                and row[4] == status.st_ino
                and row[0] == status.st_mode
                and (ctime_ns < settled_ns or self._is_settled(ctime_ns))
            ):
                rows[name] = row
            elif stat.S_ISDIR(status.st_mode):
                subdirectory_rows[name] = build_row(status)
            else:
                rows[name] = row = build_row(status)
                pending_files.append(_PendingFile(directory, name, status, row))
        self.pending_files += pending_files
        return rows, subdirectory_rows

    def _is_settled(self, ctime_ns: int) -> bool:
        """Return whether a file system with fine timestamps has ticked between `ctime_ns` and the previous scan."""
        return bool(ctime_ns % _SECOND_NS) and ctime_ns < self._previous.scanned_ns - _FINE_TICK_NS

    def _skip_special_path(self, directory: str, name: str) -> bool:
        if name in _RESERVED_NAMES:
            self.manifest.left_out[join_path(directory, name)] = _RESERVED_NAMES[name]
            return True
        return name in self._special_names and join_path(directory, name) in self._excluded

    def _find_exclusion(self, path: str, name: str, sibling_files: Collection[str], depth: int) -> str | None:
        """Return why the directory `path` is left out, or None if it is covered."""
        if path in self._previous.listings:
            return None
        if name in _GENERATED_NAMES or any(map(sibling_files.__contains__, _BUILD_FILES.get(name, ()))):
            return _GENERATED_REASON
        if depth >= limits.MAX_SNAPSHOT_DEPTH_LEVELS:
            return f"nested more than {limits.MAX_SNAPSHOT_DEPTH_LEVELS} levels deep"
        if self._entry_count > limits.MAX_SNAPSHOT_ENTRIES:
            return f"past the limit of {limits.MAX_SNAPSHOT_ENTRIES:,} entries"
        return self._left_out_before.get(path)


def _store_files(repository: SnapshotRepository, root_fd: int, files: list[_PendingFile]) -> None:
    """Store as many of `files` as the limits allow, smallest first, and put each object id in its row."""
    selected_files: dict[str, list[_PendingFile]] = {}
    remaining_bytes = limits.MAX_SNAPSHOT_READ_BYTES
    for file in sorted(files, key=lambda file: file.status.st_size):
        if file.status.st_size > min(remaining_bytes, limits.MAX_SNAPSHOT_FILE_BYTES):
            break
        if stat.S_IFMT(file.status.st_mode) in (stat.S_IFREG, stat.S_IFLNK):
            remaining_bytes -= file.status.st_size
            selected_files.setdefault(file.directory, []).append(file)
    with contextlib.closing(BlobWriter(repository)) as writer:
        for directory, members in selected_files.items():
            # An unreadable file keeps an empty object id. If git has failed, closing the writer raises.
            with contextlib.suppress(OSError), open_subdirectory(root_fd, directory) as descriptor:
                for file in members:
                    with contextlib.suppress(OSError):
                        file.row[-1] = writer.store_file(descriptor, file.name, file.status)
