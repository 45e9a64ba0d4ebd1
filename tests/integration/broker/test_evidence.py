"""Recorded calls are stored unchanged, and a replay returns them without calling the tool."""

import contextlib
import json
import stat

import pytest

from lever.common.errors import LeverError
from tests.support.checks import make_grant
from tests.support.client import ERAS, HANDSHAKE, build_mcp_request
from tests.support.fakes import FakeServerInstance, start_streaming_call
from tests.support.waiting import wait_until

STATELESS_TOOL, HANDSHAKE_TOOL, UNRECORDED_TOOL = "stdio-stateless", "stdio-handshake", "stdio-stateless-plain"
KEY = "sk-0123456789abcdef"


def make_recording_instance(root):
    fakes = (
        FakeServerInstance(root)
        .add(STATELESS_TOOL, {"env": {"FAKE_KEY": KEY}, "relay": ["roots"]})
        .add(HANDSHAKE_TOOL, {"relay": ["roots"]})
    )
    for agent in (fakes.config["manager"], *fakes.config["workers"]):
        agent["obtain"] = [make_grant("*", STATELESS_TOOL, record=True), make_grant("*", HANDSHAKE_TOOL, record=True)]
    fakes.config["broker"]["evidence_mb"] = 1
    return fakes.add(UNRECORDED_TOOL)


@pytest.fixture(scope="module")
def fakes(tmp_path_factory):
    with contextlib.closing(make_recording_instance(tmp_path_factory.mktemp("evidence"))) as created:
        yield created.up()


def make_turn_options(conversation, turn=None):
    return {"headers": {"Lever-Conversation": conversation, "Lever-Turn": turn}}


def make_replay_options(conversation, turn=None):
    return {"headers": make_turn_options(conversation, turn)["headers"] | {"Lever-Replay": "1"}}


def get_evidence(fakes, conversation):
    return fakes.send_request("evidence", conversation=conversation, agent="manager")["records"]


def test_a_call_is_kept_without_its_token_or_a_credential_and_tied_to_its_audit_record(fakes):
    token = fakes.manager.obtain_token(STATELESS_TOOL, "echo")
    reply = fakes.manager.call(
        STATELESS_TOOL, "echo", {"say": f"a {KEY}", "_capability": token}, **make_turn_options("one", "t")
    )
    [record] = get_evidence(fakes, "one")
    assert json.loads(record["arguments"]) == {"say": "a ****"}
    assert json.loads(record["answer"]) == reply.result
    [audited] = fakes.send_request("audit", where={"conversation": "one"})["records"]
    assert (audited["id"], audited["turn"], audited["outcome"]) == (record["audit"], "t", "ok")


def test_recording_requires_a_record_grant_but_no_conversation_id(fakes):
    assert fakes.manager.call_with_token(UNRECORDED_TOOL, "echo").ok
    assert fakes.manager.call_with_token(STATELESS_TOOL, "echo").ok
    assert [record["tool"] for record in get_evidence(fakes, "")] == [STATELESS_TOOL]


def test_records_are_in_the_order_that_calls_began(fakes):
    slow, _ = start_streaming_call(
        fakes.manager, STATELESS_TOOL, "slow", {"until": str(fakes.root / "go")}, **make_turn_options("order")
    )
    fakes.manager.call_with_token(STATELESS_TOOL, "echo", **make_turn_options("order"))
    (fakes.root / "go").touch()
    list(slow.events())
    assert [(entry["op"], entry["outcome"]) for entry in get_evidence(fakes, "order")] == [
        ("slow", "ok"),
        ("echo", "ok"),
    ]


def test_cancelled_call_is_recorded_without_a_response(fakes):
    start_streaming_call(
        fakes.manager, STATELESS_TOOL, "slow", {"until": str(fakes.root / "never")}, **make_turn_options("gone")
    )[0].close_connection()
    wait_until(
        lambda: [(entry["outcome"], entry["answer"]) for entry in get_evidence(fakes, "gone")] == [("cancelled", None)]
    )


REORDERED_ARGUMENTS = {"result": {"n": 1, "content": []}}


@pytest.fixture
def conversation(fakes, request):
    """Record one call in a new conversation. Afterwards, assert that no replay reached the tool or was recorded."""
    name = request.node.name
    fakes.manager.call_with_token(STATELESS_TOOL, "raw", {"result": {"content": [], "n": 1}}, **make_turn_options(name))
    request_count = len(fakes.recorded_requests(STATELESS_TOOL, "raw"))
    yield name
    assert len(fakes.recorded_requests(STATELESS_TOOL, "raw")) == request_count
    assert len(get_evidence(fakes, name)) == 1


def replay_call(agent, conversation, turn=None, arguments=REORDERED_ARGUMENTS):
    return agent.call_with_token(STATELESS_TOOL, "raw", arguments, **make_replay_options(conversation, turn))


def test_replay_ignores_key_order(fakes, conversation):
    assert replay_call(fakes.manager, conversation).result["n"] == 1


def test_replay_misses_for_another_agent(fakes, conversation):
    assert replay_call(fakes.enrol("analyst"), conversation).reason == "replay_miss"


def test_replay_misses_in_another_conversation(fakes, conversation):
    assert replay_call(fakes.manager, "other").reason == "replay_miss"


def test_replay_misses_for_other_arguments(fakes, conversation):
    arguments = {"result": {"n": 2, "content": []}}
    assert replay_call(fakes.manager, conversation, arguments=arguments).reason == "replay_miss"


def test_replay_requires_a_token(fakes, conversation):
    reply = fakes.manager.call(STATELESS_TOOL, "raw", REORDERED_ARGUMENTS, **make_replay_options(conversation))
    assert reply.reason == "no_token"


def test_record_is_replayed_once_per_turn(fakes, conversation):
    assert replay_call(fakes.manager, conversation).ok
    assert replay_call(fakes.manager, conversation).reason == "replay_miss"
    records = fakes.send_request("audit", where={"action": "replay"}, limit=2)["records"]
    assert [record["outcome"] for record in records] == ["refused", "ok"]
    assert replay_call(fakes.manager, conversation, turn="again").ok


def test_rewind_resets_the_replay_cursor(fakes, conversation):
    assert replay_call(fakes.manager, conversation).ok
    fakes.run_lever("evidence", conversation, "--rewind")
    assert replay_call(fakes.manager, conversation).ok


@pytest.mark.parametrize("era", ERAS)
def test_a_replay_is_what_a_client_of_that_era_would_get(fakes, era):
    arguments = {"result": {"content": [], "structuredContent": [1.5], "resultType": "complete"}}
    for other in ERAS:
        fakes.manager.call_with_token(STATELESS_TOOL, "raw", arguments, era=other, **make_turn_options(era))
    fresh = fakes.manager.call_with_token(STATELESS_TOOL, "raw", arguments, era=era).body
    assert [
        fakes.manager.call_with_token(STATELESS_TOOL, "raw", arguments, era=era, **make_replay_options(era)).body
        for _ in ERAS
    ] == [fresh, fresh]


@pytest.mark.parametrize("tool", [STATELESS_TOOL, HANDSHAKE_TOOL])
def test_only_the_last_round_is_recorded(fakes, tool):
    arguments, token = {"method": "roots/list"}, fakes.manager.obtain_token(tool, "ask")
    meta = {"io.modelcontextprotocol/clientCapabilities": {"roots": {}}}
    params = {"name": "ask", "arguments": arguments, "_meta": meta}
    while (
        "inputRequests"
        in (last := fakes.manager.rpc(tool, "tools/call", params, token=token, **make_turn_options(tool))).result
    ):
        params["inputResponses"] = {key: {"roots": []} for key in last.result["inputRequests"]}
        params["requestState"] = last.result.get("requestState")
    assert "inputResponses" in params
    assert json.loads(last.text) == {"roots": []}
    assert [entry["outcome"] for entry in get_evidence(fakes, tool)] == ["ok"]
    assert fakes.manager.call_with_token(tool, "ask", arguments, **make_replay_options(tool)).text == last.text


def test_what_cannot_be_replayed_is_refused(fakes):
    assert fakes.manager.call("lever", "grants", **make_replay_options("one")).reason == "bad_request"


def test_response_is_withheld_if_recording_fails(fakes):
    assert (
        fakes.manager.call_with_token(STATELESS_TOOL, "big", {"size": 2_000_000}, **make_turn_options("large")).reason
        == "not_recorded"
    )
    wait_until(lambda: get_evidence(fakes, "large")[0]["outcome"] == "not_recorded")
    assert "evidence was not written" in fakes.read_log("lever")


def test_call_is_not_sent_if_recording_fails(fakes):
    request_count = len(fakes.recorded_requests(STATELESS_TOOL, "echo"))
    assert fakes.manager.call_with_token(STATELESS_TOOL, "echo", {"say": "x" * 1_100_000}).reason == "unavailable"
    assert len(fakes.recorded_requests(STATELESS_TOOL, "echo")) == request_count


def test_agent_evicts_only_its_own_records(fakes):
    fakes.manager.call_with_token(STATELESS_TOOL, "echo", **make_turn_options("shared"))
    analyst = fakes.enrol("analyst")
    for _ in range(3):
        assert analyst.call_with_token(STATELESS_TOOL, "big", {"size": 400_000}, **make_turn_options("shared")).ok
    [flood] = fakes.send_request("conversations", agent="analyst")["conversations"]
    assert (flood["calls"], flood["cut"], len(get_evidence(fakes, "shared"))) == (2, True, 1)
    assert (
        analyst.call_with_token(STATELESS_TOOL, "big", {"size": 400_000}, **make_replay_options("shared")).reason
        == "replay_miss"
    )
    with pytest.raises(LeverError, match="several agents"):
        fakes.send_request("evidence", conversation="shared")


def test_the_audit_is_paged_followed_and_summed_up(fakes):
    for _ in range(3):
        fakes.manager.call_with_token(UNRECORDED_TOOL, "echo", **make_turn_options("pages"))
    where = {"conversation": "pages"}
    newest = fakes.send_request("audit", where=where, limit=2)
    [oldest] = fakes.send_request("audit", where=where, before=newest["before"])["records"]
    assert fakes.send_request("audit", where=where, after=oldest["id"], limit=1)["records"] == newest["records"][1:]
    fakes.manager.call(UNRECORDED_TOOL, "echo", **make_turn_options("pages"))
    [refused] = fakes.send_request("audit", where=where, after=newest["after"])["records"]
    assert fakes.read_audit_records("--conversation", "pages", "--outcome", "refused", "--since", "1h") == [refused]
    [bucket] = fakes.send_request("activity", where=where, buckets=1)["buckets"]
    assert (bucket["calls"], bucket["refusals"], bucket["errors"]) == (4, 1, 0)
    assert fakes.send_request("last_use")["agents"]["manager"]["id"] == refused["id"]


@pytest.fixture(scope="module")
def recorded_instance(tmp_path_factory):
    """Record two different responses, stop the broker and replace the tool's command with one that fails."""
    with contextlib.closing(make_recording_instance(tmp_path_factory.mktemp("recorded"))) as instance:
        manager, instance.outputs = instance.up().manager, []
        for turn in ("1", "2"):
            reply = manager.call_with_token(STATELESS_TOOL, "whoami", **make_turn_options("run", turn))
            instance.outputs.append(reply.text)
            instance.send_request("disconnect", tool=STATELESS_TOOL)
            instance.send_request("connect", tool=STATELESS_TOOL)
        assert instance.outputs[0] != instance.outputs[1]
        instance.down()
        instance.tools[STATELESS_TOOL] |= {"command": ["false"]}
        yield instance


def test_offline_export_writes_a_private_file(recorded_instance):
    recorded_instance.run_lever("evidence", "run", "--out", "run.jsonl")
    path = recorded_instance.root / "run.jsonl"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [json.loads(record["answer"])["content"][0]["text"] for record in records] == recorded_instance.outputs


def test_export_over_an_existing_file_requires_confirmation(recorded_instance):
    recorded_instance.run_lever("evidence", "run", "--out", "existing.jsonl")
    result = recorded_instance.run_lever("evidence", "run", "--out", "existing.jsonl", check=False)
    assert "the file existing.jsonl" in result.stderr


def test_replay_needs_no_server_but_an_unrevoked_agent(recorded_instance, request):
    request.addfinalizer(recorded_instance.down)
    gateway, outputs = recorded_instance.up().boot_gateway("manager"), recorded_instance.outputs
    initialize, _ = build_mcp_request("initialize", {"protocolVersion": HANDSHAKE}, era=HANDSHAKE)
    assert gateway.post(f"/mcp/{STATELESS_TOOL}/", initialize, **make_replay_options("run")).ok
    replies = [gateway.call(STATELESS_TOOL, "whoami", **make_replay_options("run", "pass")) for _ in outputs]
    assert [reply.text for reply in replies] == outputs
    flags = ("--replay", "--conversation", "run", "--turn", "2")
    assert gateway.run_agent_command("call", STATELESS_TOOL, "whoami", *flags).stdout.strip() == outputs[1]
    recorded_instance.send_request("revoke", agent="manager")
    assert gateway.call(STATELESS_TOOL, "whoami", **make_replay_options("run")).reason == "revoked"


def test_offline_delete_requires_confirmation(tmp_path):
    with contextlib.closing(make_recording_instance(tmp_path)) as fakes:
        manager = fakes.up().manager
        for turn in ("1", "2"):
            manager.call_with_token(STATELESS_TOOL, "whoami", **make_turn_options("run", turn))
        fakes.down()
        assert "2 records of manager" in fakes.run_lever("evidence", "run", "--delete", check=False).stderr
        assert "Deleted 2 records" in fakes.run_lever("evidence", "run", "--delete", "--yes").stdout
        assert fakes.run_lever("evidence", "--json").stdout == ""
