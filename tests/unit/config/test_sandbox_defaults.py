"""Which commands get a sandbox, and which network it has."""

import pytest


@pytest.mark.parametrize(
    ("keys", "expected_egress"),
    [
        ("command: [x]", ["*"]),
        ("command: [x], sandbox: {read: [manual]}", ["*"]),
        ("command: [x], egress: []", []),
        ("command: [x], sandbox: {egress: [a.test]}", ["a.test:443"]),
        ("command: [x, workspace/a]", []),
        ("command: [x, .]", []),
        ("command: [x], sandbox: {read: ['workspace/{agent}']}", []),
        ("command: [x], sandbox: {workspace: true}", []),
        ("command: [x], sandbox: {workspace: true}, egress: ['*']", ["*"]),
        ("command: [docker, exec, a, run]", ["*"]),
        ("command: [x, --route-prefix, /], env: {BASE_PATH: /}", ["*"]),
        ("command: [env, NAME=/opt/lever-tool-x, python3, a.py]", ["*"]),
        ("command: [env, python3, a.py, lever-tool-x]", ["*"]),
        ("command: [uv, tool, run, lever-tool-x]", ["*"]),
        ("command: [uv, run, --with, lever-tool-x, a.py]", ["*"]),
    ],
)
def test_sandbox_has_the_internet_or_the_workspace(instance, keys, expected_egress):
    assert [str(route.target) for route in instance.tool(keys).sandbox.egress] == expected_egress


@pytest.mark.parametrize(
    "keys",
    [
        "command: [x], sandbox: false",
        "command: [docker, run, -i, image]",
        "command: [podman, --connection, a, container, run, image]",
        "command: [lever-tool-db]",
        "command: [env, -i, -u, B, A=b, lever-tool-db]",
        "command: [uv, --directory, /opt, run, --frozen, lever-tool-db]",
        "command: [python, tool.py], transport: captool",
    ],
)
def test_command_runs_outside_the_sandbox(instance, keys):
    assert instance.tool(keys).sandbox is None


@pytest.mark.parametrize("launcher", ["uvx", "uv, tool, run", "npx, -y"])
def test_downloaded_captool_package_is_sandboxed(instance, launcher):
    assert instance.tool(f"command: [{launcher}, some-package], transport: captool").sandbox is not None


def test_shared_tool_cannot_have_the_calling_agents_directory(instance):
    config = instance.with_server("command: [x], shared: true, sandbox: {workspace: true}")
    assert "`shared: false`" in instance.get_load_error(config)


@pytest.mark.parametrize(
    ("argument", "expected_paths"),
    [
        ("postgresql:///var", []),
        ("jdbc:mysql://db/var", []),
        ("sqlite:///app.db", ["app.db"]),
        ("sqlite+aiosqlite:////srv/app.db?mode=rw", ["/srv/app.db"]),
        ("sqlite:///:memory:", []),
    ],
)
def test_only_a_database_file_url_names_a_path(instance, argument, expected_paths):
    data_paths = instance.tool(f"command: [x, '{argument}']").sandbox.data
    assert list(data_paths) == [instance.root / path for path in expected_paths]


@pytest.mark.parametrize(("argument", "expected_egress"), [("shared", []), ("other", ["*"])])
def test_path_that_an_agent_can_write_removes_the_default_egress(instance, argument, expected_egress):
    config = instance.with_server(f"command: [x, {argument}]") + "manager: {jail: {write: [shared]}}"
    assert [str(route.target) for route in instance.load(config).tools["t"].sandbox.egress] == expected_egress


def test_agent_cannot_write_installed_packages(instance):
    assert "installed packages" in instance.get_load_error("name: shop\nmanager: {jail: {write: [installs]}}")
