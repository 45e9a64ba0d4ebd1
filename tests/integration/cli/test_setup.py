"""init, check and doctor."""

import contextlib
import json
import shutil
import socket
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import pytest

from lever.config import load_config
from lever.store.database import open_database
from lever.store.instance_keys import load_keys
from lever.store.state_paths import StatePaths


def edit_config(old, new):
    config = Path("lever.yaml")
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def list_problems(lever):
    report = json.loads(lever("doctor", "--json", status=1).out)
    return [f"{finding['message']} {finding['fix']}" for finding in report["findings"] if finding["level"] == "problem"]


@pytest.fixture
def state_paths(lever, tmp_path):
    """The state of a healthy instance that has run before, on a port that no other test would take."""
    lever("init")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        edit_config(str(load_config(tmp_path / "lever.yaml").broker.jail_port), str(listener.getsockname()[1]))
    state_paths = StatePaths(tmp_path / ".lever-state")
    open_database(state_paths).close()
    load_keys(state_paths, "test", 1e9)
    assert "Found no problem" in lever("doctor").out
    return state_paths


@pytest.mark.parametrize("directory", ["shop", "My Shop (2)", "lever", "2027", "日本", "no", "deep/er"])
def test_new_instance_passes_check_whatever_its_directory_is_called(lever, directory):
    assert "lever run manager" in lever("init", directory).out
    report = json.loads(lever("check", "--json", "--config", directory).out)
    assert (report["tools"], report["agents"], report["warnings"]) == (["db"], ["manager", "analyst"], [])


@pytest.mark.parametrize(("name", "flags"), [("shop/workspace", ()), ("a #repo", ("--workspace", "a #repo"))])
def test_init_adds_nothing_to_an_existing_workspace(lever, tmp_path, name, flags):
    (tmp_path / name / ".git").mkdir(parents=True)
    lever("init", "shop", *flags)
    config = load_config(tmp_path / "shop/lever.yaml")
    assert [agent.directory for agent in config.agents.values()] == [tmp_path / name]
    assert [path.name for path in (tmp_path / name).iterdir()] == [".git"]


def test_init_refuses_a_workspace_that_contains_the_instance(lever, tmp_path):
    assert "contains the instance directory" in lever("init", "shop", "--workspace", ".", status=1).err
    assert not (tmp_path / "shop").exists()


def test_init_overwrites_nothing(lever, tmp_path):
    (tmp_path / "data").mkdir()
    for name in (".gitignore", "data/sample.db"):
        (tmp_path / name).write_text("mine")
    lever("init")
    (tmp_path / "lever.yaml").write_text("mine")
    assert "already exists" in lever("init", status=1).err
    assert {(tmp_path / name).read_text() for name in (".gitignore", "data/sample.db", "lever.yaml")} == {"mine"}


def test_init_avoids_a_port_that_is_taken(lever, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        taken = listener.getsockname()[1]
        monkeypatch.setattr("lever.cli.commands.init._DEFAULT_PORT", taken)
        lever("init")
    assert load_config(tmp_path / "lever.yaml").broker.jail_port != taken


def test_check_names_the_file_the_line_and_the_fix(lever):
    lever("init")
    edit_config("grant_ttl", "grant_tll")
    result = lever("check", "--json", status=1)
    assert "lever.yaml:7" in result.err
    assert "grant_ttl" in json.loads(result.out)["fix"]


def test_missing_program_is_a_warning_in_check_and_a_problem_in_doctor(lever, state_paths):
    edit_config("lever-tool-db", "lever-tool-absent")
    assert "lever-tool-absent was not found" in lever("check").err
    [problem] = list_problems(lever)
    assert "lever-tool-absent was not found" in problem


def test_doctor_continues_after_a_config_error(lever, state_paths):
    edit_config("grant_ttl", "grant_tll")
    state_paths.state_directory.chmod(0o755)
    config, state = list_problems(lever)
    assert "grant_tll" in config
    assert "chmod 700" in state


@pytest.mark.parametrize("directory", ["team", "team/analyst"])
@pytest.mark.parametrize("error_case", ["a link", "not a directory"])
def test_doctor_finds_a_worker_directory_that_is_not_one(lever, state_paths, tmp_path, directory, error_case):
    (tmp_path / "lever.d").mkdir(exist_ok=True)
    (tmp_path / "lever.d/more.yaml").write_text("workers: [{name: clerk, dir: team/analyst}]")
    index = tmp_path / "workspace" / directory
    index.mkdir(parents=True)
    lever("doctor")
    index.rmdir()
    if error_case == "a link":
        index.symlink_to(tmp_path / "data")
    else:
        index.touch()
    [problem] = list_problems(lever)
    assert f"worker clerk: {index} is {error_case}" in problem


def test_doctor_finds_a_taken_port(lever, state_paths, tmp_path):
    port = load_config(tmp_path / "lever.yaml").broker.jail_port
    with socket.create_server(("127.0.0.1", port)):
        [problem] = list_problems(lever)
    assert str(port) in problem


@pytest.mark.parametrize("part", ["database", "keys"])
def test_doctor_finds_damaged_state_and_leaves_it(lever, state_paths, part):
    path = getattr(state_paths, part)
    path.write_bytes(b"rubbish" * 1000)
    [problem] = list_problems(lever)
    assert path.name in problem
    assert "backup" in problem
    assert path.read_bytes() == b"rubbish" * 1000


def test_doctor_finds_damage_deep_in_the_store(lever, state_paths):
    with contextlib.closing(sqlite3.connect(state_paths.database)) as database:
        [page] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'audit'").fetchone()
        [size] = database.execute("PRAGMA page_size").fetchone()
    with state_paths.database.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    [problem] = list_problems(lever)
    assert "corrupt" in problem


def test_doctor_finds_a_full_disk(lever, state_paths, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4096))
    [problem] = list_problems(lever)
    assert "Free some space" in problem


@pytest.mark.parametrize("style", ["anthropic", "openai", "gemini"])
def test_init_with_a_model_grants_it_to_the_manager_alone(lever, style):
    assert f"lever secret set {style}" in lever("init", "--model", style).out
    assert "allowed" in lever("explain", "manager", style, "infer").out
    lever("explain", "analyst", style, "infer", status=1)
