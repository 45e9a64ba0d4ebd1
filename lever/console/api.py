"""`POST /api/<route>`: authenticates a session, checks its role, and forwards the request to the admin socket.

A session is a bearer token and never a cookie, which a browser would send to every other port of the host.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Iterator
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from lever.auth.console_tokens import ConsoleRole
from lever.common.limits import console as limits
from lever.common.limits.net import MAX_MESSAGE_BYTES, REQUEST_TIMEOUT_SECONDS
from lever.console.broker_client import BrokerClient
from lever.console.connection_limiter import ConnectionLimiter
from lever.console.errors import NEW_LINK_HINT, HttpError
from lever.console.sessions import SessionCache
from lever.protocol import jsonrpc
from lever.protocol.admin.console import SessionRecord
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.registry import METHODS_BY_ROUTE

_ResultT = TypeVar("_ResultT")


class _Quota:
    """Limits the total amount that the requests in progress reserve for each key."""

    def __init__(self, limit: int, description: str) -> None:
        self._limit, self._description = limit, description
        self._usage: Counter[str] = Counter()

    @contextlib.contextmanager
    def reserve(self, key: str, amount: int = 1) -> Iterator[None]:
        if self._usage[key] + amount > self._limit:
            raise HttpError(429, f"the limit of {self._limit} {self._description} is reached", "Try again.")
        self._usage[key] += amount
        try:
            yield
        finally:
            self._usage -= Counter({key: amount})  # also removes a key whose usage is zero


class ApiEndpoint:
    def __init__(self, broker: BrokerClient, sessions: SessionCache, connections: ConnectionLimiter) -> None:
        self._broker, self._sessions, self._connections = broker, sessions, connections
        self._session_requests = _Quota(limits.MAX_SESSION_REQUESTS, "concurrent requests per session")
        # Quotas per role keep viewers from locking out owners, and both from exhausting the admin socket.
        self._role_requests = _Quota(limits.MAX_ROLE_REQUESTS, "concurrent requests per role")
        self._role_body_bytes = _Quota(limits.MAX_ROLE_BODY_BYTES, "bytes of request bodies per role")

    async def handle_request(self, request: Request) -> Response:
        session = self._authenticate(request)
        role, route = session["role"], request.path_params["route"]
        body_size = _check_body_size(request, MAX_MESSAGE_BYTES)
        with (
            self._session_requests.reserve(session["digest"]),
            self._role_requests.reserve(role),
            self._role_body_bytes.reserve(role, body_size),
            self._connections.protect(request.scope["client"]),
        ):
            body = await _read_body(request)
            arguments = _parse_arguments(body)
            if route == "session":
                return JSONResponse({"role": role, "name": self._sessions.instance_name})
            _authorize(role, route, arguments)
            status, response = await _cancel_on_disconnect(request, self._broker.forward_request(role, route, body))
            return Response(response, status, media_type="application/json")

    def _authenticate(self, request: Request) -> SessionRecord:
        if session := self._sessions.find_session(request.headers.get("authorization", "")):
            return session
        _check_body_size(request, limits.MAX_UNAUTHENTICATED_BODY_BYTES)
        raise HttpError(401, "the Authorization header has no token of an active session", NEW_LINK_HINT)


def _check_body_size(request: Request, max_bytes: int) -> int:
    """Return the declared size of the body, which the HTTP parser enforces."""
    if "transfer-encoding" in request.headers:
        raise HttpError(411, "the request has a Transfer-Encoding header", "Send the body with Content-Length.")
    if (size := int(request.headers.get("content-length", 0))) > max_bytes:
        raise HttpError(413, f"the request body has {size} bytes, and the limit is {max_bytes}")
    return size


async def _read_body(request: Request) -> bytes:
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            return await request.body() or b"{}"
    except TimeoutError:
        raise HttpError(408, f"the request body did not arrive within {REQUEST_TIMEOUT_SECONDS:g} s") from None


def _parse_arguments(body: bytes) -> dict[str, Any]:
    try:
        arguments = jsonrpc.parse_strict(body)
    except ValueError as error:
        raise HttpError(400, f"the request is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise HttpError(400, "the request is not a JSON object")
    return arguments


def _authorize(role: ConsoleRole, route: str, arguments: dict[str, Any]) -> None:
    """Raise HttpError unless the method's declaration permits the request. The broker repeats this check."""
    if (method := METHODS_BY_ROUTE.get(route)) is None:
        raise HttpError(403, f"there is no admin method {route!r}", "Use the `lever` command.")
    try:
        method.check_permission(role, arguments)
    except AdminError as error:
        raise HttpError(403, error.message, error.hint) from None


async def _cancel_on_disconnect(request: Request, operation: Awaitable[_ResultT]) -> _ResultT:
    """Await `operation`, and cancel it if the client disconnects, which Starlette does not do for a handler."""
    # After the body has been read, the only message that `receive` can return is `http.disconnect`.
    task, disconnect = asyncio.ensure_future(operation), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()
