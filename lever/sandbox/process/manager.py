"""The processes that the broker starts.

A child runs without a shell, in its own process group, and inherits only an allowlist of environment variables. When
its leader exits or is stopped, the whole group is terminated, and on Linux so are descendants that left the group.
"""

import asyncio
import logging
import os
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

from lever.common.errors import LeverError, format_error_line
from lever.common.limits.processes import CLOSED_INPUT_TIMEOUT_SECONDS, KILL_TIMEOUT_SECONDS, TERMINATE_GRACE_SECONDS
from lever.sandbox.bubblewrap.monitor_handle import Monitor, describe_violation
from lever.sandbox.process.groups import ProcessGroupRegistry, reap_in_thread, tag_child_processes, terminate_groups
from lever.sandbox.process.log_file import LogLineBuffer, RotatingLogFile
from lever.sandbox.process.pipes import PipeLogReader, StdioTransport
from lever.sandbox.tool.network_bridge import SandboxNetworkBridge
from lever.store.state_paths import StatePaths

_log = logging.getLogger(__name__)
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_INHERITED_VARIABLES = frozenset({"HOME", "USER", "LANG", "TZ", "TMPDIR", *CERTIFICATE_VARIABLES})


def build_minimal_environment() -> dict[str, str]:
    inherited = {
        name: value for name, value in os.environ.items() if name in _INHERITED_VARIABLES or name.startswith("LC_")
    }
    return inherited | {"PATH": os.pathsep.join([os.environ.get("PATH") or os.defpath, sysconfig.get_path("scripts")])}


class ChildProcess:
    """One process group. `exited` resolves to the leader's exit code, or to the negated signal number."""

    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        tag: int,
        group_registry: ProcessGroupRegistry,
        log: RotatingLogFile,
        protocol: asyncio.Protocol | None,
        bridge: SandboxNetworkBridge | None,
        monitor: Monitor | None,
    ) -> None:
        loop = asyncio.get_running_loop()
        self.pid = process.pid
        self.exited: asyncio.Future[int] = loop.create_future()
        self.started: asyncio.Future[None] = loop.create_future()
        self._process = process
        self._bridge = bridge
        self._monitor = monitor
        self._stop_requested: asyncio.Future[Any] = loop.create_future()
        self._line_buffer = LogLineBuffer(log)
        self._log_reader = PipeLogReader(self._get_log_pipe(), self._line_buffer)
        self._stdio = StdioTransport(protocol) if protocol else None
        self._reaped = reap_in_thread(process)
        self._reaped.add_done_callback(self._on_exit)
        # One task manages the child from start to exit, so that a cancelled caller cannot skip its cleanup.
        self.lifecycle_task = asyncio.create_task(self._run_lifecycle(group_registry, tag))

    async def stop(self) -> None:
        """Stop the process group and wait until it has exited."""
        self.request_stop()
        await asyncio.shield(self.lifecycle_task)

    def request_stop(self) -> None:
        if not self._stop_requested.done():
            self._stop_requested.set_result(None)

    def has_read_input(self) -> bool:
        return self._stdio is None or self._stdio.has_been_read()

    def describe_exit(self) -> str:
        if self._monitor and (violation := self._monitor.read_violation()):
            return format_error_line(describe_violation(violation, "sandbox"))
        code = self._process.returncode
        if code is None:
            description = "has not exited"
        else:
            description = f"exited with code {code}" if code >= 0 else f"was terminated by signal {-code}"
        return f"{description}: {self._line_buffer.tail}" if self._line_buffer.tail else description

    def _get_log_pipe(self) -> IO[bytes]:
        return cast(IO[bytes], self._process.stderr or self._process.stdout)

    def _on_exit(self, reaped: asyncio.Future[int]) -> None:
        _log.debug("process exited: pid=%d returncode=%s", self.pid, self._process.returncode)
        if not self._get_log_pipe().closed:
            self._log_reader.drain()
        if self._stdio:
            self._stdio.drain()
        if not self.exited.done():
            self.exited.set_result(reaped.result())

    async def _run_lifecycle(self, group_registry: ProcessGroupRegistry, tag: int) -> None:
        try:
            await group_registry.add(self.pid, tag)
            if self._stdio:
                await self._stdio.connect(cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout))
            self.started.set_result(None)
            await asyncio.wait([self._reaped, self._stop_requested], return_when=asyncio.FIRST_COMPLETED)
            if self._stdio:
                self._stdio.write_eof()
                await asyncio.wait([self._reaped], timeout=CLOSED_INPUT_TIMEOUT_SECONDS)
            if self._bridge:  # a signal to the group would kill the whole sandbox immediately
                self._bridge.request_stop()
                await asyncio.wait([self._reaped], timeout=TERMINATE_GRACE_SECONDS)
        finally:
            await terminate_groups([self.pid], [tag])
            group_registry.remove(self.pid)
            await asyncio.wait([self._reaped], timeout=KILL_TIMEOUT_SECONDS)
            self._log_reader.close()
            if self._monitor:
                await asyncio.to_thread(self._monitor.kill_sandbox)
            if self._bridge:
                await self._bridge.close()
            if self._stdio:
                await self._stdio.finish()


class ProcessManager:
    """Starts child processes, and owns each until its group has exited."""

    def __init__(self, state_paths: StatePaths) -> None:
        self.state_paths = state_paths
        self._group_registry = ProcessGroupRegistry(state_paths.process_groups)
        self._active_children: set[ChildProcess] = set()
        self._spawn_lock = asyncio.Lock()
        self._is_open = False

    @property
    def is_open(self) -> bool:
        return self._is_open

    async def open(self) -> None:
        """Terminate the processes left by a previous broker, and start the watchdog."""
        await self._group_registry.open()
        self._is_open = True

    async def close(self) -> None:
        self._is_open = False
        await asyncio.gather(*(child.stop() for child in self._active_children))
        await self._group_registry.close()

    async def spawn(
        self,
        argv: Sequence[str],
        *,
        cwd: Path,
        env: Mapping[str, str],
        log: RotatingLogFile,
        protocol: asyncio.Protocol | None = None,
        fds: Sequence[int] = (),
        bridge: SandboxNetworkBridge | None = None,
        monitor: Monitor | None = None,
    ) -> ChildProcess:
        """Start a child process.

        Args:
            protocol: Connected to the child's stdin and stdout, if given. All other output goes to `log`.
            bridge: A sandbox's network bridge; closed when the child exits or fails to start.
        """
        try:
            async with self._spawn_lock:
                # a start blocks for about a millisecond, so yield to the event loop between starts
                await asyncio.sleep(0)
                if not self._is_open:
                    raise LeverError(f"{argv[0]} was not started, because the broker is stopping")
                with tag_child_processes() as tag:
                    process = _start_process(argv, cwd, env, fds, piped=protocol is not None)
        except BaseException:
            if bridge:
                await bridge.close()
            raise
        _log.debug("process started: pid=%d program=%s cwd=%s", process.pid, argv[0], cwd)
        child = ChildProcess(process, tag, self._group_registry, log, protocol, bridge, monitor)
        self._active_children.add(child)
        child.lifecycle_task.add_done_callback(lambda _: self._active_children.discard(child))
        try:
            await asyncio.wait([child.started, child.lifecycle_task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            child.request_stop()
            raise
        if child.lifecycle_task.done():
            child.lifecycle_task.result()
        return child


def _start_process(
    argv: Sequence[str], cwd: Path, env: Mapping[str, str], fds: Sequence[int], *, piped: bool
) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            argv,
            bufsize=0,
            cwd=cwd,
            env=build_minimal_environment() | dict(env),
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if piped else subprocess.STDOUT,
            start_new_session=True,
            pass_fds=fds,
        )
    except ValueError as error:
        raise LeverError(f"cannot start {argv[0]}: {error}", "Correct the tool's `command` or `env`.") from None
    except OSError as error:
        raise _build_start_error(error, argv[0], cwd) from None


def _build_start_error(error: OSError, program: str, cwd: Path) -> LeverError:
    if not os.path.isdir(cwd):
        return LeverError(f"the directory {cwd} does not exist", "Create it, or correct the tool's `cwd`.")
    if not isinstance(error, FileNotFoundError):
        return LeverError(f"cannot start {program}: {error.strerror}", "Check that the file is executable.")
    if os.sep in program and (cwd / program).exists():
        return LeverError(
            f"the interpreter that {program} names was not found",
            "Correct its #! line, and save it with LF line endings.",
        )
    return LeverError(f"the program {program} was not found", "Install it, or correct the tool's `command`.")
