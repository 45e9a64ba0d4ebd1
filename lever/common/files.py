"""File helpers for private files and for directories that agents can modify."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

# The kernel's sockaddr_un holds 104 bytes on macOS and 108 on Linux.
_MAX_SOCKET_PATH_BYTES = 100


def ensure_private_directory(path: Path) -> Path:
    """Create the directory if necessary and restrict it to the current user."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path


def write_atomic(path: Path, data: bytes | Iterable[bytes], mode: int = 0o600) -> None:
    """Replace `path` atomically, so that a crash or a full disk leaves the old file intact."""
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    except BaseException:
        os.unlink(temporary_path)
        raise


@contextlib.contextmanager
def replace_files_with_rollback(files: Mapping[Path, bytes | None]) -> Iterator[None]:
    """Write `files`, deleting those mapped to None. Restore all of them if a write or the `with` block fails."""
    with contextlib.ExitStack() as rollback:
        for path, data in files.items():
            if data is not None and not path.parent.exists():
                path.parent.mkdir(parents=True)
                rollback.callback(path.parent.rmdir)
            old_data, mode = (path.read_bytes(), path.stat().st_mode & 0o777) if path.exists() else (None, 0o644)
            _write_or_delete(path, data, mode)
            rollback.callback(_write_or_delete, path, old_data, mode)
        yield
        rollback.pop_all()


def _write_or_delete(path: Path, data: bytes | None, mode: int) -> None:
    if data is None:
        path.unlink(missing_ok=True)
    else:
        write_atomic(path, data, mode)


def remove_tree(directory: Path) -> None:
    """Delete `directory` as far as possible, including read-only directories that a sandboxed program left in it."""
    shutil.rmtree(directory, ignore_errors=True)
    for parent, names, _ in os.walk(directory):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(directory, ignore_errors=True)


def open_directory_no_follow(root: Path, directory: Path, *, create: bool = False) -> int:
    """Open `directory` at or below `root` without following symlinks below `root`, which agents can create."""
    if create:
        root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for name in directory.relative_to(root).parts:
        parent = descriptor
        try:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=parent)
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


@contextlib.contextmanager
def shorten_socket_path(path: Path) -> Iterator[str]:
    """Yield a path to the Unix socket at `path` that is short enough for `bind` and `connect`."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="lever-") as temporary_directory:
        link = Path(temporary_directory, "d")
        link.symlink_to(path.parent.absolute())
        yield str(link / path.name)
