"""The console's Starlette app: its routes, and the checks that every request passes first."""

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lever.console import static_site
from lever.console.api import ApiEndpoint
from lever.console.broker_client import BrokerClient
from lever.console.connection_limiter import ConnectionLimiter
from lever.console.errors import NEW_LINK_HINT, HttpError
from lever.console.sessions import SessionCache
from lever.net.http_headers import HeaderReader, HeadersTooLargeError
from lever.net.origin import LoopbackOriginPolicy

_ORIGIN_HINT = "Open the link that `lever console` prints. A forwarded port must have the same number."


class _RequestGuard:
    """ASGI middleware that refuses oversized headers, other origins and unexpected HTTP methods."""

    def __init__(self, app: ASGIApp, origin_policy: LoopbackOriginPolicy, connections: ConnectionLimiter) -> None:
        self._app, self._origin_policy, self._connections = app, origin_policy, connections

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connections.restart_timeout(scope["client"])
        error = self._find_error(scope)
        await (error.build_response() if error else self._app)(scope, receive, send)

    def _find_error(self, scope: Scope) -> HttpError | None:
        reader = HeaderReader()  # joins repeated headers, so that a check sees every value
        reader.headers = {}
        try:
            for name, value in scope["headers"]:
                reader.on_header(name, value)
        except HeadersTooLargeError:
            return HttpError(431, "the request headers exceed the size limit")
        path, method = scope["path"], scope["method"]
        is_entry_page = path == "/" or path.startswith("/enter/")
        if violation := self._origin_policy.find_violation(reader.headers, allow_navigation=is_entry_page):
            return HttpError(403, violation, _ORIGIN_HINT)
        # Starlette would route HEAD like GET, and so redeem a link without delivering its session.
        if method != (expected_method := "POST" if path.startswith("/api/") else "GET"):
            return HttpError(405, f"this path requires the method {expected_method}, not {method}")
        return None


class _PageEndpoints:
    def __init__(self, sessions: SessionCache) -> None:
        self._sessions = sessions
        self._static_files = static_site.list_static_files()

    async def serve_index(self, request: Request) -> Response:
        return HTMLResponse(static_site.render_index(None))

    async def serve_static_file(self, request: Request) -> Response:
        if (path := self._static_files.get(request.scope["path"])) is None:
            raise HttpError(404, "there is no page at this path", NEW_LINK_HINT)
        return Response(path.read_bytes(), media_type=static_site.MEDIA_TYPES[path.suffix])

    async def redeem_link(self, request: Request) -> Response:
        if "sec-purpose" in request.headers:  # a prefetch would redeem the link without showing the page
            raise HttpError(503, "the request has a Sec-Purpose header, and a link cannot be prefetched")
        if token := await self._sessions.sign_in(request.path_params["token"], request.is_disconnected):
            return HTMLResponse(static_site.render_index(token))
        return HTMLResponse(static_site.LINK_EXPIRED_PAGE, 410)


async def _handle_error(request: Request, error: Exception) -> Response:
    """Build the response for an HttpError. After ClientDisconnect, uvicorn discards the response."""
    return error.build_response() if isinstance(error, HttpError) else Response(status_code=400)


def build_app(port: int, broker: BrokerClient, sessions: SessionCache, connections: ConnectionLimiter) -> Starlette:
    pages = _PageEndpoints(sessions)
    return Starlette(
        routes=[
            Route("/api/{route:path}", ApiEndpoint(broker, sessions, connections).handle_request, methods=["POST"]),
            Route("/enter/{token:path}", pages.redeem_link),
            Route("/", pages.serve_index),
            Route("/{path:path}", pages.serve_static_file),
        ],
        middleware=[Middleware(_RequestGuard, LoopbackOriginPolicy(port), connections)],
        exception_handlers={HttpError: _handle_error, ClientDisconnect: _handle_error},
    )
