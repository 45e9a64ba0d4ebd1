"""Measures a sandbox's memory and process count through its own procfs, tmpfs mounts and IPC namespace.

Memory is what the kernel cannot drop: anonymous and swapped pages, page tables, tmpfs, memfd and SysV IPC. Reserved
address space and the page cache are not counted.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lever.common.limits import KIB
from lever.common.limits.monitor import CONFIRMATION_DELAY_SECONDS, TMPFS_INODE_BYTES
from lever.common.syscalls import PIDFD_GETFD, PIDFD_OPEN, invoke_syscall, read_file
from lever.net.monitor_handshake import SYSV_PATHS, TMPFS_PATHS

_COUNTER = re.compile(rb"^(\w+):\s+(\d+)", re.MULTILINE)
# One shared mapping in smaps: its device, inode, name and Pss.
_SHARED_MAPPING = re.compile(rb"^\S+ ...s \w+ (\w+):(\w+) (\d+) *(.*)\n(?:.*\n)*?Pss: +(\d+)", re.MULTILINE)
_SYSV_SIZE_COLUMNS = (b"rss", b"swap", b"cbytes")
_STAT_BLOCK_BYTES = 512
_EXITED = (FileNotFoundError, ProcessLookupError)


class Usage(NamedTuple):
    memory_bytes: int
    process_count: int  # threads included


class _Process(NamedTuple):
    pid: str
    directory: str  # relative to procfs: that of a thread which has not exited
    counters: Mapping[bytes, int]  # from `status`; sizes are in KiB

    def sum_bytes(self, *names: bytes) -> int:
        return _sum_bytes(self.counters, *names)


def read_host_usage() -> Usage:
    """Return the whole machine's usage, which takes two reads however many processes there are."""
    counters = _read_counters("/proc/meminfo")
    memory_bytes = _sum_bytes(counters, b"AnonPages", b"Shmem", b"PageTables", b"SwapTotal")
    thread_count = int(read_file("/proc/loadavg").split()[3].partition(b"/")[2])
    return Usage(memory_bytes - _sum_bytes(counters, b"SwapFree"), thread_count)


class UsageMeter:
    """`fds` are the descriptors from `connect_to_monitor`, by name. They stay the caller's to close."""

    def __init__(self, fds: Mapping[str, int]) -> None:
        self._proc_fd = fds["/proc"]
        self._sysv_fds = [fds[path] for path in SYSV_PATHS if path in fds]
        tmpfs_fds = [fds[path] for path in TMPFS_PATHS if path in fds and not _is_host_mount(fds[path], path)]
        self._tmpfs_fds = list({os.fstat(fd).st_dev: fd for fd in tmpfs_fds}.values())
        # Every memfd, SysV segment and shared anonymous mapping is on one internal mount.
        with open(os.memfd_create("probe"), "rb") as probe:
            self._shmem_device = os.fstat(probe.fileno()).st_dev
            self._shmem_mount_id = _read_counters(f"/proc/self/fdinfo/{probe.fileno()}")[b"mnt_id"]

    def measure_usage(self, limits: Usage) -> Usage:
        """Return the usage. Memory is an upper bound while that is within `limits`, and exact otherwise."""
        processes = self._list_processes()
        process_count = sum(process.counters[b"Threads"] for process in processes)
        if process_count > limits.process_count:
            return Usage(0, process_count)
        memory_bytes = self.measure_file_bytes() + sum(self._find_memfds(processes).values())
        for process in processes:
            memory_bytes += process.sum_bytes(b"RssAnon", b"RssShmem", b"VmSwap", b"VmPTE", b"HugetlbPages")
        if memory_bytes > limits.memory_bytes:
            memory_bytes = self._measure_exact_bytes(processes)
        if memory_bytes > limits.memory_bytes:
            # A vfork child reports its parent's pages until it calls exec, so exclude the newest children.
            time.sleep(CONFIRMATION_DELAY_SECONDS)
            known_pids = {process.pid for process in processes}
            memory_bytes = self._measure_exact_bytes(
                [
                    process
                    for process in self._list_processes()
                    if process.pid in known_pids or process.counters[b"PPid"] == 1
                ]
            )
        return Usage(memory_bytes, process_count)

    def measure_file_bytes(self) -> int:
        """Return the bytes in tmpfs and SysV IPC, which belong to no process."""
        total_bytes = 0
        for stats in map(os.fstatvfs, self._tmpfs_fds):
            total_bytes += (stats.f_blocks - stats.f_bfree) * stats.f_frsize
            total_bytes += (stats.f_files - stats.f_ffree) * TMPFS_INODE_BYTES
        for fd in self._sysv_fds:
            os.lseek(fd, 0, os.SEEK_SET)
            with open(fd, "rb", closefd=False) as table:
                header, *rows = map(bytes.split, table)
            indexes = [index for index, name in enumerate(header) if name in _SYSV_SIZE_COLUMNS]
            total_bytes += sum(int(row[index]) for row in rows for index in indexes)
        return total_bytes

    def _list_processes(self) -> list[_Process]:
        processes = []
        for pid in filter(str.isdigit, os.listdir(self._proc_fd)):
            with contextlib.suppress(*_EXITED):
                directory, counters = pid, _read_counters(f"{pid}/status", self._proc_fd)
                if b"RssAnon" not in counters and counters[b"Threads"] > 1:  # the main thread alone has exited
                    directory = f"{pid}/task/{self._list_directory(f'{pid}/task')[-1]}"
                    counters = _read_counters(f"{directory}/status", self._proc_fd)
                processes.append(_Process(pid, directory, counters))
        return processes

    def _measure_exact_bytes(self, processes: list[_Process]) -> int:
        """Count each page once: a page that N processes share adds 1/N to the Pss of each."""
        memfds = self._find_memfds(processes)
        total_bytes = self.measure_file_bytes() + sum(memfds.values())
        for process in processes:
            try:
                rollup = _read_counters(f"{process.directory}/smaps_rollup", self._proc_fd)
                total_bytes += _sum_bytes(rollup, b"Pss_Anon", b"SwapPss")
                if process.sum_bytes(b"RssShmem"):
                    total_bytes += self._measure_shared_mappings(process, memfds)
            except _EXITED:
                continue
            except PermissionError:
                total_bytes += process.sum_bytes(b"RssAnon", b"RssShmem", b"VmSwap")
            total_bytes += process.sum_bytes(b"VmPTE", b"HugetlbPages")
        return total_bytes

    def _measure_shared_mappings(self, process: _Process, memfds: Mapping[int, int]) -> int:
        """Return the process's share of the shared memory that is not counted as a file or a SysV segment."""
        smaps = read_file(f"{process.directory}/smaps", self._proc_fd)
        return KIB * sum(
            int(pss)
            for major, minor, inode, name, pss in _SHARED_MAPPING.findall(smaps)
            if os.makedev(int(major, 16), int(minor, 16)) == self._shmem_device
            and int(inode) not in memfds
            and not name.startswith(b"/SYSV")
        )

    def _find_memfds(self, processes: list[_Process]) -> dict[int, int]:
        """Return the allocated bytes of each open memfd, by inode."""
        sizes = {}
        for process in processes:
            with contextlib.suppress(OSError):
                for stats in self._stat_memfds(process):
                    if stats.st_dev == self._shmem_device:
                        sizes[stats.st_ino] = stats.st_blocks * _STAT_BLOCK_BYTES
        return sizes

    def _stat_memfds(self, process: _Process) -> Iterator[os.stat_result]:
        try:
            names = self._list_directory(f"{process.directory}/fd")
        except PermissionError:
            yield from self._stat_undumpable_memfds(process)
            return
        for path in (f"{process.directory}/fd/{name}" for name in names):
            # Only the link is read for other files, since `stat` can block on a network file system.
            with contextlib.suppress(OSError):
                if os.readlink(path, dir_fd=self._proc_fd).startswith("/memfd:"):
                    yield os.stat(path, dir_fd=self._proc_fd)

    def _stat_undumpable_memfds(self, process: _Process) -> Iterator[os.stat_result]:
        """Only root can list `fd` of an undumpable process, but the sandbox's owner can duplicate its descriptors."""
        memfd_numbers = []
        for name in self._list_directory(f"{process.directory}/fdinfo"):
            with contextlib.suppress(*_EXITED):
                counters = _read_counters(f"{process.directory}/fdinfo/{name}", self._proc_fd)
                if counters[b"mnt_id"] == self._shmem_mount_id:
                    memfd_numbers.append(int(name))
        if not memfd_numbers:
            return
        with contextlib.ExitStack() as stack:
            pidfd = invoke_syscall(PIDFD_OPEN, self._find_host_pid(process), 0)
            stack.callback(os.close, pidfd)
            for number in memfd_numbers:
                with contextlib.suppress(OSError), open(invoke_syscall(PIDFD_GETFD, pidfd, number, 0), "rb") as file:
                    yield os.fstat(file.fileno())

    def _find_host_pid(self, process: _Process) -> int:
        namespace = os.readlink("1/ns/pid", dir_fd=self._proc_fd)
        innermost_pid = re.compile(rb"^NSpid:.*\t%b$" % process.pid.encode(), re.MULTILINE)
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/pid") == namespace and innermost_pid.search(
                    read_file(f"/proc/{pid}/status")
                ):
                    return int(pid)
        raise ProcessLookupError(process.pid)

    def _list_directory(self, path: str) -> list[str]:
        fd = os.open(path, os.O_RDONLY, dir_fd=self._proc_fd)
        try:
            return os.listdir(fd)
        finally:
            os.close(fd)


def _is_host_mount(fd: int, path: str) -> bool:
    """Whether the host's directory at `path` is mounted over the sandbox's tmpfs."""
    return os.path.exists(path) and os.path.samestat(os.fstat(fd), os.stat(path))


def _read_counters(path: str, directory_fd: int | None = None) -> dict[bytes, int]:
    return {name: int(value) for name, value in _COUNTER.findall(read_file(path, directory_fd))}


def _sum_bytes(counters: Mapping[bytes, int], *names: bytes) -> int:
    return KIB * sum(counters.get(name, 0) for name in names)
