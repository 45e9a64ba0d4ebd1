"""The state of a directory tree, the changes between two states, and their JSON files."""

import json
import os
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

BASELINE_FILE = "baseline.json"  # in a run's directory, until its changes are saved
CHANGES_FILE = "changes.json"


class FileState(NamedTuple):
    """A directory has only a `mode`. `object_id` is empty unless the content, or a symlink's text, is stored."""

    mode: int
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    inode: int = 0
    object_id: str = ""

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)


Row = list[Any]  # the fields of `FileState`; a manifest has too many to convert each


class Manifest(NamedTuple):
    """Paths are relative to the scanned directory, which is the empty path."""

    listings: dict[str, dict[str, Row]]  # by directory, then by name
    left_out: dict[str, str]  # the reason, by path
    scanned_ns: int


EMPTY_MANIFEST = Manifest({}, {}, 0)


class Change(NamedTuple):
    path: str
    before: FileState | None
    after: FileState | None

    @property
    def status(self) -> str | None:
        """The status in `lever diff`, or None for a directory that was only added or deleted."""
        if self.before and self.after and self.before.is_directory == self.after.is_directory:
            return "modified"
        if self.after and not self.after.is_directory:
            return "added"
        return "deleted" if self.before and not self.before.is_directory else None


class ChangeSet(NamedTuple):
    changes: list[Change]  # each directory precedes its entries
    left_out: dict[str, str]

    def count_files(self) -> int:
        return sum(change.status is not None for change in self.changes)


def build_row(status: os.stat_result) -> Row:
    if stat.S_ISDIR(status.st_mode):
        return [status.st_mode, 0, 0, 0, 0, ""]
    return [status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, ""]


def join_path(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def is_same_state(first: FileState | None, second: FileState | None) -> bool:
    """Compare by mode and content, or by all metadata if either content is not stored."""
    if first is None or second is None:
        return first is second
    if first.object_id and second.object_id:
        return (first.mode, first.object_id) == (second.mode, second.object_id)
    return first[:-1] == second[:-1]


def compare_manifests(before: Manifest, after: Manifest) -> ChangeSet:
    changes = sorted(_iter_changes(before, after), key=lambda change: change.path.split("/"))
    left_out = dict.fromkeys(before.left_out, "deleted, and not in the snapshot") | after.left_out
    return ChangeSet(changes, dict(sorted(left_out.items())))


def _iter_changes(before: Manifest, after: Manifest) -> Iterator[Change]:
    # These were covered before and not after, so nothing is known about their entries.
    unknown_directories = tuple(f"{path}/" for path in after.left_out if path in before.listings)
    for directory in before.listings.keys() | after.listings.keys():
        old_rows, new_rows = before.listings.get(directory, {}), after.listings.get(directory, {})
        if old_rows == new_rows:
            continue
        for name in old_rows.keys() | new_rows.keys():
            path = join_path(directory, name)
            old_state, new_state = (
                FileState(*row) if row else None for row in (old_rows.get(name), new_rows.get(name))
            )
            if not is_same_state(old_state, new_state) and not f"{path}/".startswith(unknown_directories):
                yield Change(path, old_state, new_state)


def load_manifest(path: str) -> Manifest | None:
    fields = _load_json(path)
    return Manifest(*fields) if fields else None


def load_changes(run_directory: str) -> ChangeSet | None:
    if not (fields := _load_json(f"{run_directory}/{CHANGES_FILE}")):
        return None
    rows, left_out = fields
    changes = [Change(path, *(FileState(*row) if row else None for row in states)) for path, *states in rows]
    return ChangeSet(changes, left_out)


def save_json(path: str, value: Manifest | ChangeSet) -> None:
    """Replace `path` atomically. The caller holds the lock on the snapshot repository."""
    with open(f"{path}.new", "w", encoding="ascii") as file:
        file.write(json.dumps(value, separators=(",", ":"), check_circular=False))
    os.replace(f"{path}.new", path)


def _load_json(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except (FileNotFoundError, ValueError):  # a power failure can truncate it
        return None
