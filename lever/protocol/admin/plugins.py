"""Admin methods for plugins."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from lever.protocol.admin.method import (
    AdminMethod,
    ChangesResponse,
    ConfirmableRequest,
    ConfirmationResponse,
    EmptyRequest,
    Request,
)


class PluginInstallRequest(Request):
    """If the response has `concerns`, repeat the request with its `digest` as `accept`."""

    folder: str  # the absolute path of the plugin's directory
    accept: str | None = None


class PluginInstallResponse(TypedDict):
    name: str
    version: str
    replaces: str | None
    description: str
    files: int
    digest: str
    ways: list[dict[str, Any]]  # the deployments of its tools
    concerns: list[str]
    unset: list[str]  # secrets
    ungranted: list[str]  # tools
    installed: bool
    changes: NotRequired[list[str]]
    tools: NotRequired[list[Mapping[str, Any]]]


class PluginListResponse(TypedDict):
    plugins: list[dict[str, Any]]


class PluginRemoveRequest(ConfirmableRequest):
    name: str


INSTALL_PLUGIN = AdminMethod[PluginInstallRequest, PluginInstallResponse](
    "plugin_install",
    PluginInstallRequest,
    role="cli",
    audit_action="plugin-install",
    offline="read_write",
    error_codes=("not_found", "conflict", "invalid_config"),
)
# Not for viewers, because its errors name endpoints.
LIST_PLUGINS = AdminMethod[EmptyRequest, PluginListResponse](
    "plugin_list", EmptyRequest, role="owner", offline="read_only"
)
REMOVE_PLUGIN = AdminMethod[PluginRemoveRequest, ChangesResponse | ConfirmationResponse](
    "plugin_remove",
    PluginRemoveRequest,
    role="cli",
    audit_action="plugin-remove",
    offline="read_write",
    error_codes=("not_found", "conflict", "invalid_config"),
)
