"""Helpers shared by the tests of several pages."""

import contextlib

from playwright.sync_api import expect

from tests.support.browser import open_console

MARKUP = "<img src=x><b>bold</b>"
SANDBOX_JOURNAL_PATH = "/tmp/fake-server.journal"  # in the private /tmp of a sandboxed fake server
PHONE_VIEWPORT = {"viewport": {"width": 375, "height": 740}}

expect.set_options(timeout=15_000)


@contextlib.contextmanager
def open_page(browser, instance, name, **options):
    with contextlib.closing(open_console(browser, instance, **options)) as page:
        page.get_by_role("navigation").get_by_role("link", name=name).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        yield page
        assert page.locator(":is(main, dialog) :is(img, b)").count() == 0, "text became markup"
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page scrolls sideways"


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def get_table_rows(page, card):
    return page.locator("section", has=page.get_by_role("heading", name=card, exact=True)).locator("tbody tr")
