import json
import stat

import pytest

from lever.agent.gateway.address import GatewayAddress, generate_secret
from lever.agent.harnesses.registrar import build_environment, list_installed_harnesses, register_harnesses
from lever.agent.harnesses.types import LLM_ENV_VARIABLES, PLACEHOLDER_KEY, Registration, UserEnvironment
from lever.agent.llm_endpoints import GrantedLlm
from lever.protocol.jail_paths import HARNESSES
from tests.support.instance import make_probe_config
from tests.support.waiting import wait_until

GATEWAY = GatewayAddress(4000, generate_secret())
MODELS = [GrantedLlm(style, style).to_endpoint(GATEWAY) for style in LLM_ENV_VARIABLES]
FULL_REGISTRATION = Registration({"db": GATEWAY.get_tool_url("db")}, MODELS)
COMMENTED_JSON = '\ufeff{\r\n  // mine\r\n  "theme": "dünkel",\r\n}\r\n'


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    path.chmod(0o644)
    return path


def find_files_containing(home, text):
    return {
        str(path.relative_to(home)) for path in home.rglob("*") if path.is_file() and text.encode() in path.read_bytes()
    }


def test_a_harness_is_found_by_its_program_or_its_settings(home, monkeypatch):
    monkeypatch.setenv("PATH", str(home / "bin"))
    assert list_installed_harnesses(UserEnvironment.from_environ({})) == []
    write_file(home / "bin/codex", "").chmod(0o755)
    (home / "moved/opencode").mkdir(parents=True)
    assert list_installed_harnesses(UserEnvironment.from_environ({"XDG_CONFIG_HOME": str(home / "moved")})) == [
        "codex",
        "opencode",
    ]


@pytest.mark.parametrize(
    ("name", "variable", "files"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", {"to/.claude.json", "to/settings.json"}),
        ("codex", "CODEX_HOME", {"to/config.toml"}),
        ("gemini", "GEMINI_CLI_HOME", {"to/.gemini/settings.json", "to/.gemini/.env"}),
        ("opencode", "XDG_CONFIG_HOME", {"to/opencode/opencode.json"}),
        ("opencode", "OPENCODE_CONFIG_DIR", {"to/opencode.json"}),
        ("opencode", "OPENCODE_CONFIG", {"to"}),
    ],
)
def test_settings_go_where_the_harness_looks(home, name, variable, files):
    register_harnesses([name], FULL_REGISTRATION, UserEnvironment.from_environ({variable: str(home / "to")}))
    assert find_files_containing(home, GATEWAY.secret) == find_files_containing(home, "") == files


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("claude", ".claude/settings.json", COMMENTED_JSON),
        ("codex", ".codex/config.toml", '\ufeff# mine\r\nmodel = "dünkel"\r\n\r\n[tui] # too\r\nx = 1\r\n'),
        ("gemini", ".gemini/settings.json", COMMENTED_JSON),
        ("gemini", ".gemini/.env", "\ufeff# mine\r\nA=dünkel\r\n"),
        ("opencode", ".config/opencode/opencode.jsonc", COMMENTED_JSON),
    ],
)
def test_entries_come_and_go_and_the_users_lines_stay(home, name, file, text):
    path = write_file(home / file, text)

    for expected in (FULL_REGISTRATION, FULL_REGISTRATION, Registration({})):
        outcome = register_harnesses([name], expected, UserEnvironment.from_environ({}))

        raw_value = path.read_bytes().decode()
        assert (outcome.registered, outcome.warnings, outcome.errors) == ([HARNESSES[name]], [], [])
        assert (GATEWAY.secret in raw_value) == (expected is FULL_REGISTRATION)
        assert raw_value.count("\n") == raw_value.count("\r\n")
        lines = iter(raw_value.splitlines())
        assert all(line in lines for line in text.splitlines())
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not find_files_containing(home, GATEWAY.secret) | find_files_containing(home, PLACEHOLDER_KEY)


@pytest.mark.parametrize(
    ("name", "style", "file", "text"),
    [
        ("claude", "anthropic", ".claude/settings.json", '{"env": {"ANTHROPIC_API_KEY": "mine"}}'),
        ("claude", "anthropic", ".claude.json", '{"oauthAccount": {"name": "mine"}}'),
        ("codex", "openai", ".codex/config.toml", 'model_provider = "mine"\n'),
        ("codex", "openai", ".codex/config.toml", '[model_providers.lever]\nbase_url = "mine"\n'),
        ("codex", "openai", ".codex/auth.json", '{"OPENAI_API_KEY": "mine"}'),
        ("gemini", "gemini", ".gemini/.env", "export GEMINI_API_KEY='mine'\n"),
        ("gemini", "gemini", ".gemini/settings.json", '{"security": {"auth": {"selectedType": "mine"}}}'),
        (
            "opencode",
            "gemini",
            ".config/opencode/config.json",
            '{"provider": {"google": {"options": {"apiKey": "mine"}}}}',
        ),
        ("opencode", "openai", ".local/share/opencode/auth.json", '{"openai": {"key": "mine"}}'),
    ],
)
def test_the_users_own_model_stays(home, name, style, file, text):
    write_file(home / file, text)

    outcome = register_harnesses([name], FULL_REGISTRATION, UserEnvironment.from_environ({}))

    [warning] = outcome.warnings
    assert file in warning
    assert find_files_containing(home, "mine") == {file}
    assert find_files_containing(home, "/mcp/db/")
    assert not find_files_containing(home, f"/models/{style}")
    assert LLM_ENV_VARIABLES[style][0] not in build_environment(
        FULL_REGISTRATION, outcome.skipped_styles, GATEWAY.proxy_url
    )


def test_a_key_in_the_environment_is_respected_and_not_kept(home):
    user = UserEnvironment.from_environ({"ANTHROPIC_API_KEY": "sk-mine", "OPENAI_API_KEY": PLACEHOLDER_KEY})
    outcome = register_harnesses(HARNESSES, FULL_REGISTRATION, user)
    assert outcome.skipped_styles == {"anthropic"}
    assert not find_files_containing(home, "/models/anthropic")
    assert "sk-mine" not in repr((user, outcome))


def test_a_harness_that_another_agent_took_over_is_not_taken_back(home):
    register_harnesses(["codex"], FULL_REGISTRATION, UserEnvironment.from_environ({}))
    other = GatewayAddress(5000, generate_secret())
    outcome = register_harnesses(
        ["codex"],
        Registration({"db": other.get_tool_url("db")}),
        UserEnvironment.from_environ({}),
        required_text=other.secret,
    )
    assert not outcome.registered
    assert not find_files_containing(home, other.secret)


def test_boot_skips_an_invalid_file_and_tracks_reloads_across_a_restart(make_instance):
    model = {"name": "brain", "style": "openai", "url": "http://127.0.0.1:9"}
    grants = [{"tool": "probe", "op": "echo"}]
    instance = make_instance(tools=[make_probe_config()], broker={"models": [model]}, manager={"obtain": grants}).up()
    agent = instance.boot_gateway("manager", "--harness", "none")
    broken = write_file(agent.home / ".gemini/settings.json", '{"a": ')
    config = agent.home / ".codex/config.toml"

    result = agent.run_agent_command("boot", "--json", "--harness", "gemini", "--harness", "codex", check=False)

    assert result.returncode == 1
    assert f"{broken} cannot be parsed" in result.stderr
    assert broken.read_text() == '{"a": '
    assert "/mcp/probe/" in config.read_text()
    assert json.loads(result.stdout)["env"]["HTTPS_PROXY"] == agent.info["proxy"]

    agent.run_agent_command("boot", "--harness", "none")
    grants[:] = [{"tool": "brain", "op": "*"}]
    instance.reload()
    wait_until(lambda: "/models/brain/v1" in config.read_text())
    assert "/mcp/probe/" not in config.read_text()

    instance.down()
    grants[:] = [{"tool": "probe", "op": "echo"}]
    instance.up()
    wait_until(lambda: "/mcp/probe/" in config.read_text())
    assert "model_provider =" not in config.read_text()
    assert not (agent.home / ".claude.json").exists()
