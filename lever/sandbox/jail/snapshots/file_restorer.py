"""Reads and writes single paths below a directory descriptor for `lever undo`, following no symlink."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence

from lever.common.errors import LeverError
from lever.common.limits.runs import MAX_UNDO_BACKUP_BYTES
from lever.sandbox.jail.snapshots.manifest import Change, FileState, build_row
from lever.sandbox.jail.snapshots.repository import BlobReader, BlobWriter, compute_object_id
from lever.sandbox.jail.snapshots.scanner import open_subdirectory
from lever.sandbox.workspace.nofollow import PATH_FLAGS

_FILE_MODE_MASK = 0o777  # an agent's content never becomes setuid or setgid


def read_file_state(root_fd: int, path: str, writer: BlobWriter | None = None) -> FileState | None:
    """Return the state of `path`, or None if it or a directory above it is missing. With `writer`, store it too."""
    directory, name = os.path.split(path)
    try:
        with open_subdirectory(root_fd, directory) as parent_fd:
            status = os.lstat(name, dir_fd=parent_fd)
            state = FileState(*build_row(status))
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFLNK) or state.size > MAX_UNDO_BACKUP_BYTES:
                return state
            try:
                object_id = (writer.store_file if writer else compute_object_id)(parent_fd, name, status)
            except PermissionError:
                return state
            return state._replace(object_id=object_id)
    except (FileNotFoundError, NotADirectoryError):
        return None


class FileRestorer:
    """Adds each path that it cannot restore to `skipped`, with the reason."""

    def __init__(self, root_fd: int, reader: BlobReader, skipped: dict[str, str]) -> None:
        self._root_fd = root_fd
        self._reader = reader
        self._skipped = skipped
        self._states: dict[str, FileState | None] = {}  # as this object has left each path

    def apply_steps(self, steps: Sequence[Change]) -> list[Change]:
        """Take each path from its `before` to its `after`, and return the changes made. Parents precede children."""
        self._states = {step.path: step.before for step in steps}
        for step in reversed(steps):
            if step.before and not (step.after and step.after.is_directory == step.before.is_directory):
                self._attempt_step(self._remove_entry, step)
        for step in steps:
            if step.after:
                self._attempt_step(self._create_directory if step.after.is_directory else self._write_file, step)
        for step in reversed(steps):
            if step.after and step.after.is_directory:
                self._attempt_step(self._set_directory_mode, step)
        return [
            step._replace(after=self._states[step.path]) for step in steps if self._states[step.path] != step.before
        ]

    def _attempt_step(self, action: Callable[[int, str, Change], None], step: Change) -> None:
        if step.path in self._skipped:
            return
        directory, name = os.path.split(step.path)
        try:
            with self._open_for_writing(directory) as parent_fd:
                action(parent_fd, name, step)
        except (FileNotFoundError, NotADirectoryError):
            self._skipped[step.path] = "its directory was removed or replaced after the run"
        except OSError as error:
            if step.after or error.errno != errno.ENOTEMPTY:  # an added directory stays while it has other files
                self._skipped[step.path] = error.strerror or str(error)
        except LeverError as error:
            self._skipped[step.path] = error.message

    @contextlib.contextmanager
    def _open_for_writing(self, directory: str) -> Iterator[int]:
        """Yield `directory`, which is writable inside the block even if the run made it read-only."""
        with open_subdirectory(self._root_fd, directory) as descriptor, contextlib.ExitStack() as stack:
            status = os.fstat(descriptor)
            if not status.st_mode & stat.S_IWUSR and status.st_uid == os.getuid():
                os.fchmod(descriptor, status.st_mode | stat.S_IWUSR)
                stack.callback(os.fchmod, descriptor, status.st_mode)
            yield descriptor

    def _require_unchanged(self, parent_fd: int, name: str, step: Change) -> None:
        expected = self._states[step.path]
        try:
            metadata = build_row(os.lstat(name, dir_fd=parent_fd))[:3]  # removing another hard link changes the ctime
        except FileNotFoundError:
            metadata = None
        if metadata != (list(expected[:3]) if expected else None):
            raise LeverError("edited after the run")

    def _remove_entry(self, parent_fd: int, name: str, step: Change) -> None:
        self._require_unchanged(parent_fd, name, step)
        (os.rmdir if step.before and step.before.is_directory else os.unlink)(name, dir_fd=parent_fd)
        self._states[step.path] = None

    def _create_directory(self, parent_fd: int, name: str, step: Change) -> None:
        if self._states[step.path] is None:
            os.mkdir(name, 0o700, dir_fd=parent_fd)
            self._states[step.path] = FileState(stat.S_IFDIR | 0o700)

    def _set_directory_mode(self, parent_fd: int, name: str, step: Change) -> None:
        descriptor = os.open(name, PATH_FLAGS | os.O_DIRECTORY, dir_fd=parent_fd)
        try:
            os.chmod(f"/proc/self/fd/{descriptor}", stat.S_IMODE(_get_target(step).mode))
        finally:
            os.close(descriptor)
        self._states[step.path] = step.after

    def _write_file(self, parent_fd: int, name: str, step: Change) -> None:
        target, temporary_name = _get_target(step), f".lever-{secrets.token_hex(8)}"
        content = self._reader.read_blob(target.object_id)
        try:
            if stat.S_ISLNK(target.mode):
                os.symlink(content, temporary_name, dir_fd=parent_fd)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(temporary_name, flags, 0o600, dir_fd=parent_fd), "wb") as file:
                    file.write(content)
                    os.fchmod(file.fileno(), target.mode & _FILE_MODE_MASK)
                target = target._replace(mode=stat.S_IFREG | target.mode & _FILE_MODE_MASK)
            self._require_unchanged(parent_fd, name, step)
            os.rename(temporary_name, name, src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary_name, dir_fd=parent_fd)
        self._states[step.path] = target


def _get_target(step: Change) -> FileState:
    if step.after is None:
        raise ValueError(f"the step for {step.path} deletes it")
    return step.after
