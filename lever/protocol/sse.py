"""Server-sent events, as the HTML standard defines them. Reading takes time linear in the stream, however it is
chunked.
"""

from typing import NamedTuple

from lever.common.limits.net import MAX_MESSAGE_BYTES
from lever.protocol.jsonrpc import remove_line_breaks

EMPTY_COMMENT = b":\n\n"
_DATA_PREFIX_BYTES = len("data: ")  # so that a message of exactly the limit passes
_BOM = b"\xef\xbb\xbf"


class SseEvent(NamedTuple):
    kind: bytes
    data: bytes


class EventTooLargeError(ValueError):
    pass


def encode_event(message: bytes) -> bytes:
    return b"event: message\ndata: %b\n\n" % remove_line_breaks(message)


class SseReader:
    """Parses the chunks of one stream into its events. Comments and events with no data are skipped."""

    def __init__(self, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self.last_id = b""  # of the last complete event, so that resuming never skips one that was truncated
        self._pending_event_id = b""
        self.retry_ms: int | None = None
        self._max_bytes = max_bytes
        self._partial_line = bytearray()
        self._data = bytearray()
        self._event_type = b""
        self._is_first_line = True
        self._last_chunk_ended_with_cr = False

    def feed(self, chunk: bytes) -> list[SseEvent]:
        if not chunk:
            return []
        skip_lf, self._last_chunk_ended_with_cr = (
            self._last_chunk_ended_with_cr and chunk.startswith(b"\n"),
            chunk.endswith(b"\r"),
        )
        events: list[SseEvent] = []
        for line in (chunk[1:] if skip_lf else chunk).splitlines(keepends=True):
            text = line.rstrip(b"\r\n")
            size = len(self._partial_line) + len(text)
            if size + len(self._data) > self._max_bytes + _DATA_PREFIX_BYTES:
                raise EventTooLargeError(f"an event is larger than {self._max_bytes} bytes")
            if len(text) == len(line):
                self._partial_line += text
                continue
            if self._partial_line:
                text = bytes(self._partial_line + text)
                self._partial_line.clear()
            self._read_line(text, events)
        return events

    def _read_line(self, line: bytes, events: list[SseEvent]) -> None:
        if self._is_first_line:
            line, self._is_first_line = line.removeprefix(_BOM), False
        if not line:
            if len(self._data) > 1:
                events.append(SseEvent(self._event_type or b"message", bytes(self._data[:-1])))
            self._data, self._event_type, self.last_id = bytearray(), b"", self._pending_event_id
            return
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data += value
            self._data += b"\n"
        elif name == b"event":
            self._event_type = value
        elif name == b"id" and b"\0" not in value:
            self._pending_event_id = value
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_ms = int(value)
