"""Keys for the link between a broker and a service host. Each end trusts a key only by its pinned fingerprint.

TLS proves that the peer holds the key in its certificate; the rest of the certificate is ignored. Python's `ssl`
requests a client certificate only if it can verify a chain, so every certificate is signed by an issuer with a
publicly known key. That signature proves nothing: users of these contexts must check `get_peer_fingerprint`.
"""

import asyncio
import hashlib
import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID

from lever.auth.pki.keys import generate_key, load_key

_ISSUER = "lever link issuer (not secret)"
_ISSUER_KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
# RFC 5280's date for "no expiry". No clock, however wrong, breaks a pairing.
_UNLIMITED_VALIDITY = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class LinkKey:
    """One end's key, loaded from a file written with `generate_link_key`. Raises OSError or ValueError."""

    def __init__(self, path: Path) -> None:
        self.fingerprint = _compute_fingerprint(x509.load_pem_x509_certificate(path.read_bytes()))
        self.client_context, self.server_context = (
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        )
        for context in (self.client_context, self.server_context):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.load_cert_chain(path, password="")
        self.client_context.check_hostname, self.client_context.verify_mode = False, ssl.CERT_NONE
        self.server_context.verify_mode = ssl.CERT_REQUIRED
        self.server_context.num_tickets = 0  # each connection proves its key afresh
        self.server_context.load_verify_locations(cadata=_issue_certificate(_ISSUER, _ISSUER_KEY.public_key()).decode())


def generate_link_key() -> bytes:
    key = generate_key()
    return _issue_certificate("lever link", load_key(key).public_key()) + key


def get_peer_fingerprint(transport: asyncio.BaseTransport) -> str | None:
    """Return the fingerprint of the key that the peer used in the handshake."""
    der = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
    try:
        return _compute_fingerprint(x509.load_der_x509_certificate(der)) if der else None
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        return None


def _compute_fingerprint(cert: x509.Certificate) -> str:
    key = cert.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return f"sha256:{hashlib.sha256(key).hexdigest()}"


def _issue_certificate(subject: str, key: CertificatePublicKeyTypes) -> bytes:
    issuer, name = (x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)]) for text in (_ISSUER, subject))
    builder = x509.CertificateBuilder(issuer, name, key, x509.random_serial_number(), *_UNLIMITED_VALIDITY)
    builder = builder.add_extension(x509.BasicConstraints(ca=subject == _ISSUER, path_length=None), critical=True)
    return builder.sign(_ISSUER_KEY, None).public_bytes(Encoding.PEM)
