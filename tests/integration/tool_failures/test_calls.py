"""What a server may do during a call, on every transport and in both eras."""

import json
import time

import pytest

from lever.common.limits import MIB
from lever.common.limits.net import MAX_MESSAGE_BYTES
from lever.common.limits.processes import MAX_LOG_LINE_BYTES
from tests.support.checks import make_grant
from tests.support.client import ERAS, HANDSHAKE
from tests.support.fakes import (
    ALL_TOOLS,
    REMOTE_TOOLS,
    SERVED_TOOLS,
    STDIO_TOOLS,
    get_server_identity,
    is_tool_working,
    start_streaming_call,
)
from tests.support.waiting import wait_until

FIELDS = {
    "title": "Add",
    "inputSchema": {"type": "object", "properties": {"a": {"$ref": "#/definitions/a"}}, "definitions": {"a": {}}},
    "outputSchema": {"type": "object"},
    "annotations": {"readOnlyHint": False, "x": 1},
    "_meta": {"example.com/x": [1]},
}
REPRESENTATIVE_TOOLS = ["stdio-handshake", "served-stateless", "url-sse"]
for_all_tools = pytest.mark.parametrize("tool", ALL_TOOLS)


@pytest.fixture(scope="module")
def fakes(shared_fakes):
    for name in ALL_TOOLS:
        shared_fakes.add(name, {"pin": False}, noise="crlf", pages="two", fields=json.dumps(FIELDS))
    shared_fakes.config["workers"][0]["obtain"] = [make_grant(["echo", "granted"], name) for name in ALL_TOOLS]
    return shared_fakes.up()


@pytest.fixture(scope="module")
def manager(fakes):
    return fakes.manager


@for_all_tools
@pytest.mark.parametrize("era", ERAS)
def test_pages_are_joined_and_every_field_arrives(manager, tool, era):
    ops = manager.rpc(tool, "tools/list", era=era).result["tools"]
    assert ops[-1]["name"] == "whoami"
    assert {key: ops[0][key] for key in FIELDS} == FIELDS
    result = {"content": [], "structuredContent": {"n": 2**70}, "_meta": {"example.com/y": 1}, "novel": [None]}
    assert manager.call_with_token(tool, "raw", {"result": result}, era=era).result.items() >= result.items()


@for_all_tools
def test_a_large_response_arrives_whole(manager, tool):
    assert manager.call_with_token(tool, "big", {"size": 6 * MIB}).text == "x" * 6 * MIB


@pytest.mark.parametrize("tool", REPRESENTATIVE_TOOLS)
def test_a_response_past_the_limit_is_a_named_error(manager, tool):
    assert manager.call_with_token(tool, "big", {"size": MAX_MESSAGE_BYTES}).reason == "too_large"
    wait_until(lambda: is_tool_working(manager, tool))


@for_all_tools
def test_invalid_utf_8_is_replaced(manager, tool):
    assert manager.call_with_token(tool, "bad_bytes").text == "a\ufffd\ufffdz"


@pytest.mark.parametrize("tool", ["stdio-handshake", "served-stateless"])
def test_unterminated_stderr_line_is_truncated(fakes, manager, tool):
    assert manager.call_with_token(tool, "stderr", {"size": MIB}).text == "done"
    assert "[lever cut this line]" in fakes.read_log(tool)
    assert len(fakes.read_log(tool)) < 2 * MAX_LOG_LINE_BYTES


@for_all_tools
def test_clients_with_the_same_id_and_progress_token_get_their_own(fakes, manager, tool, tmp_path):
    calls = {}
    for say, era in zip("abc", (*ERAS, HANDSHAKE), strict=True):
        calls[say], progress = start_streaming_call(
            fakes.clone_client(manager), tool, "slow", {"until": str(tmp_path / say), "say": say}, era=era
        )
        assert (progress["progressToken"], progress["message"]) == ("p", say)
    for say in "cab":
        (tmp_path / say).touch()
        assert [event["result"]["content"][0]["text"] for event in calls[say].events()] == [say]


@for_all_tools
@pytest.mark.parametrize("failure_mode", ["hang up", "cancel"])
def test_the_server_is_notified_of_a_cancellation_by_its_own_id(fakes, manager, tool, failure_mode, tmp_path):
    reply, _ = start_streaming_call(manager, tool, "slow", {"until": str(tmp_path / "end")}, era=HANDSHAKE, id="mine")
    id = fakes.recorded_requests(tool, "slow")[-1]["id"]
    if failure_mode == "cancel":
        notification = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "mine"}}
        manager.post(f"/mcp/{tool}/", notification, manager.open_session(tool))
    else:
        reply.close_connection()
    if tool.endswith("stateless") and tool not in STDIO_TOOLS:
        wait_until(lambda: id in [entry["id"] for entry in fakes.recorded_requests(tool, "hung up")])
    else:
        wait_until(
            lambda: (
                id
                in [entry["params"]["requestId"] for entry in fakes.recorded_requests(tool, "notifications/cancelled")]
            )
        )
    (tmp_path / "end").touch()
    assert is_tool_working(manager, tool)


@for_all_tools
def test_progress_after_the_response_is_dropped(manager, tool):
    for op in ("late", "echo"):
        reply = manager.call_with_token(tool, op, meta={"progressToken": "p"})
        assert reply.ok
        assert b"progress" not in reply.body


@for_all_tools
def test_an_input_request_that_is_not_relayed_gets_a_response_without_the_agent(manager, tool):
    capabilities = {"io.modelcontextprotocol/clientCapabilities": {"roots": {}, "sampling": {}}}
    assert json.loads(manager.call_with_token(tool, "ask", {"method": "roots/list"}, meta=capabilities).text) == {
        "roots": []
    }
    reply = manager.call_with_token(tool, "ask", {"method": "sampling/createMessage"}, meta=capabilities)
    assert reply.reason == "no_input" if tool.endswith("stateless") else reply.text == "refused"


@pytest.fixture(scope="module")
def analyst(fakes):
    return fakes.enrol("analyst")


@for_all_tools
def test_a_new_op_is_listed_and_announced(manager, tool):
    stream = manager.rpc(tool, "subscriptions/listen", {"notifications": {"toolsListChanged": True}}, stream=True)
    next(stream.events())
    assert manager.call_with_token(tool, "add", {"names": ["granted", "other"]}).ok
    assert next(stream.events())["method"] == "notifications/tools/list_changed"
    assert {"granted", "other"} <= set(manager.ops(tool))
    assert manager.call_with_token(tool, "other").ok
    stream.close_connection()


def test_policy_applies_to_new_ops(manager, analyst):
    assert manager.call_with_token("url-stateless", "add", {"names": ["granted", "hidden"]}).ok
    wait_until(lambda: analyst.ops("url-stateless") == ["echo", "granted"])


@pytest.mark.parametrize(
    ("tool", "kind"),
    [("stdio-handshake", "junk"), ("stdio-stateless", "changed"), ("url-stateless", "log"), ("url-sse", "junk")],
)
def test_a_flood_starves_no_other_tool(fakes, manager, tool, kind, tmp_path):
    lists, start_time = len(fakes.recorded_requests(tool, "tools/list")), time.monotonic()
    reply, _ = start_streaming_call(manager, tool, "flood", {"kind": kind, "until": str(tmp_path / "end")})
    try:
        assert all(is_tool_working(manager, "served-handshake") for _ in range(100))
    finally:
        (tmp_path / "end").touch()
    if tool in STDIO_TOOLS:  # a socket holds far more of the flood than a pipe
        assert reply.text == "done"
    reply.close_connection()
    assert len(fakes.recorded_requests(tool, "tools/list")) - lists <= 2 * (7 + time.monotonic() - start_time)
    assert len(fakes.read_log(tool)) < MIB


@pytest.mark.parametrize("tool", [name for name in SERVED_TOOLS + REMOTE_TOOLS if name != "url-sse"])
def test_a_call_whose_connection_drops_is_never_sent_again(fakes, manager, tool):
    assert manager.call_with_token(tool, "drop").reason == "outcome_unknown"
    assert is_tool_working(manager, tool)
    assert len(fakes.recorded_requests(tool, "drop")) == 1


@pytest.mark.parametrize("tool", ["served-handshake", "external-handshake", "url-handshake"])
def test_a_lost_session_gets_a_new_handshake_and_one_resend(fakes, manager, tool):
    old = get_server_identity(manager, tool)["session"]
    assert manager.call_with_token(tool, "forget").ok
    before = len(fakes.recorded_requests(tool, "whoami"))
    assert get_server_identity(manager, tool)["session"] != old
    assert len(fakes.recorded_requests(tool, "whoami")) == before + 2


@pytest.mark.parametrize("tool", STDIO_TOOLS + SERVED_TOOLS)
def test_an_exit_fails_the_call_and_the_next_one_works(fakes, manager, tool):
    old = get_server_identity(manager, tool)["pid"]
    assert manager.call_with_token(tool, "exit").reason == "outcome_unknown"
    assert get_server_identity(manager, tool)["pid"] != old
    assert len(fakes.recorded_requests(tool, "exit")) == 1
    assert "exited with code 7" in fakes.read_log(tool)


@pytest.mark.parametrize("tool", STDIO_TOOLS)
def test_a_response_arrives_though_the_server_exits_right_after_it(manager, tool):
    assert manager.call_with_token(tool, "last_words").text == "done"
