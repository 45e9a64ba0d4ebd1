"""An enrolment ticket: the broker's URL, its CA certificate and a single-use secret.

The agent name is informational. The broker uses only the secret.
"""

import json
import re
import ssl
from dataclasses import asdict, dataclass, field
from typing import Self
from urllib.parse import urlsplit

from lever.auth.pki.client_tls import create_client_context
from lever.common.errors import LeverError
from lever.common.limits.identity import MAX_TICKET_BYTES


@dataclass(frozen=True, slots=True)
class Ticket:
    agent: str
    broker: str  # an https URL
    ca: str  # PEM
    secret: str = field(repr=False)

    def dump(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"

    @classmethod
    def load(cls, data: bytes) -> Self:
        match _parse_json(data):
            case {"agent": str(agent), "broker": str(broker), "ca": str(ca), "secret": str(secret)}:
                if not re.fullmatch(r"[a-z][a-z0-9_-]*", agent):
                    raise _build_invalid_ticket_error("its `agent` is not an agent's name")
                if not _is_https(broker):
                    raise _build_invalid_ticket_error("its `broker` is not an https URL")
                if not _is_certificate(ca):
                    raise _build_invalid_ticket_error("its `ca` is not a PEM certificate")
                return cls(agent, broker, ca, secret)
        raise _build_invalid_ticket_error("it is not an object with `agent`, `broker`, `ca` and `secret`")


def _parse_json(data: bytes) -> object:
    if len(data) > MAX_TICKET_BYTES:
        raise _build_invalid_ticket_error(f"it is over {MAX_TICKET_BYTES} bytes")
    try:
        return json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise _build_invalid_ticket_error("it is not UTF-8 text") from None
    except (ValueError, RecursionError):
        raise _build_invalid_ticket_error("it is not JSON") from None


def _is_https(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return url.isprintable() and parts.scheme == "https" and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _is_certificate(pem: str) -> bool:
    try:
        create_client_context(pem)
    except (ssl.SSLError, ValueError, TypeError):  # TypeError is how `ssl` reports text that is not ASCII
        return False
    return True


def _build_invalid_ticket_error(reason: str) -> LeverError:
    return LeverError(
        f"this is not a lever ticket: {reason}",
        "Make one with `lever ticket AGENT --out FILE`, and copy the file unchanged.",
    )
