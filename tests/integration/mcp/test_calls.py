"""What goes with a call, between any two eras: greeting, progress, cancellation, logs, list changes and headers."""

import asyncio
import json

import mcp
import pytest

from tests.integration.mcp.peers import (
    INPUT_RESPONSES,
    McpClient,
    get_op_output,
    make_unique_key,
    read_journal,
    wait_for_journal_entry,
)
from tests.support.client import HANDSHAKE, STATELESS, build_mcp_request


def test_instructions_pass_and_only_what_is_relayed_is_advertised(manager, tool, era):
    client = McpClient(manager, tool, era)
    server_metadata = client.send("server/discover").result if era == STATELESS else client.server_metadata
    assert server_metadata["instructions"] == "Read before you write."
    assert set(server_metadata["capabilities"]) == {"tools", "resources", "prompts", "completions", "logging"}


def test_progress_uses_the_clients_progress_token(manager, tool, era):
    reply = McpClient(manager, tool, era).call("emit", {"progress": [0, 0.5, 2]}, {"_meta": {"progressToken": "mine"}})
    *progress, last = reply.events()
    assert [entry["params"] for entry in progress] == [{"progressToken": "mine", "progress": n} for n in (0, 0.5, 2)]
    assert get_op_output(last) == "done"


def test_each_client_gets_the_logs_of_its_own_level(manager, tool, era):
    quiet, verbose_client = McpClient(manager, tool, era), McpClient(manager, tool, era)
    levels = {"logs": ["debug", "warning", "error"]}
    assert quiet.logs(quiet.call("emit", levels)) == ([] if era == STATELESS else levels["logs"])
    quiet.set_level("error")
    verbose_client.set_level("info")
    assert quiet.logs(quiet.call("emit", levels)) == ["error"]
    assert verbose_client.logs(verbose_client.call("emit", levels)) == ["warning", "error"]


def test_changed_lists_are_announced(manager, tool, era):
    client, name = McpClient(manager, tool, era), make_unique_key()
    _, events = client.listen()
    assert client.call("grow", {"name": name}).ok
    assert next(events)["method"] == "notifications/tools/list_changed"
    assert name in [op["name"] for op in client.send("tools/list").result["tools"]]
    for kind in ("prompts", "resources"):
        assert client.call("emit", {"changed": [kind]}).ok
        assert next(events)["method"] == f"notifications/{kind}/list_changed"
    client.stream.close_connection()


def test_a_cancellation_ends_one_of_two_calls_with_the_same_id(instance, manager, tool, era, background):
    cancelled_call, remaining = McpClient(manager, tool, era), McpClient(manager, tool, era)
    gone, retained = make_unique_key(), make_unique_key()
    other = background(remaining.call, "hold", {"key": retained}, id=7)
    wait_for_journal_entry(instance, tool, f'"{retained}"')
    body, headers = build_mcp_request("tools/call", {"name": "hold", "arguments": {"key": gone}}, era=era, id=7)
    connection = manager._connect()
    connection.request(
        "POST", manager._url_parts.path + cancelled_call.path, json.dumps(body), headers | cancelled_call.headers
    )
    [call] = wait_for_journal_entry(instance, tool, f'"{gone}"')

    if era == STATELESS:
        connection.close()
    else:
        cancelled_call.post(method="notifications/cancelled", params={"requestId": 7})
        assert b"data:" not in connection.getresponse().read()
        connection.close()

    assert wait_for_journal_entry(instance, tool, f'"requestId":{call["id"]},')
    assert remaining.call("free", {"key": retained}).ok
    assert (other.result().json["id"], get_op_output(other.result().json)) == (7, retained)


def test_content_that_is_no_object_is_wrapped_for_a_handshake_client(manager, era):
    client = McpClient(manager, "new", era)
    [schema] = [op["outputSchema"] for op in client.send("tools/list").result["tools"] if op["name"] == "numbers"]
    content = client.call("numbers").result["structuredContent"]
    if era == STATELESS:
        assert (schema, content) == ({"type": "array"}, [1, 2])
    else:
        assert (schema["properties"], content) == ({"result": {"type": "array"}}, {"result": [1, 2]})
    assert client.call("raw", {"content": [], "structuredContent": {"a": 1}}).result["structuredContent"] == {"a": 1}


@pytest.mark.parametrize("revision", ["2025-03-26", "2025-06-18"])
def test_an_old_client_needs_no_version_header(manager, tool, revision):
    client = McpClient(manager, tool, revision)
    client.headers["MCP-Protocol-Version"] = None
    assert client.server_metadata["protocolVersion"] == revision
    assert client.send("ping").result == {}
    assert client.call("route", {"to": "x"}).result == {"content": [{"type": "text", "text": '{"to": "x"}'}]}


def test_a_mirrored_header_must_agree_with_its_argument(instance, manager, era):
    client, key = McpClient(manager, "new", era), make_unique_key()
    assert client.call("route", {"to": "a"}, headers={"Mcp-Param-To": "a"}).ok
    assert client.call("route", {"to": "é"}, headers={"Mcp-Param-To": "=?base64?w6k=?="}).ok
    assert client.call("route", {"to": "a"}).ok == (era == HANDSHAKE)
    for arguments in ({"to": key}, {"other": key}):
        assert client.call("route", arguments, headers={"Mcp-Param-To": "a"}).json["error"]["code"] == -32020
    assert read_journal(instance, "new", f'"{key}"') == []


@pytest.mark.parametrize("mode", ["legacy", STATELESS])
def test_the_official_client_reads_and_responds(manager, tool, mode):
    async def elicit(context, params):
        return mcp.types.ElicitResult(**INPUT_RESPONSES["elicitation"])

    async def use():
        async with mcp.Client(manager.info["tools"][tool], mode=mode, elicitation_callback=elicit) as client:
            assert len((await client.list_resources()).resources) == 5
            assert (await client.read_resource("doc://open/a")).contents[0].text == "words"
            assert (await client.get_prompt("open")).description == "open"
            if tool == "new":
                content = (await client.call_tool("numbers")).structured_content
                assert content == ([1, 2] if mode == STATELESS else {"result": [1, 2]})
            return await client.call_tool("ask", {"rounds": [["elicitation"]] * 2})

    assert json.loads(asyncio.run(use()).content[0].text) == [{"elicitation": INPUT_RESPONSES["elicitation"]}] * 2
