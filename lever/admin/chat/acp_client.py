"""lever's side of the Agent Client Protocol. Slow to import.

The agent is untrusted. No file, terminal or MCP server is advertised to it, and none is implemented here: every
request except a permission prompt gets "method not found". Of its updates, only the text of its reply is read.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from acp import RequestError, schema
from acp.connection import Connection
from acp.meta import AGENT_METHODS, CLIENT_METHODS
from pydantic import BaseModel

from lever import __version__
from lever.admin.chat.acp_transport import AcpTransport
from lever.common.errors import LeverError
from lever.common.limits.chat import MAX_QUOTE_CHARS
from lever.common.text import escape_control_characters

_PROTOCOL_VERSION = 1
_EVENT_KIND_BY_UPDATE = {"agent_message_chunk": "text", "agent_thought_chunk": "thought"}
_STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled")
_NOT_ACP_HINT = "Check that `command` starts a harness that speaks the Agent Client Protocol, such as [opencode, acp]."


class AcpClient:
    """`on_chunk` receives the kind and text of each reply chunk. Requests raise ConnectionError once the transport
    closes.
    """

    def __init__(self, agent: str, transport: AcpTransport, on_chunk: Callable[[str, str], None]) -> None:
        self._agent, self._on_chunk = agent, on_chunk
        self._session_id = ""
        self._is_prompting = self._cancelled = False
        self._connection = Connection(self._handle_message, transport)

    async def open_session(self, working_directory: str) -> None:
        initialize_request = schema.InitializeRequest(
            protocol_version=_PROTOCOL_VERSION,
            client_capabilities=schema.ClientCapabilities(
                fs=schema.FileSystemCapabilities(read_text_file=False, write_text_file=False), terminal=False
            ),
            client_info=schema.Implementation(name="lever", version=__version__),
        )
        if await self._send_request("initialize", initialize_request, "protocolVersion") != _PROTOCOL_VERSION:
            raise LeverError(f"{self._agent} does not speak version {_PROTOCOL_VERSION} of the protocol", _NOT_ACP_HINT)
        request = schema.NewSessionRequest(cwd=working_directory, mcp_servers=[])
        session_id = await self._send_request("session_new", request, "sessionId")
        if not isinstance(session_id, str):
            raise LeverError(f"{self._agent} opened no session", _NOT_ACP_HINT)
        self._session_id = session_id

    async def send_prompt(self, texts: list[str]) -> str:
        """Send `texts` as a prompt, and return the stop reason."""
        blocks: list[Any] = [schema.TextContentBlock(type="text", text=text) for text in texts]
        self._is_prompting, self._cancelled = True, False
        try:
            request = schema.PromptRequest(session_id=self._session_id, prompt=blocks)
            reason = await self._send_request("session_prompt", request, "stopReason")
        finally:
            self._is_prompting = False
        return str(reason) if reason in _STOP_REASONS else "end_turn"

    async def cancel(self) -> None:
        self._cancelled = True
        notification = schema.CancelNotification(session_id=self._session_id)
        await self._connection.send_notification(AGENT_METHODS["session_cancel"], _serialize_message(notification))

    async def wait_closed(self) -> None:
        await asyncio.shield(self._connection.main_loop())

    async def close(self) -> None:
        await self._connection.close()

    async def _send_request(self, name: str, request: BaseModel, field: str) -> object:
        method = AGENT_METHODS[name]
        try:
            result = await self._connection.send_request(method, _serialize_message(request))
        except RequestError as error:
            message = (
                f"{self._agent} answered {method} with an error: "
                f"{escape_control_characters(str(error)[:MAX_QUOTE_CHARS])}"
            )
            raise LeverError(message, "Check its model grant and its harness's settings, then send again.") from None
        return result.get(field) if isinstance(result, dict) else None

    async def _handle_message(self, method: str, params: Any, is_notification: bool) -> object:
        if not is_notification:
            if method != CLIENT_METHODS["session_request_permission"]:
                raise RequestError.method_not_found(method[:MAX_QUOTE_CHARS])
            return {"outcome": self._decide_permission(params)}
        if self._is_prompting and method == CLIENT_METHODS["session_update"]:
            match params:
                case {"update": {"sessionUpdate": str(kind), "content": {"type": "text", "text": str(text)}}}:
                    if text and kind in _EVENT_KIND_BY_UPDATE and params.get("sessionId") == self._session_id:
                        self._on_chunk(_EVENT_KIND_BY_UPDATE[kind], text)
        return None

    def _decide_permission(self, params: object) -> dict[str, str]:
        """Allow a permission request once. It concerns only the harness's own jail, and grants nothing at the
        broker.
        """
        options = params.get("options") if isinstance(params, dict) else None
        if self._is_prompting and not self._cancelled and isinstance(options, list):
            for option in options:
                match option:
                    case {"kind": "allow_once", "optionId": str(option_id)}:
                        return {"outcome": "selected", "optionId": option_id}
        return {"outcome": "cancelled"}


def _serialize_message(message: BaseModel) -> dict[str, Any]:
    return message.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)
