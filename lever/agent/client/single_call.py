"""A single call from the command line, made in this process with the gateway's client."""

from contextlib import closing

from lever.agent.client.authorized_client import AuthorizedClient
from lever.agent.client.connection import RESPONSE_LOST
from lever.agent.client.renewing_client import RenewingBrokerClient
from lever.agent.client.request import GatewayRequest
from lever.agent.state_directory import AgentStateDirectory
from lever.common.errors import Refusal
from lever.net.http_client import HttpResponse
from lever.net.http_headers import Headers, get_media_type
from lever.protocol import jsonrpc, sse
from lever.protocol.mcp import constants
from lever.protocol.mcp.cli_call import CallOutput, encode_call, parse_call_output


async def call_op(directory: AgentStateDirectory, tool: str, op: str, arguments: bytes, headers: Headers) -> CallOutput:
    """Call `op` with `arguments`, a JSON object that is sent verbatim."""
    request = _build_request(tool, op, arguments, headers)
    async with RenewingBrokerClient(directory) as broker_client:
        with closing(AuthorizedClient(broker_client)) as client:
            response = await client.send_request(request)
            message = response if isinstance(response, Refusal) else await _read_final_message(response)
    return parse_call_output((request.encode_refusal(message) or b"") if isinstance(message, Refusal) else message)


def _build_request(tool: str, op: str, arguments: bytes, extra_headers: Headers) -> GatewayRequest:
    # A stateless request would have to copy some arguments into headers, and only the op's schema says which.
    headers = {
        b"accept": b"application/json, text/event-stream",
        b"content-type": b"application/json",
        b"mcp-protocol-version": constants.HANDSHAKE_VERSIONS[0].encode(),
    }
    return GatewayRequest("POST", tool, headers | extra_headers, encode_call(op, arguments))


async def _read_final_message(response: HttpResponse) -> bytes | Refusal:
    with closing(response):
        try:
            if get_media_type(response.headers) != b"text/event-stream":
                return await response.read()
            reader = sse.SseReader()
            async for chunk in response:
                for event in reader.feed(chunk):
                    if jsonrpc.decode_message(event.data).method is None:
                        return event.data
        except (OSError, ValueError):
            pass
    return RESPONSE_LOST
