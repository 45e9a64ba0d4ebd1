"""Finds the files that the owner's git config makes git read or run: includes, hooks and the scripts of commands.

Only trusted config is read here, and the result only adds protection.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from lever.common.limits.workspace import GIT_INCLUDE_FILES, POINTER_BYTES
from lever.sandbox.workspace.git_config import Key, parse_settings
from lever.sandbox.workspace.nofollow import iterate_parents, read_file, resolve_path

HOOKS_PATH, WORKTREE = Key("core", None, "hookspath"), Key("core", None, "worktree")

# githooks(5), without those that only a server runs.
_HOOK_NAMES = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg post-commit
    pre-rebase post-checkout post-merge pre-push reference-transaction pre-auto-gc post-rewrite sendemail-validate
    post-index-change
"""
_COMMAND_KEY = re.compile(
    r"^(alias|pager)\.|(fsmonitor|command|cmd|helper|clean|smudge|process|textconv|driver|external|program|editor|pager"
    r"|askpass|difffilter|uploadpack|receivepack)$"
)


def read_pointer(path: str, prefix: bytes = b"") -> str | None:
    """Return the path text in a `.git` or `commondir` file, after `prefix`; None if the file has none."""
    content = read_file(path, POINTER_BYTES)
    if not content or not content.startswith(prefix) or b"\0" in content:
        return None
    return os.fsdecode(content.removeprefix(prefix).rstrip(b"\r\n"))


def find_git_directory(worktree: str) -> str:
    """Return the real path of the git directory that `worktree/.git` is or names."""
    return resolve_path(os.path.join(worktree, read_pointer(f"{worktree}/.git", b"gitdir: ") or ".git"))


def find_common_directory(git_directory: str) -> str:
    """Return the directory that holds the config and hooks of `git_directory`."""
    return resolve_path(os.path.join(git_directory, read_pointer(f"{git_directory}/commondir") or "."))


def find_worktree(path: str) -> str | None:
    """Return the innermost directory above `path` that has a `.git` entry."""
    return next((parent for parent in iterate_parents(path) if os.path.lexists(f"{parent}/.git")), None)


def list_owner_configs() -> list[str]:
    """Return the paths of the system and global config files."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    overrides = filter(None, map(os.environ.get, ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL")))
    return ["/etc/gitconfig", f"{config_home}/git/config", os.path.expanduser("~/.gitconfig"), *overrides]


def list_repository_configs(git_directory: str) -> list[str]:
    """Return the paths of the config files that git reads for `git_directory`, without their includes."""
    return [*list_owner_configs(), f"{find_common_directory(git_directory)}/config", f"{git_directory}/config.worktree"]


def read_object_format(git_directory: str) -> str:
    """Return `sha1` or `sha256`."""
    settings = dict(read_settings(f"{find_common_directory(git_directory)}/config"))
    return "sha256" if settings.get(Key("extensions", None, "objectformat")) == "sha256" else "sha1"


def tolerates_commondir(git_directory: str) -> bool:
    """Return whether a `commondir` that names `git_directory` itself leaves git's behaviour unchanged.

    With any `commondir`, git ignores `core.worktree`, and treats a reftable as a linked worktree's.
    """
    settings = dict(read_settings(f"{git_directory}/config"))
    if settings.get(Key("extensions", None, "refstorage")) == "reftable":
        return False
    worktree = settings.get(WORKTREE)
    return worktree is None or find_git_directory(resolve_path(os.path.join(git_directory, worktree))) == git_directory


def list_pointer_targets(path: str) -> list[str]:
    """Return the absolute, unresolved paths at which the file `path` makes git look for a repository or worktree."""
    directory, name = os.path.split(path)
    targets: Iterable[str | None] = ()
    if name.lower() == ".git":
        targets = [read_pointer(path, b"gitdir: ")]
    elif name == "commondir":
        targets = [read_pointer(path)]
    elif name == "alternates":
        directory, targets = os.path.dirname(directory), (read_pointer(path) or "").split("\n")
    elif name in ("config", "config.worktree") and b"worktree" in (read_file(path) or b"").lower():
        targets = [value for key, value in read_settings(path) if key == WORKTREE]
    return [os.path.join(directory, target) for target in targets if target]


def find_references(config_paths: Iterable[str], worktree: str) -> Iterator[str]:
    """Yield the paths that the config files name. A relative one is relative to any worktree of the repository."""
    for path, key, value in iterate_settings(config_paths):
        if included := get_included_path(path, key, value):
            yield included
        elif key == HOOKS_PATH:
            if os.path.normpath(os.path.join(worktree, os.path.expanduser(value))) == worktree:
                yield from _HOOK_NAMES.split()
            else:
                yield os.path.expanduser(value)
        elif _COMMAND_KEY.search(str(key)):
            yield from find_named_files(value, worktree)


def find_named_files(command: str, directory: str) -> list[str]:
    """Return the words of the shell `command` that name an existing file from `directory`."""
    return [word for word in split_words(command) if os.path.isfile(os.path.join(directory, word))]


def split_words(command: str) -> list[str]:
    return list(map(os.path.expanduser, re.findall(r"""[^\s!"';|&<>()=,\[\]]+""", command)))


def iterate_settings(config_paths: Iterable[str]) -> Iterator[tuple[str, Key, str]]:
    """Yield the file, key and value of each setting in `config_paths` and in every file that they could include."""
    pending = list(config_paths)
    for path in pending:
        for key, value in read_settings(path):
            yield path, key, value
            included = get_included_path(path, key, value)
            if included and included not in pending and len(pending) < GIT_INCLUDE_FILES:
                pending.append(included)


def get_included_path(config_path: str, key: Key, value: str) -> str | None:
    """Return the absolute path that the setting includes, or None if it is not an include."""
    if key.section not in ("include", "includeif") or key.name != "path":
        return None
    return os.path.abspath(os.path.join(os.path.dirname(config_path), os.path.expanduser(value)))


def read_settings(path: str) -> Iterator[tuple[Key, str]]:
    """Yield the settings in the one file `path` that have a value."""
    with contextlib.suppress(ValueError):  # git refuses such a file too
        for key, values in parse_settings(read_file(resolve_path(os.path.abspath(path))) or b"").items():
            yield from ((key, value) for value in values if value)
