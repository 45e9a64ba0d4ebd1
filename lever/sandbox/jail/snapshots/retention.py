"""Bounds the disk space of snapshots. The run history deletes old runs, and compaction deletes their blobs."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from lever.common.file_locks import is_directory_locked
from lever.common.limits import runs as limits
from lever.sandbox.jail.snapshots.manifest import BASELINE_FILE, CHANGES_FILE, load_changes, load_manifest
from lever.sandbox.jail.snapshots.repository import SnapshotRepository

_REPOSITORY_LINK = "snapshot-repository"  # in a run's directory


def register_run(repository: SnapshotRepository, run_directory: Path) -> None:
    """Make compaction keep the blobs that the files in `run_directory` name."""
    (run_directory / _REPOSITORY_LINK).symlink_to(os.path.relpath(repository.path, run_directory))


def enforce_retention(repository: SnapshotRepository, history_directory: Path) -> None:
    """Compact `repository`, whose lock the caller holds, if it has grown, and delete unused repositories."""
    pack_sizes = [path.stat().st_size for path in repository.pack_directory.glob("*.pack")]
    largest_bytes = max(pack_sizes, default=0)
    if len(pack_sizes) > limits.MAX_SNAPSHOT_PACKS or sum(pack_sizes) - largest_bytes > limits.COMPACTION_SLACK_BYTES:
        _compact_repository(repository, history_directory)
    for path in repository.path.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - limits.RUN_RETENTION_SECONDS and not any(
                map(is_directory_locked, _iter_run_directories(path, history_directory))
            ):
                import shutil  # slow to import, and seldom needed

                shutil.rmtree(path)


def _compact_repository(repository: SnapshotRepository, history_directory: Path) -> None:
    object_ids, retained_bytes = set(_iter_manifest_ids(repository.cache_path)), 0
    for run_directory in _iter_run_directories(repository.path, history_directory):
        object_ids.update(_iter_manifest_ids(f"{run_directory}/{BASELINE_FILE}"))
        if not (change_set := load_changes(str(run_directory))):
            continue
        if retained_bytes > limits.MAX_RETAINED_CONTENT_BYTES:
            (run_directory / CHANGES_FILE).unlink(missing_ok=True)
            continue
        states = (state for change in change_set.changes for state in (change.before, change.after))
        sizes = {state.object_id: state.size for state in states if state and state.object_id}
        retained_bytes += sum(size for object_id, size in sizes.items() if object_id not in object_ids)
        object_ids.update(sizes)
    request = "".join(f"{object_id}\n" for object_id in object_ids).encode()
    pack_prefix = str(repository.pack_directory / "pack")
    pack_id = repository.git.run_command("pack-objects", "--quiet", "--window=0", pack_prefix, stdin=request)
    for path in (*repository.pack_directory.iterdir(), *repository.pack_directory.parent.glob("??/*")):
        if path.stem != f"pack-{pack_id}":
            path.unlink()


def _iter_run_directories(repository_path: Path, history_directory: Path) -> Iterator[Path]:
    """Yield the directories of the runs that use the repository, newest first."""
    created_times = {}
    for name in os.listdir(history_directory):
        link = history_directory / name / _REPOSITORY_LINK
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if link.readlink().name == repository_path.name:
                created_times[link.parent] = link.lstat().st_mtime_ns
    yield from sorted(created_times, key=created_times.__getitem__, reverse=True)


def _iter_manifest_ids(path: str) -> Iterator[str]:
    if manifest := load_manifest(path):
        yield from (row[-1] for rows in manifest.listings.values() for row in rows.values() if row[-1])
