"""Loads the changes of a recorded run, for `lever diff` and `lever undo`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from lever.common.errors import LeverError
from lever.sandbox.jail.snapshots.manifest import (
    BASELINE_FILE,
    ChangeSet,
    compare_manifests,
    load_changes,
    load_manifest,
)
from lever.sandbox.jail.snapshots.recorder_handle import find_git_program
from lever.sandbox.jail.snapshots.recorder_settings import load_settings
from lever.sandbox.jail.snapshots.repository import SnapshotRepository
from lever.sandbox.jail.snapshots.scanner import scan_directory
from lever.store.run_history import RunHistory, RunRecord, open_agent_directory
from lever.store.state_paths import StatePaths


@dataclass(frozen=True, slots=True)
class RunChanges:
    repository: SnapshotRepository
    change_set: ChangeSet
    is_final: bool  # false if the run has no final snapshot, so that its baseline is compared with the present


@contextlib.contextmanager
def open_run_changes(state_paths: StatePaths, record: RunRecord) -> Iterator[RunChanges]:
    """Yield the changes of the run `record`, with their repository locked.

    Raises:
        LeverError: The run has no snapshot, or it has expired.
    """
    run_directory = RunHistory(state_paths).get_directory(record.id).path
    baseline_path = run_directory / BASELINE_FILE
    if record.snapshot_error and not baseline_path.exists():
        raise LeverError(f"run {record.id} has no snapshot: {record.snapshot_error}")
    git_program = find_git_program([record.workspace, state_paths.state_directory])
    repository = SnapshotRepository(git_program, state_paths.state_directory, record.directory)
    is_retained = repository.path.exists()
    with repository.acquire_lock():
        if is_retained and (change_set := load_changes(str(run_directory))):
            yield RunChanges(repository, change_set, is_final=True)
        elif is_retained and (baseline := load_manifest(str(baseline_path))):
            settings = load_settings(run_directory)
            with open_agent_directory(record, settings.scanned_directory) as root_fd:
                manifest = scan_directory(repository, root_fd, settings.excluded, baseline, is_final=True).manifest
            yield RunChanges(repository, compare_manifests(baseline, manifest), is_final=False)
        else:
            raise LeverError(f"run {record.id} has no snapshot: it has expired, or the run has not started")
