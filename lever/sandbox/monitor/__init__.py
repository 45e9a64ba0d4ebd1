"""Supervises a sandbox from outside: its memory, process count and timeout, and the syscalls that seccomp defers.

`enforcer` and `emulator` run under `python -I -S`, so nothing that this package imports may need a third-party library.
"""
