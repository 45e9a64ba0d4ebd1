"""Admin methods for `lever run`. None of them lifts a revocation."""

from typing import Any, TypedDict

from lever.protocol.admin.method import AdminMethod, EmptyResponse, Request


class JailPlanRequest(Request):
    """`read`, `write`, `publish` and `timeout` are the flags of `lever run`."""

    agent: str
    command: tuple[str, ...] = ()
    client_pid: int = 0
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    publish: tuple[tuple[int, int], ...] = ()
    timeout: float | None = None


JailPlanResponse = dict[str, Any]  # the fields of `lever.sandbox.jail.spec.JailSpec`


class JailEndRequest(Request):
    """`failure` is None if the command exited with status 0."""

    record_id: int
    started: float
    failure: str | None


class JailTicketRequest(Request):
    agent: str


class JailTicketResponse(TypedDict):
    ca: str
    secret: str


# Its audit record stays open until END_JAIL.
PLAN_JAIL = AdminMethod[JailPlanRequest, JailPlanResponse](
    "jail_plan",
    JailPlanRequest,
    role="cli",
    audit_action="run",
    error_codes=("not_found", "conflict", "invalid_config"),
)
END_JAIL = AdminMethod[JailEndRequest, EmptyResponse]("jail_end", JailEndRequest, role="cli")
ISSUE_JAIL_TICKET = AdminMethod[JailTicketRequest, JailTicketResponse](
    "jail_ticket", JailTicketRequest, role="cli", audit_action="ticket", error_codes=("not_found", "conflict")
)
