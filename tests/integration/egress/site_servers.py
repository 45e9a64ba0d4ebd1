"""A script that takes a certificate and a key. HTTP on 80, HTTPS on 443, SSH on 22, echo on 7, PostgreSQL on 5432."""

import http.server
import socket
import socketserver
import ssl
import sys
import threading

BANNER = "SSH-2.0-site"


class HttpHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = f"served {self.headers['Host']}{self.path}".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class BannerHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(f"{BANNER}\r\n".encode())
        self.rfile.readline()


class PostgresHandler(socketserver.StreamRequestHandler):
    """Declines encryption, then responds to the startup message with an error."""

    def handle(self):
        while len(self.rfile.read(int.from_bytes(self.rfile.read(4)) - 4)) == 4:
            self.wfile.write(b"N")
        fields = b"SFATAL\0C28000\0Mserved by the site\0\0"
        self.wfile.write(b"E" + (len(fields) + 4).to_bytes(4) + fields)


class EchoHandler(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, *_):
        pass


class DualStackServer(Server):
    address_family = socket.AF_INET6


def start_server(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    return server


if __name__ == "__main__":
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sys.argv[1:])
    for port, handler in {
        80: HttpHandler,
        443: HttpHandler,
        22: BannerHandler,
        7: EchoHandler,
        5432: PostgresHandler,
    }.items():
        server = DualStackServer(("::", port), handler)
        if port == 443:
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        start_server(server)
    print("ready", flush=True)
    sys.stdin.read()
