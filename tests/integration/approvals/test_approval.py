"""A call under `ask: true` reaches its tool only after the owner approves it."""

import json
import time

import pytest

from lever.common.errors import LeverError
from lever.common.limits.approvals import MAX_PENDING_APPROVALS, MAX_PREVIEW_CHARS
from tests.integration.approvals.helpers import (
    approve_pending_call,
    call_admin,
    reload_config,
    wait_for_pending_approvals,
)
from tests.integration.mcp.peers import (
    CLIENT_CAPABILITIES,
    McpClient,
    build_next_round_params,
    make_server_config,
    read_journal,
)
from tests.support.checks import assert_tool_not_called, decode_claims, make_grant, make_worker
from tests.support.client import HANDSHAKE, STATELESS
from tests.support.fakes import FakeServerInstance
from tests.support.instance import make_probe_config
from tests.support.scripted_model import ScriptedModel
from tests.support.waiting import is_process_alive, wait_until

ECHO_ARGUMENTS = {"text": "hi"}


@pytest.fixture(scope="module")
def provider():
    with ScriptedModel() as provider:
        provider.script = lambda observed: "Hello."
        yield provider


@pytest.fixture(scope="module")
def instance(make_shared_instance, provider, tmp_path_factory):
    requested = [make_grant("*", name, ask=True) for name in ("new", "old", "brief")]
    return make_shared_instance(
        tools=[
            make_probe_config(),
            make_server_config("new"),
            make_server_config("old"),
            make_server_config("new-brief", timeout="0.3s") | {"name": "brief"},
        ],
        broker={"models": [provider.make_config_entry("claude", "anthropic", tmp_path_factory.mktemp("keys"))]},
        manager={
            "obtain": [
                make_grant("*"),
                make_grant("echo", ask=True),
                *requested,
                make_grant("infer", "claude", ask=True, limit="1/day"),
            ]
        },
        workers=[make_worker("analyst", obtain=[make_grant("*", "new", ask=True), make_grant("echo", ask=True)])],
    ).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


@pytest.fixture(scope="module")
def gateway(instance):
    return instance.boot_gateway("manager", "--harness", "none")


def get_approval_outcomes(instance):
    return [record["outcome"] for record in instance.read_audit_records() if record["action"] == "ask"]


def test_an_approval_covers_one_call(instance, manager, background):
    with assert_tool_not_called(instance):
        reply = background(
            manager.call_with_token,
            "probe",
            "echo",
            {"text": "a\x1b\u202e\u3164é"},
            headers={"Lever-Conversation": "c"},
        )
        [call] = wait_for_pending_approvals(instance)
        displayed = instance.run_lever("pending").stdout
    assert f"{call['id']}  manager  probe.echo" in displayed
    assert "conversation: c\n" in displayed
    assert r'{"text": "a\u001b\u202e\u3164\u00e9"}' in displayed
    instance.run_lever("allow", call["id"])
    assert reply.result().ok
    with assert_tool_not_called(instance):
        reply = background(manager.call_with_token, "probe", "echo", ECHO_ARGUMENTS)
        [again] = wait_for_pending_approvals(instance)
        with pytest.raises(LeverError, match="no call with the id"):
            call_admin(instance, "allow", id=call["id"])
        instance.run_lever("deny", again["id"])
        assert reply.result().reason == "denied"
    assert get_approval_outcomes(instance)[-2:] == ["allowed", "denied"]


def test_no_decision_means_denial(instance, manager):
    assert manager.call_with_token("brief", "emit").reason == "denied"
    assert read_journal(instance, "new-brief", "tools/call") == []
    assert get_approval_outcomes(instance)[-1] == "unanswered"


def test_all_that_is_forwarded_is_shown(instance, gateway, background):
    params = {"name": "open", "arguments": {"long": "x" * MAX_PREVIEW_CHARS + "end"}, "_meta": {"k": 1}}
    reply = background(gateway.rpc, "new", "prompts/get", params)
    [call] = wait_for_pending_approvals(instance)
    [whole] = call_admin(instance, "pending", id=call["id"])["pending"]
    call_admin(instance, "deny", id=call["id"])
    assert (call["cut"], whole["cut"], reply.result().reason) == (True, False, "denied")
    assert json.loads(whole["arguments"]) | json.loads(whole["extra"]) == params


def test_a_token_may_expire_during_the_wait(instance, manager, background):
    token = manager.obtain_token("probe", "echo", ttl=0.7)
    reply = background(manager.call, "probe", "echo", ECHO_ARGUMENTS, token=token)
    wait_for_pending_approvals(instance)
    wait_until(lambda: time.time() > decode_claims(token)["exp"])
    approve_pending_call(instance)
    assert reply.result().text == "hi"


@pytest.mark.parametrize("tool", ["new", "old"])
def test_later_rounds_are_not_asked_and_a_replayed_one_is(instance, gateway, background, tool):
    client, twice = McpClient(gateway, tool, STATELESS, CLIENT_CAPABILITIES), {"rounds": [["elicitation"]] * 2}
    first = background(client.call, "ask", twice)
    approve_pending_call(instance)
    again = build_next_round_params(first.result().result)
    assert client.call("ask", twice, build_next_round_params(client.call("ask", twice, again).result)).ok
    replayed = background(client.call, "ask", twice, again)
    call_admin(instance, "deny", id=wait_for_pending_approvals(instance)[0]["id"])
    assert replayed.result().reason == "denied"


def test_a_cancel_or_a_disconnect_withdraws_the_call(instance, manager, background):
    with assert_tool_not_called(instance):
        token, session, other = (
            manager.obtain_token("probe", "echo"),
            manager.open_session("probe"),
            instance.clone_client(manager),
        )
        reply = background(manager.call, "probe", "echo", ECHO_ARGUMENTS, token=token, era=HANDSHAKE)
        wait_for_pending_approvals(instance)
        other.post(
            "/mcp/probe/", {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}, session
        )
        reply.result()
        wait_for_pending_approvals(instance, 0)
        call = {
            "jsonrpc": "2.0",
            "id": 2,
            "method": "tools/call",
            "params": {"name": "echo", "arguments": ECHO_ARGUMENTS},
        }
        connection = other._connect()
        connection.request(
            "POST", "/mcp/probe/", json.dumps(call), {"Content-Type": "application/json", "Lever-Capability": token}
        )
        wait_for_pending_approvals(instance)
        connection.close()
        wait_for_pending_approvals(instance, 0)
    assert get_approval_outcomes(instance)[-2:] == ["withdrawn"] * 2


def test_waiting_is_bounded_starts_nothing_and_ends_with_a_revocation(instance, background):
    analyst, before = instance.enrol("analyst"), instance.tool("new")["instances"]
    token = analyst.obtain_token("new", "emit")
    replies = [
        background(instance.clone_client(analyst).call, "new", "emit", token=token)
        for _ in range(MAX_PENDING_APPROVALS)
    ]
    wait_for_pending_approvals(instance, MAX_PENDING_APPROVALS)
    assert analyst.call("new", "emit", token=token).reason == "over_limit"
    assert instance.tool("new")["instances"] == before
    call_admin(instance, "revoke", agent="analyst")
    assert {reply.result().reason for reply in replies} == {"revoked"}


def test_a_model_request_is_asked_and_only_an_approved_one_is_charged(instance, gateway, provider, background):
    def infer():
        return gateway.post("/models/claude/v1/messages", {"model": "small"})

    reply = background(infer)
    [call] = wait_for_pending_approvals(instance)
    assert json.loads(call["arguments"]) == {"path": "/v1/messages", "body": {"model": "small"}}
    call_admin(instance, "deny", id=call["id"])
    assert (reply.result().status, len(provider.recorded_requests)) == (403, 0)
    reply = background(infer)
    approve_pending_call(instance)
    assert (reply.result().status, infer().status, len(provider.recorded_requests)) == (200, 429, 1)


def test_a_waiting_call_holds_no_process_and_ends_with_its_grant(instance, manager, background):
    old = instance.tool()["pid"]
    reply = background(manager.call_with_token, "probe", "echo", ECHO_ARGUMENTS)
    wait_for_pending_approvals(instance)
    instance.config["broker"]["tools"][0]["env"]["EDITION"] = "2"
    reload_config(instance)
    wait_until(lambda: not is_process_alive(old))
    wait_for_pending_approvals(instance)
    del instance.config["manager"]["obtain"][:2]
    reload_config(instance)
    assert reply.result().reason == "no_grant"


def test_a_reload_binds_a_call_that_waits_for_its_tool(tmp_path, background):
    fakes, name, release_event = FakeServerInstance(tmp_path), "stdio-handshake", tmp_path / "go"
    try:
        release_event.touch()
        assert fakes.add(name, after=release_event).up().manager.call_with_token(name, "echo").ok
        release_event.unlink()
        reply = background(fakes.enrol("analyst").call_with_token, name, "echo")
        wait_until(lambda: len(fakes.tool(name)["instances"]) == 2)
        fakes.config["workers"][0]["obtain"][0]["ask"] = True
        fakes.write()
        reloading = background(fakes.send_request, "reload")
        wait_until(lambda: not fakes.get_status()["warnings"])
        release_event.touch()
        fakes.send_request("deny", id=wait_for_pending_approvals(fakes)[0]["id"])
        assert (reply.result().reason, len(fakes.recorded_requests(name, "echo"))) == ("denied", 1)
        assert f"grant added: analyst may obtain {name} * (ask)" in reloading.result()["changes"]
    finally:
        fakes.close()
