"""A server with the workspace starts in it only if no agent's file could then replace its code."""

import json
from contextlib import ExitStack

import pytest

from lever.config import load_config
from lever.sandbox.tool.spec import SandboxedCommand, plan_sandbox
from lever.store.state_paths import StatePaths


@pytest.mark.parametrize(
    ("arguments", "expected_directory"),
    [
        (["-u", "/opt/server.py"], "workspace"),
        (["-um", "server"], "."),
        (["-mserver"], "."),
        (["--import", "loader", "/opt/server.py"], "."),
        (["/opt/server.py", "sqlite:///app.db"], "."),
    ],
)
def test_working_directory_follows_the_interpreters_flags(tmp_path, arguments, expected_directory):
    entry = {"name": "server", "command": ["python3", *arguments], "sandbox": {"workspace": True}}
    (tmp_path / "lever.yaml").write_text(json.dumps({"name": "shop", "broker": {"tools": [entry]}}))
    (tmp_path / "workspace").mkdir()
    config = load_config(tmp_path / "lever.yaml")
    tool, state_paths = config.tools["server"], StatePaths(config.state_directory)
    state_paths.create_directories()
    job = SandboxedCommand(tool, tool.sandbox, "manager", tool.command, {}, None)
    with ExitStack() as stack:
        assert plan_sandbox(job, state_paths, {}, stack, stack)[0].cwd == tmp_path / expected_directory
