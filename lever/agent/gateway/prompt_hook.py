"""Sends each turn's message to the broker: for Claude Code's hook, `<gateway>/turn` and `lever-agent turn`.

Routing only hides ops, so the hook always lets the prompt proceed, with or without a response from the broker.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Iterator

import msgspec

from lever.agent.client.renewing_client import RenewingBrokerClient
from lever.common.errors import Refusal
from lever.common.limits.agent import (
    HOOK_SETTLE_DELAY_SECONDS,
    HOOK_START_TIMEOUT_SECONDS,
    HOOK_TIMEOUT_SECONDS,
    MAX_HOOK_PROMPT_CHARS,
)
from lever.common.text import escape_control_characters
from lever.protocol import jsonrpc

TURN_PATH = "/turn"
_EMPTY_HOOK_RESPONSE = b"{}"
_log = logging.getLogger(__name__)


class TurnResponse(msgspec.Struct, frozen=True):
    context: str
    added: list[str]


class ClientStartupTracker:
    """Tracks the client that last connected to the aggregate endpoint.

    Claude Code starts to listen for changes about a second after it connects, and then fetches the list again. A
    prompt that proceeded earlier would reach the LLM without the ops selected for it.
    """

    def __init__(self) -> None:
        self._deadline = 0.0
        self._is_listening = False
        self._relisted = asyncio.Event()

    @contextlib.contextmanager
    def track_request(self, method: bytes | None) -> Iterator[None]:
        """Track one request to the aggregate endpoint, as a context manager."""
        if method == b"server/discover":
            self._deadline, self._is_listening = time.monotonic() + HOOK_START_TIMEOUT_SECONDS, False
            self._relisted.clear()
        elif method == b"subscriptions/listen":
            self._is_listening = True
        is_relist = self._is_listening and method == b"tools/list"
        yield
        if is_relist:
            self._relisted.set()

    async def wait_for_relist(self) -> None:
        if not self._relisted.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._relisted.wait(), self._deadline - time.monotonic())
                await asyncio.sleep(HOOK_SETTLE_DELAY_SECONDS)


def build_turn_request(message: str, conversation: str | None) -> dict[str, object]:
    """Build a `/turn` body. A long `message` loses its middle, because the request precedes or follows pasted text."""
    if len(message) > MAX_HOOK_PROMPT_CHARS:
        message = f"{message[: MAX_HOOK_PROMPT_CHARS // 2]}\n{message[-MAX_HOOK_PROMPT_CHARS // 2 :]}"
    conversation_field = {"conversation": conversation} if conversation else {}
    return {"message": message.encode(errors="replace").decode(), **conversation_field}


async def handle_prompt_hook(
    broker_client: RenewingBrokerClient, startup_tracker: ClientStartupTracker, body: bytes
) -> bytes:
    """Return the response to a `UserPromptSubmit` event."""
    try:
        event = json.loads(body)  # unlike msgspec, it accepts a lone surrogate, which a prompt may contain
        prompt, session_id = event["prompt"], event.get("session_id", "")
        if not isinstance(prompt, str) or not isinstance(session_id, str):
            raise TypeError
        async with asyncio.timeout(HOOK_TIMEOUT_SECONDS):
            turn = await broker_client.call_api(
                TURN_PATH, build_turn_request(prompt, session_id), TurnResponse, wait=False
            )
    except (ValueError, TypeError, KeyError, RecursionError):
        return _skip_routing("the hook's event is malformed")
    except TimeoutError:
        return _skip_routing(f"the broker did not respond within {HOOK_TIMEOUT_SECONDS:g} s")
    if isinstance(turn, Refusal):
        return _skip_routing(turn.error)
    if turn.added:
        await startup_tracker.wait_for_relist()
    output = {"hookEventName": "UserPromptSubmit", "additionalContext": turn.context}
    return jsonrpc.encode({"hookSpecificOutput": output}) if turn.context else _EMPTY_HOOK_RESPONSE


def _skip_routing(reason: str) -> bytes:
    _log.warning("a prompt was not routed: %s", escape_control_characters(reason))
    return _EMPTY_HOOK_RESPONSE
