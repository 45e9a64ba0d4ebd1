"""Servers that live as long as a `with` block."""

import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lever.common.errors import LeverError
from tests.support.waiting import wait_until

_START_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 5


@contextlib.contextmanager
def run_server(command: Sequence[str | Path], port: int, **options: Any) -> Iterator[None]:
    """Start `command` and wait until it listens on `port`, or raise LeverError with its final output."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options) as process,
    ):
        try:
            with contextlib.suppress(AssertionError):
                wait_until(lambda: process.poll() is not None or _is_listening(port), _START_TIMEOUT_SECONDS)
            if not _is_listening(port):
                log.seek(0)
                raise LeverError(f"{Path(command[0]).name} did not start: {get_last_line(log.read())}")
            yield
        finally:
            process.terminate()
            try:
                process.wait(_STOP_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def get_last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2] or "it gave no reason"


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
