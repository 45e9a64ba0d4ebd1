"""The sandbox's side of monitoring: passes the monitor the descriptors through which it measures and kills.

This runs before any untrusted code, and keeps no descriptor, so nothing in the sandbox can influence the monitor.
"""

import contextlib
import ctypes
import os
import resource
import socket
import struct

from lever.common.limits.jail import MAX_JAIL_MESSAGE_BYTES
from lever.common.syscalls import PIDFD_OPEN, invoke_syscall

TMPFS_PATHS = ("/tmp", "/var/tmp", "/run", "/dev/shm")  # every writable tmpfs of a sandbox
SOCKET_VARIABLE = "LEVER_MONITOR_FD"  # names the descriptor for `connect_to_monitor`
# RLIMIT_NPROC, or 0 to leave it unchanged, and the number of the `seccomp` syscall. The seccomp filter follows.
SETTINGS_HEADER = struct.Struct("qq")
# These two files describe the IPC namespace of the process that opened them, whichever process reads them.
SYSV_PATHS = ("/proc/sysvipc/shm", "/proc/sysvipc/msg")
MOUNT_NAMESPACE_PATH = "/proc/self/ns/mnt"
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 1 << 3, 1 << 5
_INSTRUCTION_BYTES = 8


def connect_to_monitor() -> None:
    """Put this process and its descendants under the monitor. Call it before any thread or child is started.

    Raises:
        OSError: The monitor is unreachable or the kernel refuses a step, so the caller must run nothing.
    """
    if (socket_fd := os.environ.pop(SOCKET_VARIABLE, None)) is None:
        return
    with socket.socket(fileno=int(socket_fd)) as monitor_socket:
        settings = monitor_socket.recv(MAX_JAIL_MESSAGE_BYTES)
        process_limit, seccomp_number = SETTINGS_HEADER.unpack_from(settings)
        fds = {"init": invoke_syscall(PIDFD_OPEN, 1, 0), "/proc": os.open("/proc", os.O_RDONLY)}
        for path in (*TMPFS_PATHS, *SYSV_PATHS, MOUNT_NAMESPACE_PATH):
            with contextlib.suppress(FileNotFoundError):
                fds[path] = os.open(path, os.O_RDONLY)
        program = settings[SETTINGS_HEADER.size :]
        if program and (listener_fd := _install_filter(seccomp_number, program)):
            fds["listener"] = listener_fd
        socket.send_fds(monitor_socket, [" ".join(fds).encode()], list(fds.values()))
    for fd in fds.values():
        os.close(fd)
    if process_limit:
        current_limits = [limit for limit in resource.getrlimit(resource.RLIMIT_NPROC) if limit >= 0]
        resource.setrlimit(resource.RLIMIT_NPROC, (min([process_limit, *current_limits]),) * 2)


def _install_filter(seccomp_number: int, program: bytes) -> int:
    """Return the filter's listener, or 0 if it can have none, in which case deferred syscalls fail with ENOSYS."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, ctypes.addressof(instructions))
    # WAIT_KILLABLE_RECV needs Linux 5.19, and a container runtime may already hold the only permitted listener.
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE_RECV, _NEW_LISTENER):
        with contextlib.suppress(OSError):
            return invoke_syscall(seccomp_number, _SET_MODE_FILTER, flags, header)
    return invoke_syscall(seccomp_number, _SET_MODE_FILTER, 0, header)
