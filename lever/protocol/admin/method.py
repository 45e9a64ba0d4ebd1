"""The types that declare an admin method.

Requests are dataclasses and responses are TypedDicts, because importing msgspec would slow down `lever status`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar, dataclass_transform

from lever.protocol.admin.errors import AdminError, ErrorCode

# In ascending order of privilege: a console viewer, a console owner, and the `lever` command.
Role = Literal["viewer", "owner", "cli"]
# Whether a method runs without a broker. `read_only` ones also run on a read-only state directory.
OfflineSupport = Literal["none", "read_only", "read_write"]

# The console sends its session's role in this header. A request without it has the role `cli`.
CONSOLE_ROLE_HEADER = "Lever-Console-Role"


class Caller(NamedTuple):
    """The sender of an admin request."""

    role: Role
    user_name: str = ""  # the operating system user; set only for the role `cli`

    @property
    def identity(self) -> str:
        """The `by` field of audit records. It contains a colon, so it never equals an agent's name."""
        return f"cli:{self.user_name}" if self.role == "cli" else f"console:{self.role}"


@dataclass_transform(kw_only_default=True)
class Request:
    """The base class of requests. It has no `repr`, because a field can hold a credential."""

    def __init_subclass__(cls) -> None:
        dataclass(kw_only=True, eq=False, repr=False)(cls)


class EmptyRequest(Request):
    """The request of a method without parameters."""


class ToolRequest(Request):
    """The request of a method whose only parameter is a tool's name."""

    tool: str


class ConfirmableRequest(Request):
    """The request of a method that can return a `ConfirmationResponse`."""

    accepted: list[str] | None = None  # the consequences that the owner has confirmed; None confirms all


class EmptyResponse(TypedDict):
    """The response of a method without a result."""


class MessageResponse(TypedDict):
    message: str


class ChangesResponse(TypedDict):
    changes: list[str]  # one line for each change to the active config


class ConfirmationResponse(TypedDict):
    """Nothing was changed. To proceed, repeat the request with `consequences` as `accepted`."""

    needs_confirmation: Literal[True]
    consequences: list[str]


RequestT = TypeVar("RequestT", bound=Request)
ResponseT = TypeVar("ResponseT")


class AdminMethod(Generic[RequestT, ResponseT]):
    """The declaration of `POST /<route>`, which the dispatcher, the CLI and the console share."""

    def __init__(
        self,
        route: str,
        request_type: type[RequestT],
        *,
        role: Role,
        viewer_fields: tuple[str, ...] = (),
        viewer_fixed_fields: Mapping[str, object] | None = None,
        audit_action: str | None = None,
        offline: OfflineSupport = "none",
        cancellable: bool = False,
        error_codes: tuple[ErrorCode, ...] = (),
    ) -> None:
        """Declare a method.

        Args:
            role: The least privileged role that may call it. `viewer` is only for a method that changes nothing,
                starts no process, and returns no secret or hidden endpoint.
            viewer_fields: The fields that a viewer may set. A field that is added later is thus denied by default.
            viewer_fixed_fields: The fields that a viewer may set only to the given value.
            audit_action: The action of its audit records.
            cancellable: Cancel it when its client disconnects. Only for a method that reads, waits, or rolls back
                when cancelled; any other runs to completion, so that no change is left partial or unaudited.
            error_codes: Its codes besides `COMMON_ERROR_CODES`.
        """
        self.route = route
        self.request_type = request_type
        self.role = role
        self.viewer_fields = viewer_fields
        self.viewer_fixed_fields = viewer_fixed_fields or {}
        self.audit_action = audit_action
        self.offline = offline
        self.cancellable = cancellable
        self.error_codes = error_codes

    def check_permission(self, role: Role, body: Mapping[str, Any]) -> None:
        """Raise AdminError with the code `forbidden` unless `role` may send `body` to this method."""
        if role == "cli":
            return
        if self.role == "cli":
            message = f"the method {self.route!r} is not available in the console"
            raise AdminError("forbidden", message, "Use the `lever` command.")
        if role != "owner" and not (self.role == "viewer" and all(map(self._may_viewer_set, body.items()))):
            message = f"this request to {self.route!r} requires the role owner, and the session has the role {role}"
            raise AdminError("forbidden", message, "Run `lever console` without --viewer.")

    def _may_viewer_set(self, field: tuple[str, object]) -> bool:
        return field[0] in self.viewer_fields or field in self.viewer_fixed_fields.items()
