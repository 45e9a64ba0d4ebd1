"""Starts a tool that has a `host`, on the broker's side."""

from contextlib import AsyncExitStack
from functools import cached_property

from lever.auth.pki.pinned_keys import LinkKey
from lever.common.errors import LeverError
from lever.store.service_host_key import load_link_key
from lever.store.state_paths import StatePaths
from lever.upstream.mcp.service_host_client import open_service_host_client
from lever.upstream.mcp.transport.base import MaskFunction
from lever.upstream.mcp.transport.service_host import ServiceHostTransport
from lever.upstream.supervisor.launcher import LaunchRequest, RunningTool


class ServiceHostLauncher:
    def __init__(self, state_paths: StatePaths, mask: MaskFunction) -> None:
        self._state_paths, self._mask = state_paths, mask

    @cached_property
    def _link_key(self) -> LinkKey:
        return load_link_key(self._state_paths)

    async def __call__(self, request: LaunchRequest, exit_stack: AsyncExitStack) -> RunningTool:
        tool = request.tool
        if tool.host is None:
            raise LeverError(f"the tool {tool.name} has no `host`")
        transport = ServiceHostTransport(tool.host, self._link_key, request.log.write_message, self._mask)
        transport.on_health_change = request.on_health_change
        await transport.connect()
        exit_stack.callback(transport.close)
        return RunningTool(await open_service_host_client(transport, tool.name, request.agent, tool.relay))
