"""Suspended calls and sessions that are ended by the owner or by a timeout."""

import pytest

from tests.integration.mcp.peers import (
    CLIENT_CAPABILITIES,
    SERVERS,
    McpClient,
    build_next_round_params,
    make_grants,
    make_server_config,
    read_journal,
    wait_for_journal_entry,
)
from tests.support.client import HANDSHAKE, STATELESS
from tests.support.waiting import wait_until

ELICIT_ARGUMENTS = {"rounds": [["elicitation"]]}
TOOLS = [
    *(make_server_config(name) for name in (*SERVERS, "old-token", "old-grant", "old-relay")),
    make_server_config("old-agent", shared=True),
    make_server_config("old-slow", timeout="1s"),
]


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    worker = {"name": "worker", "dir": "worker", "obtain": [{"tool": "old-agent", "op": "*"}]}
    return make_shared_instance(tools=TOOLS, manager={"obtain": make_grants(TOOLS)}, workers=[worker]).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.boot_gateway("manager", "--harness", "none")


def get_call_records(instance, tool):
    return [row for row in instance.read_audit_records("--tool", tool) if row["action"] == "call"]


def get_outcomes(instance, tool):
    return [(row["outcome"], row["reason"]) for row in get_call_records(instance, tool)]


def test_each_round_is_audited_and_only_the_last_as_done(instance, manager, tool):
    McpClient(manager, tool, STATELESS, CLIENT_CAPABILITIES).call_with_input_rounds(
        "ask", {"rounds": [["elicitation"]] * 2}
    )
    assert wait_until(lambda: get_outcomes(instance, tool) == [("asked", None), ("asked", None), ("ok", None)])


@pytest.mark.parametrize(
    ("termination_mode", "reason"),
    [("token", "revoked"), ("agent", "revoked"), ("grant", "no_grant"), ("relay", "no_input"), ("slow", "timeout")],
)
def test_terminated_suspended_call_is_audited_with_its_reason(instance, manager, termination_mode, reason):
    tool = f"old-{termination_mode}"
    client = McpClient(
        instance.boot_gateway("worker", "--harness", "none") if termination_mode == "agent" else manager,
        tool,
        STATELESS,
        CLIENT_CAPABILITIES,
    )
    again = build_next_round_params(client.call("ask", ELICIT_ARGUMENTS).result)

    if termination_mode == "token":
        instance.run_lever("revoke", "--token", get_call_records(instance, tool)[0]["token_id"])
    elif termination_mode == "agent":
        instance.run_lever("revoke", "worker")
    elif termination_mode == "grant":
        instance.config["manager"]["obtain"].remove({"tool": tool, "op": "*"})
        instance.config["manager"]["obtain"].append({"tool": tool, "op": "emit"})
        instance.reload()
    elif termination_mode == "relay":
        next(config for config in instance.config["broker"]["tools"] if config["name"] == tool)["relay"] = []
        instance.reload()

    wait_for_journal_entry(instance, tool, "notifications/cancelled")
    assert client.call("ask", ELICIT_ARGUMENTS, again).reason == reason
    assert read_journal(instance, tool, '"yes"') == []
    assert wait_until(lambda: get_outcomes(instance, tool)[0] == ("error", reason))


def test_a_sessions_level_and_subscriptions_survive_a_restart(instance, manager):
    clients = {tool: McpClient(manager, tool, HANDSHAKE) for tool in SERVERS}
    for client in clients.values():
        client.set_level("error")
        assert client.send("resources/subscribe", {"uri": "doc://open/a"}).ok

    instance.kill()
    for tool in clients:
        (instance.root / f"{tool}.journal").write_text("")
    instance.up()

    for tool, client in clients.items():
        assert client.logs(client.call("emit", {"logs": ["info", "error"]})) == ["error"]
        assert read_journal(instance, tool, 'evel":"error"')
        _, events = client.listen()
        wait_for_journal_entry(instance, tool, "doc://open/a")
        assert client.call("emit", {"updated": ["doc://open/a"]}).ok
        assert next(events)["params"] == {"uri": "doc://open/a"}
