"""Reverts a run's changes. A path is reverted only while it is exactly as the run left it."""

import contextlib
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from lever.common.errors import LeverError
from lever.common.limits.runs import MAX_UNDO_BACKUP_BYTES
from lever.sandbox.jail.snapshots.file_restorer import FileRestorer, read_file_state
from lever.sandbox.jail.snapshots.manifest import CHANGES_FILE, Change, ChangeSet, is_same_state, save_json
from lever.sandbox.jail.snapshots.patch import is_restorable
from lever.sandbox.jail.snapshots.repository import BlobReader, BlobWriter, SnapshotRepository
from lever.sandbox.jail.snapshots.retention import register_run
from lever.sandbox.jail.snapshots.run_changes import RunChanges, open_run_changes
from lever.sandbox.workspace.nofollow import is_within, iterate_parents
from lever.sandbox.workspace.scope import DISARMED_SUFFIX, PROTECTED_ENTRIES, PROTECTED_NAMES
from lever.store.run_history import RunHistory, RunRecord, generate_run_id, open_agent_directory
from lever.store.state_paths import StatePaths

_PROTECTED_COMPONENTS = PROTECTED_NAMES.union(PROTECTED_ENTRIES)


@dataclass(slots=True)
class UndoPlan:
    steps: list[Change] = field(default_factory=list)  # `before` is the present state, and `after` the one to restore
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by path
    left_out: dict[str, str] = field(default_factory=dict)


def plan_undo(state_paths: StatePaths, record: RunRecord, paths: Sequence[str]) -> UndoPlan:
    """Return the steps that revert the run `record` at or below the relative `paths`, or everywhere if there are none.

    Raises:
        LeverError: The run is active, used a worktree, has no snapshot, or changed nothing at one of `paths`.
    """
    if RunHistory(state_paths).get_directory(record.id).is_active():
        raise LeverError(f"run {record.id} is still running", f"Run `lever stop {record.id}` first.")
    if record.is_worktree:
        hint = f"To discard its commits, run `git branch -D lever/{record.id}`."
        raise LeverError(f"run {record.id} used --worktree, so it changed no file in {record.directory}", hint)
    with (
        open_run_changes(state_paths, record) as run_changes,
        open_agent_directory(record, record.directory) as root_fd,
    ):
        plan = UndoPlan(left_out=run_changes.change_set.left_out)
        disarmed_paths = _list_disarmed_paths(run_changes.change_set.changes)
        for change in _select_changes(record, run_changes.change_set.changes, paths):
            try:
                current = read_file_state(root_fd, change.path)
            except OSError as error:
                plan.skipped[change.path] = error.strerror or str(error)
                continue
            if is_same_state(current, change.before):
                continue
            if not is_same_state(current, change.after):
                plan.skipped[change.path] = "edited after the run"
            elif reason := _find_obstacle(change, run_changes, disarmed_paths):
                plan.skipped[change.path] = reason
            else:
                plan.steps.append(Change(change.path, current, change.before))
    return plan


def apply_undo(state_paths: StatePaths, record: RunRecord, plan: UndoPlan) -> RunRecord:
    """Perform `plan.steps`, add those that fail to `plan.skipped`, and return the record of the undo itself."""
    history = RunHistory(state_paths)
    undo_record = RunRecord(
        generate_run_id(), record.agent, f"lever undo {record.id}", record.workspace, record.directory, time.time()
    )
    directory = history.get_directory(undo_record.id)
    with (
        open_run_changes(state_paths, record) as run_changes,
        open_agent_directory(record, record.directory) as root_fd,
        history.begin_run(undo_record),
    ):
        repository, changes_path = run_changes.repository, f"{directory.path}/{CHANGES_FILE}"
        register_run(repository, directory.path)
        steps = list(_back_up_files(repository, root_fd, plan))
        save_json(changes_path, ChangeSet(steps, {}))  # first, so that an interrupted undo can be undone
        with contextlib.closing(BlobReader(repository)) as reader:
            change_set = ChangeSet(FileRestorer(root_fd, reader, plan.skipped).apply_steps(steps), {})
        save_json(changes_path, change_set)
        undo_record = msgspec.structs.replace(
            undo_record, ended=time.time(), exit_status=0, change_count=change_set.count_files()
        )
        directory.save_record(undo_record)
    return undo_record


def _select_changes(record: RunRecord, changes: list[Change], paths: Sequence[str]) -> list[Change]:
    if not paths or "." in paths:
        return changes
    for path in paths:
        if not any(is_within(change.path, path) for change in changes):
            raise LeverError(f"run {record.id} did not change {path}", f"`lever diff {record.id}` lists its changes.")
    ancestors = {parent for path in paths for parent in iterate_parents(path)}
    return [
        change
        for change in changes
        if any(is_within(change.path, path) for path in paths)
        or (change.path in ancestors and change.before and change.before.is_directory)
    ]


def _list_disarmed_paths(changes: list[Change]) -> set[str]:
    added_paths = (change.path for change in changes if change.before is None and DISARMED_SUFFIX in change.path)
    paths = (path.partition(DISARMED_SUFFIX)[0] for path in added_paths)
    return {path for path in paths if not _PROTECTED_COMPONENTS.isdisjoint(path.lower().split("/"))}


def _find_obstacle(change: Change, run_changes: RunChanges, disarmed_paths: set[str]) -> str | None:
    """Return why `change`, whose path is as the run left it, must not be reverted."""
    before, after = change.before, change.after
    if not is_restorable(before):
        return "its earlier content was not stored"
    if after and not run_changes.is_final:
        return "the run has no final snapshot, so this may be a later edit"
    if after and stat.S_IFMT(after.mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
        return "not a regular file"
    if after and after.size > MAX_UNDO_BACKUP_BYTES:
        return "too large to back up"
    # The baseline may hold a protected file of a concurrent run, which its guard has since disarmed.
    if before and not disarmed_paths.isdisjoint((change.path, *iterate_parents(change.path))):
        return "a protected file that was disarmed"
    return None


def _back_up_files(repository: SnapshotRepository, root_fd: int, plan: UndoPlan) -> Iterator[Change]:
    """Store what each step will replace, and yield the steps whose path has not changed since the plan."""
    with contextlib.closing(BlobWriter(repository)) as writer:
        for step in plan.steps:
            try:
                current = read_file_state(root_fd, step.path, writer)
            except OSError as error:
                plan.skipped[step.path] = error.strerror or str(error)
                continue
            if not is_same_state(current, step.before):
                plan.skipped[step.path] = "edited after the run"
            elif not is_restorable(current):
                plan.skipped[step.path] = "unreadable, so it cannot be backed up"
            else:
                yield step._replace(before=current)
