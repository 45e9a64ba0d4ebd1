"""A sandboxed server that has the workspace gets a jail's protection for as long as it runs."""

from types import SimpleNamespace

import pytest

from tests.integration.tool_sandbox.test_sandboxed_tools import make_config, make_probe_server_config
from tests.integration.workspace.repositories import create_repository, run_on_host
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def server(make_shared_instance):
    keys = make_config(make_probe_server_config("shell", sandbox={"workspace": True}))
    keys["manager"] = keys["manager"] | {"jail": {"hide": ["*.pem"]}}
    instance = make_shared_instance(**keys)
    repository = instance.root / "workspace/project"
    create_repository(repository)
    run_on_host(repository, "echo secret | tee .env key.pem")
    instance.up()
    agent = instance.enrol("manager")

    def run_script(script):
        return agent.call_with_token("shell", "run", {"line": f"cd {repository}; {script}"}).text

    return SimpleNamespace(repository=repository, run_script=run_script, log=instance.state / "logs/shell.log")


def test_hidden_files_are_empty(server):
    assert server.run_script("cat .env key.pem file") == "one\n"


def test_existing_hooks_are_read_only(server):
    assert server.run_script("touch .git/hooks/pre-commit 2>/dev/null || echo refused") == "refused\n"


def test_planted_file_is_disarmed_and_logged_while_the_server_runs(server):
    server.run_script("echo {} > .mcp.json")
    wait_until(lambda: f"disarmed {server.repository}/.mcp.json" in server.log.read_text())
    assert not (server.repository / ".mcp.json").exists()


def test_file_that_the_owner_creates_while_the_server_is_idle_is_kept_and_protected(server):
    def read_records():
        return "".join(path.read_text() for path in server.log.parent.parent.glob("protection/*/record.json"))

    def create_until_attributed():
        """A change that overlaps the server's last activity is disarmed, and then the owner repeats it."""
        if not path.exists():
            path.write_text("owner")
        return str(path) in read_records()

    path = server.repository / ".envrc"
    server.run_script("true")
    wait_until(create_until_attributed)
    server.run_script("echo server > .envrc")
    assert path.read_text() == "owner"
