"""The chat admin methods, with a scripted agent in a real jail."""

import contextlib
import json
from pathlib import Path

import pytest

from lever.common.errors import LeverError
from tests.support import acp_agent
from tests.support.chat import ChatClient
from tests.support.instance import Instance, make_probe_config
from tests.support.programs import require_program
from tests.support.scripted_model import ScriptedModel
from tests.support.waiting import is_process_alive, wait_until

GRANTS = [
    {"tool": "probe", "op": ["echo", "slow"]},
    {"tool": "probe", "op": "read", "ask": True},
    {"tool": "probe", "op": "big", "limit": "1/turn"},
]


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    require_program("bwrap")
    routed = {"name": "routed", "obtain": GRANTS, "routing": {"new_per_turn": 1}}
    workers = [routed, {"name": "mute"}, {"name": "mindless", "command": ["true"]}]
    manager = {"obtain": GRANTS, "delegate": [{"tool": "probe", "op": "whoami", "to": ["routed"]}]}
    created = Instance(tmp_path_factory.mktemp("chat"), [make_probe_config()], manager=manager, workers=workers)
    with ScriptedModel() as model, contextlib.closing(created):
        yield acp_agent.install_agent(acp_agent.install_agent(created), "routed", model).up()


@pytest.fixture
def chat_client(instance):
    return ChatClient(instance)


def test_a_reply_and_its_call_come_in_order_and_are_there_for_a_new_page(chat_client):
    assert chat_client.run_turn('think Hmm\ncall probe echo {"text": "hi"}') == "Result: hi"
    kinds = list(dict.fromkeys(event["kind"] for event in chat_client.events))
    assert [kind for kind in kinds if kind != "thought"] == ["user", "call", "text", "end"]
    assert chat_client.get_events("thought")[0]["text"] == "Hmm"
    assert chat_client.get_calls() == [("probe", "echo", "ok", None)]
    page = chat_client.send_request("events", after=0)
    assert page["events"][-len(chat_client.events) :] == chat_client.events
    assert page["state"] == "idle"
    assert chat_client.get_events("call")[0]["record"]["conversation"] == page["conversation"]


def test_only_the_brokers_records_count_as_calls(chat_client):
    assert chat_client.run_turn("forge\njunk\ninfer") == "200"
    assert chat_client.get_calls() == []
    chat_client.run_turn("call probe whoami")
    assert chat_client.get_calls() == [("probe", "whoami", "refused", "no_grant")]


def test_a_call_and_its_token_fetch_that_are_refused_for_two_reasons_are_one_card(instance):
    chat_client = ChatClient(instance, "routed")
    chat_client.run_turn("call - probe__whoami")
    assert chat_client.get_calls() == [("probe", "whoami", "refused", "no_token")]


def test_each_message_has_a_budget_of_its_own(chat_client):
    for _ in range(2):
        chat_client.run_turn('call probe big {"size": 1}\ncall probe big {"size": 1}')
        assert chat_client.get_calls() == [("probe", "big", "ok", None), ("probe", "big", "refused", "over_limit")]


def test_an_approval_is_shown_and_decided(chat_client):
    pending = chat_client.send('call probe read {"table": "A"}').wait_for_event("approval")["pending"]
    assert json.loads(pending["arguments"]) == {"table": "A"}
    chat_client.call_admin("allow", id=pending["id"])
    chat_client.wait_for_event("end")
    assert [(entry["approval"], entry["outcome"]) for entry in chat_client.get_events("approval_done")] == [
        (pending["id"], "allowed")
    ]
    assert chat_client.get_calls() == [("probe", "read", "ok", None)]


@pytest.mark.parametrize(("op", "sign"), [("read", "approval"), ("slow", "call")])
def test_stopping_withdraws_a_call_and_keeps_the_jail(chat_client, op, sign):
    before = int(chat_client.run_turn("count"))
    chat_client.send(f"call probe {op}\nstall").wait_for_event(sign)
    with pytest.raises(LeverError, match="still working"):
        chat_client.send_request("send", text="more")
    assert chat_client.send_request("stop")["state"] == "idle"
    assert chat_client.wait_for_event("end")["reason"] == "cancelled"
    assert chat_client.get_calls() == [
        ("probe", op, *(("refused", "cancelled") if op == "read" else ("cancelled", None)))
    ]
    assert [entry["outcome"] for entry in chat_client.get_events("approval_done")] == ["withdrawn"] * (op == "read")
    assert chat_client.call_admin("pending") == {"pending": []}
    assert int(chat_client.run_turn("count")) == before + 2


def test_the_agent_gets_no_file_or_terminal(chat_client, instance):
    offered = json.loads(chat_client.run_turn("hello"))["clientCapabilities"]
    assert offered == {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False}
    path = instance.root / "written"
    params = json.dumps({"path": str(path), "content": "x", "command": "true"})
    for method in ("fs/read_text_file", "fs/write_text_file", "terminal/create"):
        assert json.loads(chat_client.run_turn(f"request {method} {params}"))["error"]["code"] == -32601
    assert not path.exists()


def test_a_permission_is_given_once_and_never_for_good(chat_client):
    def outcome(*kinds):
        options = json.dumps({"options": [{"kind": kind, "optionId": kind, "name": kind} for kind in kinds]})
        return json.loads(chat_client.run_turn(f"request session/request_permission {options}"))["result"]["outcome"]

    assert outcome("allow_always", "allow_once") == {"outcome": "selected", "optionId": "allow_once"}
    assert outcome("allow_always") == {"outcome": "cancelled"}


def test_a_mention_is_checked_and_put_in_the_agents_own_names(chat_client):
    [tool] = chat_client.send_request("mentions")["tools"]
    assert sorted(op["name"] for op in tool["ops"]) == ["big", "echo", "read", "slow"]
    assert "`echo` on the MCP server `probe`" in chat_client.run_turn("prompt", "probe.echo")
    with pytest.raises(LeverError, match="no tool or op 'probe.whoami'"):
        chat_client.send("hi", "probe.whoami")


def test_a_routed_agent_is_offered_what_is_mentioned(instance):
    chat_client = ChatClient(instance, "routed")
    assert "probe__slow" not in chat_client.run_turn("list")
    assert "probe__slow" in chat_client.run_turn("list", "probe.slow")
    prompt = chat_client.run_turn("prompt", "probe.read")
    assert "Ops that may fit this message" in prompt
    assert "`probe__read` on the MCP server `lever`" in prompt

    instance.run_lever("revoke", "routed")
    chat_client.read()
    assert "routed is revoked" in chat_client.get_events("error")[0]["cause"]


@pytest.mark.parametrize(
    ("text", "expected_message"), [(" ", "empty"), ("x" * 100_001, "at most")], ids=["empty", "long"]
)
def test_a_bad_message_begins_no_turn(chat_client, text, expected_message):
    with pytest.raises(LeverError, match=expected_message):
        chat_client.send(text)
    chat_client.read(wait=False)
    assert chat_client.events == []


@pytest.mark.parametrize(
    ("agent", "expected_message"), [("mute", "has no `command`"), ("mindless", "no grant for a model")]
)
def test_chat_reports_why_an_agent_is_unavailable(instance, agent, expected_message):
    chat_client = ChatClient(instance, agent)
    [listed] = [entry for entry in chat_client.call_admin("chat_agents")["agents"] if entry["name"] == agent]
    assert listed["ready"] is False
    assert expected_message in listed["why"]
    assert expected_message in chat_client.send("hi").wait_for_event("error")["cause"]


@pytest.mark.parametrize(
    ("step", "expected_message"),
    [
        ("crash", "the agent crashed"),
        ("fail", "the script says no"),
        ("long", "a message of more than"),
        ("flood", "characters in one turn"),
        ("clog", "does not read its input"),
    ],
)
def test_an_error_is_named_and_the_next_message_starts_afresh(chat_client, step, expected_message):
    chat_client.run_turn(step)
    assert expected_message in chat_client.wait_for_event("error")["cause"]
    assert chat_client.wait_for_event("end")["reason"] == "error"
    assert chat_client.run_turn("count") == "1"


def test_an_agent_that_ignores_a_stop_loses_its_jail(chat_client):
    chat_client.send("say Busy\ndeaf").wait_for_event("text")
    chat_client.send_request("stop")
    assert "did not stop" in chat_client.wait_for_event("error")["cause"]


def test_a_reset_forgets_the_conversation_and_the_session(chat_client):
    chat_client.send("say Busy\nstall").wait_for_event("text")
    before = chat_client.send_request("events", after=0)["conversation"]
    chat_client.send_request("reset")
    page = chat_client.send_request("events", after=0, wait=False)
    assert (page["events"], page["state"]) == ([], "idle")
    assert page["conversation"] != before
    assert chat_client.run_turn("count") == "1"


def test_a_new_command_ends_the_turn_and_a_missing_one_is_named(chat_client, instance, monkeypatch):
    chat_client.send("say Busy\nstall").wait_for_event("text")
    with monkeypatch.context() as patch:
        patch.setitem(instance.config["manager"], "command", ["no-such-harness"])
        instance.reload()
    assert "`command` of manager has changed" in chat_client.wait_for_event("error")["cause"]
    chat_client.run_turn("hi")
    assert "cannot run no-such-harness" in chat_client.wait_for_event("error")["cause"]
    instance.reload()


def list_descendants(pid):
    for listed in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, listed.read_text().split()):
            yield child
            yield from list_descendants(child)


@pytest.mark.parametrize("ending", ["down", "kill"])
def test_a_busy_jail_ends_with_the_broker(make_instance, ending):
    require_program("bwrap")
    instance = acp_agent.install_agent(make_instance()).up()
    ChatClient(instance).send("say Busy\ndeaf").wait_for_event("text")
    jailed = [
        pid for pid in list_descendants(instance.pid) if b"acp_agent" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    assert jailed

    getattr(instance, ending)()

    wait_until(lambda: not any(map(is_process_alive, jailed)))
