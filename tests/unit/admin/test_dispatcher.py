"""The steps that every admin request passes."""

import asyncio

import pytest

from lever.admin.dispatcher import AdminDispatcher, bind_handler
from lever.common.errors import ConfigError, LeverError
from lever.protocol.admin.catalog import LIST_TOOLS
from lever.protocol.admin.config import RELOAD_CONFIG
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.method import Caller
from lever.protocol.admin.registry import METHODS_BY_ROUTE
from lever.store.database import StoreError

CLI_CALLER = Caller("cli", "user")


def create_dispatcher(handler, methods=None):
    routes = [bind_handler(method, handler) for method in methods or METHODS_BY_ROUTE.values()]
    return AdminDispatcher(routes, None, lambda: None)


def get_error_code(route, body, caller=CLI_CALLER, handler_error=None):
    """Return the request's error code, or None if it succeeds."""

    async def handle(request, context):
        if handler_error:
            raise handler_error
        return {}

    try:
        asyncio.run(create_dispatcher(handle).dispatch(route, body, caller))
    except AdminError as error:
        return error.code
    return None


@pytest.mark.parametrize(
    ("role", "route", "body", "expected"),
    [
        ("cli", "stop", {}, None),
        ("owner", "stop", {}, "forbidden"),
        ("owner", "reload", {}, None),
        ("viewer", "reload", {}, "forbidden"),
        ("viewer", "tools", {"tool": "a", "reveal": False}, None),
        ("viewer", "tools", {"tool": "a", "reveal": True}, "forbidden"),
        ("viewer", "route", {"agent": "a", "messages": []}, None),
        ("viewer", "route", {"agent": "a", "messages": ["text"]}, "forbidden"),
    ],
)
def test_role_limits_methods_and_arguments(role, route, body, expected):
    assert get_error_code(route, body, Caller(role)) == expected


def test_viewer_methods_have_no_audit_action():
    assert not [route for route, method in METHODS_BY_ROUTE.items() if method.role == "viewer" and method.audit_action]


def test_unknown_route_is_refused():
    assert get_error_code("missing", {}) == "unknown_method"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("connect", {}),
        ("connect", {"tool": 1}),
        ("connect", {"tool": "a", "extra": 1}),
        ("audit", {"limit": 0}),
        ("audit", {"where": {"extra": 1}}),
    ],
)
def test_invalid_fields_are_refused(route, body):
    assert get_error_code(route, body) == "invalid_request"


@pytest.mark.parametrize(
    ("method", "error", "expected"),
    [
        (RELOAD_CONFIG, ConfigError("message"), "invalid_config"),
        (RELOAD_CONFIG, StoreError("message"), "store_error"),
        (RELOAD_CONFIG, LeverError("message"), "failed"),
        (LIST_TOOLS, AdminError("not_found", "message"), "not_found"),
        (RELOAD_CONFIG, AdminError("not_found", "message"), "failed"),
    ],
)
def test_handler_error_gets_a_declared_code(method, error, expected):
    assert get_error_code(method.route, {}, handler_error=error) == expected


@pytest.mark.parametrize(("method", "expected"), [(RELOAD_CONFIG, [True]), (LIST_TOOLS, [])])
def test_only_a_cancellable_method_ends_with_its_client(method, expected):
    async def disconnect_during_request():
        started, proceed, completed = asyncio.Event(), asyncio.Event(), []

        async def handle(request, context):
            started.set()
            completed.append(await proceed.wait())

        dispatcher = create_dispatcher(handle, [method])
        client = asyncio.create_task(dispatcher.dispatch(method.route, {}, CLI_CALLER))
        await started.wait()
        client.cancel()
        await asyncio.wait([client])
        proceed.set()
        await dispatcher.close()
        return completed

    assert asyncio.run(disconnect_during_request()) == expected
