"""Decides which files in the shared directories a sandbox does not see."""

import os
import stat
from collections.abc import Collection, Iterator

from lever.sandbox.bubblewrap.private_paths import STATE_DIRECTORY_NAME
from lever.sandbox.workspace import git_index, git_references, nofollow
from lever.sandbox.workspace.inventory import Inventory
from lever.sandbox.workspace.isolated_git import IsolatedGit
from lever.sandbox.workspace.scope import is_dotenv_name

_TEMPLATE_NAMES = (".env.example", ".env.sample", ".env.template", ".env.dist")  # tracked once the index lists them


def list_hidden_paths(git: IsolatedGit, inventory: Inventory, history: set[str]) -> list[str]:
    """Return the outermost paths to cover: untracked `.env` files, matches of `jail.hide`, and state directories.

    Args:
        history: The real paths of the secrets that were hidden before; this function updates it. An agent can add any
            name to the git index, and can remove a symlink. So such a file stays hidden until the index has its exact
            content.
    """
    scope = git.scope
    dotenv_paths = {
        path
        for path in inventory.paths
        if is_dotenv_name(os.path.basename(path)) and not scope.is_in_dependency(path) and os.path.isfile(path)
    }
    symlink_targets = set(map(nofollow.resolve_path, dotenv_paths & inventory.symlinks))
    remembered_paths = {path for path in history - symlink_targets if scope.find_mount(path)}
    candidates = dotenv_paths | remembered_paths
    secret_paths = {*_list_untracked(git, candidates, history), *(inventory.hidden_matches & inventory.symlinks)}
    history -= set(map(nofollow.resolve_path, candidates - secret_paths))
    history |= {nofollow.resolve_path(path) for path in secret_paths if not scope.is_shown_by_pattern(path)}
    paths = secret_paths | inventory.hidden_matches
    shown = set(filter(scope.is_shown_by_pattern, paths))
    paths -= shown | {parent for path in shown for parent in nofollow.iterate_parents(path)}
    paths |= {path for path in inventory.paths if os.path.basename(path) == STATE_DIRECTORY_NAME}
    real_paths = {path for path in map(nofollow.resolve_path, paths) if scope.find_mount(path) not in (None, path)}
    return sorted(
        path
        for path in real_paths
        if real_paths.isdisjoint(nofollow.iterate_parents(path))
        and nofollow.get_file_type(path) in (stat.S_IFREG, stat.S_IFDIR)
    )


def _list_untracked(git: IsolatedGit, paths: Collection[str], history: Collection[str]) -> Iterator[str]:
    by_worktree: dict[str | None, list[str]] = {}
    for path in paths:
        by_worktree.setdefault(git_references.find_worktree(path), []).append(path)
    yield from by_worktree.pop(None, ())
    for worktree, members in by_worktree.items():
        relative_paths = {os.path.relpath(path, worktree): path for path in members}
        object_ids = git_index.read_object_ids(git, git_references.find_git_directory(str(worktree)), relative_paths)
        for relative_path, path in relative_paths.items():
            object_id, real_path = object_ids.get(relative_path), nofollow.resolve_path(path)
            if object_id is None:
                yield path
            elif real_path in history and os.path.basename(real_path) not in _TEMPLATE_NAMES:
                content = nofollow.read_file(path)
                if content is None or not git_index.matches_object_id(content, object_id):
                    yield path
