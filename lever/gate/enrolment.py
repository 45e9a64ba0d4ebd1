"""Issue agent certificates: first for a ticket, and afterwards for a CSR signed by the same key.

Callers are unauthenticated, so only the ticket's secret and the CSR's signature are trusted. A replayed request
gains nothing, since the certificate is useless without the key. Every issued certificate is audited. Auditing of
refusals is rate-limited, since anyone can cause them.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from lever.auth.pki.certificate_authority import CertificateAuthority
from lever.auth.pki.keys import PublicKey, compute_fingerprint, verify_csr
from lever.auth.policy.authorize import check_agent
from lever.auth.policy.grants import Policy
from lever.common.errors import Reason, Refusal
from lever.common.limits.identity import AUDITED_REFUSALS_WINDOW_SECONDS, MAX_AUDITED_REFUSALS
from lever.store.agents import BAD_TICKET, AgentStore, EnrolledAgent
from lever.store.audit.log import AuditLog
from lever.store.database import StoreError

_NOT_ENROLLED = Refusal(Reason.NOT_ENROLLED, "This key is not enrolled. Ask the owner for a ticket.")
_UNAVAILABLE = Refusal(Reason.UNAVAILABLE, "The broker cannot write its records. Tell the owner, then try again.")


@dataclass(frozen=True, slots=True)
class IssuedCertificate:
    agent: str
    cert: str  # PEM
    expires: float
    renew_at: float


class EnrolmentService:
    def __init__(self, agent_store: AgentStore, authority: CertificateAuthority, audit: AuditLog) -> None:
        self._agent_store = agent_store
        self._authority = authority
        self._audit = audit
        self._window_start = 0.0
        self._refusal_counts: Counter[str | None] = Counter()

    async def enrol(
        self, secret: str, csr: str, policy: Policy, cert_ttl_seconds: float, now: float
    ) -> IssuedCertificate | Refusal:
        """Redeem a ticket for a certificate. A refused request leaves the ticket unredeemed."""
        try:
            agent = self._agent_store.find_ticket_agent(secret, now)
            if agent is None or agent not in policy.agents:
                return await self._audit_refusal("enrol", agent, BAD_TICKET, now)
            key = verify_csr(csr)
            if isinstance(key, Refusal):
                return await self._audit_refusal("enrol", agent, key, now)
            key_id = compute_fingerprint(key)
            if isinstance(refusal := self._agent_store.check_ticket(secret, key_id, now), Refusal):
                return await self._audit_refusal("enrol", agent, refusal, now)
            return await self._issue_certificate(
                "enrol", agent, key, lambda: self._agent_store.redeem_ticket(secret, key_id, now), cert_ttl_seconds, now
            )
        except StoreError:
            return _UNAVAILABLE

    async def renew(self, csr: str, policy: Policy, cert_ttl_seconds: float, now: float) -> IssuedCertificate | Refusal:
        """Issue a new certificate for an enrolled key, even if its last certificate has expired."""
        try:
            key = verify_csr(csr)
            if isinstance(key, Refusal):
                return await self._audit_refusal("renew", None, key, now)
            key_id = compute_fingerprint(key)
            owner = self._agent_store.find_key_owner(key_id)
            if owner is None:
                return await self._audit_refusal("renew", None, _NOT_ENROLLED, now)
            if (
                refusal := check_agent(policy, self._agent_store.revocation_state, owner.agent, owner.epoch)
            ) is not None:
                return await self._audit_refusal("renew", owner.agent, refusal, now)
            return await self._issue_certificate(
                "renew",
                owner.agent,
                key,
                lambda: self._confirm_renewal(owner, key_id, policy, now),
                cert_ttl_seconds,
                now,
            )
        except StoreError:
            return _UNAVAILABLE

    def _confirm_renewal(
        self, owner: EnrolledAgent, key_id: bytes, policy: Policy, now: float
    ) -> EnrolledAgent | Refusal:
        if (refusal := check_agent(policy, self._agent_store.revocation_state, owner.agent, owner.epoch)) is not None:
            return refusal
        self._agent_store.record_renewal(key_id, now)
        return owner

    async def _issue_certificate(
        self,
        action: str,
        agent: str,
        key: PublicKey,
        confirm: Callable[[], EnrolledAgent | Refusal],
        ttl_seconds: float,
        now: float,
    ) -> IssuedCertificate | Refusal:
        """Audit, then call `confirm` to check again: a ticket can be redeemed, or an agent revoked, during the
        commit.
        """
        started_at = time.perf_counter()
        record_id = await self._audit.begin_record(
            now, agent, action, detail=f"key {compute_fingerprint(key).hex()[:16]}"
        )
        try:
            enrolled = confirm()
        except StoreError:
            enrolled = _UNAVAILABLE
        except Exception:
            self._audit.finish_record(record_id, "error")
            raise
        duration_ms = (time.perf_counter() - started_at) * 1000
        if isinstance(enrolled, Refusal):
            self._audit.finish_record(record_id, "refused", enrolled.reason, duration_ms)
            return enrolled
        cert = self._authority.issue_agent_certificate(key, enrolled.agent, enrolled.epoch, ttl_seconds, now)
        self._audit.finish_record(record_id, "ok", None, duration_ms)
        return IssuedCertificate(enrolled.agent, cert.pem, cert.expires, cert.renew_at)

    async def _audit_refusal(self, action: str, agent: str | None, refusal: Refusal, now: float) -> Refusal:
        if abs(now - self._window_start) >= AUDITED_REFUSALS_WINDOW_SECONDS:  # the clock may also have been set back
            self._window_start = now
            self._refusal_counts.clear()
        self._refusal_counts[agent] += 1
        if self._refusal_counts[agent] <= MAX_AUDITED_REFUSALS:
            is_last_audited = self._refusal_counts[agent] == MAX_AUDITED_REFUSALS
            detail = "further refusals in this minute are not recorded" if is_last_audited else None
            with contextlib.suppress(StoreError):  # the request is refused either way
                await self._audit.begin_record(now, agent, action, reason=refusal.reason, detail=detail)
        return refusal
