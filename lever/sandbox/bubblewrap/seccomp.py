"""Seccomp filters for what namespaces leave open.

They refuse the owner's kernel keyrings; vsock, which has no namespace; io_uring, which opens sockets without the
syscall that is checked here; and other instruction sets, whose syscalls have other numbers.

No file can be made setuid or setgid, which would take effect on the host. A filter can see neither the mode of
`openat2` nor whether `chmod` names a directory, so in a monitored sandbox it defers those to
`lever.sandbox.monitor.emulator`.
"""

import enum
import errno
import os
import stat
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lever.common.syscalls import FCHMODAT2, OPENAT2


class FilterLayer(enum.Enum):
    """Whoever holds a seccomp listener can permit a deferred syscall, so the sandbox must never be able to make one."""

    # The only filter of a sandbox with no monitor. It defers nothing.
    STANDALONE = enum.auto()
    # Installed by bubblewrap. Process 1 has no other filter, so no process may make it run code.
    OUTER = enum.auto()
    # Installed, with the monitor's listener, by the sandbox's first program. It forbids further listeners.
    INNER = enum.auto()


@dataclass(frozen=True, slots=True)
class _Architecture:
    """Syscall numbers. A mapping gives the index of each syscall's mode argument."""

    audit_arch: int
    socket: int
    seccomp: int
    ptrace: int
    process_vm_writev: int
    denied: tuple[int, ...]  # add_key, request_key, keyctl, io_uring_setup
    chmod: Mapping[int, int]
    create: Mapping[int, int]  # mknod and creat
    open: Mapping[int, int]  # the flags precede the mode


_ARCHITECTURES = {
    "x86_64": _Architecture(
        audit_arch=0xC000003E,
        socket=41,
        seccomp=317,
        ptrace=101,
        process_vm_writev=311,
        denied=(248, 249, 250, 425),
        chmod={90: 1, 91: 1, 268: 2, FCHMODAT2: 2},
        create={133: 1, 259: 2, 85: 1},
        open={2: 2, 257: 3},
    ),
    "aarch64": _Architecture(
        audit_arch=0xC00000B7,
        socket=198,
        seccomp=277,
        ptrace=117,
        process_vm_writev=271,
        denied=(217, 218, 219, 425),
        chmod={52: 1, 53: 2, FCHMODAT2: 2},
        create={33: 2},
        open={56: 3},
    ),
}

# An operation, the instructions to skip if its test holds, those to skip if it fails, and an operand.
_Instruction = tuple[int, int, int, int]
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET, _ARGUMENT_BYTES = 0, 4, 16, 8  # in `struct seccomp_data`
_ALLOW, _DEFER, _ENOSYS, _EPERM = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS, 0x00050000 | errno.EPERM
_CREATE_FLAGS = 0o100 | 0o20000000  # O_CREAT, and O_TMPFILE's own bit
_X32_BIT, _AF_VSOCK, _NEW_LISTENER = 0x40000000, 40, 1 << 3


def get_seccomp_number() -> int:
    """Return the number of the `seccomp` syscall, or 0 on an unknown architecture."""
    architecture = _ARCHITECTURES.get(os.uname().machine)
    return architecture.seccomp if architecture else 0


def compile_seccomp_filter(layer: FilterLayer) -> bytes:
    """Return the BPF program, which is empty on an unknown architecture."""
    if (architecture := _ARCHITECTURES.get(os.uname().machine)) is None:
        return b""
    program = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_IF_EQUAL, 1, 0, architecture.audit_arch)]
    program += [(_RETURN, 0, 0, _ENOSYS), (_LOAD, 0, 0, _NUMBER_OFFSET)]
    program += [(_IF_AT_LEAST, 0, 1, _X32_BIT), (_RETURN, 0, 0, _ENOSYS)]
    program += (instruction for rule in _build_rules(architecture, layer) for instruction in rule)
    program += [(_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _build_rules(architecture: _Architecture, layer: FilterLayer) -> Iterator[list[_Instruction]]:
    can_defer, privilege_bits = layer is not FilterLayer.STANDALONE, stat.S_ISUID | stat.S_ISGID
    yield from (_build_rule(number, _ENOSYS) for number in architecture.denied)
    yield _build_rule(architecture.socket, _ENOSYS, (0, _IF_EQUAL, _AF_VSOCK))
    yield _build_rule(OPENAT2, _DEFER if can_defer else _ENOSYS)
    for number, index in architecture.chmod.items():
        yield _build_rule(number, _DEFER if can_defer else _EPERM, (index, _IF_ANY_BIT, privilege_bits))
    for number, index in architecture.create.items():
        yield _build_rule(number, _EPERM, (index, _IF_ANY_BIT, privilege_bits))
    for number, index in architecture.open.items():
        yield _build_rule(number, _EPERM, (index - 1, _IF_ANY_BIT, _CREATE_FLAGS), (index, _IF_ANY_BIT, privilege_bits))
    # /proc/1/mem is the third way to write to process 1, and /proc is mounted read-only.
    yield _build_rule(architecture.ptrace, _EPERM, (1, _IF_EQUAL, 1))
    yield _build_rule(architecture.process_vm_writev, _EPERM, (0, _IF_EQUAL, 1))
    if layer is FilterLayer.INNER:
        yield _build_rule(architecture.seccomp, _EPERM, (1, _IF_ANY_BIT, _NEW_LISTENER))


def _build_rule(number: int, action: int, *conditions: tuple[int, int, int]) -> list[_Instruction]:
    """Return `action` for the syscall if each condition holds: an argument's index, a test and its operand."""
    body = [(_RETURN, 0, 0, action), (_RETURN, 0, 0, _ALLOW)]
    for index, test, operand in reversed(conditions):
        body = [(_LOAD, 0, 0, _ARGUMENTS_OFFSET + index * _ARGUMENT_BYTES), (test, 0, len(body) - 1, operand), *body]
    return [(_IF_EQUAL, 0, len(body), number), *body]
