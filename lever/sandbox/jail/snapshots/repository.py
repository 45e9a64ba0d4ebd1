"""The bare git repository that stores the file contents of one agent directory. It has blobs and no refs."""

import contextlib
import hashlib
import os
import stat
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from lever.common.errors import LeverError
from lever.common.file_locks import lock_directory
from lever.common.limits.jail import COPY_CHUNK_BYTES
from lever.common.limits.runs import SNAPSHOT_TIMEOUT_SECONDS
from lever.sandbox.jail.git_command import GitCommand, collect_output

# Each import becomes one pack, and speed matters more than size.
_GIT_SETTINGS = ("-c", "fastimport.unpackLimit=0", "-c", "pack.compression=1", "-c", "core.bigFileThreshold=32m")
_PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


class SnapshotRepository:
    def __init__(self, git_program: str, state_directory: Path, agent_directory: str) -> None:
        name = hashlib.sha256(os.fsencode(agent_directory)).hexdigest()[:16]
        self.path = state_directory / "snapshots" / name
        self.pack_directory = self.path / "objects" / "pack"
        self.cache_path = str(self.path / "manifest.json")  # the newest manifest, which spares reading unchanged files
        self.git = GitCommand(git_program, f"--git-dir={self.path}", *_GIT_SETTINGS)

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the repository if necessary, and lock it. A blob that no manifest or run names lasts until release."""
        self.path.mkdir(parents=True, exist_ok=True)
        os.utime(self.path)  # retention deletes a repository that has not been used
        with lock_directory(self.path, SNAPSHOT_TIMEOUT_SECONDS):
            if not (self.path / "refs").exists():  # gitrepository-layout(5)
                self.pack_directory.mkdir(parents=True, exist_ok=True)
                (self.path / "HEAD").write_text("ref: refs/heads/unused\n")
                (self.path / "refs").mkdir()
            yield


class BlobWriter:
    """Stores blobs through `git fast-import`, which starts at the first one. They are readable after `close`."""

    def __init__(self, repository: SnapshotRepository) -> None:
        self._repository = repository
        self._process: subprocess.Popen[bytes] | None = None

    def store_file(self, directory_fd: int, name: str, status: os.stat_result) -> str:
        """Store the regular file or symlink `name`, and return its object id.

        Raises:
            OSError: It is unreadable, or no longer the file that `status` describes.
        """
        return _hash_file(directory_fd, name, status, self._get_input())

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                collect_output(process, "fast-import")

    def _get_input(self) -> IO[bytes]:
        if self._process is None:
            self._process = self._repository.git.spawn_process(["fast-import", "--quiet", "--depth=0"], **_PIPES)
        return cast("IO[bytes]", self._process.stdin)


class BlobReader:
    """Reads blobs through one `git cat-file`."""

    def __init__(self, repository: SnapshotRepository) -> None:
        self._path = repository.path
        self._process = repository.git.spawn_process(["cat-file", "--batch"], **_PIPES | {"stderr": subprocess.DEVNULL})

    def read_blob(self, object_id: str) -> bytes:
        requests, responses = cast("tuple[IO[bytes], IO[bytes]]", (self._process.stdin, self._process.stdout))
        requests.write(f"{object_id}\n".encode())
        requests.flush()
        header = responses.readline().split()
        if header[1:2] == [b"blob"]:
            content = responses.read(int(header[2]))
            if responses.read(1) == b"\n":
                return content
        raise LeverError(f"blob {object_id} is missing from {self._path}")

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def compute_object_id(directory_fd: int, name: str, status: os.stat_result) -> str:
    """Like `BlobWriter.store_file`, but store nothing."""
    return _hash_file(directory_fd, name, status, None)


def _hash_file(directory_fd: int, name: str, status: os.stat_result, importer: IO[bytes] | None) -> str:
    if stat.S_ISLNK(status.st_mode):
        text = os.fsencode(os.readlink(name, dir_fd=directory_fd))
        return _hash_chunks([text], len(text), importer)
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=directory_fd)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise FileNotFoundError(name)
        chunks = (
            os.pread(descriptor, min(COPY_CHUNK_BYTES, status.st_size - offset), offset)
            for offset in range(0, status.st_size, COPY_CHUNK_BYTES)
        )
        return _hash_chunks(chunks, status.st_size, importer)
    finally:
        os.close(descriptor)


def _hash_chunks(chunks: Iterable[bytes], size: int, importer: IO[bytes] | None) -> str:
    digest, remaining_bytes = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False), size
    if importer:
        importer.write(b"blob\ndata %d\n" % size)
    try:
        for chunk in chunks:
            digest.update(chunk)
            remaining_bytes -= len(chunk)
            if importer:
                importer.write(chunk)
    finally:
        if importer:  # exactly `size` bytes must follow, or git would read the next file as commands
            importer.write(bytes(remaining_bytes))
    if remaining_bytes:
        raise OSError("the file was truncated while it was read")
    return digest.hexdigest()
