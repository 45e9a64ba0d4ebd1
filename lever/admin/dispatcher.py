"""Runs admin methods. Every request passes the same steps: find the method, check the caller's role, parse the fields,
run the handler with a context that audits as the caller, and give any error a declared code.
"""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import msgspec

from lever.admin.request_context import RequestContext
from lever.common.errors import ConfigError, LeverError
from lever.common.limits.calls import SHUTDOWN_TIMEOUT_SECONDS
from lever.protocol.admin.errors import COMMON_ERROR_CODES, AdminError, ErrorCode
from lever.protocol.admin.method import AdminMethod, Caller, RequestT, ResponseT
from lever.store.audit.log import AuditLog
from lever.store.database import StoreError

_log = logging.getLogger(__name__)


class Route(NamedTuple):
    method: AdminMethod[Any, Any]
    handler: Callable[[Any, RequestContext], Awaitable[Any]]


class AdminService(Protocol):
    def get_routes(self) -> list[Route]: ...


def bind_handler(
    method: AdminMethod[RequestT, ResponseT], handler: Callable[[RequestT, RequestContext], Awaitable[ResponseT]]
) -> Route:
    """Pair `method` with `handler`. The type checker verifies that their request and response types match."""
    return Route(method, handler)


class AdminDispatcher:
    def __init__(self, routes: Iterable[Route], audit: AuditLog | None, check_state: Callable[[], None]) -> None:
        """Serve `routes`.

        Args:
            audit: None on a service host, whose methods declare no audit action.
            check_state: Runs before and after each handler, and raises if the state was deleted or replaced.
        """
        self._routes = {route.method.route: route for route in routes}
        self._audit = audit
        self._check_state = check_state
        self._tasks: set[asyncio.Future[Any]] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(self._routes)

    async def dispatch(self, route_name: str, body: Mapping[str, Any], caller: Caller) -> Any:
        """Return the response of the method at `route_name`, or raise AdminError."""
        if route_name not in self._routes:
            message = f"the running broker has no admin method {route_name!r}"
            raise AdminError("unknown_method", message, "Restart it: `lever down`, then `lever up`.")
        method, handler = self._routes[route_name]
        method.check_permission(caller.role, body)
        request = _parse_request(method, body)
        try:
            self._check_state()
            work = handler(request, RequestContext(caller, self._audit, method.audit_action))
            response = await (work if method.cancellable else self._run_to_completion(route_name, work))
            self._check_state()
        except LeverError as error:
            raise AdminError(_get_error_code(method, error), error.message, error.hint) from error
        return response

    async def close(self) -> None:
        """Give the handlers in progress SHUTDOWN_TIMEOUT_SECONDS to complete, then cancel them."""
        if tasks := set(self._tasks):
            await asyncio.wait(tasks, timeout=SHUTDOWN_TIMEOUT_SECONDS)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _run_to_completion(self, route_name: str, work: Awaitable[Any]) -> Any:
        def log_error(task: asyncio.Future[Any]) -> None:
            if not task.cancelled() and (error := task.exception()):
                _log.warning("the admin method %r failed after its client disconnected: %s", route_name, error)

        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            task.add_done_callback(log_error)
            raise
        return task.result()


def _parse_request(method: AdminMethod[Any, Any], body: Mapping[str, Any]) -> Any:
    prefix = f"invalid request to the admin method {method.route!r}"
    if unknown_fields := body.keys() - {field.name for field in dataclasses.fields(method.request_type)}:
        raise AdminError("invalid_request", f"{prefix}: unknown field `{min(unknown_fields)}`")
    try:
        return msgspec.convert(body, method.request_type)
    except msgspec.ValidationError as error:
        raise AdminError("invalid_request", f"{prefix}: {error}") from None


def _get_error_code(method: AdminMethod[Any, Any], error: LeverError) -> ErrorCode:
    """Return the code of `error`, or `failed` if `method` does not declare it, so that clients see no other code."""
    code: ErrorCode = "failed"
    if isinstance(error, AdminError):
        code = error.code
    elif isinstance(error, ConfigError):
        code = "invalid_config"
    elif isinstance(error, StoreError):
        code = "store_error"
    return code if code in (*COMMON_ERROR_CODES, *method.error_codes) else "failed"
