"""Renders changes as a unified diff. Git compares blobs under numeric names, so it parses no agent's file name."""

import re
import stat
from collections.abc import Iterator, Sequence
from typing import IO

from lever.sandbox.jail.snapshots.manifest import Change, FileState
from lever.sandbox.jail.snapshots.repository import SnapshotRepository

_FILE_HEADER = re.compile(rb"diff --git a/([0-9]+) ")


def write_raw_patch(repository: SnapshotRepository, changes: Sequence[Change], output: IO[bytes]) -> None:
    """Write git's comparison of the stored contents to `output`. The caller holds the lock on `repository`."""
    tree_entries: tuple[list[str], list[str]] = [], []
    for index, change in enumerate(changes):
        if _is_comparable(change):
            for entries, state in zip(tree_entries, (change.before, change.after), strict=True):
                if state and state.object_id:
                    entries.append(f"100644 blob {state.object_id}\t{index:010}\n")
    tree_ids = [repository.git.run_command("mktree", stdin="".join(entries).encode()) for entries in tree_entries]
    repository.git.run_command("diff-tree", "--patch", "--no-renames", *tree_ids, stdout=output)
    output.seek(0)


def iter_patch_lines(changes: Sequence[Change], raw_patch: IO[bytes]) -> Iterator[str]:
    """Yield the lines of the diff, from the output of `write_raw_patch`. They are untrusted text."""
    line = raw_patch.readline()
    for index, change in enumerate(changes):
        if change.status is None:
            continue
        yield from _iter_header_lines(change)
        if not ((match := _FILE_HEADER.match(line)) and int(match[1]) == index):
            continue
        is_in_hunk = False
        while (line := raw_patch.readline()) and not _FILE_HEADER.match(line):
            if not is_in_hunk and line.startswith(b"@@"):
                is_in_hunk = True
                yield "--- /dev/null" if change.status == "added" else f"--- a/{change.path}"
                yield "+++ /dev/null" if change.status == "deleted" else f"+++ b/{change.path}"
            if is_in_hunk:
                yield line.removesuffix(b"\n").decode(errors="surrogateescape")
            elif line.startswith(b"Binary files"):
                yield "Binary files differ"


def _iter_header_lines(change: Change) -> Iterator[str]:
    yield f"diff --git a/{change.path} b/{change.path}"
    old_mode, new_mode = (f"{state.mode:06o}" if state else "" for state in (change.before, change.after))
    if change.status == "added":
        yield f"new file mode {new_mode}"
    elif change.status == "deleted":
        yield f"deleted file mode {old_mode}"
    elif old_mode != new_mode:
        yield from (f"old mode {old_mode}", f"new mode {new_mode}")
    if not _is_comparable(change):
        yield "Content not stored: the file is too large, unreadable or not a regular file"


def _is_comparable(change: Change) -> bool:
    return all(map(is_restorable, (change.before, change.after)))


def is_restorable(state: FileState | None) -> bool:
    return state is None or bool(state.object_id) or stat.S_ISDIR(state.mode)
