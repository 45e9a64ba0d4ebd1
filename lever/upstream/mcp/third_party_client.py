"""The base client for third-party servers of both eras: attributes server messages to callers.

On a multiplexed stream, a log message or server request identifies no call. It goes to the newest call that can
accept it, and to no call if it could concern another agent. A server request belongs to an unfinished call; a log
message can concern any earlier request.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from lever.common.limits.calls import ABANDONED_CALL_WINDOW_SECONDS
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.protocol.mcp import constants
from lever.upstream.mcp.client import Caller, UpstreamClient
from lever.upstream.mcp.transport.base import McpTransport


class ThirdPartyClient(UpstreamClient):
    """`relay` lists the kinds of input request that may pass between the server and an agent."""

    def __init__(self, transport: McpTransport, relay: frozenset[str]) -> None:
        super().__init__(transport)
        self._relay = relay
        self._callers: dict[Caller, None] = {}  # oldest first
        self._abandoned_at: dict[str, float] = {}  # when each agent last abandoned a call
        self._tasks: set[asyncio.Task[None]] = set()
        transport.on_message = lambda frame: self._handle_server_message(None, frame)
        transport.closed.add_done_callback(self._cancel_tasks)

    def _handle_server_message(self, caller: Caller | None, frame: JsonRpcMessage) -> None:
        """Handle a notification. `caller` is the call on whose stream it arrived, if any."""
        method = frame.method
        if method == constants.PROGRESS:
            if caller:
                caller.notify(frame)
        elif method == constants.LOG or (method == constants.ELICITATION_COMPLETE and "elicitation" in self._relay):
            if caller is None and len(self.agents) == 1:
                caller = self._infer_caller(lambda other: other.request.log_level is not None)
            if caller:
                caller.notify(frame)
            else:
                self.on_event(frame)
        elif method in constants.LIST_CHANGES or method == constants.RESOURCE_UPDATED:
            self.on_event(frame)

    def _infer_caller(self, is_eligible: Callable[[Caller], bool]) -> Caller | None:
        cutoff = time.monotonic() - ABANDONED_CALL_WINDOW_SECONDS
        recent = [agent for agent, abandoned_at in self._abandoned_at.items() if abandoned_at > cutoff]
        if len({caller.agent for caller in self._callers}.union(recent)) != 1:
            return None
        return next(filter(is_eligible, reversed(self._callers)), None)

    def _register_call(self, caller: Caller) -> None:
        self._callers[caller] = None
        self.agents.add(caller.agent)

    def _abandon_call(self, caller: Caller) -> None:
        """Record that a call ended without a response, so the server may still be running it."""
        self._abandoned_at[caller.agent] = time.monotonic()

    def _notify_all_lists_changed(self) -> None:
        """Report every list as changed, after notifications may have been missed."""
        for method, (capability, _) in constants.LIST_CHANGES.items():
            if capability in self.server_metadata.capabilities:
                self.on_event(JsonRpcMessage(method=method))

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` in a task that is cancelled when the transport closes."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.closed.done():
            task.cancel()
        return task

    def _cancel_tasks(self, _: object) -> None:
        for task in self._tasks:
            task.cancel()
