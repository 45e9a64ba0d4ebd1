"""Admin methods for the audit log, evidence and log files."""

from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from lever.common.limits.cli import DEFAULT_DISPLAYED_LINES
from lever.common.limits.config import MAX_DURATION_SECONDS
from lever.common.limits.console import MAX_LOG_LINES
from lever.common.limits.store import MAX_ACTIVITY_BUCKETS, MAX_AUDIT_PAGE_ROWS
from lever.protocol.admin.method import (
    AdminMethod,
    EmptyRequest,
    Request,
)
from lever.protocol.audit_filter import AuditFilter

RecordId = Annotated[int, Meta(ge=0, le=2**62)]
RowLimit = Annotated[int, Meta(ge=1, le=MAX_AUDIT_PAGE_ROWS)]

_NO_FILTER = AuditFilter()


class AuditPageRequest(Request):
    """With `after`, the page starts directly after that id, so that a follower skips no record."""

    where: AuditFilter = _NO_FILTER
    before: RecordId | None = None
    after: RecordId | None = None
    limit: RowLimit = 100


class AuditPageResponse(TypedDict):
    records: list[dict[str, Any]]  # newest first
    before: int | None  # the cursor of the next older page
    after: int  # the cursor of newer records


class ActivityRequest(Request):
    """Selects the last `span` seconds, or `where.since` to `where.until`. `where.action` defaults to `call`."""

    where: AuditFilter = _NO_FILTER
    span: Annotated[float, Meta(ge=1, le=MAX_DURATION_SECONDS)] = 3600
    buckets: Annotated[int, Meta(ge=1, le=MAX_ACTIVITY_BUCKETS)] = 60


class ActivityResponse(TypedDict):
    seconds: float  # the width of a bucket
    buckets: list[dict[str, Any]]


class LastActivityResponse(TypedDict):
    agents: Mapping[str, object]


class ConversationListRequest(Request):
    agent: str | None = None
    limit: RowLimit = 100
    offset: RecordId = 0


class ConversationListResponse(TypedDict):
    conversations: list[dict[str, Any]]


class ConversationRequest(Request):
    """`agent` is required only if several agents have a conversation with this name."""

    conversation: str
    agent: str | None = None


class EvidencePageRequest(ConversationRequest):
    after: RecordId = 0  # the id of the previous page's last record


class EvidencePageResponse(TypedDict):
    agent: str
    conversation: str
    calls: int
    bytes: int
    first: str
    last: str
    cut: bool
    records: list[dict[str, Any]]


class EvidenceChangeResponse(TypedDict):
    agent: str
    deleted: NotRequired[int]


class LogRequest(Request):
    """The tool `lever` selects the broker's own log."""

    tool: str = "lever"
    lines: Annotated[int, Meta(ge=0, le=MAX_LOG_LINES)] = DEFAULT_DISPLAYED_LINES


class LogResponse(TypedDict):
    lines: list[str]


READ_AUDIT_PAGE = AdminMethod[AuditPageRequest, AuditPageResponse](
    "audit", AuditPageRequest, role="viewer", viewer_fields=("where", "before", "after", "limit")
)
SUMMARIZE_ACTIVITY = AdminMethod[ActivityRequest, ActivityResponse](
    "activity", ActivityRequest, role="viewer", viewer_fields=("where", "span", "buckets")
)
GET_LAST_ACTIVITY = AdminMethod[EmptyRequest, LastActivityResponse]("last_use", EmptyRequest, role="viewer")
LIST_CONVERSATIONS = AdminMethod[ConversationListRequest, ConversationListResponse](
    "conversations", ConversationListRequest, role="viewer", viewer_fields=("agent", "limit", "offset")
)
READ_EVIDENCE_PAGE = AdminMethod[EvidencePageRequest, EvidencePageResponse](
    "evidence",
    EvidencePageRequest,
    role="viewer",
    viewer_fields=("conversation", "agent", "after"),
    error_codes=("not_found",),
)
DELETE_EVIDENCE = AdminMethod[ConversationRequest, EvidenceChangeResponse](
    "evidence_delete",
    ConversationRequest,
    role="owner",
    audit_action="delete",
    offline="read_write",
    error_codes=("not_found",),
)
REWIND_EVIDENCE = AdminMethod[ConversationRequest, EvidenceChangeResponse](
    "evidence_rewind",
    ConversationRequest,
    role="owner",
    audit_action="rewind",
    offline="read_write",
    error_codes=("not_found",),
)
# Not for viewers, because a log contains endpoints and arbitrary tool output.
READ_LOG = AdminMethod[LogRequest, LogResponse]("logs", LogRequest, role="owner", error_codes=("not_found",))
