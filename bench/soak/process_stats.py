"""Processes as Linux shows them in /proc."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from bench.soak.history import Sample
from tests.support.waiting import wait_until

_EXIT_TIMEOUT_SECONDS = 8.0


class Process(NamedTuple):
    pid: int
    started: int  # distinguishes it from a later process with the same pid


def get_parent_pids() -> dict[Process, int]:
    """Each running process, and its parent's pid."""
    parent_pids = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] != b"Z":
                parent_pids[Process(int(pid), int(fields[19]))] = int(fields[1])
    return parent_pids


def get_process_tree(pid: int, running: dict[Process, int]) -> set[Process]:
    """Return the process `pid` and its descendants."""
    processes: set[Process] = set()
    generation = {process for process in running if process.pid == pid}
    while generation:
        processes |= generation
        pids = {process.pid for process in generation}
        generation = {process for process, parent in running.items() if parent in pids}
    return processes


def wait_for_survivors(processes: set[Process]) -> set[Process]:
    """Return the processes that are still running after the exit timeout."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not processes & get_parent_pids().keys(), _EXIT_TIMEOUT_SECONDS)
    return processes & get_parent_pids().keys()


def find_processes_in(directory: Path) -> set[Process]:
    processes = set()
    for process in get_parent_pids():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{process.pid}/cwd").readlink().is_relative_to(directory):
                processes.add(process)
    return processes


def describe_process(process: Process) -> str:
    with contextlib.suppress(OSError):
        return f"{process.pid} " + Path(f"/proc/{process.pid}/cmdline").read_text().replace("\0", " ")
    return str(process.pid)


def sample_process(name: str, pid: int, children: int) -> Sample:
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return Sample(name, pid, time.time(), round(resident / 2**20, 1), len(os.listdir(f"/proc/{pid}/fd")), children)
