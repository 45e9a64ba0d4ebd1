"""The sandbox fields of the form that adds or edits a server, in Chromium."""

import shlex

import pytest
import yaml
from playwright.sync_api import expect

from tests.e2e.console.helpers import SANDBOX_JOURNAL_PATH, get_button, open_page
from tests.support.fakes import SERVER_COMMAND
from tests.support.programs import require_program


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    require_program("bwrap")
    return make_shared_instance().up()


@pytest.fixture
def page(browser, instance):
    with open_page(browser, instance, "Tools") as page:
        yield page


def fill_add_form(page, name, sandbox_mode, journal_path=SANDBOX_JOURNAL_PATH):
    get_button(page, "Add a server").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("textbox", name="Name", exact=True).fill(name)
    dialog.get_by_role("textbox", name="Command").fill(shlex.join([*SERVER_COMMAND, str(journal_path)]))
    dialog.get_by_label("Sandbox access").select_option(sandbox_mode)
    return dialog


def save_new_server(page, name):
    get_button(page, "Save").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def read_saved_entry(instance, name):
    (path,) = instance.root.glob(f"*/{name}.yaml")
    return yaml.safe_load(path.read_text())["broker"]["tools"][0]


@pytest.mark.parametrize(("sandbox_mode", "has_workspace"), [("workspace", True), ("internet", False)])
def test_sandbox_mode_is_saved_and_shown_when_editing(page, instance, sandbox_mode, has_workspace):
    fill_add_form(page, sandbox_mode, sandbox_mode)
    save_new_server(page, sandbox_mode)
    assert read_saved_entry(instance, sandbox_mode)["sandbox"]["workspace"] is has_workspace
    get_button(page, "Edit").click()
    expect(page.get_by_label("Sandbox access")).to_have_value(sandbox_mode)


def test_listed_paths_are_saved_and_mounted(page, instance, tmp_path_factory):
    readable, writable = tmp_path_factory.mktemp("readable"), tmp_path_factory.mktemp("writable")
    dialog = fill_add_form(page, "paths", "default", writable / "journal")
    dialog.get_by_text("Hosts and paths").click()
    dialog.get_by_label("Readable paths").fill(f"{readable}\n\n")
    dialog.get_by_label("Writable paths").fill(f" {writable} ")
    get_button(dialog, "Test connection").click()
    expect(dialog.locator(".notice")).to_contain_text(f"{readable} (read-only)")
    save_new_server(page, "paths")
    sandbox = read_saved_entry(instance, "paths")["sandbox"]
    assert (sandbox["read"], sandbox["write"]) == ([str(readable)], [str(writable)])
    assert (writable / "journal").exists()


def test_disabling_the_sandbox_hides_the_path_fields(page):
    dialog = fill_add_form(page, "unsandboxed", "none")
    expect(dialog.get_by_text("Hosts and paths")).to_be_hidden()
