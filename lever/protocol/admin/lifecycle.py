"""Admin methods that inspect and stop the broker, and connect and disconnect its tools."""

from typing import Any, NotRequired, TypedDict

from lever.protocol.admin.method import AdminMethod, EmptyRequest, EmptyResponse, Request, ToolRequest


class StatusRequest(Request):
    """With `wait`, the response is delayed until no tool is starting."""

    wait: bool = False


class ToolStatus(TypedDict):
    name: str
    state: str
    pid: int | None
    transport: str
    sandboxed: bool
    sandbox_denials: list[str]
    ops: int
    restarts: int
    error: str | None
    instances: list[dict[str, Any]]
    serving: NotRequired[str | None]  # the active deployment
    deployments: NotRequired[list[dict[str, Any]]]


class StatusResponse(TypedDict):
    name: str
    pid: int
    version: str
    url: str
    started: float
    tools: list[ToolStatus]
    models: list[dict[str, Any]]
    agents: list[dict[str, Any]]
    warnings: list[str]


# Not for viewers, because its errors name endpoints.
GET_STATUS = AdminMethod[StatusRequest, StatusResponse]("status", StatusRequest, role="owner", cancellable=True)
STOP_BROKER = AdminMethod[EmptyRequest, EmptyResponse]("stop", EmptyRequest, role="cli")
CONNECT_TOOL = AdminMethod[ToolRequest, ToolStatus](
    "connect", ToolRequest, role="owner", audit_action="connect", error_codes=("not_found",)
)
DISCONNECT_TOOL = AdminMethod[ToolRequest, ToolStatus](
    "disconnect", ToolRequest, role="owner", audit_action="disconnect", error_codes=("not_found",)
)
