"""Servers that are slow or unresponsive. The long-running calls are started together, in the fixture."""

import time

import pytest

from lever.common.limits import MIB
from lever.common.limits.calls import KEEP_ALIVE_INTERVAL_SECONDS
from tests.support.fakes import get_server_identity, is_tool_working, start_streaming_call
from tests.support.waiting import is_process_alive, wait_until

TOOL_NAMES = ["stdio-handshake", "stdio-stateless", "served-handshake", "url-stateless", "url-sse"]
HUNG_TOOLS = ["stdio-handshake-hung", "served-stateless-hung"]


@pytest.fixture(scope="module")
def fakes(shared_fakes):
    fakes = shared_fakes
    for name in TOOL_NAMES:
        fakes.add(name).add(f"{name}-hasty", {"timeout": "1s"})
    for name in HUNG_TOOLS:
        fakes.add(name, {"timeout": "1s"})
    manager = fakes.add("stdio-handshake-closes").up().manager
    arguments = {"until": str(fakes.root / "end"), "say": "done"}
    fakes.began = time.monotonic()
    fakes.long_calls = {name: start_streaming_call(manager, name, "slow", arguments)[0] for name in TOOL_NAMES}
    for name in HUNG_TOOLS:
        assert manager.call_with_token(name, "mode", {"mode": "hang"}).ok
        assert manager.call_with_token(name, "echo", {"say": "x" * MIB}).reason == "timeout"
    return fakes


@pytest.mark.parametrize("tool", [f"{name}-hasty" for name in TOOL_NAMES])
def test_call_timeout_does_not_restart_the_server(fakes, tool):
    pid = get_server_identity(fakes.manager, tool)["pid"]
    assert fakes.manager.call_with_token(tool, "never").reason == "timeout"
    assert get_server_identity(fakes.manager, tool)["pid"] == pid


def test_a_server_that_closes_its_input_is_started_again(fakes):
    tool = "stdio-handshake-closes"
    assert fakes.manager.call_with_token(tool, "mode", {"mode": "close"}).ok
    wait_until(lambda: fakes.recorded_requests(tool, "closed"))
    assert fakes.manager.call_with_token(tool, "echo").reason in (None, "unavailable")
    assert is_tool_working(fakes.manager, tool)


def test_a_long_call_is_kept_alive_and_gets_its_result(fakes):
    for reply in fakes.long_calls.values():
        assert next(reply.events())["method"] == "notifications/progress"
    assert time.monotonic() - fakes.began > KEEP_ALIVE_INTERVAL_SECONDS - 1
    (fakes.root / "end").touch()
    assert [reply.text for reply in fakes.long_calls.values()] == ["done"] * len(TOOL_NAMES)


@pytest.mark.parametrize("tool", HUNG_TOOLS)
def test_a_server_that_stops_reading_is_replaced(fakes, tool):
    wait_until(lambda: not is_process_alive(fakes.recorded_requests(tool, "start")[0]["pid"]))
    wait_until(lambda: is_tool_working(fakes.manager, tool))
    assert "the server has not responded" in fakes.read_log(tool)
