import pytest

from tests.support.browser import browser_errors, launch_chromium


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running in this thread, where other tests run their own."""
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def _clean_pages():
    yield
    matches = browser_errors.copy()
    browser_errors.clear()
    assert not matches
