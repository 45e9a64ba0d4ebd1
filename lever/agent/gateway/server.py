"""The gateway: accepts plain MCP over loopback HTTP, and forwards it with the agent's identity and tokens.

It serves only callers that know its secret path, and no cross-origin requests. Bodies are forwarded as bytes and
streams as they arrive. If a caller disconnects, its request to the broker is aborted.
"""

import asyncio
import hmac
import logging
import re

from lever import __version__
from lever.agent.client.authorized_client import AuthorizedClient
from lever.agent.client.connection import RESPONSE_LOST
from lever.agent.client.renewing_client import RenewingBrokerClient
from lever.agent.client.request import TOOL_NAME, GatewayRequest, filter_forwarded_headers
from lever.agent.gateway.address import HOOK_PATH, GatewayAddress
from lever.agent.gateway.batches import BatchItemWriter, BatchResponseWriter, split_batch
from lever.agent.gateway.llm import LLM_PATH, forward_llm_request
from lever.agent.gateway.prompt_hook import TURN_PATH, ClientStartupTracker, handle_prompt_hook
from lever.common.errors import Reason, Refusal
from lever.net.http_client import HttpResponse
from lever.net.http_headers import JSON_HEADERS, TEXT_HEADERS, get_media_type
from lever.net.http_server import HttpExchange
from lever.net.origin import LoopbackOriginPolicy
from lever.protocol import jsonrpc, sse
from lever.protocol.http_status import GATEWAY_OVERRIDES, get_refusal_status

_log = logging.getLogger(__name__)
_TOOL_PATH = re.compile(f"mcp(?:/({TOOL_NAME.pattern}))?/?")
_RESPONSE_HEADERS = frozenset({b"content-type", b"cache-control", b"x-accel-buffering", b"allow", b"retry-after"})
_CROSS_ORIGIN = Refusal(
    Reason.BAD_REQUEST, "The Host or Origin header does not match this gateway. Use the URL from `lever-agent boot`."
)
_NOT_FOUND = Refusal(Reason.BAD_REQUEST, "Nothing is served at this path. `lever-agent boot --json` prints the URLs.")


class Gateway:
    def __init__(self, address: GatewayAddress, client: AuthorizedClient, broker_client: RenewingBrokerClient) -> None:
        self._secret = address.secret.encode()
        self._origin_policy = LoopbackOriginPolicy(address.port)
        self._client = client
        self._broker_client = broker_client
        self._startup_tracker = ClientStartupTracker()

    async def handle_request(self, exchange: HttpExchange) -> None:
        headers = exchange.headers
        secret, _, path = exchange.path[1:].partition("/")
        if self._origin_policy.find_violation(headers):
            _send_http_error(exchange, 403, _CROSS_ORIGIN)
        elif not hmac.compare_digest(secret.encode("latin-1"), self._secret):
            _send_http_error(exchange, 404, _NOT_FOUND)
        elif path_match := _TOOL_PATH.fullmatch(path):
            request = GatewayRequest(exchange.method, path_match[1] or "", headers, exchange.body)
            if messages := split_batch(request):
                await self._forward_batch(BatchResponseWriter(exchange), messages)
            elif request.tool:
                await self._forward_request(exchange, request)
            else:
                with self._startup_tracker.track_request(headers.get(b"mcp-method")):
                    await self._forward_request(exchange, request)
        elif path_match := LLM_PATH.fullmatch(path):
            await forward_llm_request(self._client, exchange, path_match[1], path_match[2] or "")
        elif path in ("turn", HOOK_PATH) and exchange.method != "POST":
            exchange.respond(405, b"", b"allow: POST\r\n")
        elif path == "turn":
            await self._forward_turn(exchange)
        elif path == HOOK_PATH:
            exchange.respond(200, await handle_prompt_hook(self._broker_client, self._startup_tracker, exchange.body))
        elif path == "version":
            exchange.respond(200, __version__.encode(), TEXT_HEADERS)
        else:
            _send_http_error(exchange, 404, _NOT_FOUND)

    async def _forward_turn(self, exchange: HttpExchange) -> None:
        response = await self._broker_client.send_request("POST", TURN_PATH, JSON_HEADERS, exchange.body)
        if isinstance(response, Refusal):
            _send_http_error(exchange, get_refusal_status(response.reason, GATEWAY_OVERRIDES), response)
            return
        try:
            await _relay_response(exchange, response)
        except OSError:
            _send_http_error(exchange, get_refusal_status(RESPONSE_LOST.reason, GATEWAY_OVERRIDES), RESPONSE_LOST)
        finally:
            response.close()

    async def _forward_batch(self, batch: BatchResponseWriter, messages: list[GatewayRequest]) -> None:
        async with asyncio.TaskGroup() as group:
            for message in messages:
                group.create_task(self._forward_request(BatchItemWriter(batch, message), message))
        batch.end()

    async def _forward_request(self, exchange: HttpExchange | BatchItemWriter, request: GatewayRequest) -> None:
        if request.method == "HEAD":  # MCP does not use HEAD, and the response would declare a body that is never sent
            exchange.respond(405, b"", b"allow: GET, POST, DELETE\r\n")
            return
        response = await self._client.send_request(request)
        if isinstance(response, Refusal):
            _send_refusal(exchange, request, response)
            return
        try:
            await _relay_response(exchange, response)
        except OSError:
            _send_refusal(exchange, request, RESPONSE_LOST)
        finally:
            response.close()


async def _relay_response(exchange: HttpExchange | BatchItemWriter, response: HttpResponse) -> None:
    headers = filter_forwarded_headers(response.headers, _RESPONSE_HEADERS)
    if get_media_type(response.headers) != b"text/event-stream":
        exchange.respond(response.status, await response.read(), headers)
        return
    exchange.start(response.status, headers)
    async for chunk in response:
        exchange.write(chunk)
        await exchange.drain()
    exchange.end()


def _send_refusal(exchange: HttpExchange | BatchItemWriter, request: GatewayRequest, refusal: Refusal) -> None:
    _log.debug("request refused: tool=%s reason=%s", request.tool, refusal.reason)
    message = request.encode_refusal(refusal)
    if exchange.started:
        if message:
            exchange.write(b"\n\n" + sse.encode_event(message))  # the blank line terminates a truncated event
        exchange.end()
    elif message:
        exchange.respond(200, message)
    else:
        _send_http_error(exchange, get_refusal_status(refusal.reason, GATEWAY_OVERRIDES), refusal)


def _send_http_error(exchange: HttpExchange | BatchItemWriter, status: int, refusal: Refusal) -> None:
    exchange.respond(status, jsonrpc.encode(refusal.to_json()))
