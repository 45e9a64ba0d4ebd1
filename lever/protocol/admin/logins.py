"""Admin methods for OAuth logins."""

from typing import TypedDict

from lever.protocol.admin.method import AdminMethod, MessageResponse, Request, ToolRequest


class LoginStartResponse(TypedDict):
    url: str  # the authorization URL that the owner must open


class LoginFinishRequest(Request):
    """`redirected_url` is for a browser on another machine, which cannot reach the callback server."""

    tool: str
    redirected_url: str | None = None


# Its audit record is written when the login completes, which can be after the response.
START_LOGIN = AdminMethod[ToolRequest, LoginStartResponse](
    "login", ToolRequest, role="owner", audit_action="login", error_codes=("not_found", "conflict")
)
FINISH_LOGIN = AdminMethod[LoginFinishRequest, MessageResponse](
    "login_finish", LoginFinishRequest, role="owner", cancellable=True, error_codes=("not_found", "conflict")
)
DELETE_LOGIN = AdminMethod[ToolRequest, MessageResponse](
    "logout", ToolRequest, role="owner", audit_action="logout", error_codes=("not_found",)
)
