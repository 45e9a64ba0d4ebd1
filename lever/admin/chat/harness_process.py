"""An agent's command, running in its jail as a child of the broker."""

import asyncio
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from lever.admin.chat.acp_transport import AcpTransport
from lever.common.errors import LeverError
from lever.common.limits.chat import CHAT_START_TIMEOUT_SECONDS, HARNESS_EXIT_TIMEOUT_SECONDS
from lever.config.schema import AgentConfig
from lever.sandbox.process.log_file import RotatingLogFile
from lever.sandbox.process.manager import ChildProcess, ProcessManager

if TYPE_CHECKING:
    from lever.admin.chat.acp_client import AcpClient

RESTART_HINT = "The next message starts it afresh, with no memory of this conversation."
_NOT_RUNNABLE_EXIT_CODES = (126, 127)


class HarnessProcess:
    """`config` is the agent's config at start, which is when a harness reads its servers and op names."""

    client: "AcpClient"

    def __init__(self, config: AgentConfig, process_manager: ProcessManager) -> None:
        self.config = config
        self._process_manager = process_manager
        self._log = RotatingLogFile(process_manager.state_paths.get_log_path(f"chat.{config.name}"))
        self._transport = AcpTransport()
        self._child: ChildProcess | None = None

    async def start(self, on_chunk: Callable[[str, str], None]) -> None:
        name, state = self.config.name, str(self._process_manager.state_paths.state_directory)
        module = await asyncio.to_thread(importlib.import_module, "lever.admin.chat.acp_client")
        argv = [sys.executable, "-I", "-m", "lever.sandbox.jail", state, name, *self.config.command]
        self._child = await self._process_manager.spawn(
            argv, cwd=Path("/"), env={}, log=self._log, protocol=self._transport
        )
        self.client = module.AcpClient(name, self._transport, on_chunk)
        try:
            await asyncio.wait_for(self.client.open_session(str(self.config.directory)), CHAT_START_TIMEOUT_SECONDS)
        except TimeoutError:
            hint = f"Check that `command` speaks the Agent Client Protocol. Its error output is in {self._log.path}."
            raise LeverError(f"{name} opened no session within {CHAT_START_TIMEOUT_SECONDS:g} s", hint) from None

    async def get_exit_error(self) -> LeverError:
        """Return an error that explains why the transport closed. Call it only after it has closed."""
        name, child = self.config.name, self._child
        if self._transport.limit_error is None and child:
            await asyncio.wait([child.exited], timeout=HARNESS_EXIT_TIMEOUT_SECONDS)
        if self._transport.limit_error or child is None or not child.exited.done():
            return LeverError(
                f"{name} {self._transport.limit_error or 'closed its output'}, so its jail was ended", RESTART_HINT
            )
        is_missing = child.exited.result() in _NOT_RUNNABLE_EXIT_CODES
        hint = (
            "Install the program and restart the broker with it on PATH, or correct `command`."
            if is_missing
            else RESTART_HINT
        )
        return LeverError(f"the command of {name} {child.describe_exit()}", hint)

    async def stop(self) -> None:
        if self._child:
            self._child.request_stop()
            await self.client.close()
            await self._child.stop()
        self._log.close()
