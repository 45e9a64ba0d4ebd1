"""Runs git on the host without the owner's environment or config, and with no hook, monitor or remote helper."""

import os
import subprocess
from collections.abc import Sequence
from typing import IO, Any

from lever.common.errors import LeverError
from lever.common.limits.runs import GIT_TIMEOUT_SECONDS

ISOLATION_OPTIONS = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", "-c", "gc.auto=0")
ISOLATED_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LC_ALL": "C",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_ALLOW_PROTOCOL": "file",
    "GIT_NO_LAZY_FETCH": "1",
}


class GitCommand:
    """`program` is the path of git, and `global_options`, such as `--git-dir`, precede each subcommand."""

    def __init__(self, program: str, *global_options: str) -> None:
        self._prefix = (program, *ISOLATION_OPTIONS, *global_options)

    def spawn_process(self, arguments: Sequence[str], **streams: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen([*self._prefix, *arguments], env=ISOLATED_ENVIRONMENT, cwd="/", **streams)

    def run_command(
        self, *arguments: str, stdin: bytes | IO[bytes] = b"", stdout: int | IO[bytes] = subprocess.PIPE
    ) -> str:
        """Run a subcommand, and return its stripped output.

        Raises:
            LeverError: It failed, or exceeded `GIT_TIMEOUT_SECONDS`.
        """
        input_data, input_stream = (stdin, subprocess.PIPE) if isinstance(stdin, bytes) else (None, stdin)
        with self.spawn_process(arguments, stdin=input_stream, stdout=stdout, stderr=subprocess.PIPE) as process:
            return collect_output(process, arguments[0], input_data)


def collect_output(process: subprocess.Popen[bytes], subcommand: str, input_data: bytes | None = None) -> str:
    """Wait for a git `process`, and return its stripped output. Raises `LeverError` if it fails or times out."""
    try:
        output, error_output = process.communicate(input_data, GIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise LeverError(f"git {subcommand} did not finish within {GIT_TIMEOUT_SECONDS:g} s") from None
    finally:
        process.kill()
    if process.returncode:
        detail = " ".join(error_output.decode(errors="replace").splitlines()[-3:])
        raise LeverError(f"git {subcommand} exited with status {process.returncode}: {detail}")
    return os.fsdecode(output or b"").strip()
