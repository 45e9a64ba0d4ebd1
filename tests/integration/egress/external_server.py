"""Loopback servers that represent external hosts, and a minimal client of the proxy."""

import base64
import contextlib
import functools
import http.client
import socket
import ssl
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.programs import require_program


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_https_site(directory, key_directory):
    """Serve `directory` as `localhost` and yield its HOST:PORT. Its certificate is `keys/site.crt`."""
    cert, key = key_directory / "site.crt", key_directory / "site.key"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -addext"
    command = [require_program("openssl"), *make.split(), "subjectAltName=DNS:localhost", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_QuietHandler, directory=directory)) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"localhost:{server.server_port}"
        finally:
            server.shutdown()


def open_tunnel(proxy_url, target, early=b""):
    """Request a tunnel. Return the socket, the status and the refusal reason, if any."""
    url = urlsplit(proxy_url)
    login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    client_socket = socket.create_connection((url.hostname, url.port), timeout=15)
    client_socket.sendall(f"CONNECT {target} HTTP/1.1\r\nProxy-Authorization: Basic {login}\r\n\r\n".encode() + early)
    with client_socket.makefile("rb", buffering=0) as response:
        status, headers = int(response.readline().split()[1]), http.client.parse_headers(response)
    if status != 200:
        client_socket.close()
    return client_socket, status, headers.get("lever-refused")


def read_all(connection):
    parts = []
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(1 << 20):
            parts.append(part)
    return b"".join(parts)


def build_client_hello(name):
    outgoing, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()
