"""Server requests that await a handshake-era client's response. Only the agent that received one can respond."""

import asyncio
import secrets
from collections.abc import Callable

from lever.common.errors import Reason
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import JsonRpcMessage, RawFields
from lever.protocol.mcp import constants
from lever.upstream.mcp.transport.base import UpstreamError


class PendingServerRequests:
    def __init__(self) -> None:
        self._pending: dict[tuple[str, str], asyncio.Future[JsonRpcMessage]] = {}

    async def send_request(
        self, agent: str, send: Callable[[bytes], bool], method: str, params: RawFields, timeout_seconds: float
    ) -> JsonRpcMessage:
        id = f"lever-{secrets.token_hex(8)}"
        if not send(jsonrpc.encode_request(id, method, params)):
            raise UpstreamError(Reason.NO_INPUT, "the client takes no stream")
        response: asyncio.Future[JsonRpcMessage] = asyncio.get_running_loop().create_future()
        self._pending[agent, id] = response
        try:
            return await asyncio.wait_for(response, timeout_seconds)
        except TimeoutError:
            raise UpstreamError(Reason.NO_INPUT, "the client did not answer") from None
        finally:
            del self._pending[agent, id]
            if response.cancelled():
                send(jsonrpc.encode_notification(constants.CANCELLED, {"requestId": id}))

    def resolve_request(self, agent: str, frame: JsonRpcMessage) -> None:
        response = self._pending.get((agent, str(jsonrpc.decode_value(frame.id))))
        if response and not response.done():
            response.set_result(frame)
