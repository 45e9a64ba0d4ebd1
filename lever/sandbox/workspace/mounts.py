"""Chooses the mounts that cover a sandbox's protected and hidden paths."""

import os
import re
import stat
from collections.abc import Iterable, Iterator

from lever.common.files import ensure_private_directory
from lever.common.limits.workspace import PROTECTED_MOUNTS
from lever.sandbox.bubblewrap.spec import Mount
from lever.sandbox.workspace import directory_copy, git_references, nofollow
from lever.sandbox.workspace.baseline import Kind, is_project_file, list_protected_paths
from lever.sandbox.workspace.config_copy import ConfigCopy
from lever.sandbox.workspace.inventory import Inventory
from lever.sandbox.workspace.isolated_git import IsolatedGit
from lever.sandbox.workspace.namespace import CONFIG_DIRECTORY
from lever.sandbox.workspace.record import EMPTY_DIRECTORY, EMPTY_FILE, Record, RecordDirectory
from lever.sandbox.workspace.scope import Scope


def choose_mount_sources(record: Record, inventory: Inventory, directory: RecordDirectory) -> dict[str, str]:
    """Return the source of each mount by its target, and add the private copies to `record`."""
    sources = {}
    for path in record.hidden:
        is_directory = nofollow.get_file_type(path) == stat.S_IFDIR
        sources[path] = str(directory.read_only_directory / (EMPTY_DIRECTORY if is_directory else EMPTY_FILE))
    sources.update((path, path) for path in _list_external_worktrees(record))
    protected = list_protected_paths(record.scope, inventory, record.baseline)
    for path in sorted(protected, key=lambda path: (path.count("/"), "/.git/" not in path, path)):
        snapshot = record.baseline.snapshots.get(path)
        if snapshot is None or stat.S_IFMT(snapshot.mode) not in (stat.S_IFREG, stat.S_IFDIR):
            continue
        is_covered = not sources.keys().isdisjoint((path, *nofollow.iterate_parents(path)))
        is_full = len(sources) >= len(record.hidden) + PROTECTED_MOUNTS
        if is_covered or is_full or protected[path] is Kind.SEQUENCER_STATE:
            continue
        sources[path] = path
        if protected[path] is Kind.CONFIG and snapshot.content is not None:
            name = f"{len(record.copies)}.config"
            private_path = directory.config_directory / name
            private_path.write_bytes(snapshot.content)
            (directory.read_only_directory / name).symlink_to(f"{CONFIG_DIRECTORY}/{name}")
            content = snapshot.content
            record.copies.append(ConfigCopy(path, str(private_path), content, content, content))
        elif stat.S_ISDIR(snapshot.mode) and is_project_file(record.scope, record.baseline, path):
            sources |= _copy_directories(record, directory, path)
    return sources


def exclude_from_git(scope: Scope, paths: Iterable[str], directory: RecordDirectory) -> Iterator[Mount]:
    """Yield mounts over `info/exclude`, so that `git add -A` skips `paths`: empty covers and placeholders."""
    patterns: dict[str, bytes] = {}
    for path in paths:
        if (worktree := git_references.find_worktree(path)) and "\n" not in path:
            common_directory = git_references.find_common_directory(git_references.find_git_directory(worktree))
            pattern = os.fsencode(re.sub(r"[\\*?\[ ]", r"\\\g<0>", path[len(worktree) :]))
            exclude_path = f"{common_directory}/info/exclude"
            patterns[exclude_path] = patterns.get(exclude_path, b"") + pattern + b"\n"
    for index, (path, added) in enumerate(patterns.items()):
        if scope.is_writable(path) and (content := _ensure_file(path)) is not None:
            source = directory.config_directory / f"{index}.exclude"
            source.write_bytes(content + b"\n" + added)
            yield Mount(source, path, writable=True)


def _ensure_file(path: str) -> bytes | None:
    """Return the content of `path`, after creating it and its directory if they are missing."""
    try:
        if not nofollow.get_file_type(os.path.dirname(path)):
            nofollow.create_directory(os.path.dirname(path))
        if not nofollow.get_file_type(path):
            nofollow.create_file(path, b"")
    except OSError:
        return None
    return nofollow.read_file(path)


def _list_external_worktrees(record: Record) -> Iterator[str]:
    """Yield the git directories of the worktrees that the sandbox does not see, which its git would prune."""
    paths = sorted(filter(record.scope.is_protectable, record.baseline.git_directories), key=len)
    for path in paths[:PROTECTED_MOUNTS]:
        if os.path.dirname(path).endswith("/worktrees") and (pointer := git_references.read_pointer(f"{path}/gitdir")):
            target = nofollow.resolve_path(os.path.join(path, pointer))
            if record.scope.find_mount(target) is None and git_references.read_pointer(target):
                yield path


def _copy_directories(record: Record, directory: RecordDirectory, path: str) -> dict[str, str]:
    """Make the private copies that the protected directory `path` needs, and return them by their real paths."""
    if any(nofollow.is_within(inner, path) for inner in (*record.hidden, *record.scope.mounts, *record.scope.excluded)):
        return {}
    git, sources = IsolatedGit(record.scope, directory.path), {}
    for real_path in (path, f"{path}/_") if f"{path}/_".endswith(directory_copy.HUSKY_SCRIPTS) else (path,):
        files = directory_copy.read_files(real_path)
        is_generated = real_path.endswith(directory_copy.HUSKY_SCRIPTS)
        if files is not None and (is_generated or directory_copy.has_uncommitted_edits(git, real_path, files)):
            private_path = ensure_private_directory(directory.copies_directory) / str(len(record.directory_copies))
            record.directory_copies.append(directory_copy.copy_directory(real_path, str(private_path), files))
            sources[real_path] = str(private_path)
            break
    return sources
