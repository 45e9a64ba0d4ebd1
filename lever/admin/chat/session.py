"""One agent's chat: its jail, and one turn at a time.

Every turn finishes with an `end` event. After an error the jail is stopped, so the next message starts a new one.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Coroutine
from typing import Any

from lever.admin.chat.activity_tracker import ActivitySources, TurnActivityTracker
from lever.admin.chat.harness_process import RESTART_HINT, HarnessProcess
from lever.admin.chat.mentions import format_mentions
from lever.admin.chat.transcript import Transcript
from lever.auth.pki.peer import Peer
from lever.common.errors import LeverError, Reason, Refusal
from lever.common.limits import chat as limits
from lever.gate.authorizer import Authorizer
from lever.gate.pipeline import Gate
from lever.proxy.routing.catalog import CatalogEntry
from lever.proxy.routing.service import RoutingService, TurnRequest
from lever.sandbox.process.manager import ProcessManager

_log = logging.getLogger(__name__)
_STOPPED_BY_OWNER = Refusal(Reason.CANCELLED, "The owner stopped this turn.")


def check_chat_preconditions(authorizer: Authorizer, agent: str) -> LeverError | None:
    """Return the reason why `agent` cannot chat, or None."""
    config = authorizer.config.agents.get(agent)
    if config is None:
        return LeverError(f"{agent} is no longer in the config")
    if agent in authorizer.agent_store.revocation_state.revoked_agents:
        return LeverError(f"{agent} is revoked", f"To let it back in, run `lever ticket {agent} --out FILE`.")
    if not config.command:
        hint = "Give it one in lever.yaml, such as `command: [opencode, acp]`, then run `lever reload`."
        return LeverError(f"{agent} has no `command`", hint)
    if not authorizer.list_agent_llms(agent) and not config.egress:
        hint = "Grant it one of `broker.models`, with `op: infer`, then run `lever reload`."
        return LeverError(f"{agent} has no grant for a model, and its jail has no other way to reach one", hint)
    return None


class ChatSession:
    def __init__(
        self,
        agent: str,
        gate: Gate,
        authorizer: Authorizer,
        routing_service: RoutingService,
        process_manager: ProcessManager,
        activity_sources: ActivitySources,
    ) -> None:
        self.agent, self.transcript = agent, Transcript()
        self._authorizer = authorizer
        self._gate, self._routing_service, self._process_manager, self._activity_sources = (
            gate,
            routing_service,
            process_manager,
            activity_sources,
        )
        self._harness: HarnessProcess | None = None
        self._epoch = 0
        self._tracker: TurnActivityTracker | None = None
        self._turn_task: asyncio.Task[None] | None = None
        self._idle_task: asyncio.Task[None] | None = None
        self._shutdown_tasks: set[asyncio.Task[None]] = set()
        self._stop_requested = self._prompt_sent = False
        self._error: LeverError | None = None
        self._remaining_reply_chars = 0

    def send_message(self, text: str, mentioned_entries: dict[str, list[CatalogEntry]]) -> None:
        if self.transcript.state != "idle":
            raise LeverError(f"{self.agent} is still working on the last message", "Wait for it, or stop the turn.")
        if self._idle_task:
            self._idle_task.cancel()
        self._stop_requested, self._prompt_sent, self._error, self._remaining_reply_chars = (
            False,
            False,
            None,
            limits.MAX_REPLY_CHARS,
        )
        self.transcript.add_event("user", text=text)
        self.transcript.set_state("working" if self._harness else "starting")
        self._turn_task = asyncio.create_task(self._run_turn(text, mentioned_entries))

    async def stop_turn(self) -> None:
        """Stop the current turn, and wait until it has ended."""
        if self._turn_task:
            self._stop_requested = True
            await asyncio.wait([self._turn_task])

    async def close(self) -> None:
        """End the conversation, and wait until the jail has stopped."""
        if self._turn_task:
            self._abort(LeverError(f"the conversation with {self.agent} was ended"))
            await asyncio.wait([self._turn_task])
        if self.transcript.state == "idle":
            self._stop_jail()
        if self._shutdown_tasks:
            await asyncio.wait(self._shutdown_tasks)

    def reauthorize(self) -> None:
        """Stop the jail if a config change or a revocation no longer allows it."""
        if self._harness is None:
            return
        authorizer = self._authorizer
        if error := check_chat_preconditions(authorizer, self.agent):
            self._abort(error)
        elif authorizer.agent_store.revocation_state.get_epoch(self.agent) != self._epoch:
            self._abort(LeverError(f"{self.agent} was revoked, so its jail was ended", RESTART_HINT))
        elif authorizer.config.agents[self.agent].command != self._harness.config.command:
            self._abort(LeverError(f"the `command` of {self.agent} has changed, so its jail was ended", RESTART_HINT))

    def _abort(self, error: LeverError) -> None:
        if self.transcript.state == "idle":
            self.transcript.add_event("error", cause=error.message, fix=error.hint)
            self._stop_jail()
        else:
            self._error = self._error or error

    def _stop_jail(self) -> None:
        harness, self._harness = self._harness, None
        if self._idle_task:
            self._idle_task.cancel()
        if harness:
            self._shutdown_tasks.add(shutdown_task := asyncio.create_task(harness.stop()))
            shutdown_task.add_done_callback(self._shutdown_tasks.discard)

    async def _run_turn(self, text: str, mentioned_entries: dict[str, list[CatalogEntry]]) -> None:
        reason = "error"
        try:
            llm_names = frozenset(self._authorizer.config.models)
            self._tracker = TurnActivityTracker(self._activity_sources, self.agent, llm_names, self.transcript)
            reason = await self._monitor_turn(self._prompt_agent(text, mentioned_entries), self._tracker)
        except LeverError as error:
            self._error = self._error or error
        except Exception:
            _log.exception("a turn of %s failed", self.agent)
            self._error = LeverError("the turn failed in the broker", "See `lever logs lever`.")
        if self._error:
            self._stop_jail()
        with contextlib.suppress(LeverError):  # an unreadable store must not leave the turn open
            await self._finalize_turn()
        if self._error:
            self._stop_jail()
            self.transcript.add_event("error", cause=self._error.message, fix=self._error.hint)
        self.transcript.add_event("end", reason="cancelled" if self._stop_requested else reason)
        self.transcript.set_state("idle")
        if self._harness:
            self._idle_task = asyncio.create_task(self._monitor_idle_jail(self._harness))

    async def _monitor_turn(self, prompt_coroutine: Coroutine[Any, Any, str], tracker: TurnActivityTracker) -> str:
        """Poll the broker's records until the turn completes, is stopped or fails."""
        prompt_task = asyncio.create_task(prompt_coroutine)
        try:
            while not (prompt_task.done() or self._stop_requested or self._error):
                await asyncio.wait([prompt_task], timeout=limits.AUDIT_POLL_INTERVAL_SECONDS)
                tracker.poll_records()
            if self._error:
                raise self._error
            return prompt_task.result() if prompt_task.done() else await self._cancel_prompt(prompt_task)
        finally:
            prompt_task.cancel()
            await asyncio.gather(prompt_task, return_exceptions=True)

    async def _cancel_prompt(self, prompt_task: asyncio.Task[str]) -> str:
        if self._harness and self._prompt_sent:
            with contextlib.suppress(ConnectionError):
                await self._harness.client.cancel()
            for _ in range(round(limits.CANCEL_TIMEOUT_SECONDS / limits.AUDIT_POLL_INTERVAL_SECONDS)):
                self._gate.cancel_agent_calls(self.agent, _STOPPED_BY_OWNER)
                await asyncio.wait([prompt_task], timeout=limits.AUDIT_POLL_INTERVAL_SECONDS)
                if prompt_task.done():
                    return prompt_task.result()
            message = f"{self.agent} did not stop within {limits.CANCEL_TIMEOUT_SECONDS:g} s, so its jail was ended"
            raise LeverError(message, RESTART_HINT)
        if self.transcript.state == "starting":
            self._stop_jail()
        return "cancelled"

    async def _finalize_turn(self) -> None:
        """Cancel the remaining calls of an interrupted turn, and add the final records to the transcript."""
        tracker, self._tracker = self._tracker, None
        if tracker is None:
            return
        if self._prompt_sent and (self._stop_requested or self._error):
            self._gate.cancel_agent_calls(self.agent, _STOPPED_BY_OWNER)
            await asyncio.sleep(limits.AUDIT_POLL_INTERVAL_SECONDS)
        for _ in range(limits.MAX_RETAINED_EVENTS // limits.MAX_AUDIT_POLL_ROWS):
            if not tracker.poll_records():
                break
            await asyncio.sleep(0)
        tracker.finish()

    async def _prompt_agent(self, text: str, mentioned_entries: dict[str, list[CatalogEntry]]) -> str:
        authorizer = self._authorizer
        if self._shutdown_tasks:
            await asyncio.wait(self._shutdown_tasks)
        if error := check_chat_preconditions(authorizer, self.agent):
            raise error
        if (harness := self._harness) is None:
            harness = self._harness = HarnessProcess(authorizer.config.agents[self.agent], self._process_manager)
            self._epoch = authorizer.agent_store.revocation_state.get_epoch(self.agent)
        try:
            if self.transcript.state == "starting":
                await harness.start(self._on_reply_chunk)
                self.transcript.set_state("working")
            peer, turn = Peer(self.agent, self._epoch, math.inf), TurnRequest(text, self.transcript.conversation)
            required_entries = [entry for entries in mentioned_entries.values() for entry in entries]
            turn_result = await self._routing_service.begin_turn(peer, turn, None, required_entries)
            if isinstance(turn_result, Refusal):
                raise LeverError(f"{self.agent} was refused a turn: {turn_result.error}", RESTART_HINT)
            context_blocks = (
                str(turn_result["context"]),
                format_mentions(mentioned_entries, harness.config.routing is not None),
            )
            self._prompt_sent = True
            return await harness.client.send_prompt([text, *(f"\n\n{block}" for block in context_blocks if block)])
        except ConnectionError:
            raise await harness.get_exit_error() from None

    def _on_reply_chunk(self, kind: str, text: str) -> None:
        if self._tracker and self._remaining_reply_chars >= 0:
            with contextlib.suppress(LeverError):  # the turn's next poll reports it
                self._tracker.poll_records()  # so that a call precedes the text about it
            self.transcript.add_reply_chunk(kind, text[: self._remaining_reply_chars])
            self._remaining_reply_chars -= len(text)
            if self._remaining_reply_chars < 0:
                message = f"{self.agent} said more than {limits.MAX_REPLY_CHARS} characters in one turn"
                self._abort(LeverError(f"{message}, so its jail was ended", RESTART_HINT))

    async def _monitor_idle_jail(self, harness: HarnessProcess) -> None:
        try:
            await asyncio.wait_for(harness.client.wait_closed(), limits.IDLE_TIMEOUT_SECONDS)
            error = await harness.get_exit_error()
        except TimeoutError:
            message = (
                f"the jail of {self.agent} was ended after {limits.IDLE_TIMEOUT_SECONDS / 60:g} minutes with no message"
            )
            error = LeverError(message, RESTART_HINT)
        self._abort(error)
