"""Servers that lever does not run, and that come, go, fail and change."""

import itertools

import pytest

from tests.support.client import ERAS
from tests.support.fakes import REMOTE_TOOLS, is_tool_working
from tests.support.waiting import wait_until

ERA_CHANGES = list(itertools.permutations(("handshake", "stateless", "sse"), 2))


@pytest.fixture(scope="module")
def fakes(shared_fakes):
    for name in REMOTE_TOOLS:
        shared_fakes.add(name).add(f"{name}-late", running=False)
    for old, new in ERA_CHANGES:
        shared_fakes.add(f"url-{old}-{new}", quiet=1)
    return shared_fakes.up()


@pytest.mark.parametrize("tool", [f"{name}-late" for name in REMOTE_TOOLS])
def test_a_server_that_is_down_at_the_start_is_used_once_it_is_up(fakes, tool):
    assert fakes.manager.call_with_token(tool, "echo").reason == "unavailable"
    assert "cannot connect" in fakes.tool(tool)["error"]
    fakes.serve(tool, era=tool.split("-")[1])
    wait_until(lambda: is_tool_working(fakes.manager, tool))
    assert fakes.tool(tool)["state"] == "connected"


@pytest.mark.parametrize("tool", REMOTE_TOOLS)
def test_status_shows_a_500_and_then_health_with_no_call(fakes, tool, tmp_path):
    assert fakes.manager.call_with_token(tool, "mode", {"mode": "sick", "value": str(tmp_path / "well")}).ok
    assert fakes.manager.call_with_token(tool, "big", {"size": 1}).reason == "outcome_unknown"
    assert fakes.tool(tool)["state"] == "error"
    assert "HTTP 500: database is down" in fakes.tool(tool)["error"]
    (tmp_path / "well").touch()
    wait_until(lambda: fakes.tool(tool)["state"] == "connected")
    assert is_tool_working(fakes.manager, tool)
    assert len(fakes.recorded_requests(tool, "big")) == 1


@pytest.mark.parametrize("tool", REMOTE_TOOLS)
def test_a_server_that_restarts_serves_the_next_call(fakes, tool):
    fakes.serve(tool, era=tool.split("-")[1])
    if tool.endswith("sse"):
        wait_until(lambda: is_tool_working(fakes.manager, tool))
    assert is_tool_working(fakes.manager, tool)


@pytest.mark.parametrize(("old", "new"), ERA_CHANGES)
def test_a_server_of_another_era_replaces_it(fakes, old, new):
    tool = f"url-{old}-{new}"
    assert all(is_tool_working(fakes.manager, tool, era=era) for era in ERAS)
    fakes.serve(tool, era=new, quiet=1)
    wait_until(lambda: fakes.manager.call_with_token(tool, "echo").ok)
    assert all(is_tool_working(fakes.manager, tool, era=era) for era in ERAS)
