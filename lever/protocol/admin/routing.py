"""Admin methods that preview and configure routing."""

from typing import Any, TypedDict

from lever.protocol.admin.method import AdminMethod, EmptyRequest, Request


class RoutingPreviewRequest(Request):
    """Each of `messages` is routed as a new conversation."""

    agent: str
    messages: list[str]


class RoutingPreviewResponse(TypedDict):
    agent: str
    routing: bool
    items: int
    settings: dict[str, Any]
    method: str | None
    notes: list[str]
    results: list[dict[str, Any]]


class RoutingListResponse(TypedDict):
    agents: list[dict[str, Any]]
    most: dict[str, int]  # the maximum of each numeric setting


class RoutingUpdateRequest(Request):
    """A null value in `settings` restores the value from the config."""

    agent: str
    settings: dict[str, Any]


class RoutingUpdateResponse(TypedDict):
    agent: str
    settings: dict[str, Any]
    changes: list[str]


# A viewer cannot send a message, because it can load a model and write its cache.
PREVIEW_ROUTING = AdminMethod[RoutingPreviewRequest, RoutingPreviewResponse](
    "route",
    RoutingPreviewRequest,
    role="viewer",
    viewer_fields=("agent",),
    viewer_fixed_fields={"messages": []},
    offline="read_write",
    cancellable=True,
    error_codes=("not_found",),
)
LIST_ROUTING_SETTINGS = AdminMethod[EmptyRequest, RoutingListResponse]("routing", EmptyRequest, role="viewer")
UPDATE_ROUTING_SETTINGS = AdminMethod[RoutingUpdateRequest, RoutingUpdateResponse](
    "set_routing",
    RoutingUpdateRequest,
    role="owner",
    audit_action="routing",
    offline="read_write",
    error_codes=("not_found", "conflict", "invalid_config"),
)
