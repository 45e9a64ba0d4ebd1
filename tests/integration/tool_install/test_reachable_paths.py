"""`lever add` prints each host path that a server can reach, and the server reaches no other."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.integration.tool_install.helpers import SERVER, load_tool
from tests.integration.tool_sandbox.instances import write_files


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    instance = make_shared_instance()
    write_files(instance.home, "documents/tax", "project/.env", "project/.git/config", "project/pyproject.toml")
    write_files(instance.home, "desktop/notes", "servers/unrelated")
    for directory in ("project", "servers"):
        shutil.copy(SERVER[-1], instance.home / directory / "server.py")
    return instance.up()


def add_server(instance, name, *arguments, flags=(), directory="servers", **options):
    command = [os.path.realpath(sys.executable), instance.home / directory / "server.py", "name", *arguments]
    return instance.run_lever("add", name, *flags, "--", *command, **options)


def read_file(instance, tool, path):
    return instance.run_lever("call", tool, "read", f'{{"name": "{path}"}}', check=False).stdout


def test_home_and_temporary_directory_variables_expose_nothing(instance):
    flags = ["-e", f"HOME={instance.home}", "-e", f"TMPDIR={instance.home}/documents"]
    assert "Files: none" in add_server(instance, "home", flags=flags).stdout
    assert "No such file" in read_file(instance, "home", instance.home / "documents/tax")
    assert "HOME=/run/home" in read_file(instance, "home", "/proc/self/environ")


def test_settings_directory_is_printed(instance):
    output = add_server(instance, "settings", flags=["-e", f"XDG_CONFIG_HOME={instance.home}/documents"]).stdout
    assert f"Files: {instance.home}/documents (read-only)\n" in output
    assert "<documents/tax>" in read_file(instance, "settings", instance.home / "documents/tax")


def test_project_is_printed_and_its_private_files_need_a_flag(instance):
    project = instance.home / "project"
    output = add_server(instance, "project", directory="project").stdout
    assert f"Files: {project} (read-only)\n" in output and f"--replace --read {project}/.env" in output
    assert "<project/pyproject.toml>" in read_file(instance, "project", project / "pyproject.toml")
    for name in (".env", ".git/config"):
        assert "No such file" in read_file(instance, "project", project / name)
    instance.run_lever("add", "project", "--replace", "--read", project / ".env", "--yes")
    assert "<project/.env>" in read_file(instance, "project", project / ".env")


def test_new_database_keeps_its_directory_when_another_file_appears(instance):
    directory = instance.home / "new/deep"
    assert f"Files: {directory}\n" in add_server(instance, "new", directory / "app.db").stdout
    assert load_tool(instance, "new").sandbox.write == (directory,)


def test_database_beside_other_files_is_read_only_and_the_flag_is_printed(instance):
    (database := instance.home / "desktop/app.db").touch()
    output = add_server(instance, "beside", database).stdout
    assert f"Files: {database} (read-only)\n" in output and f"--write {database.parent}" in output


def test_write_ahead_log_database_needs_its_directory(instance):
    with closing(sqlite3.connect(database := instance.home / "desktop/wal.db")) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t(a)")
    result = add_server(instance, "wal", database, check=False)
    assert result.returncode == 1 and f"--write {database.parent}" in result.stderr
    add_server(instance, "wal", database, flags=["--write", database.parent])


@pytest.mark.parametrize("name", ["app.db", "app.json"])
def test_failed_add_leaves_no_directory(instance, name):
    assert instance.run_lever("add", "bad", "--", "/bin/false", instance.home / "unused/a" / name, check=False).stderr
    assert not (instance.home / "unused").exists()


def test_inline_script_has_the_script_that_it_names(instance):
    script = f"{os.path.realpath(sys.executable)} {instance.home}/servers/server.py name"
    assert "Enabled: read" in instance.run_lever("add", "inline", "--", "sh", "-c", script).stdout
