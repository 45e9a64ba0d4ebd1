"""The agent's side of TLS: version 1.3 only, trusting the instance's CA and no other."""

import ssl
from pathlib import Path


def create_client_context(ca: Path | str, cert: Path | None = None, key: Path | None = None) -> ssl.SSLContext:
    """Create a TLS context that trusts `ca`, a path or PEM text. Without `cert`, it allows only enrolment and
    renewal.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.hostname_checks_common_name = False
    if isinstance(ca, Path):
        context.load_verify_locations(cafile=ca)
    else:
        context.load_verify_locations(cadata=ca)
    if cert is not None:
        context.load_cert_chain(cert, key)
    return context
