"""The paths in a sandbox's shared directories whose names matter, from one scan and then from inotify events."""

import contextlib
import ctypes
import errno
import os
import stat
import struct

from lever.common.errors import LeverError
from lever.common.limits.workspace import INOTIFY_READ_BYTES
from lever.sandbox.bubblewrap.private_paths import STATE_DIRECTORY_NAME
from lever.sandbox.workspace import nofollow
from lever.sandbox.workspace.scope import (
    HOOK_MANAGER_NAMES,
    PROTECTED_ENTRIES,
    PROTECTED_NAMES,
    PROTECTED_SUFFIX,
    Scope,
    is_dotenv_name,
)

_INDEXED_NAMES = PROTECTED_NAMES | HOOK_MANAGER_NAMES | {".git", "head", *PROTECTED_ENTRIES, STATE_DIRECTORY_NAME}
_URGENT_NAMES = _INDEXED_NAMES | {"config", "config.worktree", "commondir", "hooks", "objects", "refs"}
_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_EVENT_HEADER = struct.Struct("iIII")
_IN_CLOSE_WRITE, _IN_MOVED_TO, _IN_CREATE, _IN_QUEUE_OVERFLOW, _IN_IGNORED = 0x8, 0x80, 0x100, 0x4000, 0x8000


def _is_indexed(name: str) -> bool:
    name = name.lower()
    return name in _INDEXED_NAMES or name.endswith(PROTECTED_SUFFIX)


class Inventory:
    """Names are compared in lower case, since the file system may ignore case."""

    def __init__(self, scope: Scope) -> None:
        self.paths: set[str] = set()
        self.symlinks: set[str] = set()
        self.hidden_matches: set[str] = set()  # of `jail.hide`
        self._scope = scope

    def scan_roots(self, max_directories: int | None = None) -> None:
        """Rebuild the inventory. Raises `LeverError` if a root has more than `max_directories` directories."""
        self.paths, self.symlinks, self.hidden_matches = set(), set(), set()
        for root in self._scope.list_roots():
            self._scan_path(root, max_directories)

    def _scan_path(self, top: str, max_directories: int | None = None) -> None:
        status = nofollow.get_status(top)
        if status is None:
            return
        self._add_path(top, os.path.basename(top), is_symlink=stat.S_ISLNK(status.st_mode))
        pending, directory_count = [(top, status)] if stat.S_ISDIR(status.st_mode) else [], 0
        while pending:
            directory, status = pending.pop()
            directory_count += 1
            if max_directories is not None and directory_count > max_directories:
                message = f"{top} has more than {max_directories} directories to search for protected files"
                raise LeverError(message, "Share a smaller directory.")
            if directory not in self._scope.excluded or directory in self._scope.mounts:
                with contextlib.suppress(OSError):  # it was removed or replaced, or belongs to another user
                    pending += self._scan_directory(directory, status)

    def _scan_directory(self, directory: str, expected: os.stat_result) -> list[tuple[str, os.stat_result]]:
        """Add the entries of `directory`, and return its subdirectories."""
        if expected.st_mode & 0o500 != 0o500 and self._scope.is_writable(directory):
            nofollow.grant_owner_access(directory, 0o500)
        subdirectories, has_patterns = [], any(pattern.hide for pattern in self._scope.patterns)
        descriptor = os.open(directory, _DIRECTORY_FLAGS)
        try:
            if not os.path.samestat(os.fstat(descriptor), expected):  # an ancestor was replaced by a symlink
                return []
            self._watch_directory(directory, descriptor)
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    name, is_symlink = entry.name, entry.is_symlink()
                    if is_symlink or has_patterns or name[0] == "." or _is_indexed(name):
                        self._add_path(f"{directory}/{name}", name, is_symlink=is_symlink)
                    if not is_symlink and entry.is_dir(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            subdirectories.append((f"{directory}/{name}", entry.stat(follow_symlinks=False)))
        finally:
            os.close(descriptor)
        return subdirectories

    def _add_path(self, path: str, name: str, *, is_symlink: bool) -> None:
        if is_symlink:
            self.symlinks.add(path)
        if _is_indexed(name) or is_dotenv_name(name):
            self.paths.add(path)
        if self._scope.is_hidden_by_pattern(path):
            self.hidden_matches.add(path)

    def _watch_directory(self, directory: str, descriptor: int) -> None:
        """Let a subclass watch `directory` before it is listed."""


class WatchedInventory(Inventory):
    """While `is_complete` is false, events were lost or a watch could not be added, and only a scan is reliable."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.is_complete = False
        self._directories: dict[int, str] = {}

    def scan_roots(self, max_directories: int | None = None) -> None:
        self.is_complete = self.descriptor >= 0
        super().scan_roots(max_directories)

    def watch_private_directory(self, directory: str) -> None:
        """Make a rename into `directory`, which is outside the scope, an urgent event."""
        self._libc.inotify_add_watch(self.descriptor, os.fsencode(directory), _IN_MOVED_TO)

    def read_events(self) -> bool:
        """Apply one batch of events, and return whether any calls for an immediate sweep."""
        try:
            data = os.read(self.descriptor, INOTIFY_READ_BYTES)
        except OSError:
            return False
        offset, is_urgent, created_paths = 0, False, set()
        while offset < len(data):
            watch, mask, _, name_bytes = _EVENT_HEADER.unpack_from(data, offset)
            offset += _EVENT_HEADER.size + name_bytes
            name = os.fsdecode(data[offset - name_bytes : offset].rstrip(b"\0"))
            if mask & _IN_QUEUE_OVERFLOW:
                self.is_complete = False
            elif mask & _IN_IGNORED:
                self._directories.pop(watch, None)
            elif watch not in self._directories:
                is_urgent = True
            else:
                is_urgent |= name.lower() in _URGENT_NAMES or is_dotenv_name(name)
                if mask & (_IN_CREATE | _IN_MOVED_TO):
                    created_paths.add(f"{self._directories[watch]}/{name}")
        for path in created_paths:
            if created_paths.isdisjoint(nofollow.iterate_parents(path)):
                self._scan_path(path)
        return is_urgent

    def _watch_directory(self, directory: str, descriptor: int) -> None:
        mask = _IN_CREATE | _IN_MOVED_TO | _IN_CLOSE_WRITE
        watch = self._libc.inotify_add_watch(self.descriptor, b"/proc/self/fd/%d" % descriptor, mask)
        if watch >= 0:
            self._directories[watch] = directory
        elif ctypes.get_errno() != errno.ENOENT:
            self.is_complete = False
