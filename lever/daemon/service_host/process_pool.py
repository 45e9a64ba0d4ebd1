"""A service host's processes. Each starts on a broker's first request, and survives a lost connection.

Each broker has its own supervisor, because two brokers may both have an agent named `manager`. Shared tools have a
separate one.
"""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lever.common.errors import LeverError
from lever.common.limits.service_host import MAX_TOOL_AGENTS
from lever.config.service_host import HostConfig
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.protocol.mcp import constants
from lever.store.state_paths import StatePaths
from lever.upstream.supervisor.launcher import ToolLauncher
from lever.upstream.supervisor.runner import ToolRunner
from lever.upstream.supervisor.supervisor import Supervisor


@dataclass(frozen=True, slots=True)
class ProcessKey:
    """Identifies a process. `broker` and `agent` are empty for a shared tool."""

    tool: str
    broker: str = ""
    agent: str = ""


class ProcessPool:
    """`on_event` receives each notification that belongs to no call. A key without an agent stands for all agents."""

    def __init__(self, launcher: ToolLauncher, state_paths: StatePaths) -> None:
        self.on_event: Callable[[ProcessKey, JsonRpcMessage], None] = lambda process_key, frame: None
        self._launcher, self._state_paths = launcher, state_paths
        self._supervisors: dict[str, Supervisor] = {}
        self._agents_by_broker: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def apply_config(self, config: HostConfig) -> list[str]:
        """Apply `config`, and return the tools that restart only because their credentials changed."""
        restarted_tools = set()
        for broker in {"", *config.brokers, *self._supervisors}:
            is_served = not broker or broker in config.brokers
            tools = {
                name: dataclasses.replace(
                    tool, autostart=False, sandbox=tool.sandbox and dataclasses.replace(tool.sandbox, broker=broker)
                )
                for name, tool in config.tools.items()
                if is_served and tool.shared == (not broker)
            }
            agents_by_tool = self._agents_by_broker[broker]
            for name in agents_by_tool.keys() - tools.keys():
                del agents_by_tool[name]
            restarted_tools.update(self._get_supervisor(broker).apply_config(tools, agents_by_tool))
        return sorted(restarted_tools)

    def acquire_runner(self, process_key: ProcessKey) -> ToolRunner:
        supervisor, agents_by_tool = self._supervisors[process_key.broker], self._agents_by_broker[process_key.broker]
        if process_key.agent and process_key.agent not in agents_by_tool[process_key.tool]:
            if len(agents_by_tool[process_key.tool]) >= MAX_TOOL_AGENTS:
                raise LeverError(f"{MAX_TOOL_AGENTS} agents have a process already", "Restart the service host.")
            agents_by_tool[process_key.tool].append(process_key.agent)
            supervisor.retain_agents(agents_by_tool)
        runner_pool = supervisor.runner_pools[process_key.tool]
        if not runner_pool.runners:
            runner_pool.connect()
        return runner_pool.get_or_start_runner(process_key.agent)

    def find_runner(self, process_key: ProcessKey) -> ToolRunner | None:
        runner_pool = self._supervisors[process_key.broker].runner_pools.get(process_key.tool)
        return runner_pool.runners.get(process_key.agent) if runner_pool else None

    def release_runner(self, process_key: ProcessKey) -> None:
        if self.find_runner(process_key) is None:
            return
        supervisor, agents_by_tool = self._supervisors[process_key.broker], self._agents_by_broker[process_key.broker]
        agents_by_tool[process_key.tool] = [
            agent for agent in agents_by_tool[process_key.tool] if agent != process_key.agent
        ]
        if not agents_by_tool[process_key.tool]:
            supervisor.runner_pools[process_key.tool].disconnect()
        supervisor.retain_agents(agents_by_tool)

    async def close(self) -> None:
        await asyncio.gather(*(supervisor.close() for supervisor in self._supervisors.values()))

    def _get_supervisor(self, broker: str) -> Supervisor:
        if broker not in self._supervisors:
            # `on_listing` does not identify whose listing changed, so each broker reads its own and compares.
            supervisor = self._supervisors[broker] = Supervisor(
                self._launcher,
                self._state_paths,
                lambda tool: self._forward_notification(
                    broker, tool, "", JsonRpcMessage(method=constants.MAYBE_CHANGED)
                ),
            )
            supervisor.add_event_listener(partial(self._forward_notification, broker))
        return self._supervisors[broker]

    def _forward_notification(self, broker: str, tool: str, agent: str, frame: JsonRpcMessage) -> None:
        self.on_event(ProcessKey(tool, broker, agent), frame)
