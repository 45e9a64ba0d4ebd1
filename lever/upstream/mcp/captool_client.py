"""The broker's client for a captool tool, the only kind of upstream that receives a token."""

import asyncio
import contextlib
import secrets

from lever.common.errors import LeverError, Reason
from lever.protocol import captool, jsonrpc
from lever.protocol.jsonrpc import JsonRpcMessage, RawFields, ToolRefusalFrame
from lever.protocol.mcp import constants
from lever.upstream.mcp.client import Caller, ServerMetadata, UpstreamClient, require_result
from lever.upstream.mcp.transport.base import LogFunction, MaskFunction, RequestParams
from lever.upstream.mcp.transport.multiplexed import JsonLinesTransport

_CONNECT_POLL_INTERVAL_SECONDS = 0.02


class CaptoolClient(UpstreamClient):
    async def call(self, caller: Caller) -> JsonRpcMessage:
        request = caller.request
        call_meta = {"token": request.token, "agent": caller.agent, "folder": caller.directory}
        params = {**request.params, "_meta": {**request.meta, captool.CALL_META_KEY: call_meta}}
        frame = await self.transport.request(request.method, params, caller.notify)
        if frame.result and "isError" in frame.result and _is_tool_refusal(frame.result):
            return ToolRefusalFrame(frame.id, result=frame.result)
        return frame

    async def fetch(self, method: str, params: RequestParams) -> JsonRpcMessage:
        return await self.transport.request(method, params | {"_meta": constants.build_request_meta()})


def _is_tool_refusal(result: RawFields) -> bool:
    """Return whether the op raised `Refused`. Only the SDK sets `isError` and `reason`; an op's text is in `error`."""
    if jsonrpc.decode_field(result, "isError") is True:
        match jsonrpc.decode_field(result, "content"):
            case [{"text": str(text)}]:
                with contextlib.suppress(ValueError):
                    refusal = jsonrpc.parse_strict(text.encode())
                    return isinstance(refusal, dict) and refusal.get("reason") == Reason.TOOL_REFUSED
    return False


async def connect_captool(
    launch: captool.CaptoolLaunch, log_message: LogFunction, mask_text: MaskFunction
) -> UpstreamClient:
    """Wait until the tool listens, then authenticate both ends with the launch secret."""
    while True:
        try:
            loop = asyncio.get_running_loop()
            _, transport = await loop.create_connection(
                lambda: JsonLinesTransport(log_message, mask_text), launch.host, launch.port
            )
            break
        except ConnectionRefusedError:
            await asyncio.sleep(_CONNECT_POLL_INTERVAL_SECONDS)
    try:
        nonce = secrets.token_hex(16)
        hello = {"nonce": nonce, "proof": captool.compute_handshake_hmac(launch.secret, "broker", nonce)}
        response = await transport.request(captool.HELLO, hello)
        if not captool.verify_handshake_hmac(
            jsonrpc.decode_field(response.result, "proof"), launch.secret, "tool", nonce
        ):
            raise LeverError(f"another program listens on port {launch.port}", "Free the port, or remove `backend`.")
        upstream = CaptoolClient(transport)
        discovery = require_result(await upstream.fetch("server/discover", {}), "server/discover")
        upstream.server_metadata = ServerMetadata.from_result(discovery, stateless=True)
    except BaseException:
        transport.close()
        raise
    return upstream
