"""Runs a program on agent-supplied bytes, in a sandbox with resource limits. It never runs without a sandbox.

The program sees the system's programs and libraries, read-only, and its input. It has no network and no environment
variables, and cannot write to any file.
"""

import contextlib
import fcntl
import math
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lever.captool.call import Call, Refused
from lever.common.limits import KIB
from lever.common.limits.captool import CANCEL_POLL_INTERVAL_SECONDS, COPY_CHUNK_BYTES
from lever.sandbox.bubblewrap import Mount, SandboxSpec, build_sandbox_command, check_bubblewrap, find_install_paths

__all__ = ["INPUT", "Bounds", "check_bubblewrap", "run_confined"]

INPUT = "/proc/self/fd/0"  # the input's path, for a program that has to seek in it
_ULIMIT_SCRIPT = 'ulimit -c 0 && ulimit -f 0 && ulimit -v "$1" && ulimit -t "$2" && shift 2 && exec "$@"'
_MEMFD_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK if hasattr(fcntl, "F_SEAL_WRITE") else 0


@dataclass(frozen=True, slots=True)
class Bounds:
    seconds: float
    memory_bytes: int  # of address space
    output_bytes: int


def run_confined(call: Call, program: Path, arguments: Sequence[str], data: bytes, bounds: Bounds) -> bytes | None:
    """Run `program`, and return its output, or None if it failed. This blocks.

    If the output exceeds `bounds.output_bytes`, the program is killed and the output so far is returned. Raises
    TimeoutError after `bounds.seconds`, and LeverError if bubblewrap is missing.
    """
    sandbox_spec = SandboxSpec([Mount(path, str(path)) for path in find_install_paths(program)], {}, "/")
    limits = (str(bounds.memory_bytes // KIB), str(math.ceil(bounds.seconds)))
    with (
        build_sandbox_command(
            sandbox_spec, ["/bin/sh", "-c", _ULIMIT_SCRIPT, "sh", *limits, str(program), *arguments]
        ) as (argv, fds),
        _create_sealed_memfd(data) as source,
        subprocess.Popen(
            argv, pass_fds=fds, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
        ) as child,
    ):
        try:
            return _read_output(call, child, bounds)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


def _create_sealed_memfd(data: bytes) -> IO[bytes]:
    file = open(os.memfd_create("input", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "w+b")  # noqa: SIM115
    file.write(data)
    file.seek(0)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, _MEMFD_SEALS)
    return file


def _read_output(call: Call, child: subprocess.Popen[bytes], bounds: Bounds) -> bytes | None:
    output, deadline = bytearray(), time.monotonic() + bounds.seconds
    with selectors.DefaultSelector() as selector:
        pipe = selector.register(child.stdout or -1, selectors.EVENT_READ).fd
        while len(output) <= bounds.output_bytes:
            if call.cancelled:
                raise Refused("cancelled: The call was cancelled.")
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if selector.select(CANCEL_POLL_INTERVAL_SECONDS):
                if not (chunk := os.read(pipe, COPY_CHUNK_BYTES)):
                    return None if child.wait(remaining_seconds) else bytes(output)
                output += chunk
    return bytes(output)
