"""A third-party command is sandboxed by default, and a failed call says what the sandbox blocked."""

import json
import shutil
import sys

import pytest

from lever.store.state_paths import StatePaths
from tests.integration.tool_sandbox.instances import create_config, create_tool, write_files
from tests.support.instance import find_free_port, make_probe_config


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    config = create_config(
        create_tool("plain"),
        create_tool("host", sandbox=False),
        create_tool("project", sandbox={"workspace": True}),
        create_tool("named", "workspace"),
        create_tool("reader", "--protocol-errors", sandbox={"read": ["manual"]}, egress=[]),
        make_probe_config(sandbox={"write": ["calls"]}, env={"PROBE_CALLS": "calls/probe"}),
    )
    instance = make_shared_instance(**config)
    write_files(instance.root, "private/a", "manual/a", "calls/a", "workspace/a", "workspace/worker/a")
    return instance.up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


@pytest.fixture(scope="module")
def worker(instance):
    return instance.enrol("worker")


def call_failing_op(agent, tool, op, **arguments):
    """Return the whole response of a call that has to fail."""
    reply = agent.call_with_token(tool, op, {name: str(value) for name, value in arguments.items()})
    assert not reply.ok, reply
    return reply.body.decode()


def read_file(agent, tool, path):
    reply = agent.call_with_token(tool, "read_file", {"path": str(path)})
    assert reply.ok, reply
    return reply.text


def test_host_file_is_readable_only_with_sandbox_false(instance, manager):
    path = instance.root / "private/a"
    assert read_file(manager, "host", path) == "<private/a>"
    expected = f"blocked access to {path}. The owner can allow it with `lever add --read {path}`"
    assert expected in call_failing_op(manager, "plain", "read_file", path=path)
    assert f"plain: The sandbox {expected}" in instance.run_lever("status").stdout
    assert expected in StatePaths(instance.state).get_log_path("plain").read_text()


def test_explanation_does_not_reveal_whether_a_host_file_exists(instance, manager):
    existing, missing = (
        call_failing_op(manager, "plain", "read_file", path=instance.root / "private" / name) for name in "ab"
    )
    assert json.loads(existing.replace("private/a", "private/b"))["result"] == json.loads(missing)["result"]


@pytest.mark.parametrize("path", ["{root}/workspace/a", "/workspace/a", "a"])
def test_workspace_path_suggests_the_workspace_flag(instance, manager, path):
    response = call_failing_op(manager, "plain", "read_file", path=path.format(root=instance.root))
    assert "`lever add --workspace`" in response
    assert (str(instance.root) in response) == ("{root}" in path)


@pytest.mark.parametrize("path", ["{root}/workspace/worker/a", "/workspace/a", "a"])
def test_workspace_key_gives_the_calling_agents_directory(instance, worker, path):
    assert read_file(worker, "project", path.format(root=instance.root)) == "<workspace/worker/a>"


def test_worker_does_not_get_the_rest_of_the_tree(instance, worker):
    response = call_failing_op(worker, "project", "read_file", path=instance.root / "workspace/a")
    assert "only the calling agent's directory" in response


def test_manager_cannot_write_a_workers_directory(instance, manager):
    assert manager.call_with_token("project", "write_file", {"path": "new"}).ok
    assert (instance.root / "workspace/new").read_text() == "written"
    response = call_failing_op(manager, "project", "write_file", path=instance.root / "workspace/worker/new")
    assert "blocked a write" in response and not (instance.root / "workspace/worker/new").exists()


@pytest.mark.parametrize("tool", ["project", "named"])
def test_owner_call_gets_the_managers_view(instance, tool):
    arguments = json.dumps({"path": str(instance.root / "workspace/a")})
    assert "<workspace/a>" in instance.run_lever("call", tool, "read_file", arguments, "--yes").stdout


def test_read_only_path_suggests_the_write_flag(instance, manager):
    response = call_failing_op(manager, "reader", "write_file", path=instance.root / "manual/new")
    assert f"`lever add --write {instance.root}/manual`" in json.loads(response)["error"]["message"]


@pytest.mark.parametrize("tool", ["project", "named"])
def test_workspace_comes_without_a_network(instance, manager, tool):
    response = call_failing_op(manager, tool, "fetch_url", url="https://unlisted.test/")
    assert "`lever add --egress unlisted.test:443`" in response
    assert any("unlisted.test:443" in denial for denial in instance.tool(tool)["sandbox_denials"])


def test_loopback_port_suggests_an_egress_entry_beside_the_default(manager):
    address = f"localhost:{find_free_port()}"
    assert f"--egress '*' --egress {address}`" in call_failing_op(manager, "plain", "connect_socket", address=address)


@pytest.mark.parametrize(
    "arguments",
    [
        {"text": "404 for /v1/users: it does not exist", "path": "/v1/users"},
        {"text": "No such file or directory: /usr/lib/absent"},
        {"text": "Not Found", "path": "README.md"},
    ],
)
def test_unrelated_error_is_unchanged(manager, arguments):
    content = json.loads(call_failing_op(manager, "plain", "raise_error", **arguments))["result"]["content"]
    assert content == [{"type": "text", "text": arguments["text"]}]


def test_captool_program_runs_in_a_sandbox(instance, manager):
    assert manager.call_with_token("probe", "echo", {"text": "hi"}).text == "hi"
    assert instance.tool("probe")["sandboxed"]


def test_read_only_agent_gets_a_read_only_workspace(make_instance):
    config = create_config(create_tool("project", "--read-only-ops", sandbox={"workspace": True}))
    config["workers"][0]["read_only"] = True
    instance = make_instance(**config)
    write_files(instance.root, "workspace/worker/a")
    instance.up().run_lever("approve", "project", "--read-only", "--yes")
    worker = instance.enrol("worker")
    assert read_file(worker, "project", "a") == "<workspace/worker/a>"
    assert "Read-only file system" in call_failing_op(worker, "project", "write_file", path="a")


def test_script_imports_sibling_modules_and_sees_no_other_file(make_instance):
    tool = create_tool("script")
    instance = make_instance(**create_config(tool))
    write_files(instance.root, "server/notes.txt")
    shutil.copy(tool["command"][-1], instance.root / "server/handlers.py")
    (instance.root / "server/main.py").write_text("import handlers")
    tool["command"] = [sys.executable, "server/main.py"]
    reply = instance.up().enrol("manager").call_with_token("script", "list_directory", {"path": "server"})
    assert reply.text.replace("__pycache__", "").split() == ["handlers.py", "main.py"]


def test_check_names_the_tools_that_the_default_affects(instance):
    report = json.loads(instance.run_lever("check", "--json").stdout)
    assert {tool["name"]: tool["implicit"] for tool in report["default_sandbox"]} == {"plain": True, "probe": False}
    assert "tool plain runs in the sandbox by default" in instance.run_lever("check").stderr
