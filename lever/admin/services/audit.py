"""Admin methods for the audit log and evidence. Each read uses its own thread and connection."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec

from lever.admin.dispatcher import Route, bind_handler
from lever.admin.request_context import RequestContext
from lever.common.errors import LeverError
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.history import (
    DELETE_EVIDENCE,
    GET_LAST_ACTIVITY,
    LIST_CONVERSATIONS,
    READ_AUDIT_PAGE,
    READ_EVIDENCE_PAGE,
    REWIND_EVIDENCE,
    SUMMARIZE_ACTIVITY,
    ActivityRequest,
    ActivityResponse,
    AuditPageRequest,
    AuditPageResponse,
    ConversationListRequest,
    ConversationListResponse,
    ConversationRequest,
    EvidenceChangeResponse,
    EvidencePageRequest,
    EvidencePageResponse,
    LastActivityResponse,
)
from lever.protocol.admin.method import EmptyRequest
from lever.store.audit import statistics
from lever.store.audit.log import AuditLog, read_page
from lever.store.audit.retention import get_last_id
from lever.store.database import StoreError, open_database
from lever.store.evidence import queries
from lever.store.evidence.store import EvidenceStore
from lever.store.state_paths import StatePaths

T = TypeVar("T")


class AuditQueryService:
    def __init__(self, state_paths: StatePaths, audit: AuditLog, evidence: EvidenceStore) -> None:
        self._state_paths = state_paths
        self._audit = audit
        self._evidence = evidence

    def get_routes(self) -> list[Route]:
        return [
            bind_handler(READ_AUDIT_PAGE, self.read_audit_page),
            bind_handler(SUMMARIZE_ACTIVITY, self.summarize_activity),
            bind_handler(GET_LAST_ACTIVITY, self.get_last_activity),
            bind_handler(LIST_CONVERSATIONS, self.list_conversations),
            bind_handler(READ_EVIDENCE_PAGE, self.read_evidence_page),
            bind_handler(DELETE_EVIDENCE, self.delete_evidence),
            bind_handler(REWIND_EVIDENCE, self.rewind_evidence),
        ]

    async def read_audit_page(self, request: AuditPageRequest, context: RequestContext) -> AuditPageResponse:
        after = request.after

        def query(db: sqlite3.Connection) -> AuditPageResponse:
            end_id = min(get_last_id(db) + 1, 2**63 if request.before is None else request.before)
            rows = read_page(
                db,
                request.where,
                after or 0,
                end_id,
                request.limit,
                newest=after is None,
            )
            is_full_page = len(rows) == request.limit
            return {
                "records": msgspec.to_builtins(rows[::-1]),
                "before": rows[0].id if is_full_page and after is None else None,
                "after": rows[-1].id if is_full_page and after is not None else max(end_id - 1, after or 0),
            }

        return await self._run_query(query)

    async def summarize_activity(self, request: ActivityRequest, context: RequestContext) -> ActivityResponse:
        where = request.where
        until = time.time() if where.until is None else where.until
        since = until - request.span if where.since is None else where.since
        if since >= until:
            raise AdminError(
                "invalid_request",
                f"the time range is empty: where.since ({since}) is not less than where.until ({until})",
                "Pass Unix timestamps with where.since < where.until, or omit where.since and set span.",
            )
        record_filter = msgspec.structs.replace(where, action=where.action or "call", since=None, until=None)
        rows = await self._run_query(
            lambda db: statistics.summarize_activity(db, record_filter, since, until, request.buckets)
        )
        return {"seconds": (until - since) / request.buckets, "buckets": rows}

    async def get_last_activity(self, request: EmptyRequest, context: RequestContext) -> LastActivityResponse:
        return {"agents": await self._run_query(statistics.get_last_activity)}

    async def list_conversations(
        self, request: ConversationListRequest, context: RequestContext
    ) -> ConversationListResponse:
        rows = await asyncio.to_thread(
            queries.list_conversations, self._state_paths, request.agent, None, request.limit, request.offset
        )
        return {"conversations": rows}

    async def read_evidence_page(self, request: EvidencePageRequest, context: RequestContext) -> EvidencePageResponse:
        """Return one page of a conversation. Pass the last record's id as `after` until no records remain."""
        summary = await self._find_conversation(request.conversation, request.agent)
        records = await asyncio.to_thread(
            queries.read_page, self._state_paths, request.conversation, summary["agent"], request.after
        )
        return cast(EvidencePageResponse, summary | {"records": records})

    async def delete_evidence(self, request: ConversationRequest, context: RequestContext) -> EvidenceChangeResponse:
        owner = (await self._find_conversation(request.conversation, request.agent))["agent"]
        with context.audit_before(conversation=request.conversation, detail=f"evidence of {owner}"):
            return {"agent": owner, "deleted": await self._evidence.delete_conversation(request.conversation, owner)}

    async def rewind_evidence(self, request: ConversationRequest, context: RequestContext) -> EvidenceChangeResponse:
        """Restart every replay of `conversation` from its first record."""
        owner = (await self._find_conversation(request.conversation, request.agent))["agent"]
        with context.audit_before(conversation=request.conversation, detail=f"evidence of {owner}"):
            await self._evidence.reset_replay_cursors(request.conversation, owner)
        return {"agent": owner}

    async def _find_conversation(self, conversation: str, agent: str | None) -> dict[str, Any]:
        try:
            return await asyncio.to_thread(queries.find_conversation, self._state_paths, conversation, agent)
        except StoreError:
            raise
        except LeverError as error:
            raise AdminError("not_found", error.message, error.hint) from None

    async def _run_query(self, query: Callable[[sqlite3.Connection], T]) -> T:
        def run_with_connection() -> T:
            with contextlib.closing(open_database(self._state_paths)) as db:
                return query(db)

        self._audit.flush()
        return await asyncio.to_thread(run_with_connection)
