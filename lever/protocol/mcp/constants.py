"""Constants of the Model Context Protocol, and the encoding of lever's refusals in it.

MCP has two eras. In the *handshake* revisions a client opens a session with `initialize`. From 2026-07-28 it is
*stateless*: each request carries its revision and capabilities in `_meta`.
"""

import base64
import binascii
import re

from lever import __version__
from lever.common.errors import Refusal
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import RequestId, RpcError

STATELESS_VERSION = "2026-07-28"
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
BATCHING_VERSION = "2025-03-26"  # the one revision with JSON-RPC batches

PROTOCOL_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CLIENT_CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO = "io.modelcontextprotocol/clientInfo"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_ID_KEY = "io.modelcontextprotocol/subscriptionId"

HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
NO_SUCH_RESOURCE = -32002  # of the handshake revisions
REFUSED = 403  # lever's own code, outside the range that JSON-RPC and MCP reserve

LEVER_INFO = {"name": "lever", "version": __version__}
# The methods that use an op, each with the parameter that names its target.
TARGET_PARAM_BY_METHOD = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
READ_RESOURCE, GET_PROMPT = "resources/read", "prompts/get"

PROGRESS = "notifications/progress"
CANCELLED = "notifications/cancelled"
LOG = "notifications/message"
RESOURCE_UPDATED = "notifications/resources/updated"
ELICITATION_COMPLETE = "notifications/elicitation/complete"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
TOOLS_CHANGED = "notifications/tools/list_changed"
MAYBE_CHANGED = "lever/maybe_changed"  # internal notification, sent when server notifications may have been missed
# Each with the server's capability for it, and its key in `subscriptions/listen`.
LIST_CHANGES = {
    TOOLS_CHANGED: ("tools", "toolsListChanged"),
    "notifications/prompts/list_changed": ("prompts", "promptsListChanged"),
    "notifications/resources/list_changed": ("resources", "resourcesListChanged"),
}
LOG_LEVELS = {
    level: rank
    for rank, level in enumerate(("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"))
}
NO_SUCH_METHOD = {"code": jsonrpc.METHOD_NOT_FOUND, "message": "Method not found"}

# The fields of a result that the handshake revisions do not have.
STATELESS_FIELDS = ("resultType", "ttlMs", "cacheScope")
# The broker's responses depend on the agent and on the current policy.
UNCACHEABLE = {"ttlMs": 0, "cacheScope": "private"}

_PLAIN_HEADER_VALUE = re.compile(r"(?!=\?base64\?)([!-~]([ -~]*[!-~])?)?")


def build_request_meta(capabilities: dict[str, object] | None = None) -> dict[str, object]:
    """Return the `_meta` for a stateless request that lever itself originates."""
    return {PROTOCOL_VERSION_KEY: STATELESS_VERSION, CLIENT_CAPABILITIES: capabilities or {}, CLIENT_INFO: LEVER_INFO}


def build_text_result(text: str, *, is_error: bool = False) -> dict[str, object]:
    return {"content": [{"type": "text", "text": text}], "isError": is_error, "resultType": "complete"}


def build_refusal_result(refusal: Refusal) -> dict[str, object]:
    return build_text_result(jsonrpc.encode(refusal.to_json()).decode(), is_error=True)


def build_refusal_error(refusal: Refusal) -> RpcError:
    return RpcError(REFUSED, refusal.error, refusal.to_json())


def encode_refusal(id: RequestId, method: str, refusal: Refusal) -> bytes:
    """Encode `refusal` as a result for `tools/call`, so that the LLM reads it, and as an error for other methods."""
    if method == "tools/call":
        return jsonrpc.encode_result(id, build_refusal_result(refusal))
    return jsonrpc.encode_error(id, build_refusal_error(refusal))


def encode_header_value(value: str) -> bytes:
    """Encode the value of `Mcp-Name` or `Mcp-Param-*`."""
    return (
        value.encode() if _PLAIN_HEADER_VALUE.fullmatch(value) else b"=?base64?%b?=" % base64.b64encode(value.encode())
    )


def decode_header_value(value: bytes) -> str | None:
    """Decode the value of `Mcp-Name` or `Mcp-Param-*`; None if it is malformed."""
    try:
        if value.startswith(b"=?base64?") and value.endswith(b"?="):
            return base64.b64decode(value[9:-2], validate=True).decode()
        return value.decode("ascii")
    except (binascii.Error, UnicodeDecodeError):
        return None
