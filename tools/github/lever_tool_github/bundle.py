"""Reads a bundle's header and measures its pack, in constant memory, before git sees either.

The formats are those of gitformat-bundle(5) and gitformat-pack(5). Git validates the content of the objects.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from lever.captool import Refused
from lever_tool_github.limits import CHUNK_BYTES, MAX_HEADER_BYTES, MAX_OBJECT_BYTES, MAX_OBJECTS

_V2, _V3 = b"# v2 git bundle\n", b"# v3 git bundle\n"
_PREREQUISITE = re.compile(rb"-([0-9a-f]{40})(?: .*)?")
_REF = re.compile(rb"([0-9a-f]{40}) (.+)")
_PACK_HEADER = struct.Struct(">4sII")
_NON_DELTA_TYPES, _OFFSET_DELTA, _REF_DELTA = (1, 2, 3, 4), 6, 7
_HASH_BYTES = 20
_MAX_VARINT_BYTES = 10  # 64 bits, at 7 to a byte
_ZLIB_SLACK_BYTES = 64  # about what zlib adds to a small object
_REDUCE_SIZE_HINT = "Bundle only the commits that GitHub lacks (origin/main..BRANCH), or push a few at a time."


@dataclass(frozen=True, slots=True)
class BundleHeader:
    commit: str
    prerequisites: tuple[str, ...]
    pack_offset: int


def build_corrupt_refusal(message: str) -> Refused:
    return Refused(f"bundle_corrupt: {message}. Make the bundle again with `git bundle create`.")


def read_header(file: IO[bytes], branch: str) -> BundleHeader:
    """Refuse anything but a bundle of exactly this branch."""
    version = file.readline(len(_V2))
    if version not in (_V2, _V3):
        raise Refused("not_a_bundle: The file is not a v2 or v3 git bundle. Make it with `git bundle create`.")
    prerequisites, refs = [], []
    for line in _read_header_lines(file):
        if version == _V3 and line.startswith(b"@"):
            if line != b"@object-format=sha1":
                raise Refused("bundle_unsupported: Make the bundle in a SHA-1 repository, and with no --filter.")
        elif match := _PREREQUISITE.fullmatch(line):
            prerequisites.append(match[1].decode())
        elif match := _REF.fullmatch(line):
            refs.append(match)
        else:
            raise build_corrupt_refusal("A line of the header cannot be read")
    if [ref[2] for ref in refs] != [f"refs/heads/{branch}".encode()]:
        raise Refused(
            f"wrong_refs: The bundle must hold refs/heads/{branch} and no other ref. "
            "Give `git bundle create` that branch by its name, not HEAD, a tag or --all."
        )
    return BundleHeader(refs[0][1].decode(), tuple(prerequisites), file.tell())


def measure_pack(file: IO[bytes], max_inflated_bytes: int, check_deadline: Callable[[], None]) -> int:
    """Return the bytes that git would inflate and build from the current offset. `check_deadline` may raise to
    abort.
    """
    magic, version, count = _PACK_HEADER.unpack(_read_exactly(file, _PACK_HEADER.size))
    if magic != b"PACK" or version not in (2, 3):
        raise build_corrupt_refusal("No pack follows the header")
    if count > MAX_OBJECTS:
        raise Refused(
            f"too_many_objects: The bundle has {count} objects and the limit is {MAX_OBJECTS}. {_REDUCE_SIZE_HINT}"
        )
    total = 0
    for _ in range(count):
        is_delta, size = _read_entry(file)
        total = _add_inflated_size(total, size, max_inflated_bytes)
        prefix = io.BytesIO(_inflate_object(file, size, check_deadline))
        if is_delta:  # a delta starts with its base size, then its result size
            _read_varint(prefix)
            total = _add_inflated_size(total, _read_varint(prefix), max_inflated_bytes)
    _read_exactly(file, _HASH_BYTES)
    if file.read(1):
        raise build_corrupt_refusal("Other data follows the pack")
    return total


def _read_header_lines(file: IO[bytes]) -> Iterator[bytes]:
    while (line := file.readline(MAX_HEADER_BYTES - file.tell())) != b"\n":
        if not line.endswith(b"\n"):
            raise build_corrupt_refusal(f"The header is truncated, or exceeds {MAX_HEADER_BYTES} bytes")
        yield line[:-1]


def _add_inflated_size(total: int, size: int, max_inflated_bytes: int) -> int:
    if size > MAX_OBJECT_BYTES:
        raise Refused(f"object_too_large: A file is over {MAX_OBJECT_BYTES} bytes. Remove it from every commit.")
    if total + size > max_inflated_bytes:
        raise Refused(f"inflates_too_large: The bundle unpacks to over {max_inflated_bytes} bytes. {_REDUCE_SIZE_HINT}")
    return total + size


def _read_entry(file: IO[bytes]) -> tuple[bool, int]:
    """Return whether the next object is a delta, and its declared size."""
    first_byte = _read_exactly(file, 1)[0]
    object_type, size = first_byte >> 4 & 7, first_byte & 15
    if first_byte & 128:
        size |= _read_varint(file) << 4
    if object_type == _OFFSET_DELTA:
        _read_varint(file)  # a different encoding with the same continuation bit
    elif object_type == _REF_DELTA:
        _read_exactly(file, _HASH_BYTES)
    elif object_type not in _NON_DELTA_TYPES:
        raise build_corrupt_refusal("An object has an unknown type")
    return object_type not in _NON_DELTA_TYPES, size


def _inflate_object(file: IO[bytes], size: int, check_deadline: Callable[[], None]) -> bytes:
    """Skip a zlib stream, which must inflate to `size` bytes, and return its first bytes."""
    stream, prefix, inflated_bytes = zlib.decompressobj(), b"", 0
    while not stream.eof and inflated_bytes <= size:
        check_deadline()
        data = stream.unconsumed_tail or file.read(min(size + _ZLIB_SLACK_BYTES, CHUNK_BYTES))
        if not data:
            raise build_corrupt_refusal("The file is truncated")
        try:
            chunk = stream.decompress(data, CHUNK_BYTES)
        except zlib.error:
            raise build_corrupt_refusal("An object cannot be decompressed") from None
        prefix += chunk[: 2 * _MAX_VARINT_BYTES - len(prefix)]
        inflated_bytes += len(chunk)
    if inflated_bytes != size:
        raise build_corrupt_refusal("An object does not have its declared size")
    file.seek(-len(stream.unused_data), io.SEEK_CUR)
    return prefix


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        byte = _read_exactly(file, 1)[0]
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value
    raise build_corrupt_refusal("A size field is too long")


def _read_exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise build_corrupt_refusal("The file is truncated")
    return data
