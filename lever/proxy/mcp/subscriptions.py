"""The resources that each agent has subscribed to, across its sessions and streams.

An upstream is subscribed to their union, so one client's unsubscribe does not affect another.
"""

import asyncio
import contextlib
from collections.abc import Collection, Hashable, Mapping

from lever.common.errors import Reason, Refusal
from lever.common.limits.calls import (
    HEALTH_PROBE_TIMEOUT_SECONDS,
    MAX_STORED_SESSIONS,
    MAX_SUBSCRIBED_URIS,
    MAX_SUBSCRIPTION_BYTES,
)
from lever.gate.authorizer import Authorizer
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.protocol.mcp import constants
from lever.upstream.mcp.client import SubscribedUris
from lever.upstream.mcp.transport.base import UpstreamError
from lever.upstream.supervisor.runner import ToolRunner
from lever.upstream.supervisor.supervisor import Supervisor


class SubscriptionRegistry:
    """Tracks URIs by subscriber: a handshake-era session's key (a string) or a stateless-era client's stream."""

    def __init__(self, authorizer: Authorizer, supervisor: Supervisor) -> None:
        self._authorizer = authorizer
        self._supervisor = supervisor
        self._subscriptions: dict[str, dict[str, dict[Hashable, Collection[str]]]] = {}  # by tool, agent and subscriber
        self._sync_tasks: dict[ToolRunner, asyncio.Task[None]] = {}

    def check_limits(self, tool: str, agent: str, uris: Collection[str]) -> Refusal | None:
        """Return a refusal if one more subscriber to `uris` would exceed a limit."""
        existing_uris = self._subscriptions.get(tool, {}).get(agent, {}).values()
        if sum(map(len, uris)) > MAX_SUBSCRIPTION_BYTES or len({*uris}.union(*existing_uris)) > MAX_SUBSCRIBED_URIS:
            return Refusal(Reason.OVER_LIMIT, "You have too many subscriptions. End some first.")
        return None

    def set_subscriptions(self, tool: str, agent: str, subscriber: Hashable, uris: Collection[str]) -> None:
        subscribers = self._subscriptions.setdefault(tool, {}).setdefault(agent, {})
        subscribers.pop(subscriber, None)
        if uris:
            subscribers[subscriber] = uris
        if len(subscribers) > 2 * MAX_STORED_SESSIONS:  # sessions that were never ended
            subscribers.pop(next((key for key in subscribers if isinstance(key, str)), None), None)

    async def apply_subscriptions(self, runner: ToolRunner) -> Mapping[str, JsonRpcMessage]:
        """Send the desired subscriptions to the upstream. Return the error for each URI that it rejected."""
        return await runner.set_subscriptions(self._get_desired_uris(runner))

    def schedule_sync(self, tool: str | None) -> None:
        """Update, in the background, each out-of-date upstream of `tool`, or of all tools if `tool` is None."""
        for name in self._subscriptions if tool is None else self._subscriptions.keys() & {tool}:
            runner_pool = self._supervisor.runner_pools.get(name)
            for runner in runner_pool.runners.values() if runner_pool else ():
                if runner not in self._sync_tasks and runner.subscribed_uris != self._get_desired_uris(runner):
                    self._sync_tasks[runner] = asyncio.create_task(self._sync_runner(runner))

    async def _sync_runner(self, runner: ToolRunner) -> None:
        try:
            while runner.subscribed_uris != self._get_desired_uris(runner):
                with contextlib.suppress(UpstreamError, TimeoutError):
                    async with asyncio.timeout(HEALTH_PROBE_TIMEOUT_SECONDS):
                        await self.apply_subscriptions(runner)
        finally:
            del self._sync_tasks[runner]

    def _get_desired_uris(self, runner: ToolRunner) -> SubscribedUris:
        tool = runner.tool.name
        desired: dict[str, bool] = {}
        for agent, subscribers in self._subscriptions.get(tool, {}).items():
            if subscribers and (runner.tool.shared or agent == runner.agent) and tool in self._authorizer.config.tools:
                visibility_filter = self._authorizer.get_visibility_filter(agent, tool, constants.READ_RESOURCE)
                for subscriber, uris in subscribers.items():
                    desired |= {
                        uri: not isinstance(subscriber, str)
                        for uri in uris
                        if visibility_filter.is_visible({"uri": uri})
                    }
        return desired
