"""`lever remove` asks before it deletes data, and `add` and `remove` take effect whole or not at all."""

import pytest

from lever.common.errors import LeverError
from lever.store.state_paths import StatePaths
from tests.integration.tool_install.helpers import SERVER, call_admin_offline, read_stored_files


@pytest.fixture
def instance(make_instance):
    instance = make_instance()
    call_admin_offline(
        instance, "add", name="notes", entry={"command": [*SERVER, "text"], "env": {"API_KEY": "0123456789abcdef"}}
    )
    (StatePaths(instance.state).get_tool_home("notes", "manager") / "notes.txt").write_text("sample")
    return instance


def raise_store_error(*_):
    raise LeverError("the disk is full")


def test_remove_names_the_data_and_keeps_it_without_a_terminal(instance):
    before = read_stored_files(instance)
    result = instance.run_lever("remove", "notes", check=False)
    assert result.returncode == 1 and "tool-homes/notes" in result.stderr and "`notes-api-key`" in result.stderr
    assert read_stored_files(instance) == before


def test_yes_deletes_the_data(instance):
    assert "tool-homes/notes" in instance.run_lever("remove", "notes", "--yes").stderr
    assert read_stored_files(instance) == {} and not list(instance.state.glob("trash-*"))


def test_a_tool_without_data_is_removed_without_a_question(make_instance):
    instance = make_instance()
    call_admin_offline(instance, "add", name="notes", entry={"command": [*SERVER, "text"]})
    assert "Removed notes" in instance.run_lever("remove", "notes").stdout


@pytest.mark.parametrize(
    "step",
    [
        "lever.gate.catalog.approved_definitions.ApprovedDefinitions.delete_approvals",
        "lever.admin.services.config.check_reloadable",
    ],
)
def test_a_late_failure_of_remove_restores_everything(instance, monkeypatch, step):
    before = read_stored_files(instance)
    monkeypatch.setattr(step, raise_store_error)
    with pytest.raises(LeverError, match="disk is full"):
        call_admin_offline(instance, "remove", tool="notes")
    assert read_stored_files(instance) == before


def test_a_late_failure_of_add_restores_the_secret_that_it_drops(instance, monkeypatch):
    before = read_stored_files(instance)
    monkeypatch.setattr("lever.admin.services.config.check_reloadable", raise_store_error)
    entry = {"command": [*SERVER, "text"], "env": {"TOKEN": "fedcba9876543210"}}
    with pytest.raises(LeverError, match="disk is full"):
        call_admin_offline(instance, "add", name="notes", entry=entry, replace=True, complete=True)
    assert read_stored_files(instance) == before
