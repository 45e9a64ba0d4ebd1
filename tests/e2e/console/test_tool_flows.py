"""Saving a tool by its URL and from the catalogue, autostart and listing again, in Chromium."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.e2e.console.helpers import get_button, open_page
from tests.support.fakes import FakeServerInstance

KEY = "correct-horse-battery"


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    with contextlib.closing(FakeServerInstance(tmp_path_factory.mktemp("flows"))) as instance:
        yield instance.add("url-handshake", quiet=1).up()


@pytest.fixture(scope="module")
def page(browser, instance):
    with open_page(browser, instance, "Tools") as page:
        yield page


def open_add_dialog(page, tab):
    page.get_by_role("navigation").get_by_role("link", name="Tools").click()
    get_button(page, "Add a server").click()
    page.get_by_role("radio", name=tab).click()
    return page.get_by_role("dialog")


def test_a_server_is_saved_by_its_url_and_its_autostart_is_switched(page, instance):
    dialog = open_add_dialog(page, "URL")
    dialog.get_by_role("textbox", name="Name", exact=True).fill("typed")
    dialog.get_by_label("Server URL").fill(instance.tools["url-handshake"]["url"])
    get_button(dialog, "Save").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("typed")

    switch = page.get_by_role("switch", name="Autostart typed")
    for on in (False, True):
        switch.click()
        expect(switch).to_be_checked(checked=on)
        expect(switch).not_to_have_attribute("aria-busy", "true")
        assert instance.send_request("tools", tool="typed")["tools"][0]["autostart"] is on


def test_an_entry_of_the_catalog_asks_for_its_credential(page, instance):
    dialog = open_add_dialog(page, "Catalogue")
    dialog.get_by_role("radio", name="github").click()
    dialog.get_by_label("Server URL").fill(instance.tools["url-handshake"]["url"])
    dialog.get_by_placeholder("personal access token").fill(KEY)
    get_button(dialog, "Save").click()

    expect(page.get_by_role("heading", level=1)).to_have_text("github")
    expect(page.locator(".page-header .badge")).to_have_text("connected")
    (file,) = instance.root.glob("*/github.yaml")
    assert KEY not in file.read_text() + page.content()


def test_listing_again_finds_an_op_that_was_not_announced(page, instance):
    page.get_by_role("navigation").get_by_role("link", name="Tools").click()
    page.get_by_role("link", name="url-handshake", exact=True).click()
    get_button(page, "List again").wait_for()
    assert instance.manager.call_with_token("url-handshake", "add", {"names": ["latecomer"]}).ok
    get_button(page, "List again").click()
    expect(page.get_by_text("Listed url-handshake again.")).to_be_visible()
    expect(page.locator(".op-name", has_text="latecomer")).to_be_visible()
