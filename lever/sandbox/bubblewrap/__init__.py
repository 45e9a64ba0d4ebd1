"""Bubblewrap sandboxes for agents and tools: their specification and command line."""

from lever.sandbox.bubblewrap.command import build_sandbox_command, check_bubblewrap
from lever.sandbox.bubblewrap.program_paths import find_install_paths, find_lever_install_paths, find_program
from lever.sandbox.bubblewrap.spec import Mount, SandboxSpec

__all__ = [
    "Mount",
    "SandboxSpec",
    "build_sandbox_command",
    "check_bubblewrap",
    "find_install_paths",
    "find_lever_install_paths",
    "find_program",
]
