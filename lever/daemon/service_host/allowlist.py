"""Enforces a tool's `allow` list. No I/O; this is the only module in which a service host makes that decision."""

from collections.abc import Mapping, Set
from typing import Any

from lever.common.errors import Reason, Refusal
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import RawFields
from lever.protocol.mcp import constants
from lever.protocol.mcp.request import McpRequest, parse_completion_target
from lever.proxy.mcp.resources import LIST_METHODS

COMPLETION_METHOD = "completion/complete"
CALL_METHODS = frozenset({*constants.TARGET_PARAM_BY_METHOD, COMPLETION_METHOD})
_GOVERNING_OP_BY_KIND = {"resources": constants.READ_RESOURCE, "prompts": constants.GET_PROMPT}


def get_required_op(request: McpRequest) -> str:
    """Return the op that a request in `CALL_METHODS` requires. Can raise RpcError."""
    return parse_completion_target(request)[0] if request.method == COMPLETION_METHOD else request.op


def check_op(allowlist: Set[str], tool: str, op: str) -> Refusal | None:
    if op in allowlist:
        return None
    return Refusal(Reason.TOOL_REFUSED, f"The service host of {tool} does not allow {op}. Tell the owner.")


def get_empty_list_result(allowlist: Set[str], method: str) -> dict[str, object] | None:
    """Return an empty result for the list `method` if `allowlist` forbids querying the server, and otherwise None."""
    key, op, _ = LIST_METHODS[method]
    return None if op in allowlist else {key: []}


def filter_allowed_ops(allowlist: Set[str], page: RawFields) -> RawFields:
    """Return a `tools/list` page with only the allowed ops. Can raise ValueError."""
    items = jsonrpc.decode_items(page.get("tools", b"[]"))
    named_items = ((jsonrpc.decode_field(jsonrpc.decode_fields(item), "name"), item) for item in items)
    return page | {
        "tools": jsonrpc.encode_raw([item for name, item in named_items if isinstance(name, str) and name in allowlist])
    }


def filter_capabilities(allowlist: Set[str], capabilities: Mapping[str, Any]) -> dict[str, Any]:
    hidden_kinds = {kind for kind, op in _GOVERNING_OP_BY_KIND.items() if op not in allowlist}
    if len(hidden_kinds) == len(_GOVERNING_OP_BY_KIND):
        hidden_kinds.add("completions")
    return {kind: value for kind, value in capabilities.items() if kind not in hidden_kinds}


def is_notification_allowed(allowlist: Set[str], method: str | None) -> bool:
    """Return whether a notification may be forwarded. One about resources or prompts requires the op that reads
    them.
    """
    return all(
        op in allowlist
        for kind, op in _GOVERNING_OP_BY_KIND.items()
        if (method or "").startswith(f"notifications/{kind}/")
    )
