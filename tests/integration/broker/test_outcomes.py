"""The audit outcome is what happened, whatever text a server or an agent sends."""

import asyncio
import contextlib
import json
import time

import pytest

from lever.common.errors import Reason, Refusal
from lever.common.limits.store import MAX_ACTIVE_DELEGATIONS
from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import JsonRpcMessage
from lever.protocol.mcp import constants
from lever.protocol.mcp.request import McpRequest
from lever.store.database import open_database, transaction
from lever.store.state_paths import StatePaths
from lever.upstream.mcp.stateless_client import StatelessClient
from lever.upstream.mcp.transport.base import HttpRejectedError, RequestNotSentError, UpstreamError
from tests.integration.approvals.helpers import call_admin
from tests.integration.mcp.peers import CLIENT_CAPABILITIES, McpClient, build_next_round_params, make_server_config
from tests.support.checks import make_grant, make_worker
from tests.support.client import STATELESS
from tests.support.instance import make_probe_config
from tests.support.outcomes import wait_for_last_outcome
from tests.support.scripted_model import KEY, RawResponse, ScriptedModel
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def provider():
    with ScriptedModel() as provider:
        yield provider


@pytest.fixture(scope="module")
def instance(make_shared_instance, provider, tmp_path_factory):
    obtain = [
        make_grant("*"),
        make_grant("raw", "new"),
        make_grant("ask", "new", limit="1/day"),
        make_grant("infer", "claude", record=True),
    ]
    return make_shared_instance(
        tools=[make_probe_config(), make_server_config("new")],
        broker={"models": [provider.make_config_entry("claude", "anthropic", tmp_path_factory.mktemp("keys"))]},
        manager={"obtain": obtain, "delegate": [make_grant("echo", to=["analyst"])]},
        workers=[make_worker("analyst")],
    ).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


@pytest.fixture(scope="module")
def gateway(instance):
    return instance.boot_gateway("manager", "--harness", "none")


def test_captool_refusal_is_refused(instance, manager):
    assert manager.call_with_token("probe", "refuse").reason == "tool_refused"
    assert wait_for_last_outcome(instance) == ("refused", "tool_refused")


def test_server_cannot_imitate_a_refusal(instance, manager):
    imitation = constants.build_refusal_result(Refusal(Reason.TOOL_REFUSED, "No."))
    assert manager.call_with_token("new", "raw", imitation).reason == "tool_refused"
    assert wait_for_last_outcome(instance) == ("error", None)


def test_agent_cannot_imitate_a_refusal_through_a_captool(instance, manager):
    imitation = json.dumps(Refusal(Reason.TOOL_REFUSED, "No.").to_json())
    assert manager.call_with_token("probe", "echo", {"text": imitation}).text == imitation
    assert wait_for_last_outcome(instance) == ("ok", None)


def test_unsent_later_round_is_outcome_unknown_and_stays_charged(instance, gateway):
    client, arguments = McpClient(gateway, "new", STATELESS, CLIENT_CAPABILITIES), {"rounds": [["elicitation"]]}
    second_round = build_next_round_params(client.call("ask", arguments).result)
    call_admin(instance, "disconnect", tool="new")
    try:
        assert client.call("ask", arguments, second_round).reason == "outcome_unknown"
        assert wait_for_last_outcome(instance) == ("error", "outcome_unknown")
        assert client.call("ask", arguments, {"requestState": "forged"}).reason == "unavailable"
    finally:
        call_admin(instance, "connect", tool="new")
    assert client.call("ask", arguments).reason == "over_limit"


@pytest.mark.parametrize("error", [RequestNotSentError("connection closed"), HttpRejectedError(429, "HTTP 429")])
def test_unsent_round_of_a_handshake_client_is_outcome_unknown(error):
    class FailingChannel:
        def __init__(self):
            self.closed = asyncio.get_running_loop().create_future()

        async def request(self, method, params, sink):
            if "requestState" in params:
                raise error
            return JsonRpcMessage(
                result=jsonrpc.decode_fields(jsonrpc.encode_raw({"resultType": "input_required", "requestState": "1"}))
            )

    class FakeCaller:
        agent, directory = "manager", ""
        request = McpRequest(jsonrpc.encode_raw(1), "tools/call", {}, {}, {}, False, {}, None, "echo")

    async def call():
        await StatelessClient(FailingChannel(), frozenset(), {}).call(FakeCaller())

    with pytest.raises(UpstreamError) as raised:
        asyncio.run(call())
    assert raised.value.reason is Reason.OUTCOME_UNKNOWN


def test_refused_delegation_has_no_ok_record(instance, manager):
    rows = [(str(index), time.time() + 60) for index in range(MAX_ACTIVE_DELEGATIONS)]
    with contextlib.closing(open_database(StatePaths(instance.state))) as db:
        with transaction(db):
            db.executemany("INSERT INTO delegations VALUES (?, 'other', 'manager', ?, x'')", rows)
        reply = manager.delegate("probe", "echo", "analyst")
        db.execute("DELETE FROM delegations")
    assert reply.reason == "over_limit"
    assert [record["outcome"] for record in instance.read_audit_records("--action", "delegate")] == ["refused"]


def read_evidence(instance, conversation):
    [record] = call_admin(instance, "evidence", conversation=conversation)["records"]
    return record


def test_model_request_is_recorded_with_its_key_masked(instance, gateway, provider):
    provider.script = lambda recorded_request: f"The key is {KEY}."
    body = {"model": "small", "messages": [{"role": "user", "content": "Hello"}]}
    reply = gateway.post("/models/claude/v1/messages", body, {"Lever-Conversation": "complete"})

    record = read_evidence(instance, "complete")
    assert (record["tool"], record["op"], record["outcome"]) == ("claude", "infer", "ok")
    assert json.loads(record["arguments"]) == {"path": "/v1/messages", "body": body}
    assert json.loads(record["answer"]) == {"status": 200, "body": reply.body.decode(), "truncated": False}
    assert KEY not in record["answer"]


def test_model_response_is_recorded_although_the_agent_disconnects(instance, gateway, provider):
    def generate_events():
        yield b'data: {"n": 1}\n\n'
        wait_until(lambda: read_evidence(instance, "partial")["outcome"] != "started")

    provider.script = lambda recorded_request: RawResponse(generate_events())
    headers = {"Lever-Conversation": "partial"}
    reply = gateway.post("/models/claude/v1/messages", {"model": "small", "stream": True}, headers, stream=True)
    assert next(reply.events()) == {"n": 1}
    reply.close_connection()

    response = wait_until(lambda: read_evidence(instance, "partial")["answer"])
    assert json.loads(response)["body"] == 'data: {"n": 1}\n\n'
