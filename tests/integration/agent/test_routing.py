import json
import os
import signal
import stat

import pytest

from lever.agent.gateway.address import GatewayAddress, generate_secret
from lever.agent.harnesses.registrar import register_harnesses
from lever.agent.harnesses.types import Registration, UserEnvironment
from lever.common.errors import LeverError
from lever.net.admin_client import send_request
from lever.store.state_paths import StatePaths
from tests.support.instance import make_probe_config
from tests.support.waiting import wait_until

FILES = (".claude.json", ".codex/config.toml", ".gemini/settings.json", ".config/opencode/opencode.json")
EVENT = {"hook_event_name": "UserPromptSubmit", "session_id": "s-1", "prompt": "Say it back"}


@pytest.fixture
def instance(make_instance):
    manager = {"obtain": [{"tool": "probe", "op": "*"}], "routing": {"keep_turns": 1}}
    return make_instance(tools=[make_probe_config()], manager=manager).up()


def set_routing(instance, agent="manager", **settings):
    return send_request(StatePaths(instance.state).admin_socket, "set_routing", {"agent": agent, "settings": settings})[
        "settings"
    ]


def test_the_hook_is_added_moved_and_removed_beside_the_users_own(tmp_path):
    user_entries = {
        "hooks": {"UserPromptSubmit": [{"hooks": [{"type": "http", "url": "http://127.0.0.1:9/hooks/claude"}]}]}
    }
    (path := tmp_path / ".claude/settings.json").parent.mkdir()
    path.write_text(json.dumps(user_entries))
    path.chmod(0o644)

    def read_hooks(url):
        assert not register_harnesses(
            ["claude"], Registration({}, (), url), UserEnvironment(str(tmp_path), {}, {})
        ).errors
        groups = json.loads(path.read_text())["hooks"]["UserPromptSubmit"]
        return [hook["url"] for group in groups for hook in group["hooks"]]

    [lever_entries] = read_hooks(None)
    for url in (GatewayAddress(port, generate_secret()).hook_url for port in (4000, 4001)):
        assert read_hooks(url) == read_hooks(url) == [lever_entries, url]
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    read_hooks(None)
    assert json.loads(path.read_text()) == user_entries


def test_all_harnesses_switch_between_one_endpoint_and_many(instance):
    flags = [argument for name in ("claude", "codex", "gemini", "opencode") for argument in ("--harness", name)]
    agent = instance.boot_gateway("manager", *flags)
    by_hand = (instance.root / "lever.yaml").read_text()

    def is_routed():
        texts = [(agent.home / name).read_text() for name in FILES]
        return {
            "hooks" in json.loads((agent.home / ".claude/settings.json").read_text()),
            *(f'{agent.info["gateway"]}/mcp/"' in text for text in texts),
            *("/mcp/probe/" not in text for text in texts),
        }

    assert is_routed() == {True}
    assert set_routing(instance, enabled=False, keep_turns=4, always=["probe.echo"])["enabled"] is False
    wait_until(lambda: is_routed() == {False})
    instance.run_lever("disable", "probe", "big")
    now = set_routing(instance, enabled=None, always=None)
    assert (now["enabled"], now["keep_turns"], now["always"]) == (True, 4, [])
    wait_until(lambda: is_routed() == {True})

    overrides = (instance.root / "lever.d/_switches.yaml").read_text()
    assert "big" in overrides
    for bad in ({"always": ["prob"]}, {"skills": "/"}, {"keep_turns": -1}, {"enabled": "x"}, {"agent": "nobody"}):
        with pytest.raises(LeverError):
            set_routing(instance, **bad)
    assert (instance.root / "lever.d/_switches.yaml").read_text() == overrides
    assert (instance.root / "lever.yaml").read_text() == by_hand


def test_a_turn_is_routed_by_each_mechanism_and_the_hook_never_fails_a_prompt(instance):
    agent = instance.boot_gateway("manager", "--harness", "none")

    output = agent.post("/hooks/claude", EVENT).json["hookSpecificOutput"]
    assert output["hookEventName"] == "UserPromptSubmit"
    assert "echo" in output["additionalContext"]
    second = agent.post("/turn", {"message": "Say it back", "conversation": "s-1"}).json
    third = json.loads(
        agent.run_agent_command("turn", "-", "--conversation", "s-1", "--json", input="Say it back").stdout
    )
    assert third["conversation"] == second["conversation"]
    assert third["turn"].startswith("3-")
    assert agent.post("/turn", {"mesage": "x"}).reason == "bad_request"
    pasted = EVENT | {"session_id": "s-2", "prompt": "\ud83d " + "語 " * 500_000 + "Say it back"}
    assert "echo" in agent.post("/hooks/claude", json.dumps(pasted).encode()).body.decode()

    def lets_pass(event):
        reply = agent.post("/hooks/claude", event)
        return (reply.status, reply.json) == (200, {})

    assert all(map(lets_pass, (b"{", b"[]", b"1", {"prompt": 1})))
    os.kill(instance.pid, signal.SIGSTOP)
    try:
        assert lets_pass(EVENT)
    finally:
        os.kill(instance.pid, signal.SIGCONT)
    instance.down()
    assert lets_pass(EVENT)
