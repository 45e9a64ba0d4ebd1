"""An instance's certificate authority.

It signs any request; the gate decides who gets a certificate. Agent certificates are valid only for clients and the
broker's only for a server, so neither can impersonate the other, and neither can sign certificates.
"""

import ipaddress
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from lever.auth.pki.keys import PublicKey, generate_key, load_key
from lever.auth.pki.peer import format_agent_uri
from lever.common.limits.identity import BACKDATE_SECONDS, CA_VALIDITY_SECONDS

_MAX_COMMON_NAME_BYTES = 64  # RFC 5280's ub-common-name


@dataclass(frozen=True, slots=True)
class Certificate:
    pem: str
    expires: float
    renew_at: float


class CertificateAuthority:
    def __init__(self, key_pem: bytes, cert_pem: str) -> None:
        """Load the CA. Raise ValueError unless `cert_pem` is the certificate for `key_pem`."""
        self.key_pem = key_pem
        self.cert_pem = cert_pem
        self._key = load_key(key_pem)
        self._cert = x509.load_pem_x509_certificate(cert_pem.encode())
        if self._cert.public_key() != self._key.public_key():
            raise ValueError("the CA's certificate is not for its key")

    @classmethod
    def create(cls, instance: str, now: float) -> Self:
        key_pem = generate_key()
        key = load_key(key_pem)
        name = _build_x509_name(f"lever CA for {instance}")
        cert = (
            _create_builder(name, key.public_key(), now - CA_VALIDITY_SECONDS, now + CA_VALIDITY_SECONDS, is_ca=True)
            .issuer_name(name)
            .sign(key, hashes.SHA256())
        )
        return cls(key_pem, _encode_pem(cert))

    def issue_agent_certificate(
        self, key: PublicKey, agent: str, epoch: int, ttl_seconds: float, now: float
    ) -> Certificate:
        names = [x509.UniformResourceIdentifier(format_agent_uri(agent, epoch))]
        return self._issue_certificate(key, agent, names, ExtendedKeyUsageOID.CLIENT_AUTH, ttl_seconds, now)

    def issue_server_certificate(
        self, key: PublicKey, hosts: Sequence[str], ttl_seconds: float, now: float
    ) -> Certificate:
        names = [_build_subject_alt_name(host) for host in dict.fromkeys(hosts)]
        return self._issue_certificate(key, "lever broker", names, ExtendedKeyUsageOID.SERVER_AUTH, ttl_seconds, now)

    def _issue_certificate(
        self,
        key: PublicKey,
        subject: str,
        names: Sequence[x509.GeneralName],
        purpose: x509.ObjectIdentifier,
        ttl_seconds: float,
        now: float,
    ) -> Certificate:
        lifetime = min(ttl_seconds, CA_VALIDITY_SECONDS)
        expires = math.ceil(now + lifetime)  # a certificate holds whole seconds
        cert = (
            _create_builder(_build_x509_name(subject), key, now - BACKDATE_SECONDS, expires, is_ca=False)
            .issuer_name(self._cert.subject)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return Certificate(_encode_pem(cert), expires, renew_at=now + lifetime / 2)


def _create_builder(
    subject: x509.Name, key: PublicKey, start: float, end: float, *, is_ca: bool
) -> x509.CertificateBuilder:
    """Return a builder with the fields that OpenSSL's strict checks require, which are Python's default from 3.13."""
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(max(start, 0), UTC))
        .not_valid_after(datetime.fromtimestamp(end, UTC))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _build_x509_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text[:_MAX_COMMON_NAME_BYTES])])


def _build_subject_alt_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _encode_pem(cert: x509.Certificate) -> str:
    return cert.public_bytes(serialization.Encoding.PEM).decode()
