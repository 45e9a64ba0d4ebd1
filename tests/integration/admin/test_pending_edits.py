"""A command that edits the config applies only its own change. Hand edits wait for `lever reload`."""

import json
import sys
from pathlib import Path

import pytest

from lever.common.errors import LeverError
from lever.net.admin_client import send_request
from lever.protocol.admin.config import PENDING_EDITS_NOTICE
from lever.store.state_paths import StatePaths
from tests.support.checks import make_grant
from tests.support.instance import make_probe_config

NOTES_SERVER = Path(__file__).parent.parent / "tool_install/notes_server.py"
NOTES_ENTRY = {"command": [sys.executable, "-S", str(NOTES_SERVER)]}
HAND_EDIT = {"manager": {"obtain": [make_grant("crash")]}, "workers": [{"name": "pending", "dir": "pending"}]}


def call_admin(instance, route, /, **body):
    return send_request(StatePaths(instance.state).admin_socket, route, body)


def is_allowed(instance, tool, op):
    return call_admin(instance, "explain", agent="manager", tool=tool, op=op)["allowed"]


def list_tool_names(instance):
    return [tool["name"] for tool in call_admin(instance, "status")["tools"]]


@pytest.fixture(scope="module")
def running_instance(make_shared_instance):
    return make_shared_instance(tools=[make_probe_config()], manager={"obtain": [make_grant("echo")]}).up()


@pytest.fixture
def instance(running_instance):
    """A running instance with a pending edit that grants `probe.crash`. The test must leave that edit pending."""
    path = running_instance.root / "lever.d/hand-edit.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(HAND_EDIT))
    yield running_instance
    assert is_allowed(running_instance, "probe", "echo") and not is_allowed(running_instance, "probe", "crash")
    call_admin(running_instance, "reload")
    assert is_allowed(running_instance, "probe", "crash")
    path.unlink()
    call_admin(running_instance, "reload")


def test_add_activates_only_the_tool_and_its_grant(instance):
    report = call_admin(instance, "add", name="notes", entry=NOTES_ENTRY, grant=["manager"])
    assert is_allowed(instance, "notes", "look")
    assert PENDING_EDITS_NOTICE in report["notes"]


def test_add_refuses_a_grant_to_a_pending_agent(instance):
    with pytest.raises(LeverError, match="there is no agent 'pending'"):
        call_admin(instance, "add", name="early", entry=NOTES_ENTRY, grant=["pending"])


def test_replace_withdraws_the_previous_grant(instance):
    call_admin(instance, "add", name="replaced", entry=NOTES_ENTRY, grant=["manager"])
    call_admin(instance, "add", name="replaced", entry=NOTES_ENTRY, grant=[], replace=True)
    assert not is_allowed(instance, "replaced", "look")


def test_remove_deactivates_only_the_tool(instance):
    call_admin(instance, "add", name="removed", entry=NOTES_ENTRY, grant=["manager"])
    call_admin(instance, "remove", tool="removed")
    assert "removed" not in list_tool_names(instance)


def test_set_routing_activates_only_its_settings(instance):
    response = call_admin(instance, "set_routing", agent="manager", settings={"enabled": True, "keep_turns": 1})
    assert (response["settings"]["enabled"], response["settings"]["keep_turns"]) == (True, 1)
    assert response["changes"] == ["agent manager: changed"]


def test_plugin_commands_change_only_the_plugin(instance, tmp_path):
    manifest = {"name": "kit", "version": "1", "tools": [{"name": "kit", "command": ["true"], "autostart": False}]}
    (tmp_path / "plugin.yaml").write_text(json.dumps(manifest))
    assert PENDING_EDITS_NOTICE in instance.run_lever("plugin", "install", str(tmp_path), "--yes").stdout
    assert "kit" in list_tool_names(instance)
    assert call_admin(instance, "plugin_remove", name="kit")["changes"] == ["tool kit: removed"]
    assert call_admin(instance, "plugin_list")["plugins"] == []
