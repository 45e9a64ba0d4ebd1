"""Gives a sandbox a private, writable copy of a protected directory that ordinary commands have to rewrite.

`git stash` rewrites a directory with uncommitted edits, and `npm install` rewrites husky's `.husky/_`. The real
directory never changes.
"""

import os
import stat
from collections.abc import Mapping

import msgspec

from lever.common.limits.workspace import COPIED_DIRECTORY_BYTES, PROTECTED_DIRECTORY_ENTRIES
from lever.sandbox.workspace import git_index, git_references, nofollow
from lever.sandbox.workspace.baseline import take_snapshot
from lever.sandbox.workspace.disarm import choose_disarmed_path, describe_disarmed
from lever.sandbox.workspace.isolated_git import IsolatedGit

HUSKY_SCRIPTS = "/.husky/_"  # generated, so a change to the copy is not worth keeping
Files = Mapping[str, tuple[int, bytes]]  # the mode and content of each file, by relative path


class DirectoryCopy(msgspec.Struct, frozen=True):
    real_path: str
    private_path: str
    digests: frozenset[str]  # of the copy when it was made

    def keep_changes(self) -> str | None:
        """If the sandbox has changed a file, save the copy beside the real directory and return a message."""
        snapshot = take_snapshot(self.private_path)
        if snapshot is None or snapshot.digests <= self.digests or self.real_path.endswith(HUSKY_SCRIPTS):
            return None
        if (files := read_files(self.private_path)) is None:
            return f"discarded the changes to {self.real_path}, since they are too large or not regular files."
        kept_path = choose_disarmed_path(self.real_path)
        write_files(kept_path, files)
        return describe_disarmed(self.real_path, kept_path, "the sandbox's copy")


def copy_directory(path: str, private_path: str, files: Files) -> DirectoryCopy:
    write_files(private_path, files)
    snapshot = take_snapshot(private_path)
    return DirectoryCopy(path, private_path, snapshot.digests if snapshot else frozenset())


def has_uncommitted_edits(git: IsolatedGit, path: str, files: Files) -> bool:
    """Return whether one of `files`, which are those in the directory `path`, differs from its entry in the index."""
    worktree = git_references.find_worktree(path)
    if worktree is None or not files:
        return False
    contents = {os.path.relpath(f"{path}/{name}", worktree): content for name, (_, content) in files.items()}
    object_ids = git_index.read_object_ids(git, git_references.find_git_directory(worktree), contents)
    return not all(git_index.matches_object_id(contents[name], object_id) for name, object_id in object_ids.items())


def read_files(directory: str) -> Files | None:
    """Return the files below `directory`, or None if one is not a regular file or there are too many."""
    files, pending, remaining_bytes = {}, [directory], COPIED_DIRECTORY_BYTES
    for path in pending:
        status = nofollow.get_status(path)
        if status is None or len(pending) > PROTECTED_DIRECTORY_ENTRIES:
            return None
        if stat.S_ISDIR(status.st_mode):
            try:
                pending += (f"{path}/{name}" for name in nofollow.list_directory(path))
            except OSError:
                return None
        elif (content := nofollow.read_file(path, remaining_bytes)) is None:
            return None
        else:
            files[path[len(directory) + 1 :]] = (status.st_mode & 0o777, content)
            remaining_bytes -= len(content)
    return files


def write_files(directory: str, files: Files) -> None:
    """Create `directory` with `files`."""
    nofollow.create_directory(directory)
    for subdirectory in sorted({parent for name in files for parent in nofollow.iterate_parents(name)}):
        nofollow.create_directory(f"{directory}/{subdirectory}")
    for name, (mode, content) in files.items():
        nofollow.replace_file(f"{directory}/{name}", content, mode)
