"""The immutable input of one request: who sent it, for which tool, and where its notifications go."""

import hashlib
from collections.abc import Awaitable
from typing import Protocol

import msgspec

from lever.auth.pki.peer import Peer
from lever.common.limits.approvals import MAX_LABEL_BYTES
from lever.protocol.jsonrpc import JsonRpcMessage, RawFields
from lever.protocol.mcp.request import McpRequest


class ClientChannel(Protocol):
    """Sends messages to the caller before the call's response."""

    def notify(self, frame: JsonRpcMessage) -> None: ...

    def request_input(self, method: str, params: RawFields) -> Awaitable[JsonRpcMessage]: ...


class CallContext(msgspec.Struct, frozen=True):
    peer: Peer
    agent: str
    tool: str
    request: McpRequest
    client: ClientChannel | None = None

    @property
    def conversation(self) -> str:
        """The caller-supplied, unverified conversation id; empty if there is none."""
        return _decode_label(self.request.headers.get(b"lever-conversation", b""))

    @property
    def turn(self) -> str:
        """The caller-supplied, unverified turn id; empty if there is none."""
        return _decode_label(self.request.headers.get(b"lever-turn", b""))

    @property
    def is_replay(self) -> bool:
        """Whether `Lever-Replay` has any value other than 0, so that a misspelled value never reaches the tool."""
        return self.request.headers.get(b"lever-replay", b"0").strip() != b"0"

    def retarget(self, tool: str, request: McpRequest) -> "CallContext":
        """Return a context for `request` to `tool`, with the same peer and client."""
        return CallContext(self.peer, self.agent, tool, request, self.client)


def _decode_label(header: bytes) -> str:
    label = header.strip()
    if len(label) > MAX_LABEL_BYTES:
        digest = b"~" + hashlib.sha256(label).hexdigest().encode()
        label = label[: MAX_LABEL_BYTES - len(digest)] + digest
    return label.decode(errors="backslashreplace")
