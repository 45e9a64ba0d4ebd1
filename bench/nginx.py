"""The baseline: nginx proxying one mTLS hop to a fixed response.

It checks no token and parses no JSON, so it is near the limit for one hop, and a ratio to it is more comparable
across machines than an absolute time.
"""

import contextlib
import datetime
import os
import shutil
import ssl
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from bench.processes import run_server
from tests.support.instance import find_free_port

PROGRAM = shutil.which("nginx", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin")
RESPONSE_BODY = b'{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"hello"}]}}'

_MAIN_CONFIG = """
daemon off; master_process off; pid {name}.pid; error_log error.log;
events {{ worker_connections 4096; }}
http {{
  keepalive_requests 100000000; client_max_body_size 32m; client_body_buffer_size 4m;
  client_body_temp_path spool; proxy_temp_path spool;
  fastcgi_temp_path spool; uwsgi_temp_path spool; scgi_temp_path spool;
  {site}
}}"""
_BACKEND_CONFIG = (
    "access_log off; server {{ listen 127.0.0.1:{back}; default_type application/json; return 200 '{answer}'; }}"
)
_PROXY_CONFIG = """
access_log access.log;
upstream back {{ server 127.0.0.1:{back}; keepalive 256; keepalive_requests 100000000; }}
server {{
  listen 127.0.0.1:{front} ssl; ssl_protocols TLSv1.3; ssl_verify_client on;
  ssl_certificate identity.pem; ssl_certificate_key identity.pem; ssl_client_certificate identity.pem;
  location / {{ proxy_pass http://back; proxy_http_version 1.1; proxy_set_header Connection ""; }}
}}"""


@contextlib.contextmanager
def run_proxy(program: str, directory: Path) -> Iterator[tuple[str, ssl.SSLContext]]:
    """Run the backend and the proxy; yield the proxy's URL and a client's TLS context for it."""
    identity = directory / "identity.pem"
    identity.write_bytes(_create_self_signed_identity())
    ports = {"back": find_free_port(), "front": find_free_port()}
    with contextlib.ExitStack() as stack:
        for name, site in (("back", _BACKEND_CONFIG), ("front", _PROXY_CONFIG)):
            config = directory / f"{name}.conf"
            config.write_text(_MAIN_CONFIG.format(name=name, site=site.format(answer=RESPONSE_BODY.decode(), **ports)))
            stack.enter_context(run_server([program, "-p", directory, "-c", config], ports[name]))
        tls = ssl.create_default_context(cafile=identity)
        tls.check_hostname = False
        tls.load_cert_chain(identity)
        yield f"https://127.0.0.1:{ports['front']}/", tls


def _create_self_signed_identity() -> bytes:
    """A certificate and its key, which serve as CA, server and client."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=bench")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    cert = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(key, hashes.SHA256())
    pem, no_encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    return cert.public_bytes(pem) + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
