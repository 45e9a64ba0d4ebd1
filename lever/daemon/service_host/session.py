"""The operations of a paired broker on one connection: select a tool, then use the ops in its `allow` list.

Other methods are refused. A request is parsed as if an agent had sent it, so the server runs exactly the call that
was checked.
"""

import asyncio
import contextlib
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from lever.common.errors import LeverError, Reason, Refusal
from lever.config.yaml_nodes import format_suggestion, is_valid_name
from lever.daemon.service_host import allowlist
from lever.daemon.service_host.connection import InboundBrokerConnection
from lever.daemon.service_host.process_pool import ProcessKey
from lever.gate.refusals import build_timeout_refusal, classify_outcome
from lever.protocol import jsonrpc, service_host
from lever.protocol.captool import OWNER_CALLER_NAME
from lever.protocol.jsonrpc import JsonRpcMessage, RawFields, RpcError, ToolRefusalFrame
from lever.protocol.mcp import constants, input_requests
from lever.protocol.mcp.request import McpRequest, parse_log_level, parse_request
from lever.proxy.mcp.resources import LIST_METHODS
from lever.upstream.mcp.client import SubscribedUris
from lever.upstream.supervisor.runner import ToolRunner

if TYPE_CHECKING:
    from lever.daemon.service_host.server import ServiceHostServer

_SHORT_FINGERPRINT_CHARS = len("sha256:") + 12


@dataclass(slots=True, eq=False)
class _RemoteCaller:
    connection: InboundBrokerConnection
    call_id: int
    agent: str
    request: McpRequest
    directory: str = ""

    def notify(self, frame: JsonRpcMessage) -> None:
        self.connection.notify(self.call_id, frame)

    def request_input(self, method: str, params: RawFields) -> Awaitable[JsonRpcMessage]:
        return self.connection.request_input(self.call_id, method, params)


class ServiceHostSession:
    def __init__(self, server: "ServiceHostServer", connection: InboundBrokerConnection, broker: str) -> None:
        self.connection, self.broker = connection, broker
        self.process_key: ProcessKey | None = None
        self.runner: ToolRunner | None = None
        self.allowlist: frozenset[str] = frozenset()  # a change to it closes the connection
        self.subscribed_uris: SubscribedUris = {}
        self._host = server
        self._is_open = False
        self._upstream_closed: asyncio.Future[str] | None = None  # resolves when the upstream closes

    @property
    def health_error(self) -> str | None:
        return self.runner.error if self.runner and self._is_open else None

    async def handle_request(self, frame: JsonRpcMessage, message: dict[str, Any]) -> bytes:
        method, runner = frame.method or "", self.runner
        if runner is None and method == service_host.HELLO:
            return jsonrpc.encode_result(frame.id, await self._handle_hello(frame))
        if runner is None or not self._is_open:
            raise RpcError(
                jsonrpc.INVALID_REQUEST, f"A connection must start with {service_host.HELLO} and its response."
            )
        if method in allowlist.CALL_METHODS:
            return _encode_response(frame, await self._handle_call(runner, frame, message))
        if method == "tools/list" or method in LIST_METHODS:
            return _encode_response(frame, await self._handle_list(runner, method, frame))
        if method == service_host.SUBSCRIBE:
            return jsonrpc.encode_result(
                frame.id,
                await self._handle_subscribe(
                    runner, service_host.decode_message(frame.params, service_host.SubscribeRequest).uris
                ),
            )
        return jsonrpc.encode_error(frame.id, constants.NO_SUCH_METHOD)

    def forward_notification(self, frame: JsonRpcMessage) -> None:
        if (
            self._is_open
            and allowlist.is_notification_allowed(self.allowlist, frame.method)
            and (self.subscribed_uris or frame.method != constants.RESOURCE_UPDATED)
        ):
            self.connection.notify(None, frame)

    def notify_roots_changed(self) -> None:
        if self.runner and self.runner.upstream:
            self.runner.upstream.notify_roots_changed()

    def on_disconnect(self, detail: str, *, keep_process: bool) -> None:
        if self._upstream_closed:
            self._upstream_closed.remove_done_callback(self._on_upstream_closed)
        if self._is_open:
            self._log_message(f"link closed: {detail}")
        # A broker also disconnects from a tool that failed to start, whose restart backoff must be preserved.
        self._host.remove_session(self, keep_process=keep_process or not self._is_open)

    async def _handle_hello(self, frame: JsonRpcMessage) -> dict[str, Any]:
        if jsonrpc.decode_field(frame.params, "version") != service_host.VERSION:
            raise LeverError("the protocol versions differ.", "Run the same version of lever at both ends.")
        hello, config = service_host.decode_message(frame.params, service_host.HelloRequest), self._host.config
        if (tool := config.tools.get(hello.tool)) is None:
            raise LeverError(
                f"the config has no tool `{hello.tool}`.", format_suggestion(hello.tool, config.tools, "tools there")
            )
        if not (hello.agent or tool.shared):
            raise LeverError(
                "the tool is `shared` only in the broker's config.", "Set `shared` in both configs, or in neither."
            )
        process_key = (
            ProcessKey(tool.name)
            if tool.shared
            else ProcessKey(tool.name, self.broker, _validate_agent_name(hello.agent))
        )
        runner = self.runner = self._host.attach_session(self, process_key)
        self.process_key, self.allowlist = process_key, config.allow[tool.name]
        upstream = await runner.wait_for_upstream()
        self._upstream_closed, self._is_open = upstream.closed, True
        self._upstream_closed.add_done_callback(self._on_upstream_closed)
        self._log_message("link opened")
        server_metadata = upstream.server_metadata
        advertised = allowlist.filter_capabilities(self.allowlist, server_metadata.capabilities)
        return service_host.to_params(
            service_host.HelloResponse(
                server_metadata.info,
                advertised,
                server_metadata.instructions,
                server_metadata.stateless,
                upstream.may_request_input,
            )
        )

    def _on_upstream_closed(self, closed: asyncio.Future[str]) -> None:
        """Close the connection, so that the broker reconnects: the next process may be of another era."""
        self.connection.close(closed.result())

    async def _handle_call(
        self, runner: ToolRunner, frame: JsonRpcMessage, message: dict[str, Any]
    ) -> JsonRpcMessage | Refusal:
        request, context = _parse_call(frame, message)
        if self.process_key and self.process_key.agent not in ("", context.agent):
            raise RpcError(jsonrpc.INVALID_PARAMS, "This connection belongs to another agent.")
        tool, op = runner.tool, allowlist.get_required_op(request)
        description = f"{context.agent} calls {request.op or request.method}"
        if (refusal := allowlist.check_op(self.allowlist, tool.name, op)) is not None:
            self._log_message(f"{description}: refused, as `allow` does not have {op}")
            return refusal
        self._log_message(description)
        # A shared server's input requests are routed by agent name, which another broker may also use.
        caller = _RemoteCaller(self.connection, context.call, f"{context.agent}@{self.broker}", request)
        if tool.transport == "captool":
            caller.agent, request.token = context.agent, self._host.issue_token(context.agent, tool.name, op)
        response = await self._forward_call(runner, caller, description)
        if runner.upstream and runner.ready_upstream is None:  # the call changed the list: notify before the response
            self.connection.notify(None, JsonRpcMessage(method=constants.MAYBE_CHANGED))
        _wrap_state(response)
        return response

    async def _forward_call(
        self, runner: ToolRunner, caller: _RemoteCaller, description: str
    ) -> JsonRpcMessage | Refusal:
        tool, outcome = self._host.config.tools[runner.tool.name], "cancelled"
        try:
            with runner:
                async with asyncio.timeout(tool.timeout):
                    response = await (runner.upstream or await runner.wait_for_upstream()).call(caller)
            outcome = classify_outcome(response)[0]
            return response
        except TimeoutError:
            outcome = "timed out"
            return build_timeout_refusal(tool.name, tool.timeout)
        except LeverError as error:
            outcome = error.message
            raise
        finally:
            if outcome != "ok":
                self._log_message(f"{description}: {outcome}")

    async def _handle_list(self, runner: ToolRunner, method: str, frame: JsonRpcMessage) -> JsonRpcMessage:
        if method in LIST_METHODS and (empty_result := allowlist.get_empty_list_result(self.allowlist, method)):
            return JsonRpcMessage(result=jsonrpc.decode_fields(jsonrpc.encode_raw(empty_result)))
        cursor = {key: value for key, value in (frame.params or {}).items() if key == "cursor"}
        page = await (await runner.wait_for_upstream()).fetch(method, cursor)
        if method in LIST_METHODS or page.result is None:
            return page
        try:
            return JsonRpcMessage(result=allowlist.filter_allowed_ops(self.allowlist, page.result))
        except ValueError:
            raise LeverError(f"the response to {method} contains no list") from None

    async def _handle_subscribe(self, runner: ToolRunner, uris: SubscribedUris) -> dict[str, object]:
        if (
            uris
            and (refusal := allowlist.check_op(self.allowlist, runner.tool.name, constants.READ_RESOURCE)) is not None
        ):
            return {"declined": dict.fromkeys(uris, constants.build_refusal_error(refusal).to_json())}
        self.subscribed_uris = uris
        errors_by_uri = await runner.set_subscriptions(self._host.get_subscribed_uris(self.process_key))
        return {"declined": {uri: frame.error for uri, frame in errors_by_uri.items() if uri in uris}}

    def _log_message(self, text: str) -> None:
        self._host.log_message(
            f"broker {self.broker[:_SHORT_FINGERPRINT_CHARS]}, "
            f"tool {self.process_key and self.process_key.tool}: {text}"
        )


def _parse_call(frame: JsonRpcMessage, message: dict[str, Any]) -> tuple[McpRequest, service_host.RemoteCallContext]:
    values = message.get("params") or {}
    meta = jsonrpc.decode_fields((frame.params or {}).get("_meta"))
    context = service_host.decode_message(meta.get(service_host.CONTEXT_META_KEY), service_host.RemoteCallContext)
    # The headers that a client would have sent over HTTP.
    headers = {b"mcp-method": message["method"].encode(), b"mcp-protocol-version": constants.STATELESS_VERSION.encode()}
    if isinstance(name := values.get(constants.TARGET_PARAM_BY_METHOD.get(message["method"])), str):
        headers[b"mcp-name"] = constants.encode_header_value(name)
    request = parse_request(frame, message, headers)
    request.token, request.stateless, request.has_explicit_log_level = (
        None,
        context.stateless,
        context.has_explicit_log_level,
    )
    request.log_level = (
        parse_log_level(context.log_level) if context.log_level or context.has_explicit_log_level else None
    )
    _validate_agent_name(context.agent)
    if "requestState" in request.params:
        request.params["requestState"] = _unwrap_state(values["requestState"])
    return request, context


def _wrap_state(response: JsonRpcMessage | Refusal) -> None:
    """Encode `requestState` as a string. Both ends may store input responses in it, and they must not be confused."""
    if (
        isinstance(response, JsonRpcMessage)
        and response.result
        and "requestState" in response.result
        and input_requests.is_input_required(response)
    ):
        response.result["requestState"] = jsonrpc.encode_raw(bytes(response.result["requestState"]).decode())


def _unwrap_state(state: object) -> Raw:
    with contextlib.suppress(ValueError):
        if isinstance(state, str):
            jsonrpc.parse_strict(state.encode())
            return Raw(state.encode())
    raise RpcError(jsonrpc.INVALID_PARAMS, "requestState is not from this service host.")


def _validate_agent_name(name: str) -> str:
    """Validate and return `name`, which may become part of a command."""
    if not is_valid_name(name) and name != OWNER_CALLER_NAME:
        raise RpcError(jsonrpc.INVALID_PARAMS, "The agent name is invalid.")
    return name


def _encode_response(request: JsonRpcMessage, response: JsonRpcMessage | Refusal) -> bytes:
    if isinstance(response, Refusal) and response.reason is Reason.TOOL_REFUSED and request.method == "tools/call":
        return jsonrpc.encode_result(
            request.id, constants.build_refusal_result(response) | {service_host.REFUSED: True}
        )
    if isinstance(response, Refusal):
        return constants.encode_refusal(request.id, request.method or "", response)
    if response.result is None:
        return jsonrpc.encode_error(request.id, response.error or {})
    response.result.pop(service_host.REFUSED, None)
    return jsonrpc.encode_result(
        request.id, response.result | ({service_host.REFUSED: True} if isinstance(response, ToolRefusalFrame) else {})
    )
