"""Creates the missing files that the owner's git would obey, so that read-only mounts can cover them.

A placeholder changes nothing that git does. Removing one detaches its mount in every sandbox, so each sandbox holds a
shared lock on the git directory, and only the last one to end removes them.
"""

import contextlib
import fcntl
import os
import stat

from lever.common import file_locks
from lever.common.limits.workspace import CONFIG_LOCK_SECONDS
from lever.sandbox.workspace import git_references, nofollow
from lever.sandbox.workspace.scope import Scope

_COMMONDIR_CONTENT = b"./\n"  # libgit2 takes a path as relative only if it starts with ./ or ../
_CONFIG_CONTENT = b"# Created by lever, so that no sandbox can create this file.\n"


def create_placeholders(scope: Scope, git_directory: str, worktree: str, locks: contextlib.ExitStack) -> list[str]:
    """Create the placeholders of one repository, and return the paths to pass to `remove_placeholders`.

    A placeholder that cannot be created is skipped, which leaves its path to the guard. `locks` releases the lock.
    """
    try:
        descriptor = nofollow.open_path(git_directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return []
    locks.callback(os.close, descriptor)
    file_locks.wait_until(lambda: _try_lock(descriptor, fcntl.LOCK_SH), CONFIG_LOCK_SECONDS)
    paths = []
    for path, content in _choose_placeholders(git_directory, worktree).items():
        if not scope.is_protectable(path):
            continue
        with contextlib.suppress(OSError):
            directories = [*([path] if content is None else []), *nofollow.iterate_parents(path)]
            for directory in reversed(directories):
                if scope.is_writable(directory) and not nofollow.get_file_type(directory):
                    nofollow.create_directory(directory)
                    paths.append(directory)
            if content is not None and not nofollow.get_file_type(path):
                nofollow.create_file(path, content)
        if content is not None and nofollow.read_file(path) == content:
            paths.append(path)
    return paths


def remove_placeholders(git_directory: str, paths: list[str]) -> None:
    """Remove those of `paths` that are unchanged, unless another sandbox still uses them."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = nofollow.open_path(git_directory, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        for path in reversed(paths) if _try_lock(descriptor, fcntl.LOCK_EX) else ():
            with contextlib.suppress(OSError), nofollow.open_parent(path) as (parent, name):
                if nofollow.get_file_type(path) == stat.S_IFDIR:
                    os.rmdir(name, dir_fd=parent)
                elif nofollow.read_file(path) in (_COMMONDIR_CONTENT, _CONFIG_CONTENT):
                    os.unlink(name, dir_fd=parent)


def _choose_placeholders(git_directory: str, worktree: str) -> dict[str, bytes | None]:
    """Return the content of each placeholder by its path; None stands for a directory."""
    common_directory = git_references.find_common_directory(git_directory)
    placeholders: dict[str, bytes | None] = {
        f"{common_directory}/hooks": None,
        f"{common_directory}/config": _CONFIG_CONTENT,
        f"{git_directory}/config.worktree": _CONFIG_CONTENT,
    }
    configs = git_references.list_repository_configs(git_directory)
    for config_path, key, value in git_references.iterate_settings(configs):
        if included := git_references.get_included_path(config_path, key, value):
            placeholders[included] = _CONFIG_CONTENT
        elif key == git_references.HOOKS_PATH:
            placeholders[os.path.normpath(os.path.join(worktree, os.path.expanduser(value)))] = None
    if nofollow.get_file_type(f"{worktree}/.husky") == stat.S_IFDIR:
        placeholders[f"{worktree}/.husky/_"] = None
    if git_references.tolerates_commondir(git_directory):
        placeholders[f"{git_directory}/commondir"] = _COMMONDIR_CONTENT
    return placeholders


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
