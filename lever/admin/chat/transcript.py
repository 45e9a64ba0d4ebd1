"""The events of one agent's conversation, in bounded memory. Ids increase, also across conversations."""

import asyncio
import contextlib
import itertools
import secrets
from collections import deque
from typing import Any, Literal

from lever.common.limits import chat as limits
from lever.protocol import jsonrpc
from lever.protocol.admin.chat import ChatEventsResponse

ChatState = Literal["idle", "starting", "working"]


class Transcript:
    def __init__(self) -> None:
        self.state: ChatState = "idle"
        self._events: deque[tuple[dict[str, Any], int]] = deque()
        self._last_id = self._last_fetched_id = 0
        self._changed = asyncio.Event()
        self.clear()

    def clear(self) -> None:
        self.conversation = f"chat-{secrets.token_hex(6)}"
        self._events.clear()
        self._size_bytes = 0
        self.wake_readers()

    def set_state(self, state: ChatState) -> None:
        self.state = state
        self.wake_readers()

    def add_event(self, kind: str, **fields: object) -> None:
        self._last_id += 1
        event = {"id": self._last_id, "kind": kind, **fields}
        size = len(jsonrpc.encode(event))
        self._events.append((event, size))
        self._size_bytes += size
        while len(self._events) > limits.MAX_RETAINED_EVENTS or self._size_bytes > limits.MAX_RETAINED_EVENT_BYTES:
            self._size_bytes -= self._events.popleft()[1]
        self.wake_readers()

    def add_reply_chunk(self, kind: str, text: str) -> None:
        """Add a reply chunk, merging it with the previous chunk if no client has fetched that one."""
        if self._events and self._last_id > self._last_fetched_id:
            last_event, size = self._events[-1]
            if last_event["kind"] == kind and size < limits.MAX_CHUNK_CHARS:
                self._events.pop()
                self._last_id, self._size_bytes, text = (
                    self._last_id - 1,
                    self._size_bytes - size,
                    last_event["text"] + text,
                )
        self.add_event(kind, text=text)

    def wake_readers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def read_events(self, after_id: int, timeout_seconds: float) -> ChatEventsResponse:
        """Return the events after `after_id`, waiting for a change if there are none. An id from an earlier broker
        reads from the start.
        """
        if after_id > self._last_id:
            after_id = 0
        elif after_id == self._last_id or not self._events:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), timeout_seconds)
                await asyncio.sleep(limits.EVENT_BATCH_DELAY_SECONDS)
        start = max(0, len(self._events) - (self._last_id - after_id))
        events = [event for event, _ in itertools.islice(self._events, start, start + limits.MAX_PAGE_EVENTS)]
        if events:
            self._last_fetched_id = max(self._last_fetched_id, events[-1]["id"])
        return {"conversation": self.conversation, "state": self.state, "events": events}
