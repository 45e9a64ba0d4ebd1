"""Encode a command-line call, and decode its response for display or for scripts."""

from dataclasses import dataclass
from typing import Any

import msgspec

from lever.protocol import jsonrpc
from lever.protocol.mcp import constants


@dataclass(frozen=True, slots=True)
class CallOutput:
    ok: bool
    text: str
    json: str  # the whole result; or the refusal or error, where there is no result


def encode_call(op: str, arguments: bytes) -> bytes:
    """Encode a request for `op`. `arguments` is a JSON object and is sent unchanged."""
    params: dict[str, object]
    if op in constants.TARGET_PARAM_BY_METHOD and op != "tools/call":  # resources and prompts: the op is the method
        provided = jsonrpc.decode_fields(msgspec.Raw(arguments))
        method, params = op, dict(provided)
    else:
        method, params = "tools/call", {"name": op, "arguments": msgspec.Raw(arguments)}
    return jsonrpc.encode_request(1, method, params)


def parse_call_output(message: bytes) -> CallOutput:
    try:
        frame = jsonrpc.decode_message(message)
    except ValueError:  # rejected below the JSON-RPC layer, with a bare refusal or a line of text
        frame = jsonrpc.JsonRpcMessage()
    if frame.result is not None:
        result_json = jsonrpc.remove_line_breaks(jsonrpc.encode(frame.result)).decode()
        finished = jsonrpc.decode_field(frame.result, "resultType") in (None, "complete")
        ok = finished and jsonrpc.decode_field(frame.result, "isError") is not True
        return CallOutput(ok, _format_result(frame.result, result_json), result_json)
    if frame.error is not None:
        refused = jsonrpc.decode_field(frame.error, "code") == constants.REFUSED
        message = jsonrpc.encode(frame.error.get("data", frame.error) if refused else frame.error)
    text = message.decode(errors="replace").strip()
    return CallOutput(False, text, text)


def _format_result(result: jsonrpc.RawFields, result_json: str) -> str:
    """Return the text of each content block, or its JSON if it has none. Return `result_json` if there are no
    blocks.
    """
    blocks = jsonrpc.decode_field(result, "content") or jsonrpc.decode_field(result, "contents")
    return "\n".join(map(_format_block, blocks)) if isinstance(blocks, list) and blocks else result_json


def _format_block(block: Any) -> str:
    text = block.get("text") if isinstance(block, dict) else None
    return text if isinstance(text, str) else jsonrpc.encode(block).decode()
