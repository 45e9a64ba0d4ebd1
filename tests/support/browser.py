"""The console in real Chromium.

    @pytest.fixture(scope="module")
    def browser():
        with chromium() as browser:
            yield browser

    page = open_console(browser, instance)

A script error, a policy violation or a request to another origin fails the test that was running.
"""

import contextlib

from playwright.sync_api import sync_playwright

from lever.net.admin_client import send_request
from lever.store.state_paths import StatePaths
from tests.support.programs import require_program

# Chromium logs every response that is not 200. API errors are expected behavior, and pages display them.
_API_ERROR_PREFIX = "Failed to load resource"

browser_errors = []  # read after each test by tests/e2e/console/conftest.py


@contextlib.contextmanager
def launch_chromium(*flags):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=flags)
        try:
            yield browser
        finally:
            browser.close()


def create_console_link(instance, *, viewer=False):
    return send_request(StatePaths(instance.state).admin_socket, "console_link", {"viewer": viewer})["url"]


def open_console(browser, instance, *, viewer=False, **context_options):
    """Open the console in a new browser context. Closing the page closes the context."""
    link = create_console_link(instance, viewer=viewer)
    origin = link.partition("/enter/")[0]
    page = browser.new_page(**context_options)
    page.set_default_timeout(15_000)

    def on_console_message(message):
        expected = message.text.startswith(_API_ERROR_PREFIX) and message.location["url"].startswith(f"{origin}/api/")
        if message.type == "error" and not expected:
            browser_errors.append(f"{message.text} at {message.location['url']}")

    def on_request(request):
        if not request.url.startswith((f"{origin}/", "data:", "blob:")):
            browser_errors.append(f"a request to {request.url}")

    page.on("console", on_console_message)
    page.on("pageerror", lambda error: browser_errors.append(error.stack or str(error)))
    page.on("request", on_request)
    page.goto(link)
    return page
