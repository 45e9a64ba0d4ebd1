"""Signed state that an agent stores and returns. The agent can read it, but cannot modify it or reuse it elsewhere."""

import base64
import hmac
from collections.abc import Sequence
from typing import TypeVar

import msgspec

T = TypeVar("T")

_encode_canonical = msgspec.json.Encoder(order="sorted").encode


class StateSigner:
    """Signs values for a `context`, which is not included in the output and must be identical at verification."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def sign_state(self, context: Sequence[object], value: object) -> bytes:
        body = base64.urlsafe_b64encode(msgspec.json.encode(value))
        return body + b"." + self._compute_signature(context, body)

    def verify_state(self, context: Sequence[object], signed_state: bytes, value_type: type[T]) -> T | None:
        """Return the decoded value, or None if the signature is invalid for `context`."""
        body, _, signature = signed_state.partition(b".")
        if not hmac.compare_digest(signature, self._compute_signature(context, body)):
            return None
        return msgspec.json.decode(base64.urlsafe_b64decode(body), type=value_type)

    def _compute_signature(self, context: Sequence[object], body: bytes) -> bytes:
        return hmac.digest(self._key, _encode_canonical([*context, body]), "sha256")[:16].hex().encode()
