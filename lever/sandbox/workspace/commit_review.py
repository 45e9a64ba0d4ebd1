"""Reports the commits and index entries that would change a protected or hidden file at the owner's next checkout."""

import os
from collections.abc import Iterator

from lever.common.files import ensure_private_directory
from lever.sandbox.workspace import git_history, git_index, nofollow
from lever.sandbox.workspace.baseline import Baseline, is_project_file
from lever.sandbox.workspace.isolated_git import IsolatedGit
from lever.sandbox.workspace.record import Record, RecordDirectory

_LISTED_PATH_COUNT = 10


def review_commits(record: Record, directory: RecordDirectory) -> Iterator[str]:
    """Yield the messages for the owner. Call it after the final sweep, when the worktree's protected files are safe."""
    git = IsolatedGit(record.scope, directory.path)
    for git_directory, state in record.repositories.items():
        try:
            for source, changes in git_history.list_new_blobs(git, git_directory, state):
                yield from _review_changes(record, directory, state.worktree, source, changes)
        except OSError as error:
            yield f"the new commits in {git_directory} were not reviewed: {error}. Review them before a checkout."


def _review_changes(
    record: Record, directory: RecordDirectory, worktree: str, source: str, changes: list[tuple[str, bytes]]
) -> Iterator[str]:
    protected_paths, hidden_paths, hidden = set[str](), set[str](), set(record.hidden)
    references = _list_references(record.baseline, worktree)
    reference_parents = {parent for path in references for parent in nofollow.iterate_parents(path)}
    for relative_path, object_id in changes:
        path = os.path.normpath(f"{worktree}/{relative_path}")
        lineage = [parent for parent in (path, *nofollow.iterate_parents(path)) if len(parent) > len(worktree)]
        is_hidden = not hidden.isdisjoint(lineage)
        is_protected = not record.scope.is_unprotected(path) and (
            path in reference_parents  # as a symlink
            or not references.isdisjoint(lineage)
            or any(is_project_file(record.scope, record.baseline, item) for item in lineage)
        )
        if is_hidden or is_protected:
            content = nofollow.read_content(path)
            if content is None or not git_index.matches_object_id(content, object_id):
                (hidden_paths if is_hidden else protected_paths).add(path)
    if protected_paths:
        names = sorted(os.path.relpath(path, worktree) for path in protected_paths)
        listed = ", ".join(names[:_LISTED_PATH_COUNT]) + " and more" * (len(names) > _LISTED_PATH_COUNT)
        yield f"in {worktree}, {source} changes protected files: {listed}. Review that before a checkout or merge."
    for path in sorted(hidden_paths):
        if (content := nofollow.read_file(path)) is not None:
            backup_path = directory.backup_directory / path.lstrip("/")
            ensure_private_directory(backup_path.parent)
            nofollow.replace_file(str(backup_path), content)
            yield f"{source} has the hidden {path}, so a checkout can overwrite it. A copy is in {backup_path}."


def _list_references(baseline: Baseline, worktree: str) -> set[str]:
    return {os.path.normpath(os.path.join(worktree, reference)) for reference in baseline.references}
