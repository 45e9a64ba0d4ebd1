"""The admin method for reading a log."""

import asyncio

from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.admin.services.agents import require_known_name
from lever.common.log_tail import tail_log
from lever.gate.config_holder import ConfigHolder
from lever.protocol.admin.history import READ_LOG, LogRequest, LogResponse
from lever.store.state_paths import StatePaths


class LogService:
    def __init__(self, config_holder: ConfigHolder, state_paths: StatePaths) -> None:
        self._config_holder, self._state_paths = config_holder, state_paths

    def get_routes(self) -> list[Route]:
        return [bind_handler(READ_LOG, self.read_log)]

    async def read_log(self, request: LogRequest, context: RequestContext) -> LogResponse:
        """Return the last `lines` lines of the log of `tool`, or of the broker."""
        require_known_name("tool", request.tool, ["lever", *self._config_holder.config.tools])
        return {
            "lines": await asyncio.to_thread(
                lambda: list(tail_log(self._state_paths.get_log_path(request.tool), request.lines, follow=False))
            )
        }
