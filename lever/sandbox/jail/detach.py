"""`lever run --detach`: continues in a child process with a session of its own, and logs the command's output."""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from lever.common.errors import LeverError
from lever.common.limits.jail import COPY_CHUNK_BYTES, DRAIN_TIMEOUT_SECONDS
from lever.sandbox.jail.recording import RunRecording
from lever.sandbox.process.log_file import RotatingLogFile

StartCallback = Callable[[RunRecording], None]


def run_detached(run_command: Callable[[StartCallback], object]) -> str:
    """Call `run_command` in a forked child, and return the run's id once its command can start.

    Call this before the process has threads. `run_command` must call its argument just before the command starts.

    Raises:
        LeverError: The run did not start.
    """
    report_read_fd, report_write_fd = os.pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    if not os.fork():
        _DetachedProcess(report_write_fd).run_and_exit(run_command)
    os.close(report_write_fd)
    with open(report_read_fd, "rb") as pipe:
        report = json.loads(pipe.readline() or "{}")
    if "id" not in report:
        raise LeverError(report.get("message", "the detached run ended before it started"), report.get("hint", ""))
    return str(report["id"])


class _DetachedProcess:
    def __init__(self, report_fd: int) -> None:
        os.setsid()
        # An inherited pipe would keep the caller's reader waiting until the run ends.
        os.closerange(3, report_fd)
        os.closerange(report_fd + 1, os.sysconf("SC_OPEN_MAX"))
        self._report_fd = report_fd
        self._null_fd = os.open(os.devnull, os.O_RDWR)
        self._output_fd, write_fd = os.pipe()
        self._redirect_streams(write_fd)
        os.close(write_fd)
        self._log_thread: threading.Thread | None = None

    def run_and_exit(self, run_command: Callable[[StartCallback], object]) -> NoReturn:
        try:
            try:
                run_command(self._start_logging)
            except (LeverError, OSError) as error:
                if not self._log_thread:  # otherwise the run's record has it
                    self._report_failure(error if isinstance(error, LeverError) else LeverError(str(error)))
            self._redirect_streams(self._null_fd)
            if self._log_thread:
                self._log_thread.join(DRAIN_TIMEOUT_SECONDS)
        finally:
            os._exit(0)

    def _redirect_streams(self, output_fd: int) -> None:
        for source_fd, stream in ((self._null_fd, 0), (output_fd, 1), (output_fd, 2)):
            os.dup2(source_fd, stream)

    def _start_logging(self, recording: RunRecording) -> None:
        os.dup(recording.lock_fd)  # closed at exit, so that `lever wait` returns only when the log is complete
        log = RotatingLogFile(recording.directory.log_path)
        log.append(b"")
        self._log_thread = threading.Thread(target=self._copy_output, args=(log,), daemon=True)
        self._log_thread.start()
        self._send_report({"id": recording.record.id})

    def _copy_output(self, log: RotatingLogFile) -> None:
        while data := os.read(self._output_fd, COPY_CHUNK_BYTES):
            log.append(data)

    def _report_failure(self, error: LeverError) -> None:
        output = b""
        os.set_blocking(self._output_fd, False)
        with contextlib.suppress(BlockingIOError):
            output = os.read(self._output_fd, COPY_CHUNK_BYTES)
        self._send_report(
            {"message": error.message, "hint": f"{error.hint}\n{output.decode(errors='replace')}".strip()}
        )

    def _send_report(self, report: dict[str, str]) -> None:
        """Raises `BrokenPipeError` if the caller was interrupted, which keeps the command from starting."""
        with open(self._report_fd, "w", encoding="ascii") as pipe:
            print(json.dumps(report), file=pipe)
