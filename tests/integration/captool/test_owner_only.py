"""No grant reaches an owner-only op, and the tool does not rely on the broker for that."""

import json
import sys

import pytest

from lever.captool import Audio
from lever.captool.testing import OWNER_CALLER_NAME, Client
from tests.integration.captool import owner_only_tool
from tests.support.checks import make_worker
from tests.support.client import ERAS

TUNE_ARGUMENTS = {"tune": "greensleeves"}
GRANT_VARIANTS = {  # a tool's keys, and the ops of its grants
    "star": ({}, "*"),
    "named": ({"operations": ["count", "hum"]}, ["count", "hum"]),
    "coarse": ({"gate": "coarse"}, "*"),
    "unpinned": ({"gate": "coarse", "pin": False}, "*"),
}


def make_tool_config(name, **keys):
    return {"name": name, "command": [sys.executable, owner_only_tool.__file__], "transport": "captool", **keys}


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    tools = [make_tool_config(name, **keys) for name, (keys, _) in GRANT_VARIANTS.items()]
    tools.append(make_tool_config("late", gate="coarse", pin=False, autostart=False))
    grants = [{"tool": name, "op": ops} for name, (_, ops) in GRANT_VARIANTS.items()]
    manager = {
        "obtain": [*grants, {"tool": "late", "op": "*"}],
        "delegate": [grant | {"to": ["helper"]} for grant in grants],
        "routing": {},
    }
    return make_shared_instance(tools=tools, manager=manager, workers=[make_worker("helper")]).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


@pytest.fixture(scope="module")
def gateway(instance):
    return instance.boot_gateway("manager")


@pytest.mark.parametrize("name", GRANT_VARIANTS)
def test_no_grant_lists_it_or_gives_a_token(manager, name):
    for era in ERAS:
        assert manager.ops(name, era=era) == ["count"]
        assert b"hum" not in manager.rpc(name, "tools/list", era=era).body
    assert manager.request_tokens(name, "hum").reason == "no_grant"
    assert manager.delegate(name, "count", "helper").ok
    assert manager.delegate(name, "hum", "helper").reason == "no_grant"
    assert manager.call(name, "hum", TUNE_ARGUMENTS).reason == "no_grant"
    assert not manager.call(name, "hum", TUNE_ARGUMENTS, token=manager.obtain_token(name, "count")).ok
    assert json.loads(manager.call_with_token(name, "count").text) == {"heard": 0, "for_owner": False}


@pytest.mark.parametrize("name", GRANT_VARIANTS)
def test_the_aggregate_endpoint_does_not_reach_it(gateway, name):
    assert not [op for op in gateway.ops(None) if "hum" in op]
    assert gateway.call(None, f"{name}__hum", TUNE_ARGUMENTS).reason == "no_grant"
    assert (
        gateway.call(None, "call_capability", {"name": f"{name}__hum", "arguments": TUNE_ARGUMENTS}).reason
        == "no_grant"
    )
    assert "hum" not in gateway.call(None, "lever__grants").text
    assert json.loads(gateway.call(None, "call_capability", {"name": f"{name}__count"}).text)["heard"] == 0


def test_the_owner_calls_it_and_a_token_from_before_the_first_list_does_not(instance, manager):
    early = manager.obtain_token("late", "hum")
    instance.run_lever("connect", "late")
    assert manager.call("late", "hum", TUNE_ARGUMENTS, token=early).reason == "no_grant"

    assert "audio/wav" in instance.run_lever("call", "late", "hum", json.dumps(TUNE_ARGUMENTS), "--yes").stdout

    assert json.loads(manager.call_with_token("late", "count").text)["heard"] == 1
    records = instance.read_audit_records()
    assert [(entry["op"], entry["outcome"]) for entry in records if entry["agent"] == OWNER_CALLER_NAME] == [
        ("hum", "ok")
    ]
    assert TUNE_ARGUMENTS["tune"] not in json.dumps(records)


def test_the_tool_itself_refuses_an_agents_valid_token():
    with Client(owner_only_tool.tool) as agent, Client(owner_only_tool.tool, agent=OWNER_CALLER_NAME) as owner:
        assert list(agent.ops()) == ["count"]
        assert agent.call("hum", TUNE_ARGUMENTS).reason == "no_grant"
        assert (
            agent.call("hum", TUNE_ARGUMENTS, token=agent.token("hum", agent=OWNER_CALLER_NAME)).reason == "wrong_agent"
        )
        assert owner.call("count").value == {"heard": 0, "for_owner": True}
        assert owner.call("hum", TUNE_ARGUMENTS).audio == Audio(b"greensleeves", "audio/wav")
