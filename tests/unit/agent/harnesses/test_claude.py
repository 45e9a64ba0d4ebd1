import json
import os
import stat

import pytest

from lever.agent.gateway.address import GatewayAddress, generate_secret
from lever.agent.harnesses import registrar as harnesses
from lever.agent.harnesses.types import Registration, UserEnvironment

GATEWAY = GatewayAddress(4000, generate_secret())


def build_tool_urls(*tools, gateway=GATEWAY):
    return {tool: gateway.get_tool_url(tool) for tool in tools}


def register_servers(servers):
    """Register `servers` and return the messages that `boot` would print."""
    outcome = harnesses.register_harnesses(["claude"], Registration(servers), UserEnvironment.from_environ(os.environ))
    return outcome.warnings + outcome.errors


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8-sig"))


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    return tmp_path / ".claude.json"


@pytest.fixture
def settings(tmp_path):
    (tmp_path / ".claude").mkdir()
    return tmp_path / ".claude/settings.json"


def test_the_users_other_settings_stay_and_the_urls_are_private(config, settings):
    user_config = {"theme": "dünkel", "cut": "\ud83d", "big": 2**70, "mcpServers": {"own": {"command": "x"}}}
    config.write_text(json.dumps(user_config))
    settings.write_text(json.dumps({"model": "m", "permissions": {"allow": ["Bash(ls)"], "deny": ["Read"]}}))
    for path in (config, settings):
        path.chmod(0o644)

    assert register_servers(build_tool_urls("db")) == []

    user_config["mcpServers"]["db"] = {"type": "http", "url": GATEWAY.get_tool_url("db")}
    assert read_json(config) == user_config
    assert read_json(settings) == {"model": "m", "permissions": {"allow": ["Bash(ls)", "mcp__db"], "deny": ["Read"]}}
    assert [stat.S_IMODE(path.stat().st_mode) for path in (config, settings)] == [0o600, 0o644]


def test_a_users_server_of_the_same_name_is_neither_replaced_nor_allowed(config, settings):
    user_config = {"type": "http", "url": "http://127.0.0.1:4000/mcp/db/"}
    config.write_text(json.dumps({"mcpServers": {"db": user_config}}))

    [warning] = register_servers(build_tool_urls("db", "lever"))

    assert "db is not registered" in warning
    assert read_json(config)["mcpServers"]["db"] == user_config
    assert read_json(settings)["permissions"]["allow"] == ["mcp__lever"]


def test_stale_entries_go_even_if_they_name_an_earlier_gateway(config, settings):
    register_servers(build_tool_urls("db", "old", gateway=GatewayAddress(5000, generate_secret())))
    edited = read_json(config)
    edited["mcpServers"]["db"]["timeout"] = 5
    config.write_text(json.dumps(edited))

    register_servers(build_tool_urls("db"))

    assert read_json(config)["mcpServers"] == {"db": {"type": "http", "url": GATEWAY.get_tool_url("db"), "timeout": 5}}
    assert read_json(settings)["permissions"]["allow"] == ["mcp__db"]


def test_nothing_is_rewritten_when_nothing_changed(config, settings):
    register_servers(build_tool_urls("db"))
    before = [path.stat().st_ino for path in (config, settings)]
    register_servers(build_tool_urls("db"))
    assert [path.stat().st_ino for path in (config, settings)] == before


@pytest.mark.parametrize("content", [b'{"a": ', b"[]", b'{"mcpServers": 3}', "{}".encode("utf-16")])
def test_a_file_that_is_not_understood_is_left_alone(config, settings, content):
    config.write_bytes(content)

    [error] = register_servers(build_tool_urls("db"))

    assert ".claude.json" in error
    assert config.read_bytes() == content
    assert not settings.exists()


@pytest.mark.parametrize("content", [b"", b"\r\n", b'\xef\xbb\xbf{\r\n"mcpServers": {}\r\n}\r\n'])
def test_files_as_editors_save_them_are_read(config, content):
    config.write_bytes(content)
    register_servers(build_tool_urls("db"))
    assert list(read_json(config)["mcpServers"]) == ["db"]


def test_a_linked_file_stays_a_link(config, tmp_path):
    real = tmp_path / "dotfile"
    real.write_text("{}")
    config.symlink_to(real)
    register_servers(build_tool_urls("db"))
    assert config.is_symlink()
    assert list(read_json(real)["mcpServers"]) == ["db"]


def test_claude_config_dir_is_honoured(config, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "other"))
    register_servers(build_tool_urls("db"))
    assert {path.name for path in (tmp_path / "other").iterdir()} == {".claude.json", "settings.json"}
    assert not config.exists()
