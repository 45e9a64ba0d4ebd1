"""The console's asynchronous client of the admin socket."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import cast

from lever.common.files import shorten_socket_path
from lever.common.limits.cli import MAX_ADMIN_RESPONSE_BYTES
from lever.console.errors import HttpError
from lever.net.http_client import HttpConnectionPool
from lever.net.http_headers import encode_header
from lever.protocol.admin.method import CONSOLE_ROLE_HEADER, AdminMethod, RequestT, ResponseT, Role


class BrokerClient:
    """Cancelling a request closes its connection, on which the broker cancels a cancellable method."""

    def __init__(self, admin_socket: Path) -> None:
        self._admin_socket = admin_socket
        self._pool = HttpConnectionPool(self._connect, "lever")

    async def forward_request(self, role: Role, route: str, body: bytes) -> tuple[int, bytes]:
        """Send a browser's `body` with its session's `role`. Return the status and body of the response."""
        return await self._post(route, encode_header(CONSOLE_ROLE_HEADER, role), body)

    async def call_method(self, method: AdminMethod[RequestT, ResponseT], request: RequestT) -> ResponseT:
        """Send a request of the console process itself. Raise HttpError if the broker reports an error."""
        status, body = await self._post(method.route, b"", json.dumps(vars(request)).encode())
        response = json.loads(body)
        if status != 200:
            raise HttpError(502, response.get("cause", f"the broker returned HTTP {status}"), response.get("fix", ""))
        return cast(ResponseT, response)

    async def _post(self, route: str, headers: bytes, body: bytes) -> tuple[int, bytes]:
        try:
            response = await self._pool.request("POST", f"/{route}", headers, body)
            return response.status, await response.read(MAX_ADMIN_RESPONSE_BYTES)
        except OSError as error:
            raise HttpError(
                502,
                f"the broker returned no response to {route!r}: {error}",
                "If it is down, start it with `lever up`, then run `lever console`.",
            ) from None

    async def _connect(self, create_protocol: Callable[[], asyncio.Protocol]) -> None:
        with shorten_socket_path(self._admin_socket) as address:
            await asyncio.get_running_loop().create_unix_connection(create_protocol, address)
