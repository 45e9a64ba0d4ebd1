"""The loopback server for the OAuth redirect. Only a request with the login's `state` completes the wait."""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncIterator
from urllib.parse import parse_qsl

from lever.common.errors import LeverError
from lever.net.http_client import describe_connection_error
from lever.net.http_headers import TEXT_HEADERS
from lever.net.http_server import HttpExchange, HttpServer

_HEADERS = TEXT_HEADERS + b"cache-control: no-store\r\n"


class CallbackReceiver:
    """Receives the browser's redirect URL from whichever source submits it first."""

    def __init__(self) -> None:
        self.origin = ""
        self._state = b""
        self._url: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def wait_for_redirect(self, state: str) -> str:
        self._state = state.encode()
        return await self._url

    def submit_url(self, url: str) -> bool:
        """Accept `url` if it belongs to this login, and return whether it does."""
        params = dict(parse_qsl(url.partition("#")[0].partition("?")[2]))
        state = params.get("state")
        if not state or not hmac.compare_digest(state.encode(), self._state):
            return False
        if "code" not in params and "error" not in params:  # the URL that lever printed has the same state
            return False
        if not self._url.done():
            self._url.set_result(url)
        return True

    def fail(self, error: LeverError) -> None:
        if not self._url.done():
            self._url.set_exception(error)

    async def handle_request(self, exchange: HttpExchange) -> None:
        if exchange.method == "GET" and self.submit_url(f"{self.origin}{exchange.path}?{exchange.query}"):
            exchange.respond(200, b"lever received the response. Close this page; lever shows the result.\n", _HEADERS)
        else:
            exchange.respond(404, b"This is not the login that lever is waiting for.\n", _HEADERS)


@contextlib.asynccontextmanager
async def listen_for_callback(port: int | None) -> AsyncIterator[CallbackReceiver]:
    """Listen on `port`, or on any free port if it is None."""
    receiver = CallbackReceiver()
    http = HttpServer(receiver.handle_request)
    try:
        server = await asyncio.get_running_loop().create_server(http.create_protocol, "127.0.0.1", port or 0)
    except OSError as error:
        raise LeverError(
            f"cannot listen for the redirect on 127.0.0.1:{port or 0}: {describe_connection_error(error)}",
            "Stop the program that uses the port, or change the tool's `oauth.port`.",
        ) from None
    receiver.origin = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield receiver
    finally:
        server.close()
        await http.close()
