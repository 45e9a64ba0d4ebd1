"""Agent identity, tool visibility and what tokens allow."""

import base64
import json

import pytest

from tests.support.checks import (
    assert_refused,
    assert_tool_not_called,
    decode_claims,
    get_last_audit_record,
    make_grant,
    make_worker,
    wait_for_audit_outcome,
)
from tests.support.client import ERAS
from tests.support.instance import make_probe_config
from tests.support.waiting import wait_until

ECHO_ARGUMENTS = {"text": "hi"}
READ_ARGUMENTS = {"table": "orders", "limit": 5}


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    return make_shared_instance(
        tools=[
            make_probe_config(
                operations=["echo", "read", "whoami", "big"], allowed_values={"table": ["orders", "users"]}
            )
        ],
        manager={
            "obtain": [make_grant(["echo", "whoami"]), make_grant("read", where={"limit": {"min": 1, "max": 10}})],
            "delegate": [make_grant("big", to=["intern"], where={"size": {"max": 8}})],
        },
        workers=[make_worker("analyst", obtain=[make_grant("*")]), make_worker("intern"), make_worker("outsider")],
    ).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


@pytest.fixture(scope="module")
def analyst(instance):
    return instance.enrol("analyst")


@pytest.fixture(scope="module")
def outsider(instance):
    return instance.enrol("outsider")


def encode_jwt_segment(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


def test_a_call_is_recorded_with_its_rule_and_token_id_but_never_the_token(instance, manager):
    token = manager.obtain_token("probe", "echo")
    assert manager.call("probe", "echo", ECHO_ARGUMENTS, token=token).text == "hi"
    assert wait_for_audit_outcome(instance, token) == ("ok", None)
    record = get_last_audit_record(instance)
    assert (record["agent"], record["tool"], record["op"]) == ("manager", "probe", "echo")
    assert record["ms"] > 0
    file, line = record["rule"].split(":")
    assert "tool: probe" in (instance.root / file).read_text().splitlines()[int(line) - 1]
    signature = token.split(".")[2].encode()
    assert not [path for path in instance.state.rglob("*") if path.is_file() and signature in path.read_bytes()]


def test_caller_identity_cannot_be_spoofed(instance, manager, analyst):
    spoofed = {"agent": "analyst", "folder": "/", "token": analyst.obtain_token("probe", "whoami")}
    meta = {"lever/call": spoofed, "agent": "analyst"}
    headers = dict.fromkeys(["Lever-Agent", "X-Lever-Caller", "X-Forwarded-User"], "analyst")
    observed = json.loads(manager.call_with_token("probe", "whoami", meta=meta, headers=headers).text)
    assert (observed["agent"], observed["folder"]) == ("manager", str(instance.root / "workspace"))
    assert_refused(instance, manager, "no_token", "whoami", meta=meta, headers=headers)


def test_token_requires_a_client_certificate(instance, manager):
    token, unauthenticated_client = manager.obtain_token("probe", "echo"), instance.make_unauthenticated_client()
    with assert_tool_not_called(instance):
        assert unauthenticated_client.call("probe", "echo", ECHO_ARGUMENTS, token=token).reason == "not_enrolled"
        assert unauthenticated_client.rpc("probe", "tools/list").reason == "not_enrolled"
        assert unauthenticated_client.post("/tokens", make_grant("echo")).reason == "not_enrolled"


def test_token_is_bound_to_its_agent(instance, manager, analyst):
    token = manager.obtain_token("probe", "echo")
    assert manager.call("probe", "echo", ECHO_ARGUMENTS, token=token).ok
    assert analyst.call_with_token("probe", "echo", ECHO_ARGUMENTS).ok
    assert (
        assert_refused(instance, analyst, "wrong_agent", "echo", ECHO_ARGUMENTS, token=token)["token_id"]
        == decode_claims(token)["jti"]
    )


def test_a_token_is_for_one_op_and_only_the_broker_signs_one(instance, manager):
    token = manager.obtain_token("probe", "echo")
    assert manager.call("probe", "echo", ECHO_ARGUMENTS, token=token).ok
    assert_refused(instance, manager, "bad_token", "whoami", token=token)
    head, body, signature = token.split(".")
    longer = encode_jwt_segment(decode_claims(token) | {"exp": decode_claims(token)["exp"] + 1})
    for forged in (f"{head}.{longer}.{signature}", f"{encode_jwt_segment({'alg': 'none'})}.{body}."):
        assert_refused(instance, manager, "bad_token", "echo", ECHO_ARGUMENTS, token=forged)


def test_a_token_that_has_worked_still_expires(instance, manager):
    token = manager.obtain_token("probe", "echo", ttl=2)
    assert manager.call("probe", "echo", ECHO_ARGUMENTS, token=token).ok
    wait_until(lambda: not manager.call("probe", "echo", ECHO_ARGUMENTS, token=token).ok)
    assert_refused(instance, manager, "expired", "echo", ECHO_ARGUMENTS, token=token)


@pytest.mark.parametrize("era", ERAS)
def test_a_list_has_only_the_enabled_ops_that_the_agent_may_use(manager, analyst, era):
    assert analyst.ops("probe", era=era) == ["big", "echo", "read", "whoami"]
    assert manager.ops("probe", era=era) == ["echo", "read", "whoami"]


def test_a_tool_with_no_grant_looks_like_one_that_does_not_exist(instance, outsider):
    for method in ("tools/list", "server/discover"):
        hidden, missing = outsider.rpc("probe", method), outsider.rpc("ghost", method)
        assert hidden.reason == "no_grant"
        assert (hidden.status, hidden.body) == (missing.status, missing.body)
    assert outsider.request_tokens("probe", "echo").refusal == outsider.request_tokens("ghost", "echo").refusal
    assert outsider.request("GET", "/grants").json["tools"] == []
    assert_refused(instance, outsider, "no_grant", "echo", ECHO_ARGUMENTS)
    assert_refused(instance, outsider, "no_grant", "echo", ECHO_ARGUMENTS, tool="ghost")


def test_wildcard_grant_excludes_disabled_ops(instance, analyst):
    assert analyst.call_with_token("probe", "big", {"size": 1}).ok
    assert analyst.request_tokens("probe", "refuse").reason == "no_grant"
    assert_refused(instance, analyst, "no_grant", "refuse")


@pytest.mark.parametrize(
    "arguments",
    [
        READ_ARGUMENTS | {"limit": 11},
        READ_ARGUMENTS | {"limit": True},
        READ_ARGUMENTS | {"table": ["orders", "secrets"]},
        {"table": "orders"},
        {"Table": "orders", "limit": 5},
    ],
    ids=json.dumps,
)
def test_grant_rules_apply_to_an_unrestricted_token(instance, manager, arguments):
    token = manager.obtain_token("probe", "read")
    assert manager.call("probe", "read", READ_ARGUMENTS, token=token).text == "rows of orders"
    assert_refused(instance, manager, "argument_not_allowed", "read", arguments, token=token)


def test_allowed_values_bind_a_grant_with_no_rules(instance, analyst):
    token = analyst.obtain_token("probe", "read")
    assert analyst.call("probe", "read", {"table": "users"}, token=token).ok
    assert_refused(instance, analyst, "argument_not_allowed", "read", {"table": "secrets"}, token=token)


def test_requested_rules_only_narrow_a_token(instance, manager):
    token = manager.obtain_token(
        "probe", "read", where={"table": ["orders", "secrets"], "limit": {"max": 99}}, ttl=10**6
    )
    assert decode_claims(token)["exp"] <= decode_claims(manager.obtain_token("probe", "read"))["exp"]
    assert manager.call("probe", "read", READ_ARGUMENTS, token=token).ok
    for change in ({"table": "users"}, {"table": "secrets"}, {"limit": 50}):
        assert_refused(instance, manager, "argument_not_allowed", "read", READ_ARGUMENTS | change, token=token)


@pytest.fixture(scope="module")
def intern(instance):
    intern = instance.enrol("intern")
    assert intern.request_tokens("probe", "big").reason == "no_grant"  # before any delegation
    return intern


@pytest.fixture
def delegated_token(manager, intern):
    return manager.delegate("probe", "big", intern.name, where={"size": {"max": 99}}).json["token"]


def test_delegated_call_runs_as_the_recipient(instance, intern, delegated_token):
    assert intern.call("probe", "big", {"size": 3}, token=delegated_token).text == "xxx"
    assert instance.get_calls()[-1]["agent"] == "intern"


def test_delegated_token_cannot_exceed_the_delegate_grant(instance, intern, delegated_token):
    record = assert_refused(instance, intern, "argument_not_allowed", "big", {"size": 9}, token=delegated_token)
    assert record["by"] == "manager"


def test_recipient_cannot_delegate_further(intern, delegated_token):
    assert intern.delegate("probe", "big", "outsider").reason == "no_grant"


@pytest.mark.parametrize(("op", "recipient"), [("big", "outsider"), ("echo", "intern")])
def test_delegation_requires_a_grant_for_the_op_and_recipient(manager, op, recipient):
    assert manager.delegate("probe", op, recipient).reason == "no_grant"


def test_delegate_grant_does_not_allow_obtaining(manager, delegated_token):
    assert manager.request_tokens("probe", "big").reason == "no_grant"


def test_delegated_token_is_bound_to_the_recipient(instance, manager, outsider, delegated_token):
    with assert_tool_not_called(instance):
        for agent in (manager, outsider):
            assert agent.call("probe", "big", {"size": 3}, token=delegated_token).reason == "wrong_agent"
