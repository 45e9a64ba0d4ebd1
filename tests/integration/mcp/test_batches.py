"""JSON-RPC batches of MCP 2025-03-26, through the gateway."""

import json

import pytest

from lever.common.limits.calls import MAX_BATCH_MESSAGES
from tests.integration.mcp.peers import McpClient, get_op_output, make_unique_key, read_journal, wait_for_journal_entry
from tests.support.client import HANDSHAKE
from tests.support.waiting import wait_until

BATCHING_VERSION = "2025-03-26"
NOTIFICATION = {"jsonrpc": "2.0", "method": "notifications/initialized"}


def build_message(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def build_call(id, op, **arguments):
    return build_message(id, "tools/call", name=op, arguments=arguments)


def send_batch(client, batch, **options):
    return client.gateway.post(client.path, batch, client.headers, **options)


def index_by_id(reply):
    return {entry["id"]: entry for entry in reply.events()}


def test_each_message_is_checked_and_audited_by_itself(instance, reader, tool):
    client, key = McpClient(reader, tool, BATCHING_VERSION), make_unique_key()
    client.headers["Lever-Turn"] = key
    reads = [build_message(name, "resources/read", uri=f"doc://{name}/a", note=key) for name in ("open", "closed")]

    responses = index_by_id(
        send_batch(client, [build_call(1, "emit"), NOTIFICATION, build_call(2, "route", to=key), *reads])
    )

    assert len(responses) == 4
    assert get_op_output(responses[1]) == "done"
    assert get_op_output(responses[2])["reason"] == "no_grant"
    assert responses["open"]["result"]["contents"][0]["text"] == "words"
    assert responses["closed"]["error"]["data"]["reason"] == "argument_not_allowed"
    assert [entry["params"]["uri"] for entry in read_journal(instance, tool, f'"{key}"')] == ["doc://open/a"]

    def outcomes():
        return sorted(str(row["outcome"]) for row in instance.read_audit_records("--turn", key))

    assert wait_until(lambda: outcomes() == ["ok", "ok", "refused", "refused"])


def test_progress_and_quick_responses_do_not_wait_for_a_slow_one(instance, manager, tool):
    client, key = McpClient(manager, tool, BATCHING_VERSION), make_unique_key()
    reporting = build_call(2, "emit", progress=[1])
    reporting["params"]["_meta"] = {"progressToken": "mine"}
    events = send_batch(client, [build_call(1, "hold", key=key), reporting], stream=True).events()
    assert next(events)["params"] == {"progressToken": "mine", "progress": 1}
    assert next(events)["id"] == 2

    wait_for_journal_entry(instance, tool, f'"{key}"')
    client.call("free", {"key": key}, id=3)

    assert [(entry["id"], get_op_output(entry)) for entry in events] == [(1, key)]


def test_disconnecting_cancels_every_call(instance, manager):
    client, keys = McpClient(manager, "old", BATCHING_VERSION), [make_unique_key(), make_unique_key()]
    reply = send_batch(
        client, [build_message(0, "ping"), *(build_call(key, "hold", key=key) for key in keys)], stream=True
    )
    ids = {wait_for_journal_entry(instance, "old", f'"{key}"')[0]["id"] for key in keys}

    reply.close_connection()

    assert wait_until(
        lambda: ids <= {entry["params"]["requestId"] for entry in read_journal(instance, "old", "/cancelled")}
    )


def test_a_full_batch_gets_a_response_whole(manager):
    batch = [build_call(id, "route", to=str(id)) for id in range(MAX_BATCH_MESSAGES)]
    responses = index_by_id(
        send_batch(McpClient(manager, "old", BATCHING_VERSION), b"\r\n " + json.dumps(batch).encode())
    )
    assert {id: get_op_output(entry) for id, entry in responses.items()} == {
        id: {"to": str(id)} for id in range(MAX_BATCH_MESSAGES)
    }


def test_a_bad_message_gets_its_error_and_the_others_their_responses(instance, manager):
    key = make_unique_key()
    twice = json.dumps(build_call(2, "route", to=key)).replace('"to"', '"to": "x", "to"')
    batch = f"[{json.dumps(build_message(1, 'ping'))}, {twice}, [{json.dumps(build_call(3, 'route', to=key))}]]"
    responses = index_by_id(send_batch(McpClient(manager, "old", BATCHING_VERSION), batch.encode()))
    assert responses.pop(1)["result"] == {}
    assert {id: entry["error"]["code"] for id, entry in responses.items()} == {2: -32700, None: -32600}
    assert read_journal(instance, "old", f'"{key}"') == []


@pytest.mark.parametrize(
    ("batch", "status"), [([NOTIFICATION, NOTIFICATION], 202), ([NOTIFICATION, 1], 400), ([], 400)]
)
def test_without_a_request_the_status_is_the_response(manager, batch, status):
    assert send_batch(McpClient(manager, "old", BATCHING_VERSION), batch).status == status


def test_an_ended_session_is_still_a_404(manager):
    client, batch = McpClient(manager, "old", BATCHING_VERSION), [build_message(1, "ping"), build_message(2, "ping")]
    assert index_by_id(send_batch(client, batch)).keys() == {1, 2}
    manager.request("DELETE", client.path, None, client.headers)
    assert send_batch(client, batch).status == 404


@pytest.mark.parametrize(
    ("revision", "others"),
    [
        (HANDSHAKE, []),
        (BATCHING_VERSION, [NOTIFICATION] * MAX_BATCH_MESSAGES),
        (BATCHING_VERSION, [build_message(2, "initialize")]),
    ],
)
def test_invalid_batch_is_refused_with_a_reason(instance, manager, revision, others):
    client, key = McpClient(manager, "old", revision), make_unique_key()
    client.headers["MCP-Protocol-Version"] = revision
    reply = send_batch(client, [build_call(1, "route", to=key), *others])
    assert (reply.status, reply.json["error"]["code"]) == (400, -32600)
    assert "Only the gateway accepts a batch" in reply.json["error"]["message"]
    assert read_journal(instance, "old", f'"{key}"') == []
