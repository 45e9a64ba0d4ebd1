"""A sandboxed command that names a version manager's shim runs the program that the shim selects."""

import os
from pathlib import Path

import pytest

from tests.integration.tool_sandbox.instances import FILE_SERVER, create_config, create_tool

PYTHON, SCRIPT = FILE_SERVER


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def instance(make_shared_instance, tmp_path_factory):
    root = tmp_path_factory.mktemp("managers")
    (root / "version/bin").mkdir(parents=True)
    (root / "shims").mkdir()
    for name in ("scripted", "linked"):
        (root / "version/bin" / name).symlink_to(PYTHON)
    manager = f'#!/bin/sh\n[ "$1" = which ] && ls "{root}/version/bin/$2"\n'
    pyenv, mise = (write_program(root / "libexec" / name, manager) for name in ("pyenv", "mise"))
    for name in ("scripted", "uninstalled"):
        write_program(root / "shims" / name, f'#!/bin/sh\nexec "{pyenv}" exec "{name}" "$@"\n')
    (root / "shims/linked").symlink_to(mise)
    server = write_program(root / "server/main", f"#!/usr/bin/env scripted\n{Path(SCRIPT).read_text()}")
    foreign_manager = write_program(root / "foreign/pyenv", f"#!/bin/sh\ntouch {root}/executed\n")
    foreign_shim = write_program(root / "foreign/shims/x", f'#!/bin/sh\nexec "{foreign_manager}" exec x\n')
    commands = {
        "scripted": ["scripted", SCRIPT],
        "linked": ["linked", SCRIPT],
        "shebang": [str(server)],
        "wrapped": ["env", "A=b", "scripted", SCRIPT],
        "inline": ["sh", "-c", f"exec scripted {SCRIPT}"],
        "uninstalled": ["uninstalled", SCRIPT],
        "foreign": [str(foreign_shim)],
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PATH", f"{root}/shims{os.pathsep}{os.environ['PATH']}")
        tools = (create_tool(name, command=command, autostart=False) for name, command in commands.items())
        instance = make_shared_instance(**create_config(*tools)).up()
    instance.managers_directory = root
    return instance


@pytest.mark.parametrize("tool", ["scripted", "linked", "shebang", "wrapped", "inline"])
def test_server_starts_through_a_shim(instance, tool):
    instance.run_lever("connect", tool)
    assert instance.tool(tool)["state"] == "connected"


def test_shim_without_a_program_names_the_failed_query(instance):
    instance.run_lever("connect", "uninstalled", check=False)
    assert "`pyenv which uninstalled` failed" in instance.tool("uninstalled")["error"]


def test_shim_outside_the_owners_path_runs_nothing_on_the_host(instance):
    assert instance.run_lever("connect", "foreign", check=False).returncode
    assert not (instance.managers_directory / "executed").exists()
