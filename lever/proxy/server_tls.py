"""The broker's TLS context: version 1.3 only, with a short-lived certificate renewed by the wall clock.

A client certificate is optional, because enrolment and renewal have none. A presented certificate must be issued by
this instance's CA and unexpired, or the handshake fails.
"""

import logging
import ssl
from collections.abc import Callable, Sequence

from lever.auth.pki.certificate_authority import CertificateAuthority
from lever.auth.pki.keys import generate_key, load_key
from lever.common.files import write_atomic
from lever.common.limits.identity import REISSUE_RETRY_DELAY_SECONDS
from lever.store.state_paths import StatePaths

_log = logging.getLogger(__name__)


class ServerIdentity:
    def __init__(
        self,
        authority: CertificateAuthority,
        state_paths: StatePaths,
        names: Sequence[str],
        get_ttl: Callable[[], float],
    ) -> None:
        self._authority = authority
        self._file = state_paths.server_identity
        self._names = names
        self._get_ttl = get_ttl
        self._key = generate_key()
        self._issued_at = self._renew_at = 0.0
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.minimum_version = ssl.TLSVersion.TLSv1_3
        self.context.verify_mode = ssl.CERT_OPTIONAL
        self.context.verify_flags |= ssl.VERIFY_X509_STRICT
        self.context.num_tickets = 0  # a resumed session would skip the check of the client's certificate
        self.context.load_verify_locations(cadata=authority.cert_pem)

    def renew_if_due(self, now: float) -> None:
        """Renew the certificate if it is due. Call this before each handshake: a timer pauses while the machine is
        suspended.
        """
        if self._issued_at <= now < self._renew_at:
            return
        cert = self._authority.issue_server_certificate(
            load_key(self._key).public_key(), self._names, self._get_ttl(), now
        )
        self._issued_at, self._renew_at = now, cert.renew_at
        try:
            write_atomic(self._file, cert.pem.encode() + self._key)  # `ssl` loads certificates only from files
            self.context.load_cert_chain(self._file)
        except OSError as error:
            self._renew_at = now + REISSUE_RETRY_DELAY_SECONDS
            _log.error("cannot renew the broker's certificate in %s: %s", self._file, error)
