"""Console link and session tokens. Only their digests are stored, so the timing of a lookup reveals no token."""

import hashlib
import re
import secrets
from typing import Literal, NamedTuple

ConsoleRole = Literal["owner", "viewer"]

_TOKEN_BYTES = 32
TOKEN_PATTERN = re.compile(r"[A-Za-z0-9_-]{43}")  # _TOKEN_BYTES in unpadded base64url


class TokenRecord(NamedTuple):
    role: ConsoleRole
    expires: float  # Unix time


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


class ConsoleTokenStore:
    """Tokens that last `ttl_seconds`. The limit is per role, so a viewer's token never evicts an owner's."""

    def __init__(self, ttl_seconds: float, max_per_role: int) -> None:
        self.records: dict[str, TokenRecord] = {}  # by digest, oldest first
        self._ttl_seconds, self._max_per_role = ttl_seconds, max_per_role

    def issue_token(self, role: ConsoleRole, now: float) -> str:
        role_digests = [digest for digest, record in self.records.items() if record.role == role]
        if len(role_digests) >= self._max_per_role:
            del self.records[role_digests[0]]
        token = secrets.token_urlsafe(_TOKEN_BYTES)
        self.records[hash_token(token)] = TokenRecord(role, now + self._ttl_seconds)
        return token

    def redeem_token(self, token: str, now: float) -> TokenRecord | None:
        """Remove `token`, and return its record unless it is unknown or expired."""
        record = self.records.pop(hash_token(token), None)
        return record if record and now < record.expires else None
