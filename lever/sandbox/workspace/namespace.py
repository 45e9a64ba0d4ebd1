"""Observes a running sandbox from the host, and adds mounts to it.

Bubblewrap can mount neither a symlink nor anything after the start, and Linux detaches a mount when the host replaces
the file under it. The owner of a user namespace may enter it, so the guard adds these mounts itself (Linux 5.12).
"""

import contextlib
import ctypes
import fcntl
import os
import struct
from collections.abc import Mapping
from pathlib import Path

from lever.sandbox.workspace.nofollow import open_path

READ_ONLY_DIRECTORY = "/run/lever-guard"  # in the sandbox: the sources of the mounts that the guard adds
CONFIG_DIRECTORY = "/run/lever-git"  # in the sandbox: the private copies of git config files

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # the same on x86-64 and ARM64
_OPEN_TREE_CLONE, _AT_EMPTY_PATH, _AT_RECURSIVE = 0x1, 0x1000, 0x8000
_MOVE_MOUNT_EMPTY_PATHS = 0x4 | 0x40
_READ_ONLY_ATTRIBUTES = struct.pack("QQQQ", 0x1, 0, 0, 0)
_NS_GET_USERNS = 0xB701


class Namespace:
    """A sandbox, identified by its process 1. When `pidfd` is readable, every process in it has ended."""

    def __init__(self, pid: int) -> None:
        self.pidfd = os.pidfd_open(pid)
        self._mount_namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        self._proc = os.open(f"/proc/{pid}/root/proc", os.O_RDONLY | os.O_DIRECTORY)

    def sample_activity(self) -> object:
        """Return a value that equals an earlier sample only if no thread of the sandbox has run in between."""
        samples, proc = [], f"/proc/self/fd/{self._proc}"
        try:
            for pid in filter(str.isdigit, os.listdir(proc)):
                for thread_id in os.listdir(f"{proc}/{pid}/task"):
                    with open(f"{proc}/{pid}/task/{thread_id}/status", "rb", buffering=0) as file:
                        status = file.readall()
                    if b"\nState:\tR" in status:
                        return object()
                    samples.append((thread_id, status[status.index(b"\nvoluntary_ctxt_switches") :]))
        except (OSError, ValueError):
            return object()
        return samples

    def mount_read_only(self, sources: Mapping[str, str]) -> bool:
        """Mount each source over its target, the key. Both are paths in the sandbox. Return whether all succeeded."""
        pid = os.fork()  # entering a user namespace cannot be undone
        if pid == 0:
            exit_status = 1
            try:
                exit_status = self._enter_and_mount(sources)
            finally:
                os._exit(exit_status)
        return os.waitpid(pid, 0)[1] == 0

    def _enter_and_mount(self, sources: Mapping[str, str]) -> int:
        # From here on paths resolve in the sandbox, so nothing may be imported or executed.
        libc = ctypes.CDLL(None, use_errno=True)
        for descriptor in (fcntl.ioctl(self._mount_namespace, _NS_GET_USERNS), self._mount_namespace):
            _check_result(libc.setns(descriptor, 0))
        exit_status = 0
        for target, source in sources.items():
            try:
                flags = _AT_EMPTY_PATH | _AT_RECURSIVE
                mount = _check_result(libc.syscall(_OPEN_TREE, open_path(source), b"", flags | _OPEN_TREE_CLONE))
                size = ctypes.c_size_t(len(_READ_ONLY_ATTRIBUTES))
                _check_result(libc.syscall(_MOUNT_SETATTR, mount, b"", flags, _READ_ONLY_ATTRIBUTES, size))
                _check_result(libc.syscall(_MOVE_MOUNT, mount, b"", open_path(target), b"", _MOVE_MOUNT_EMPTY_PATHS))
            except OSError:
                exit_status = 1
        return exit_status


def find_namespace(launcher_pid: int) -> Namespace | None:
    """Return the sandbox that `launcher_pid` has started, or None until bubblewrap has completed its mounts."""
    pending = [launcher_pid]
    for pid in pending:
        with contextlib.suppress(OSError):
            if os.path.isdir(f"/proc/{pid}/root{READ_ONLY_DIRECTORY}"):
                return Namespace(pid)
            pending += _list_children(pid)
    return None


def _list_children(pid: int) -> list[int]:
    with contextlib.suppress(FileNotFoundError):
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_bytes().split()))
    children = []  # the kernel lacks CONFIG_PROC_CHILDREN
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if int(Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()[1]) == pid:
                children.append(int(name))
    return children


def _check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "a mount system call failed")
    return result
