"""P-256 keys, and the certificate requests that prove possession of one.

A private key stays with whoever made it. Of a request, only its key and signature count: names and extensions in it
are ignored.
"""

import hashlib

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from lever.common.errors import Reason, Refusal
from lever.common.limits.identity import MAX_CSR_BYTES

PublicKey = ec.EllipticCurvePublicKey


def generate_key() -> bytes:
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def load_key(key_pem: bytes) -> ec.EllipticCurvePrivateKey:
    """Load a PEM key like those from `generate_key`. Raise ValueError for anything else."""
    try:
        key = serialization.load_pem_private_key(key_pem, password=None)
    except (TypeError, UnsupportedAlgorithm) as error:
        raise ValueError("not an unencrypted P-256 key") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not a P-256 key")
    return key


def make_csr(key_pem: bytes) -> str:
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(load_key(key_pem), hashes.SHA256())
    return request.public_bytes(serialization.Encoding.PEM).decode()


def verify_csr(csr: str) -> PublicKey | Refusal:
    """Verify the signature of `csr` and return its public key, or a refusal."""
    refusal = Refusal(Reason.BAD_REQUEST, "csr must be a PEM certificate request, signed by its own P-256 key.")
    if len(csr) > MAX_CSR_BYTES:
        return refusal
    try:
        request = x509.load_pem_x509_csr(csr.encode())
        key = request.public_key()
        if isinstance(key, PublicKey) and isinstance(key.curve, ec.SECP256R1) and request.is_signature_valid:
            return key
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        return refusal
    return refusal


def compute_fingerprint(key: PublicKey) -> bytes:
    """Return a digest of `key` that is independent of its encoding."""
    point = key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)
    return hashlib.sha256(point).digest()
