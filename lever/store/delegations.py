"""Delegations stored for their recipients.

Only claims are stored, never a signed token. An entry grants nothing by itself: each call is authorized separately.
"""

import json
import sqlite3

from lever.auth.tokens.claims import Claims
from lever.common.errors import Reason, Refusal
from lever.common.limits.store import MAX_ACTIVE_DELEGATION_BYTES, MAX_ACTIVE_DELEGATIONS
from lever.store.database import fetch_rows, transaction


class DelegationStore:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, claims: Claims, now: float) -> Refusal | None:
        encoded_claims = json.dumps(claims.to_json()).encode()
        with transaction(self._db):
            self._db.execute("DELETE FROM delegations WHERE expires <= ?", [now])
            sql = "SELECT count(*), total(length(claims)) FROM delegations WHERE delegator = ?"
            [(active_count, size)] = fetch_rows(self._db, sql, [claims.by])
            if active_count >= MAX_ACTIVE_DELEGATIONS or size + len(encoded_claims) > MAX_ACTIVE_DELEGATION_BYTES:
                return Refusal(
                    Reason.OVER_LIMIT,
                    "Your unexpired delegations exceed the count or size limit. Wait for some to expire, and use "
                    "a shorter ttl.",
                )
            self._db.execute(
                "INSERT INTO delegations VALUES (?, ?, ?, ?, ?)",
                [claims.id, claims.agent, claims.by, claims.expires, encoded_claims],
            )
        return None

    def list_active(self, now: float, agent: str | None = None) -> list[Claims]:
        """Return the unexpired delegations to `agent`, or to any agent, newest first."""
        sql = "SELECT claims FROM delegations WHERE expires > ? AND agent = ifnull(?, agent) ORDER BY rowid DESC"
        return [Claims.from_json(json.loads(claims)) for (claims,) in fetch_rows(self._db, sql, [now, agent])]
