"""The CONNECT proxy protocol: authentication, target parsing and refusals (RFC 9110 sections 9.3.6 and 11.7)."""

import asyncio
import base64
import hmac
import re
import socket

import msgspec

from lever.auth.policy.egress_rules import HostPort, parse_host_port
from lever.common.errors import Reason, Refusal
from lever.common.limits.egress import TUNNEL_OPEN_TIMEOUT_SECONDS
from lever.common.limits.net import CONNECT_TIMEOUT_SECONDS, MAX_HEADER_BYTES
from lever.net.byte_stream import ByteStream, PrefaceReader, relay_streams
from lever.net.http_client import ConnectFunction
from lever.net.http_headers import JSON_HEADERS
from lever.net.http_server import HttpExchange
from lever.protocol import jsonrpc
from lever.protocol.http_status import CONNECT_OVERRIDES, get_refusal_status

PLAIN_HTTP_REFUSAL = Refusal(Reason.BAD_REQUEST, "This proxy carries only HTTPS, through CONNECT. Use an https:// URL.")
_NO_CREDENTIALS_REFUSAL = Refusal(
    Reason.NO_TOKEN, "The proxy requires the user and password in the URL from `lever-agent boot`."
)
_CHALLENGE = b'proxy-authenticate: Basic realm="lever"\r\n'
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: ([0-9]{1,4})\r\n")


def is_proxy_request(exchange: HttpExchange) -> bool:
    return exchange.method == "CONNECT" or not exchange.path.startswith(("/", "*"))


def check_proxy_credentials(exchange: HttpExchange, credentials: str) -> bool:
    """Return whether the request has `credentials` (USER:PASSWORD). If not, respond with 407."""
    scheme, _, provided = exchange.headers.get(b"proxy-authorization", b"").partition(b" ")
    if scheme.lower() == b"basic" and hmac.compare_digest(provided.strip(), base64.b64encode(credentials.encode())):
        return True
    exchange.respond(407, jsonrpc.encode(_NO_CREDENTIALS_REFUSAL.to_json()), JSON_HEADERS + _CHALLENGE)
    return False


def parse_connect_target(exchange: HttpExchange) -> HostPort | Refusal:
    if exchange.method != "CONNECT":
        return PLAIN_HTTP_REFUSAL
    try:
        return parse_host_port(exchange.path)
    except ValueError as error:
        return Refusal(Reason.BAD_REQUEST, f"The CONNECT target is invalid: {error}.")


def describe_refusal(refusal: Refusal) -> tuple[int, bytes, bytes]:
    """Return the status, body and headers of the response."""
    headers = JSON_HEADERS + b"lever-refused: %b\r\n" % refusal.reason.encode()
    return get_refusal_status(refusal.reason, CONNECT_OVERRIDES), jsonrpc.encode(refusal.to_json()), headers


def send_refusal(exchange: HttpExchange, refusal: Refusal) -> None:
    """Send `refusal` unless the tunnel is open. Its message is also in the status line, which is all most
    clients show.
    """
    if not exchange.started:
        exchange.respond(*describe_refusal(refusal), refusal.error)


class ExchangeClient:
    """The tunnel client for a CONNECT request to an `HttpServer`."""

    def __init__(self, exchange: HttpExchange) -> None:
        self._exchange = exchange
        self.target = parse_connect_target(exchange)
        self.label = exchange.method if isinstance(self.target, Refusal) else str(self.target)

    def refuse(self, refusal: Refusal) -> None:
        send_refusal(self._exchange, refusal)

    async def relay(self, server: socket.socket, preface_reader: PrefaceReader) -> None:
        _, stream = await asyncio.get_running_loop().create_connection(ByteStream, sock=server)
        await relay_streams(self._exchange.open_tunnel(), stream, preface_reader)


async def request_tunnel(connect: ConnectFunction, target: str) -> ByteStream | Refusal:
    """Request a tunnel from another lever proxy. `target` must be valid in a request line. Raises OSError."""
    stream = ByteStream()
    async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
        await connect(lambda: stream)
    try:
        stream.transport.write(b"CONNECT %b HTTP/1.1\r\nhost: %b\r\n\r\n" % ((target.encode("latin-1"),) * 2))
        async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS + TUNNEL_OPEN_TIMEOUT_SECONDS):
            head = bytearray()
            while not head.endswith(b"\r\n\r\n") and len(head) < MAX_HEADER_BYTES:
                head += await stream.read_exactly(1)
            if head.startswith(b"HTTP/1.1 200 "):
                return stream
            length = _CONTENT_LENGTH.search(head)
            body = await stream.read_exactly(int(length[1]) if length else 0)
    except BaseException:
        stream.transport.abort()
        raise
    stream.close()
    try:
        return msgspec.json.decode(body, type=Refusal)
    except ValueError:
        raise ConnectionError("the response to CONNECT is malformed") from None
