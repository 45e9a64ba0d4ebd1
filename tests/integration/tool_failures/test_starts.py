"""Servers that are hard to start, to recognise or to list. All start side by side, under one broker."""

import itertools
import socket

import pytest

from lever.common.limits.calls import DISCOVER_TIMEOUT_SECONDS, MAX_LIST_ITEMS, RESTART_DELAY_INITIAL_SECONDS
from lever.common.limits.upstream import DISCOVER_RESTART_TIMEOUT_SECONDS
from tests.support.client import ERAS
from tests.support.fakes import is_tool_working
from tests.support.waiting import wait_until

DISCOVER_FAILURE_MODES = ("error", "ignore", "empty", "exit", "hang", "sulk")
UNUSUAL_SERVERS = {
    **{
        f"{way}-handshake-{failure_mode}": {"discover": failure_mode}
        for way in ("stdio", "served")
        for failure_mode in DISCOVER_FAILURE_MODES
    },
    **{f"url-handshake-{failure_mode}": {"discover": failure_mode} for failure_mode in ("ignore", "empty")},
    **{f"stdio-{era}-slow": {"start": DISCOVER_TIMEOUT_SECONDS + 1} for era in ("handshake", "stateless", "both")},
    "stdio-handshake-slower": {"start": DISCOVER_RESTART_TIMEOUT_SECONDS + 0.5},
    "served-stateless-slow": {"start": DISCOVER_TIMEOUT_SECONDS + 1},
    **{f"{way}-old": {"version": "2024-11-05"} for way in ("stdio-handshake", "url-sse")},
    **{f"{way}-ids": {"noise": "ids"} for way in ("stdio-handshake", "stdio-stateless", "url-handshake", "url-sse")},
    **{f"stdio-{era}-{noise}": {"noise": noise} for era in ("handshake", "stateless") for noise in ("bom", "banner")},
    "stdio-handshake-echo": {"noise": "echo"},
    **{f"stdio-handshake-{pages}": {"pages": pages} for pages in ("loop", "blank")},
    **{f"url-{era}-redirect": {"noise": "redirect"} for era in ("handshake", "stateless")},
}


@pytest.fixture(scope="module")
def fakes(shared_fakes):
    fakes = shared_fakes
    for name, settings in UNUSUAL_SERVERS.items():
        fakes.add(name, **settings)
    elsewhere = fakes.add("url-stateless-elsewhere").ports["url-stateless-elsewhere"]
    keys = {"headers": {"Authorization": "Bearer not-for-others"}}
    fakes.add("url-stateless-away", keys, noise="redirect", location=f"http://127.0.0.1:{elsewhere}/mcp")
    fakes.add("stdio-handshake-endless", {"autostart": False}, pages="endless")
    fakes.add("stdio-handshake-fails", start="exit").add("served-handshake-fails", start="exit")
    fakes.add("stdio-handshake-missing", {"command": ["no-such-program"]})
    fakes.add("stdio-handshake-crashes", start="crash").add("fixed-handshake-taken")
    with socket.create_server(("127.0.0.1", fakes.ports["fixed-handshake-taken"])):
        yield fakes.up()


@pytest.mark.parametrize("tool", UNUSUAL_SERVERS)
def test_it_serves_clients_of_both_eras(fakes, tool):
    for era in ERAS:
        assert is_tool_working(fakes.manager, tool, era=era)
        ops = fakes.manager.ops(tool, era=era)
        assert ops == sorted({*ops, "add", "whoami"})
    assert (fakes.tool(tool)["state"], fakes.tool(tool)["restarts"]) == ("connected", 0)


@pytest.mark.parametrize("tool", [name for name in UNUSUAL_SERVERS if "slow" in name])
def test_a_slow_starter_is_started_once_and_keeps_its_era(fakes, tool):
    assert len(fakes.recorded_requests(tool, "start")) == 1
    if tool.startswith("stdio"):
        assert len(fakes.recorded_requests(tool, "initialize")) == ("handshake" in tool)


def test_a_server_that_the_probe_hurt_is_not_probed_again(fakes):
    assert is_tool_working(fakes.enrol("analyst"), "stdio-handshake-hang")
    assert len(fakes.recorded_requests("stdio-handshake-hang", "server/discover")) == 1


def test_a_banner_is_logged_under_the_tools_name(fakes):
    assert "Fake server 1.0" in fakes.run_lever("logs", "stdio-handshake-banner").stdout


@pytest.mark.parametrize(
    ("tool", "expected_message"),
    [
        ("stdio-handshake-fails", "exited with code 1: no licence"),
        ("served-handshake-fails", "exited with code 1: no licence"),
        ("stdio-handshake-missing", "no-such-program was not found"),
        ("fixed-handshake-taken", "another program listens on 127.0.0.1"),
        ("url-stateless-away", "another origin"),
    ],
)
def test_status_reports_the_start_error(fakes, tool, expected_message):
    assert fakes.manager.call_with_token(tool, "echo").reason == "unavailable"
    assert fakes.tool(tool)["state"] == "error"
    assert expected_message in fakes.tool(tool)["error"]


def test_another_origin_gets_no_credential(fakes):
    assert {
        entry["authorization"] for entry in fakes.recorded_requests("url-stateless-elsewhere", "server/discover")
    } == {None}


def test_an_endless_list_is_a_named_error(fakes):
    assert f"exceeds {MAX_LIST_ITEMS} items" in fakes.send_request("connect", tool="stdio-handshake-endless")["error"]
    fakes.send_request("disconnect", tool="stdio-handshake-endless")


def test_a_crash_loop_backs_off(fakes):
    wait_until(lambda: len(fakes.recorded_requests("stdio-handshake-crashes", "start")) >= 6)
    starts = [entry["at"] for entry in fakes.recorded_requests("stdio-handshake-crashes", "start")][:6]
    for turn, (before, after) in enumerate(itertools.pairwise(starts)):
        assert after - before >= RESTART_DELAY_INITIAL_SECONDS * 2**turn
    wait_until(lambda: "exited with code 3" in (fakes.tool("stdio-handshake-crashes")["error"] or ""))
