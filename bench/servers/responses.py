"""A minimal MCP server with no transport. It parses each message and builds each response.

It implements the handshake era, or the stateless era with `--stateless`. With `--many` it lists thousands of ops.
"""

import sys
from typing import Any

import msgspec

VERSIONS = ("2025-11-25", "2025-06-18")
_ECHO = {
    "name": "echo",
    "description": "Say it back.",
    "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    "annotations": {"readOnlyHint": True},
}
MANY_OPS = 5000
_STATELESS = "--stateless" in sys.argv
_OPS = [_ECHO, *(_ECHO | {"name": f"echo{n}"} for n in range(1, MANY_OPS if "--many" in sys.argv else 0))]
_COMPLETE = {"resultType": "complete"} if _STATELESS else {}


class _Message(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None
    params: dict[str, Any] = {}


_decode = msgspec.json.Decoder(_Message).decode


def build_response(data: bytes) -> bytes:
    """Return the response to a request, or empty bytes for a notification or a response."""
    try:
        message = _decode(data)
    except ValueError as error:
        outcome = _build_error(-32600 if isinstance(error, msgspec.ValidationError) else -32700, str(error))
        return msgspec.json.encode({"jsonrpc": "2.0", "id": None, **outcome})
    if message.id is None or message.method is None:
        return b""
    return msgspec.json.encode({"jsonrpc": "2.0", "id": message.id, **_dispatch_method(message.method, message.params)})


def _dispatch_method(method: str, params: dict[str, Any]) -> dict[str, Any]:
    match method:
        case "tools/call":
            arguments = params.get("arguments")
            text = arguments.get("text") if isinstance(arguments, dict) else None
            if params.get("name") != "echo" or not isinstance(text, str):
                return _build_error(-32602, "The only tool is echo, and it takes a string named text.")
            return {"result": {"content": [{"type": "text", "text": text}], **_COMPLETE}}
        case "tools/list":
            return {"result": {"tools": _OPS, **_COMPLETE}}
        case "server/discover" if _STATELESS:
            return {"result": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **_COMPLETE}}
        case "initialize" if not _STATELESS:
            requested_version = params.get("protocolVersion")
            server_metadata = {"capabilities": {"tools": {}}, "serverInfo": {"name": "echo", "version": "1"}}
            return {
                "result": {
                    "protocolVersion": requested_version if requested_version in VERSIONS else VERSIONS[0],
                    **server_metadata,
                }
            }
        case "ping":
            return {"result": {}}
    return _build_error(-32601, "Method not found")


def _build_error(code: int, message: str) -> dict[str, Any]:
    return {"error": {"code": code, "message": message}}
