"""The Agents page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.e2e.console.helpers import MARKUP, PHONE_VIEWPORT, get_button, get_table_rows, open_page
from tests.support.checks import make_grant, make_worker
from tests.support.instance import make_probe_config


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    own = make_grant("read", where={"table": MARKUP}, ask=True, limit="5/day", record=True)
    analyst = make_worker("analyst", read_only=True, egress=["*.example.com"], obtain=[own])
    return make_shared_instance(
        tools=[make_probe_config()],
        manager={"delegate": [make_grant("echo", to=["w0"])]},
        workers=[analyst, *(make_worker(f"w{number}", obtain=[make_grant("whoami")]) for number in range(12))],
    ).up()


def test_the_matrix_shows_each_grant_with_its_terms(browser, instance):
    with open_page(browser, instance, "Agents") as page:
        manager, analyst, first = (get_table_rows(page, "Grants").locator("td").nth(section) for section in range(3))
        expect(manager).to_contain_text("may only delegate, to w0")
        expect(first).to_contain_text("if manager delegates it")
        for text in (MARKUP, "ask", "5/day", "record", re.compile(r"lever\.yaml:\d+")):
            expect(analyst).to_contain_text(text)
        expect(get_table_rows(page, "Enrolment").nth(1)).to_contain_text(re.compile(r"read-only.*\*\.example\.com:443"))
        get_button(page, "Next agents").click()
        expect(page.locator(".matrix thead th")).to_have_text(["Tool or model", "w10", "w11"])
        page.get_by_label("Agent", exact=True).fill("lyst")
        expect(page.locator(".matrix thead th")).to_have_text(["Tool or model", "analyst read-only"])


def test_an_agent_is_revoked_only_after_a_confirmation(browser, instance):
    agent = instance.enrol("w1")
    with open_page(browser, instance, "Agents") as page:
        row = get_table_rows(page, "Enrolment").nth(3)
        get_button(row, "Revoke w1").press("Enter")
        get_button(page, "Cancel").press("Enter")
        assert agent.call_with_token("probe", "whoami").ok
        expect(row).to_contain_text("call probe.whoami")
        expect(get_button(row, "Revoke w1")).to_be_focused()
        page.keyboard.press("Enter")
        get_button(page.get_by_role("dialog"), "Revoke").click()
        expect(row).to_contain_text("revoked")
    assert agent.request_tokens("probe", "whoami").reason == "revoked"


def test_a_delegation_appears_and_is_revoked(browser, instance):
    manager, recipient = instance.enrol("manager"), instance.enrol("w0")
    with open_page(browser, instance, "Agents") as page:
        token = manager.delegate("probe", "echo", "w0", where={"text": MARKUP}).json["token"]
        expect(get_table_rows(page, "Live delegations")).to_contain_text([MARKUP])
        assert recipient.call("probe", "echo", {"text": MARKUP}, token=token).ok
        get_table_rows(page, "Live delegations").get_by_role("button").click()
        get_button(page.get_by_role("dialog"), "Revoke").click()
        expect(page.get_by_text("No live delegations")).to_be_visible()
    assert recipient.call("probe", "echo", {"text": MARKUP}, token=token).reason == "revoked"


def test_a_viewer_cannot_revoke(browser, instance):
    with open_page(browser, instance, "Agents", viewer=True, **PHONE_VIEWPORT) as page:
        expect(get_table_rows(page, "Enrolment")).to_have_count(14)
        expect(page.get_by_role("button", name="Revoke")).to_have_count(0)
