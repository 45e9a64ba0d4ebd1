"""Reads a git index (gitformat-index(5), versions 2 to 4). Only a split index costs a git process."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Collection

from lever.common.limits.workspace import GIT_INDEX_BYTES
from lever.sandbox.workspace.git_references import read_object_format
from lever.sandbox.workspace.isolated_git import IsolatedGit, list_shared_indexes
from lever.sandbox.workspace.nofollow import read_file

_HEADER = struct.Struct(">4sII")
_STATUS_BYTES = 40  # from an entry's ctime to its size
_EXTENDED_FLAG = 0x4000
_MAX_PATH_BYTES = 4096


def read_object_ids(git: IsolatedGit, git_directory: str, paths: Collection[str]) -> dict[str, bytes]:
    """Return the object id of each of the relative `paths` that the index lists. A damaged index lists none."""
    with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
        if list_shared_indexes(git_directory):
            output = os.fsdecode(git.run_command(git_directory, ("ls-files", "--stage", "-z")))
            entries = (entry.split("\t", 1) for entry in output.split("\0")[:-1])
            return {path: bytes.fromhex(fields.split()[1]) for fields, path in entries if path in paths}
        content = read_file(f"{git_directory}/index", GIT_INDEX_BYTES) or b""
        id_bytes = hashlib.new(read_object_format(git_directory)).digest_size
        return _parse_index(content, id_bytes, set(map(os.fsencode, paths)))
    return {}


def matches_object_id(content: bytes, object_id: bytes) -> bool:
    """Return whether `object_id` is that of a blob with `content`."""
    algorithm = "sha256" if len(object_id) == 32 else "sha1"
    return hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).digest() == object_id


def _parse_index(content: bytes, id_bytes: int, paths: set[bytes]) -> dict[str, bytes]:
    signature, version, entry_count = _HEADER.unpack_from(content)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError(f"unknown index format {signature!r}, version {version}")
    object_ids, offset, path, last_path = {}, _HEADER.size, b"", max(paths)
    for _ in range(entry_count):
        flags_offset = offset + _STATUS_BYTES + id_bytes
        start = flags_offset + (4 if content[flags_offset] << 8 & _EXTENDED_FLAG else 2)
        prefix = b""
        if version == 4:  # a varint gives the number of bytes to remove from the previous path
            removed_count = content[start] & 0x7F
            while content[start] & 0x80 and removed_count <= len(path):
                start += 1
                removed_count = (removed_count + 1) << 7 | content[start] & 0x7F
            prefix, start = path[: len(path) - removed_count], start + 1
        end = content.index(b"\0", start)
        path = prefix + content[start:end]
        if path > last_path or len(path) > _MAX_PATH_BYTES:  # entries are sorted
            break
        if path in paths:
            object_ids[os.fsdecode(path)] = content[flags_offset - id_bytes : flags_offset]
        offset = end + 1 if version == 4 else offset + (end - offset + 8) // 8 * 8
    return object_ids
