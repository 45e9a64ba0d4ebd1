"""The Activity page, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.e2e.console.helpers import MARKUP, PHONE_VIEWPORT, get_button, get_table_rows, open_page
from tests.support.checks import decode_claims, make_grant
from tests.support.instance import make_probe_config


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    return make_shared_instance(
        tools=[make_probe_config()], manager={"obtain": [make_grant("echo", record=True), make_grant("whoami")]}
    ).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.enrol("manager")


def call_echo(manager, conversation, text="hi"):
    assert manager.call_with_token("probe", "echo", {"text": text}, headers={"Lever-Conversation": conversation}).ok


def test_filters_narrow_the_pages_and_the_chart(browser, instance, manager):
    token = manager.obtain_token("probe", "whoami")
    for _ in range(55):
        assert manager.call("probe", "whoami", token=token).ok
    assert not manager.call("probe", MARKUP).ok
    with open_page(browser, instance, "Activity") as page:
        audit_table, chart = get_table_rows(page, "Audit trail"), page.locator(".chart").get_by_role("img")
        get_button(page, decode_claims(token)["jti"]).first.click()
        expect(chart).to_have_accessible_name(re.compile("^55 calls .* 0 refused"))
        expect(audit_table).to_have_count(50)
        get_button(page, "Older").click()
        expect(audit_table).to_have_count(6)
        get_button(page, "Clear filters").click()
        page.get_by_label("Outcome").select_option("refused")
        expect(audit_table).to_have_text([re.compile(MARKUP)])
        expect(chart).to_have_accessible_name(re.compile("^1 call .* 1 refused"))
        page.get_by_text("Show as a table").press("Enter")
        expect(get_table_rows(page, "Calls")).to_have_count(1)
        page.get_by_label("Agent", exact=True).fill("nobody")
        expect(page.get_by_text("No record matches")).to_be_visible()


def test_the_trail_is_live_until_paused_and_leaves_typing_alone(browser, instance, manager):
    with open_page(browser, instance, "Activity") as page:
        audit_table, typed = get_table_rows(page, "Audit trail"), page.get_by_label("Conversation", exact=True)
        typed.fill("live")
        expect(audit_table).to_have_count(0)
        call_echo(manager, "live")
        expect(audit_table).to_have_count(1)
        expect(typed).to_be_focused()
        expect(typed).to_have_value("live")
        get_button(page, "Pause").click()
        with page.expect_response("**/api/changes"):
            call_echo(manager, "live")
        expect(audit_table).to_have_count(1)
        get_button(page, "Resume").click()
        expect(audit_table).to_have_count(2)


def test_a_viewer_reads_and_exports_evidence(browser, instance, manager):
    call_echo(manager, MARKUP, MARKUP)
    with open_page(browser, instance, "Activity", viewer=True, **PHONE_VIEWPORT) as page:
        get_button(page, f"Open the evidence of {MARKUP} by manager").click()
        for part in ("Arguments", "Answer"):
            expect(page.get_by_role("group", name=part)).to_contain_text(MARKUP)
        with page.expect_download() as download:
            get_button(page, "Export").click()
        exported = download.value.path().read_text()
    assert json.loads(exported) == json.loads(instance.run_lever("evidence", MARKUP, "--json").stdout)
