import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mcp
import pytest

from lever.agent.state_directory import AgentStateDirectory
from tests.support.client import ERAS, Client
from tests.support.instance import make_probe_config
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    manager = {
        "obtain": [
            {"tool": "probe", "op": ["echo", "slow", "big", "refuse"]},
            {"tool": "probe", "op": "read", "where": {"table": "users"}},
        ]
    }
    boss = {"name": "boss", "dir": "boss", "delegate": [{"tool": "probe", "op": "read", "to": ["manager"]}]}
    return make_shared_instance(tools=[make_probe_config()], manager=manager, workers=[boss]).up()


@pytest.fixture(scope="module")
def gateway(instance):
    return instance.boot_gateway("manager", "--harness", "none")


def get_audit_records(instance, action, op):
    return [row for row in instance.read_audit_records() if (row["action"], row["op"]) == (action, op)]


def start_slow_call(gateway):
    """Start a call, and return once its first progress has come through."""
    reply = gateway.call("probe", "slow", meta={"progressToken": "p"}, stream=True)
    assert next(reply.events())["method"] == "notifications/progress"
    return reply


@pytest.mark.parametrize(("mode", "era"), list(zip(["auto", "legacy"], ERAS, strict=True)))
def test_the_official_client_lists_and_calls(gateway, mode, era):
    async def call_tool():
        async with mcp.Client(gateway.info["tools"]["probe"], mode=mode) as client:
            assert client.protocol_version == era
            listed = await client.list_tools()
            return (
                listed,
                await client.call_tool("echo", {"text": "hi"}),
                await client.call_tool("read", {"table": "x"}),
            )

    listed, output, refused = asyncio.run(call_tool())

    assert {op.name for op in listed.tools} == {"echo", "slow", "big", "refuse", "read"}
    assert output.content[0].text == "hi"
    assert refused.is_error
    assert json.loads(refused.content[0].text)["reason"] == "argument_not_allowed"


def test_only_a_local_caller_with_the_secret_path_is_served(instance, gateway):
    origin = gateway.url.rpartition("/")[0]
    assert gateway.call("probe", "echo", {"text": "hi"}, headers={"Origin": origin}).ok
    before = len(instance.get_calls())

    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}):
        assert gateway.call("probe", "echo", {"text": "hi"}, headers=headers).status == 403
    for url in (origin, gateway.url[:-1], gateway.url + "x"):
        unauthenticated_client = Client(url)
        assert unauthenticated_client.call("probe", "echo", {"text": "hi"}).status == 404
        unauthenticated_client.close()
    assert gateway.post("/tokens", {"tool": "probe", "op": "echo"}).status == 404
    assert len(instance.get_calls()) == before


def test_many_first_calls_obtain_one_token(instance, gateway):
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda _: instance.clone_client(gateway).call("probe", "big", {"size": 300_000}), range(32))
        assert {len(reply.text) for reply in replies} == {300_000}
    assert len(get_audit_records(instance, "obtain", "big")) == 1


def test_a_call_with_no_grant_is_refused_and_audited_by_the_broker(instance, gateway):
    assert gateway.call("probe", "whoami").reason == "no_grant"
    assert [row["reason"] for row in get_audit_records(instance, "call", "whoami")] == ["no_grant"]


def test_a_callers_own_token_is_passed_untouched(gateway):
    assert gateway.call("probe", "echo", {"text": "hi"}, token="junk").reason == "bad_token"
    assert gateway.call("probe", "echo", {"text": "hi", "_capability": "junk"}).reason == "bad_token"
    assert gateway.call("probe", "echo", {"text": "_capability"}).ok


def test_a_revoked_token_is_replaced_and_the_call_runs_once(instance, gateway):
    assert gateway.call("probe", "echo", {"text": "hi"}).ok
    instance.run_lever("revoke", "--token", get_audit_records(instance, "call", "echo")[-1]["token_id"])
    before = len(instance.get_calls())

    assert gateway.call("probe", "echo", {"text": "hi"}).ok
    assert len(instance.get_calls()) == before + 1


def test_a_tools_own_refusal_is_not_retried(instance, gateway):
    before = len(instance.get_calls())
    assert gateway.call("probe", "refuse").reason == "tool_refused"
    assert len(instance.get_calls()) == before + 1


def test_delegated_tokens_are_picked_up_and_chosen_by_their_rules(instance, gateway):
    boss = instance.enrol("boss")
    assert gateway.call("probe", "read", {"table": "orders"}).reason == "argument_not_allowed"

    for table in ("orders", "stock"):
        assert boss.delegate("probe", "read", "manager", where={"table": table}).ok

    for era in ERAS:
        for table in ("orders", "users", "stock"):
            assert gateway.call("probe", "read", {"table": table}, era=era).text == f"rows of {table}"
    assert gateway.call("probe", "read", {"table": "pay"}).reason == "argument_not_allowed"


def test_progress_streams_and_a_disconnect_cancels_the_call(instance, gateway):
    reply = start_slow_call(gateway)
    assert instance.get_calls()[-1]["op"] == "slow"
    reply.close_connection()
    wait_until(lambda: instance.get_calls()[-1]["op"] == "cancelled")


def test_gateway_survives_broker_exit_without_resending_a_call(instance, gateway):
    reply = start_slow_call(gateway)
    started = [call for call in instance.get_calls() if call["op"] == "slow"]

    instance.kill()
    assert reply.reason == "outcome_unknown"
    # The kernel closes a dead broker's connections one by one, and a call written to one of them is lost too.
    wait_until(lambda: gateway.call("probe", "echo", {"text": "hi"}).reason == "unavailable")
    instance.up()

    assert gateway.call("probe", "echo", {"text": "again"}).text == "again"
    assert [call for call in instance.get_calls() if call["op"] == "slow"] == started


def test_a_grant_that_a_reload_moved_is_followed(instance, gateway):
    grant = {"tool": "probe", "op": "read", "where": {"table": "old"}}
    instance.config["manager"]["obtain"].append(grant)
    instance.reload()
    assert gateway.call("probe", "read", {"table": "old"}).ok
    assert instance.enrol("boss").delegate("probe", "read", "manager", where={"table": "old"}).ok

    grant["where"] = {"table": "new"}
    instance.reload()
    before = len(instance.get_calls())

    assert gateway.call("probe", "read", {"table": "old"}).ok  # the kept token fails; the delegated one serves
    assert gateway.call("probe", "read", {"table": "new"}).ok
    assert len(instance.get_calls()) == before + 2


def test_the_certificate_is_renewed_while_idle_and_after_sleep(make_instance):
    grants = {"obtain": [{"tool": "probe", "op": "echo"}]}
    instance = make_instance(
        tools=[make_probe_config()], broker={"cert_ttl": "2s", "grant_ttl": "1s"}, manager=grants
    ).up()
    gateway = instance.boot_gateway("manager", "--harness", "none")
    directory, pid = AgentStateDirectory(gateway.dir), gateway.pid
    assert gateway.call("probe", "echo", {"text": "hi"}).ok
    first = directory.cert_path.read_text()
    wait_until(lambda: directory.cert_path.read_text() != first)

    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: time.time() > directory.read_enrolment().issued.expires)
    finally:
        os.kill(pid, signal.SIGCONT)

    assert gateway.call("probe", "echo", {"text": "hi"}).ok
    assert [row["outcome"] for row in get_audit_records(instance, "call", "echo")] == ["ok", "ok"]


def test_the_gateway_and_the_commands_load_no_heavy_library():
    code = "import sys, lever.agent.gateway.main, lever.agent.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"mcp", "jwt", "cryptography", "yaml"} & set(loaded)
