"""The requests that the broker accepts on an MCP endpoint, in both eras."""

import json

import pytest

from tests.support.checks import assert_tool_not_called, get_last_audit_record, make_grant, make_worker
from tests.support.client import ERAS, HANDSHAKE, STATELESS, build_mcp_request
from tests.support.instance import make_probe_config

ECHO_ARGUMENTS = {"text": "hi"}
ECHO_PARAMS = {"name": "echo", "arguments": ECHO_ARGUMENTS}


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    return make_shared_instance(
        tools=[make_probe_config(), make_probe_config("other")],
        manager={"obtain": [make_grant("*"), make_grant("echo", "other")]},
        workers=[make_worker("analyst", obtain=[make_grant("echo")])],
    ).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


def build_echo_request(agent, era=STATELESS):
    body, headers = build_mcp_request("tools/call", ECHO_PARAMS, era=era)
    session = {} if era == STATELESS else agent.open_session("probe")
    return json.dumps(body).encode(), headers | session | {"Lever-Capability": agent.obtain_token("probe", "echo")}


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("path", ["/mcp/probe", "/mcp/probe/"])
def test_both_eras_are_served_with_and_without_the_slash(manager, era, path):
    reply = manager.post(path, *build_echo_request(manager, era))
    assert (reply.status, reply.text) == (200, "hi")
    assert reply.result.get("resultType") == ("complete" if era == STATELESS else None)


@pytest.mark.parametrize("id", [0, "1", 2**64 + 1, "é"])
def test_request_id_is_echoed_unchanged(manager, id):
    assert manager.call_with_token("probe", "echo", ECHO_ARGUMENTS, id=id).json["id"] == id


def test_a_token_may_travel_as_an_argument_which_the_tool_does_not_get(instance, manager):
    assert (
        manager.call("probe", "echo", ECHO_ARGUMENTS | {"_capability": manager.obtain_token("probe", "echo")}).text
        == "hi"
    )
    assert instance.get_calls()[-1]["arguments"] == ECHO_ARGUMENTS


@pytest.mark.parametrize(
    ("before", "extra", "code"),
    [
        (b'"text"', b'"text": "no"', -32700),
        (b'"text"', rb'"t\u0065xt": "no"', -32700),
        (b'"text"', b'"deep": [{"a": 1, "a": 2}]', -32700),
        (b'"name": "echo"', b'"name": "crash"', -32700),
        (b'"method"', b'"method": "tools/list"', -32700),
        (b'"text"', b'"TEXT": "no"', -32600),
        (b'"name": "echo"', b'"Name": "crash"', -32600),
        (b'"arguments"', '"argumentſ": {}'.encode(), -32600),
        (b'"method"', b'"Params": {}', -32600),
    ],
)
def test_a_message_with_two_readings_is_refused(instance, manager, before, extra, code):
    body, headers = build_echo_request(manager)
    assert manager.post("/mcp/probe/", body, headers).ok
    with assert_tool_not_called(instance):
        reply = manager.post("/mcp/probe/", body.replace(before, extra + b", " + before), headers)
        record = get_last_audit_record(instance)
    assert (reply.status, reply.json["error"]["code"]) == (400, code)
    assert (record["agent"], record["outcome"], record["reason"]) == ("manager", "refused", "bad_request")


@pytest.mark.parametrize(
    ("era", "change"),
    [
        *((era, change) for era in ERAS for change in ({"Mcp-Name": "read"}, {"Mcp-Method": "tools/list"})),
        (STATELESS, {"Mcp-Name": None}),
        (STATELESS, {"Mcp-Method": None}),
        (STATELESS, {"MCP-Protocol-Version": HANDSHAKE}),
    ],
    ids=str,
)
def test_routing_headers_must_agree_with_the_body(instance, manager, era, change):
    body, headers = build_echo_request(manager, era)
    assert manager.post("/mcp/probe/", body, headers).ok
    with assert_tool_not_called(instance):
        reply = manager.post("/mcp/probe/", body, headers | change)
    assert (reply.status, reply.json["error"]["code"]) == (400, -32020)


def test_a_batch_a_call_with_no_id_and_a_web_page_run_nothing(instance, manager):
    body, headers = build_echo_request(manager)
    with assert_tool_not_called(instance):
        assert manager.post("/mcp/probe/", b"[%b]" % body, headers).status == 400
        assert manager.post("/mcp/probe/", body.replace(b'"id": 1, ', b""), headers).status == 202
        assert manager.post("/mcp/probe/", body, headers | {"Origin": "https://example.com"}).status == 403
        assert get_last_audit_record(instance)["outcome"] == "refused"


@pytest.mark.parametrize(("era", "status"), [(STATELESS, 404), (HANDSHAKE, 200)])
@pytest.mark.parametrize("method", ["tools/run", "Tools/Call", "sampling/createMessage"])
def test_an_unknown_method_does_not_pass(instance, manager, method, era, status):
    with assert_tool_not_called(instance):
        reply = manager.rpc("probe", method, ECHO_PARAMS, token=manager.obtain_token("probe", "echo"), era=era)
    assert (reply.status, reply.json["error"]["code"]) == (status, -32601)


def test_a_session_belongs_to_one_agent_and_one_tool_until_it_is_ended(instance):
    manager, analyst = instance.enrol("manager"), instance.enrol("analyst")
    session = manager.open_session("probe")
    for agent, tool in ((analyst, "probe"), (manager, "other")):
        assert agent.call_with_token(tool, "echo", ECHO_ARGUMENTS, era=HANDSHAKE).ok
        before = instance.get_calls(tool)
        assert agent.call_with_token(tool, "echo", ECHO_ARGUMENTS, era=HANDSHAKE, headers=session).status == 404
        assert agent.request("DELETE", f"/mcp/{tool}/", headers=session).status == 404
        assert instance.get_calls(tool) == before
    assert manager.call_with_token("probe", "echo", ECHO_ARGUMENTS, era=HANDSHAKE).ok
    assert manager.request("DELETE", "/mcp/probe/", headers=session).status == 200
    with assert_tool_not_called(instance):
        assert manager.call_with_token("probe", "echo", ECHO_ARGUMENTS, era=HANDSHAKE).status == 404
