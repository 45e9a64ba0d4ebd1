"""Claims as Ed25519 JWTs.

A token is untrusted text until `verify` returns its claims, and then only its signature has been checked: expiry,
policy and revocation change with time, so they are checked on every call and never cached.
"""

import json
import re
from collections import OrderedDict

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from jwt.algorithms import OKPAlgorithm

from lever.auth.tokens.claims import BAD_TOKEN, Claims
from lever.common.errors import Refusal
from lever.common.limits.capability import MAX_TOKEN_BYTES, MAX_VERIFIED_TOKEN_BYTES, MAX_VERIFIED_TOKENS

_ALGORITHM = "EdDSA"
# The header is parsed before the signature is verified, so its length is limited to prevent deep nesting. The last
# character of a signature has four unused bits; they must be zero, so that a token has one encoding.
_TOKEN_FORMAT = re.compile(r"[\w-]{1,64}\.[\w-]+\.[\w-]{85}[AQgw]", re.ASCII)


def _to_jwk(key: Ed25519PrivateKey | Ed25519PublicKey) -> jwt.PyJWK:
    return jwt.PyJWK(OKPAlgorithm.to_jwk(key, as_dict=True), _ALGORITHM)


class TokenSigner:
    """Signs with the instance's token key: 32 raw bytes."""

    def __init__(self, private_key: bytes) -> None:
        key = Ed25519PrivateKey.from_private_bytes(private_key)
        self._key = _to_jwk(key)
        self.public_key = key.public_key().public_bytes_raw()

    def sign(self, claims: Claims) -> str:
        return jwt.encode(claims.to_json(), self._key, algorithm=_ALGORITHM)


class TokenVerifier:
    """Verifies signatures and caches recently verified tokens. Not thread-safe."""

    def __init__(self, public_key: bytes) -> None:
        self._key = _to_jwk(Ed25519PublicKey.from_public_bytes(public_key))
        self._verified: OrderedDict[str, Claims] = OrderedDict()
        self._verified_bytes = 0

    def verify(self, token: str, now: float = 0.0) -> Claims | Refusal:
        """Verify the signature of `token` and return its claims. Expiry is not checked; `now` is used only for cache
        eviction.
        """
        if (claims := self._verified.get(token)) is not None:
            return claims
        if len(token) > MAX_TOKEN_BYTES or not _TOKEN_FORMAT.fullmatch(token):
            return BAD_TOKEN
        try:
            claims = Claims.from_json(json.loads(jwt.api_jws.decode(token, self._key, algorithms=[_ALGORITHM])))
        except (jwt.PyJWTError, ValueError):
            return BAD_TOKEN
        self._cache_token(token, claims, now)
        return claims

    def _cache_token(self, token: str, claims: Claims, now: float) -> None:
        while self._verified and next(iter(self._verified.values())).expires < now:
            self._evict_oldest()
        self._verified[token] = claims
        self._verified_bytes += len(token)
        while len(self._verified) > MAX_VERIFIED_TOKENS or self._verified_bytes > MAX_VERIFIED_TOKEN_BYTES:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        oldest, _ = self._verified.popitem(last=False)
        self._verified_bytes -= len(oldest)
