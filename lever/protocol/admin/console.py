"""Admin methods that serve the console itself."""

from typing import Literal, TypedDict

from lever.protocol.admin.method import AdminMethod, EmptyRequest, Request


class ConsoleLinkRequest(Request):
    viewer: bool = False


class ConsoleLinkResponse(TypedDict):
    url: str
    role: str
    port: int
    expires_in: float


class SignInRequest(Request):
    link_token: str


class SignInResponse(TypedDict):
    token: str | None  # the session token, or None if the link is unknown, redeemed or expired


class SessionRecord(TypedDict):
    digest: str  # SHA-256 of the session token, in hex
    role: Literal["owner", "viewer"]
    expires: float


class SessionListResponse(TypedDict):
    name: str  # of the instance
    sessions: list[SessionRecord]


class ChangeFeedRequest(Request):
    """`seen` has the last known version of each topic. Without it, the response is immediate."""

    seen: dict[str, int] | None = None


class ChangeFeedResponse(TypedDict):
    versions: dict[str, int]


CREATE_CONSOLE_LINK = AdminMethod[ConsoleLinkRequest, ConsoleLinkResponse](
    "console_link", ConsoleLinkRequest, role="cli", audit_action="console"
)
# The console process calls these two itself, without a session's role. It forwards neither from a browser.
SIGN_IN = AdminMethod[SignInRequest, SignInResponse](
    "console_sign_in", SignInRequest, role="cli", audit_action="console"
)
LIST_SESSIONS = AdminMethod[EmptyRequest, SessionListResponse]("console_sessions", EmptyRequest, role="cli")
WAIT_FOR_CHANGES = AdminMethod[ChangeFeedRequest, ChangeFeedResponse](
    "changes", ChangeFeedRequest, role="viewer", viewer_fields=("seen",), cancellable=True
)
