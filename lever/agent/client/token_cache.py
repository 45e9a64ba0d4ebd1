"""The agent's own and delegated tokens, fetched once and cached until shortly before expiry."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from lever.agent.client.renewing_client import RenewingBrokerClient
from lever.agent.client.request import GatewayRequest
from lever.auth.tokens.claims import Claims
from lever.common.errors import Refusal
from lever.common.limits.agent import MAX_CACHED_OPS, TOKEN_RENEWAL_MARGIN_SECONDS
from lever.common.single_flight import SingleFlight
from lever.net.http_headers import encode_header


class IssuedToken(msgspec.Struct):
    token: str
    claims: dict[str, Any]


class TokenResponse(msgspec.Struct):
    """The broker's response to a token request. It is never empty, and the agent's own token comes first."""

    tokens: list[IssuedToken]


@dataclass(frozen=True, slots=True, eq=False)
class CachedToken:
    claims: Claims
    header: bytes = field(repr=False)

    def matches_request(self, request: GatewayRequest) -> bool:
        claims = self.claims
        # arguments may be large, so they are parsed only if necessary
        has_rules = any(claims.any_of) or any(claims.all_of)
        return not has_rules or claims.check_arguments(request.arguments) is None

    def has_same_rules(self, other: "CachedToken") -> bool:
        """Return whether the broker would authorize the same arguments under this token and `other`."""
        own_claims, other_claims = self.claims, other.claims
        return (own_claims.by, own_claims.any_of, own_claims.all_of) == (
            other_claims.by,
            other_claims.any_of,
            other_claims.all_of,
        )


class _CacheEntry(NamedTuple):
    tokens: list[CachedToken]
    valid_until: float


class TokenCache:
    def __init__(self, broker_client: RenewingBrokerClient) -> None:
        self._broker_client = broker_client
        self._entries: dict[tuple[str, str], _CacheEntry] = {}
        self._fetches: SingleFlight[list[CachedToken] | Refusal] = SingleFlight()

    def get_cached(self, tool: str, op: str) -> list[CachedToken]:
        cached = self._entries.get((tool, op))
        return cached.tokens if cached and time.time() < cached.valid_until else []

    async def fetch_tokens(self, tool: str, op: str) -> list[CachedToken] | Refusal:
        return await self._fetches.run_once((tool, op), lambda: self._request_tokens(tool, op))

    async def refresh_tokens(self, refused_token: CachedToken) -> list[CachedToken] | Refusal:
        """Return tokens newer than `refused_token`. Another call may already have fetched them."""
        tool, op = refused_token.claims.tool, refused_token.claims.op
        cached = self.get_cached(tool, op)
        return cached if cached and refused_token not in cached else await self.fetch_tokens(tool, op)

    def close(self) -> None:
        self._fetches.cancel_all()

    async def _request_tokens(self, tool: str, op: str) -> list[CachedToken] | Refusal:
        response = await self._broker_client.call_api("/tokens", {"tool": tool, "op": op}, TokenResponse)
        self._entries.pop((tool, op), None)
        if isinstance(response, Refusal):
            return response
        tokens = [
            CachedToken(Claims.from_json(issued.claims), encode_header("lever-capability", issued.token))
            for issued in response.tokens
        ]
        expires = min(token.claims.expires for token in tokens)
        self._entries[tool, op] = _CacheEntry(
            tokens, expires - min(TOKEN_RENEWAL_MARGIN_SECONDS, (expires - time.time()) / 10)
        )
        if len(self._entries) > MAX_CACHED_OPS:
            del self._entries[next(iter(self._entries))]
        return tokens
