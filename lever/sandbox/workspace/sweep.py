"""Compares the protected paths with their baseline."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from lever.common import file_locks
from lever.common.limits.workspace import CONFIG_LOCK_SECONDS, FINAL_SWEEPS
from lever.sandbox.workspace import nofollow
from lever.sandbox.workspace.baseline import Kind, list_git_directories, list_protected_paths, take_snapshot
from lever.sandbox.workspace.commit_review import review_commits
from lever.sandbox.workspace.config_copy import ConfigCopy
from lever.sandbox.workspace.disarm import Violation, ViolationDetector, disarm_path, is_disarmed
from lever.sandbox.workspace.inventory import Inventory
from lever.sandbox.workspace.placeholders import remove_placeholders
from lever.sandbox.workspace.record import Record, RecordDirectory


def find_violations(record: Record, inventory: Inventory, *, is_final: bool = False) -> list[tuple[Violation, Kind]]:
    """Return the changes that the sandbox may have made and that are not harmless, innermost first.

    A path that cannot be judged is a violation.
    """
    baseline = record.baseline
    rules = ViolationDetector(
        record.scope, baseline, baseline.git_directories | list_git_directories(inventory), is_final
    )
    record.trusted_paths = {path for path in record.trusted_paths if is_still_mounted(record, path)}
    _revoke_disarmed_snapshots(record)
    violations = []
    for path, kind in sorted(list_protected_paths(record.scope, inventory, baseline).items(), reverse=True):
        try:
            violation = _judge_path(record, rules, path, kind)
        except Exception as error:
            violation = Violation(path, baseline.snapshots.get(path), f"checking it raised {type(error).__name__}")
        if violation:
            violations.append((violation, kind))
    return violations


def _judge_path(record: Record, rules: ViolationDetector, path: str, kind: Kind) -> Violation | None:
    if not record.trusted_paths.isdisjoint(nofollow.iterate_parents(path)):
        return None
    if path in record.trusted_paths and nofollow.get_file_type(path) == stat.S_IFDIR:
        return None
    if (current := take_snapshot(path)) is None:
        return None
    if path in record.trusted_paths and is_still_mounted(record, path):
        record.baseline.snapshots[path] = current
        return None
    return rules.find_violation(path, kind, current)


def _revoke_disarmed_snapshots(record: Record) -> None:
    """Stop trusting a file that another sandbox's guard has disarmed, so that this sandbox cannot write it again."""
    snapshots = record.baseline.snapshots
    for path in snapshots.keys() - record.trusted_paths:
        status = nofollow.get_status(path)
        if (status is None or status.st_ino != snapshots[path].inode) and is_disarmed(path, snapshots[path]):
            del snapshots[path]


def redirect_to_heads(
    record: Record, inventory: Inventory, violations: list[tuple[Violation, Kind]]
) -> list[Violation]:
    """Return `violations`, with those in a new bare repository replaced by one for its `HEAD`.

    A sandbox can turn any directory into a bare repository, where the owner's `config`, `hooks` and symlinks would
    count as git's. Without `HEAD` it is an ordinary directory again.
    """
    git_directories = record.baseline.git_directories | list_git_directories(inventory)
    bare_directories = {
        path for path in git_directories - record.baseline.git_directories if "/.git/" not in f"{path}/".lower()
    }
    details = {path: "it made a worktree a git directory" for path in bare_directories if _is_worktree(path)}
    remaining = []
    for violation, kind in violations:
        parents = [parent for parent in nofollow.iterate_parents(violation.path) if parent in git_directories]
        if parents and parents[0] in bare_directories and kind not in (Kind.PROJECT_FILE, Kind.GITDIR_POINTER):
            detail = f"it made git obey {os.path.relpath(violation.path, parents[0])}"
            details |= dict.fromkeys(bare_directories.intersection(parents), detail)
        else:
            remaining.append(violation)
    return [*(Violation(f"{path}/HEAD", None, detail) for path, detail in details.items()), *remaining]


def _is_worktree(path: str) -> bool:
    return bool(nofollow.get_file_type(f"{path}/.git"))


def is_still_mounted(record: Record, path: str) -> bool:
    """Return whether `path` is the file that was mounted, which is false once the host has replaced it."""
    status = nofollow.get_status(path)
    return status is not None and status.st_ino == record.mounted_inodes.get(path)


def disarm_violations(violations: Iterable[Violation], directory: RecordDirectory) -> None:
    for violation in violations:
        try:
            directory.append_message(disarm_path(violation))
        except FileNotFoundError:
            continue
        except Exception as error:
            directory.append_message(f"cannot disarm {violation.path}: {error}. Review it before you use it.")


def merge_config_copy(copy: ConfigCopy, *, ignore_locks: bool = False) -> bool | None:
    """Return whether either file had changed, or None if one is locked."""
    try:
        return copy.merge_changes(ignore_locks=ignore_locks)
    except FileExistsError:
        return None
    except (OSError, ValueError):
        return False


def finish_record(record: Record, directory: RecordDirectory) -> None:
    """Run the final sweep, once every process of the sandbox has ended. A step that fails is reported, not raised."""
    with _report_failure(directory, "the final check of the protected files"):
        _disarm_remaining(record, directory)
    for copy in record.copies:
        with _report_failure(directory, f"the merge of {copy.real_path}"):
            if not file_locks.wait_until(lambda: merge_config_copy(copy) is not None, CONFIG_LOCK_SECONDS):  # noqa: B023
                merge_config_copy(copy, ignore_locks=True)
            for message in filter(None, (copy.keep_rejected_changes(), copy.keep_overwritten_settings())):
                directory.append_message(message)
    for directory_copy in record.directory_copies:
        with _report_failure(directory, f"saving the changes to {directory_copy.real_path}"):
            if copy_message := directory_copy.keep_changes():
                directory.append_message(copy_message)
    with _report_failure(directory, "the review of new commits"):
        for message in dict.fromkeys(review_commits(record, directory)):
            directory.append_message(message)
    for git_directory, paths in record.placeholders.items():
        remove_placeholders(git_directory, paths)
    directory.delete_record()


def _disarm_remaining(record: Record, directory: RecordDirectory) -> None:
    inventory, handled_paths = Inventory(record.scope), set[str]()
    inventory.scan_roots()
    for sweep_index in range(FINAL_SWEEPS):
        matches = find_violations(record, inventory, is_final=True)
        violations = [item for item, _ in matches] if sweep_index else redirect_to_heads(record, inventory, matches)
        if not (violations := [violation for violation in violations if violation.path not in handled_paths]):
            return
        disarm_violations(violations, directory)
        handled_paths.update(violation.path for violation in violations if nofollow.get_status(violation.path))
        inventory.scan_roots()  # a disarmed directory can hold a repository


@contextlib.contextmanager
def _report_failure(directory: RecordDirectory, step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        directory.append_message(f"{step} failed: {error!r}. Review the workspace before you use it.")
