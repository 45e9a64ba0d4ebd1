"""Calls that are cancelled, take too long, or lose their tool, their audit or their broker."""

import json
import socket
import sqlite3
from contextlib import closing

import pytest

from tests.support.checks import (
    assert_tool_not_called,
    list_cancelled_agents,
    make_grant,
    make_worker,
    start_slow_call,
    wait_for_audit_outcome,
)
from tests.support.client import ERAS, HANDSHAKE
from tests.support.instance import make_probe_config
from tests.support.waiting import is_process_alive, wait_until

ECHO_ARGUMENTS = {"text": "hi"}


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    return make_shared_instance(
        tools=[make_probe_config(), make_probe_config("hasty", timeout="1s")],
        manager={"obtain": [make_grant("*"), make_grant("*", "hasty")]},
        workers=[make_worker("analyst", obtain=[make_grant("*")])],
    ).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


def get_tool_pid(agent, tool):
    return json.loads(agent.call_with_token(tool, "whoami").text)["pid"]


def send_cancellation(agent, id):
    notification = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}
    assert agent.post("/mcp/probe/", notification, agent.open_session("probe")).status == 202


def test_with_no_audit_record_nothing_happens_and_service_resumes(instance, manager):
    token = manager.obtain_token("probe", "echo")
    assert manager.call("probe", "echo", ECHO_ARGUMENTS, token=token).ok
    assert wait_for_audit_outcome(instance, token) == ("ok", None)
    with assert_tool_not_called(instance), closing(sqlite3.connect(instance.state / "lever.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        assert manager.call("probe", "echo", ECHO_ARGUMENTS, token=token).reason == "unavailable"
    before = len(instance.get_calls())
    assert manager.call("probe", "echo", {"text": "later"}, token=token).ok
    assert [call["arguments"] for call in instance.get_calls()[before:]] == [{"text": "later"}]


def test_a_disconnect_cancels_the_call_in_the_tool(instance, manager):
    before, token = len(list_cancelled_agents(instance)), manager.obtain_token("probe", "slow")
    start_slow_call(manager, token).close_connection()
    wait_until(lambda: list_cancelled_agents(instance)[before:] == ["manager"])
    assert wait_for_audit_outcome(instance, token) == ("cancelled", None)


def test_a_cancellation_reaches_only_the_call_of_its_own_session(instance, manager, tmp_path):
    before, token = len(list_cancelled_agents(instance)), manager.obtain_token("probe", "slow")
    analyst, arguments = instance.enrol("analyst"), {"until": str(tmp_path / "release")}
    target = start_slow_call(manager, token, era=HANDSHAKE, id=7)
    others = [
        start_slow_call(agent, agent.obtain_token("probe", "slow"), arguments, era=HANDSHAKE, id=id)
        for agent, id in ((analyst, 7), (manager, "7"))
    ]
    others.append(start_slow_call(instance.clone_client(manager), token, arguments, era=HANDSHAKE, id=7))
    send_cancellation(manager, 7)
    assert not [event for event in target.events() if "id" in event]
    wait_until(lambda: list_cancelled_agents(instance)[before:] == ["manager"])
    (tmp_path / "release").touch()
    assert [other.text for other in others] == ["done"] * 3
    assert wait_for_audit_outcome(instance, token) == ("cancelled", None)


def test_a_call_past_its_timeout_is_cancelled_and_the_tool_carries_on(instance, manager):
    first, token = get_tool_pid(manager, "hasty"), manager.obtain_token("hasty", "slow")
    assert start_slow_call(manager, token, tool="hasty").reason == "timeout"
    wait_until(lambda: instance.get_calls("hasty")[-1]["op"] == "cancelled")
    assert wait_for_audit_outcome(instance, token) == ("error", "timeout")
    assert get_tool_pid(manager, "hasty") == first


def test_crash_fails_active_calls_once_and_the_tool_restarts(instance, manager):
    first, neighbour, before = get_tool_pid(manager, "probe"), get_tool_pid(manager, "hasty"), len(instance.get_calls())
    waiting, token = (
        start_slow_call(manager, manager.obtain_token("probe", "slow")),
        manager.obtain_token("probe", "crash"),
    )
    reply = manager.call("probe", "crash", token=token)
    assert reply.reason == waiting.reason == "outcome_unknown"
    assert str(instance.root) not in reply.text
    assert "127.0.0.1" not in reply.text
    assert get_tool_pid(manager, "probe") != first
    assert get_tool_pid(manager, "hasty") == neighbour
    assert [call["op"] for call in instance.get_calls()[before:]] == ["slow", "crash", "whoami"]
    assert wait_for_audit_outcome(instance, token) == ("error", "outcome_unknown")


def test_broker_kill_terminates_tools_and_preserves_sessions_and_tokens(instance, manager):
    echo, slow = manager.obtain_token("probe", "echo"), manager.obtain_token("probe", "slow")
    assert manager.call("probe", "echo", ECHO_ARGUMENTS, token=echo, era=HANDSHAKE).ok
    pids = [get_tool_pid(manager, tool) for tool in ("probe", "hasty")]
    start_slow_call(manager, slow)
    instance.kill()
    try:
        wait_until(lambda: not any(map(is_process_alive, pids)))
    finally:
        instance.up()
    for era in ERAS:
        assert manager.call("probe", "echo", ECHO_ARGUMENTS, token=echo, era=era).text == "hi"
    assert wait_for_audit_outcome(instance, slow) == ("interrupted", None)


def test_a_tool_whose_port_is_taken_fails_alone_and_its_calls_go_nowhere(make_instance):
    with socket.create_server(("127.0.0.1", 0)) as conflicting_listener:
        port = conflicting_listener.getsockname()[1]
        instance = make_instance(
            tools=[make_probe_config(backend=f"127.0.0.1:{port}"), make_probe_config("other")],
            manager={"obtain": [make_grant("echo"), make_grant("echo", "other")]},
        )
        instance.run_lever("up", check=False)
        manager = instance.enrol("manager")
        assert manager.call_with_token("other", "echo", ECHO_ARGUMENTS).ok
        reply = manager.call_with_token("probe", "echo", ECHO_ARGUMENTS)
        assert reply.reason == "unavailable"
        assert str(port) not in reply.text
        assert str(port) in json.dumps(instance.tool())
        assert instance.get_calls() == []
        conflicting_listener.settimeout(15)
        with conflicting_listener.accept()[0] as connection, connection.makefile() as lines:
            assert {json.loads(line)["method"] for line in lines} <= {"lever/hello", "notifications/cancelled"}
    wait_until(lambda: manager.call_with_token("probe", "echo", ECHO_ARGUMENTS).ok)
