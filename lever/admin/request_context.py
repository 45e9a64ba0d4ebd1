"""What a handler knows about its request besides the fields: the caller, and how to audit on the caller's behalf."""

import contextlib
import time
from typing import Any, TypedDict, Unpack

from lever.protocol.admin.method import Caller
from lever.store.audit.log import Action, AuditLog
from lever.store.database import StoreError


class AuditSubject(TypedDict, total=False):
    """The audit fields that name what an action affected."""

    agent: str | None
    tool: str | None
    op: str | None
    rule: str | None
    token_id: str | None
    conversation: str | None
    turn: str | None
    detail: str | None


class RequestContext:
    """The dispatcher binds the method's declared audit action and the caller. A handler supplies only the subject,
    because only it knows whether and when the change happens.
    """

    def __init__(self, caller: Caller, audit: AuditLog | None, audit_action: str | None) -> None:
        self.caller = caller
        self._audit = audit
        self._audit_action = audit_action

    def for_caller(self, caller: Caller) -> "RequestContext":
        """Return a context that audits as `caller`, for a handler that has authenticated that caller itself."""
        return RequestContext(caller, self._audit, self._audit_action)

    def audit_before(self, **subject: Unpack[AuditSubject]) -> contextlib.AbstractContextManager[Action]:
        """Commit a record, run the block, and commit its outcome. Use it for an action that grants access.

        Raises:
            StoreError: The record could not be committed, so the block did not run.
        """
        if self._audit is None or self._audit_action is None:
            raise RuntimeError("the method declares no audit_action, or its dispatcher has no audit log")
        fields: dict[str, Any] = {"agent": None, **subject, "by": self.caller.identity}
        return self._audit.record_action(time.time(), action=self._audit_action, **fields)

    def audit_after(self, **subject: Unpack[AuditSubject]) -> None:
        """Record an action that has taken effect. A failed write is ignored, so that a full disk cannot block a
        revocation.
        """
        with contextlib.suppress(StoreError), self.audit_before(**subject):
            pass
