"""Compares a repository's commits and index with their state before a sandbox started.

A commit can carry a protected file that never appears in the worktree, and the owner's next checkout would write it.
"""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Mapping

import msgspec

from lever.common.limits.workspace import GIT_INDEX_BYTES, LOOKUP_COMMITS, REVIEWED_REFS
from lever.sandbox.workspace import git_references, nofollow
from lever.sandbox.workspace.isolated_git import IsolatedGit

_PACKED_REF = re.compile(r"^([0-9a-f]{40,64}) (\S+)$", re.MULTILINE)
_OBJECT_ID = re.compile(r"[0-9a-fA-F]{40}(?:[0-9a-fA-F]{24})?")
_RAW_OPTIONS = ("--raw", "-z", "--no-abbrev", "--no-renames", "--diff-filter=d")
_RAW_CHANGE = re.compile(rb":+[0-9a-f ]+ ([0-9a-f]+) [A-Z]+\0([^\0]*)\0")
_OBJECT_HEADER = re.compile(rb"([0-9a-f]+) ([a-z]+) ([0-9]+)")


class RepositoryState(msgspec.Struct, frozen=True):
    worktree: str
    refs: dict[str, str] | None  # object ids by name, with HEAD; None if there are more than REVIEWED_REFS
    index_stamp: tuple[int, int] | None


def capture_repository_state(git_directory: str, worktree: str) -> RepositoryState:
    status = nofollow.get_status(f"{git_directory}/index")
    return RepositoryState(worktree, _read_refs(git_directory), (status.st_ino, status.st_ctime_ns) if status else None)


def list_new_blobs(
    git: IsolatedGit, git_directory: str, before: RepositoryState
) -> Iterator[tuple[str, list[tuple[str, bytes]]]]:
    """Yield a description of the new commits, then of the index, each with the relative paths and ids that it changes.

    Raises:
        OSError: The repository could not be read.
    """
    after = capture_repository_state(git_directory, before.worktree)
    if after.refs is None or before.refs is None:
        raise OSError(f"it has more than {REVIEWED_REFS} refs")
    if moved := {name: object_id for name, object_id in after.refs.items() if before.refs.get(name) != object_id}:
        if replacements := [name for name in moved if name.startswith("refs/replace/")]:
            raise OSError(f"{replacements[0]} replaces an object")
        revisions = "".join(f"{ref}\n" for ref in (*moved.values(), *(f"^{old}" for old in before.refs.values())))
        arguments = ["log", "--ignore-missing", "--stdin", "--format=", "--root", "-c", *_RAW_OPTIONS]
        names = [name.removeprefix("refs/heads/") for name in sorted(moved) if name != "HEAD"] or ["HEAD"]
        description = f"a new commit on {', '.join(names[:5])}{' or another ref' * (len(names) > 5)}"
        yield description, _parse_changes(git.run_command(git_directory, arguments, revisions.encode()))
    if after.index_stamp not in (before.index_stamp, None):
        empty_tree = hashlib.new(git_references.read_object_format(git_directory), b"tree 0\0").hexdigest()
        arguments = ["diff-index", "--cached", *_RAW_OPTIONS, after.refs.get("HEAD", empty_tree), "--"]
        yield "the index", _parse_changes(git.run_command(git_directory, arguments))


def is_committed(
    git: IsolatedGit, git_directory: str, state: RepositoryState, files: Mapping[str, bytes], timeout: float
) -> bool:
    """Return whether a branch of `state` has all of `files`, which maps relative paths to contents.

    A sandbox can overwrite the objects of an existing commit, so each object's hash is verified.

    Raises:
        OSError: The repository could not be read within `timeout` seconds.
    """
    branches = {
        name: tip for name, tip in (state.refs or {}).items() if name.startswith(("refs/heads", "refs/remotes"))
    }
    tips = list(dict.fromkeys(branches[name] for name in sorted(branches)))[:LOOKUP_COMMITS]
    suffixes = {"", "^{tree}", *(f":{parent}" for path in files for parent in nofollow.iterate_parents(path))}
    requests = os.fsencode("".join(f"{tip}{suffix}\n" for tip in tips for suffix in suffixes))
    algorithm = git_references.read_object_format(git_directory)
    objects = _parse_objects(git.run_command(git_directory, ("cat-file", "--batch"), requests, timeout), algorithm)
    expected_ids = {path: _hash_object(algorithm, b"blob", content) for path, content in files.items()}
    return any(
        all(_find_object_id(objects, bytes.fromhex(tip), path) == expected for path, expected in expected_ids.items())
        for tip in tips
    )


def _read_refs(git_directory: str) -> dict[str, str] | None:
    common_directory = git_references.find_common_directory(git_directory)
    packed_refs = os.fsdecode(nofollow.read_file(f"{common_directory}/packed-refs", GIT_INDEX_BYTES) or b"")
    values = {name: object_id for object_id, name in _PACKED_REF.findall(packed_refs)}
    pending = ["refs"]
    for name in pending:
        path = f"{common_directory}/{name}"
        if len(pending) + len(values) > 2 * REVIEWED_REFS:
            return None
        if (text := git_references.read_pointer(path)) is not None:
            values[name] = text
        elif nofollow.get_file_type(path) == stat.S_IFDIR:
            try:
                pending += (f"{name}/{child}" for child in nofollow.list_directory(path))
            except OSError:
                continue
    head = git_references.read_pointer(f"{git_directory}/HEAD") or ""
    values["HEAD"] = values.get(head.removeprefix("ref:").strip(), head)
    return {name: match[0] for name, value in values.items() if (match := _OBJECT_ID.match(value))}


def _parse_changes(output: bytes) -> list[tuple[str, bytes]]:
    return [(os.fsdecode(path), bytes.fromhex(object_id.decode())) for object_id, path in _RAW_CHANGE.findall(output)]


def _hash_object(algorithm: str, object_type: bytes, content: bytes) -> bytes:
    return hashlib.new(algorithm, b"%b %d\0%b" % (object_type, len(content), content)).digest()


def _parse_objects(output: bytes, algorithm: str) -> dict[bytes, bytes]:
    """Return the contents in the output of `cat-file --batch`, by their computed ids."""
    objects, offset = {}, 0
    while (end := output.find(b"\n", offset)) >= 0:
        header, offset = _OBJECT_HEADER.fullmatch(output, offset, end), end + 1
        if header:
            content = output[offset : offset + int(header[3])]
            objects[_hash_object(algorithm, header[2], content)] = content
            offset += len(content) + 1
    return objects


def _find_object_id(objects: Mapping[bytes, bytes], commit_id: bytes, path: str) -> bytes | None:
    tree = re.match(rb"tree ((?:[0-9a-f]{2})+)\n", objects.get(commit_id, b""))
    object_id = bytes.fromhex(tree[1].decode()) if tree else b""
    entry_pattern = re.compile(rb"[0-7]+ ([^\0]+)\0(.{%d})" % len(commit_id), re.DOTALL)
    for name in os.fsencode(path).split(b"/"):
        object_id = dict(entry_pattern.findall(objects.get(object_id, b""))).get(name, b"")
    return object_id or None
