"""A sandboxed server's writes to the data files that it names reach the host, and expose no other file."""

import sqlite3
from contextlib import closing

import pytest

from tests.integration.tool_sandbox.instances import create_config, create_tool, write_files

DATA_PATHS = {
    "empty": "empty/app.db",
    "missing": "missing/deep/app.db",
    "occupied": "occupied/app.db",
    "existing": "existing/app.db",
    "alone": "alone/app.db",
    "url": "sqlite:///url/app.db",
    "output": "~/exports/run",
    "instance": "app.db",
    "home": "~/app.db",
    "json": "occupied/memory.json",
    "personal": "occupied/{agent}.jsonl",
    "unused": "occupied/unused.json",
}


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    tools = (create_tool(name, path, autostart=False) for name, path in DATA_PATHS.items())
    instance = make_shared_instance(**create_config(*tools))
    write_files(instance.root, "occupied/private", "existing/private")
    write_files(instance.home, "private")
    for name in ("empty", "alone"):
        (instance.root / name).mkdir()
    (instance.root / "alone/app.db").touch()
    (instance.root / "existing/app.db").touch()
    return instance.up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


def get_host_path(instance, tool):
    return instance.home / "app.db" if tool == "home" else instance.root / DATA_PATHS[tool].removeprefix("sqlite:///")


@pytest.mark.parametrize("tool", ["empty", "missing", "occupied", "alone", "url", "instance", "home"])
def test_database_and_its_journal_reach_the_host_across_restarts(instance, manager, tool):
    for row_count in (1, 2):
        instance.run_lever("connect", tool)
        reply = manager.call_with_token(tool, "insert_row", {})
        assert reply.ok, reply
        with closing(sqlite3.connect(get_host_path(instance, tool))) as database:
            assert database.execute("SELECT count(*) FROM t").fetchone() == (row_count,)
        instance.run_lever("disconnect", tool)


@pytest.mark.parametrize("tool", ["occupied", "existing", "home"])
def test_other_files_in_the_directory_stay_hidden(instance, manager, tool):
    instance.run_lever("connect", tool)
    path = get_host_path(instance, tool).with_name("private")
    assert "private>" not in manager.call_with_token(tool, "read_file", {"path": str(path)}).text
    manager.call_with_token(tool, "write_file", {"path": str(path)})
    assert path.read_text().endswith("private>")


@pytest.mark.parametrize(("tool", "name"), [("json", "memory.json"), ("personal", "manager.jsonl")])
def test_file_that_is_replaced_by_a_rename_reaches_the_host(instance, manager, tool, name):
    instance.run_lever("connect", tool)
    assert manager.call_with_token(tool, "replace_file", {}).ok
    assert (instance.root / "occupied" / name).read_text() == "replaced"


def test_write_to_a_database_beside_other_files_fails_and_names_the_flag(instance, manager):
    instance.run_lever("connect", "existing")
    reply = manager.call_with_token("existing", "insert_row", {})
    assert not reply.ok and "--write" in str(reply.result)


def test_file_created_later_beside_a_database_stays_hidden(instance, manager):
    instance.run_lever("connect", "existing")
    assert manager.call_with_token("existing", "list_directory", {"path": "existing"}).text == "app.db"
    write_files(instance.root, "existing/later")
    assert manager.call_with_token("existing", "list_directory", {"path": "existing"}).text == "app.db"


def test_output_directory_below_a_missing_directory_reaches_the_host(instance, manager):
    instance.run_lever("connect", "output")
    assert manager.call_with_token("output", "write_output", {}).ok
    assert (instance.home / "exports/run/output").read_text() == "written"


def test_write_beside_a_named_file_fails_instead_of_going_to_a_tmpfs(instance, manager):
    instance.run_lever("connect", "json")
    reply = manager.call_with_token("json", "write_file", {"path": str(instance.root / "occupied/other")})
    assert not reply.ok and f"--write {instance.root}/occupied" in str(reply.result)


def test_file_that_was_never_written_leaves_nothing(instance):
    instance.run_lever("connect", "unused")
    instance.run_lever("disconnect", "unused")
    assert not list(instance.root.glob("occupied/unused*"))


def test_link_in_place_of_a_database_is_not_followed(make_instance):
    instance = make_instance(**create_config(create_tool("linked", "data/app.db")))
    write_files(instance.root, "private/a")
    (instance.root / "data").mkdir()
    (instance.root / "data/app.db").symlink_to("../private/a")
    instance.run_lever("up", check=False)
    assert "is a symbolic link" in instance.tool("linked")["error"]
