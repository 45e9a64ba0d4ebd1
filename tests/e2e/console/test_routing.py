"""The Routing page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.e2e.console.helpers import MARKUP, PHONE_VIEWPORT, get_button, get_table_rows, open_page
from tests.integration.approvals.helpers import call_admin
from tests.support.checks import make_grant, make_worker
from tests.support.instance import make_probe_config


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    manager = {"obtain": [make_grant("*")], "routing": {"keep_turns": 3}}
    return make_shared_instance(tools=[make_probe_config()], manager=manager, workers=[make_worker("analyst")]).up()


def get_routing_settings(instance):
    return call_admin(instance, "routing")["agents"][0]["settings"]


def test_a_draft_outlives_updates_and_is_saved_and_reset(browser, instance):
    before = get_routing_settings(instance)
    with open_page(browser, instance, "Routing") as page:
        keep, always = page.get_by_label("Keep turns"), page.get_by_label("Always offered", exact=True)
        expect(keep).to_have_value("3")
        keep.fill("7")
        call_admin(instance, "set_routing", agent="manager", settings={"sensitivity": "lean"})
        expect(page.get_by_label("Sensitivity")).to_have_value("lean")
        expect(keep).to_be_focused()
        always.fill(MARKUP)
        get_button(page, "Save").click()
        expect(page.get_by_role("alert")).to_contain_text(MARKUP)
        always.fill("probe.echo\n\n")
        get_button(page, "Save").click()
        expect(page.get_by_text("Saved the routing of manager")).to_be_visible()
        assert get_routing_settings(instance) == before | {
            "keep_turns": 7,
            "sensitivity": "lean",
            "always": ["probe.echo"],
        }
        get_button(page, "Reset to the config").click()
        expect(keep).to_have_value("3")
    assert get_routing_settings(instance) == before


def test_a_message_is_tried_by_keyboard(browser, instance):
    with open_page(browser, instance, "Routing", **PHONE_VIEWPORT) as page:
        expect(page.get_by_label("Keep turns")).to_be_visible()
        page.get_by_label("Message").fill("echo this text")
        page.keyboard.press("Enter")
        expect(get_table_rows(page, "Try a message").first).to_have_text(re.compile(r"probe\.echo\d+\.\d\doffered"))
        expect(get_table_rows(page, "Try a message").last).to_contain_text("held back")
        expect(page.get_by_text(re.compile(r"of 7 items offered\. Ranked by keywords.* in [\d.]+ m?s"))).to_be_visible()


def test_a_viewer_sees_the_settings_and_no_controls(browser, instance):
    with open_page(browser, instance, "Routing", viewer=True) as page:
        expect(get_table_rows(page, "Settings").first).to_have_text("RoutingOn")
        page.get_by_label("Agent").select_option("analyst")
        expect(get_table_rows(page, "Settings").first).to_have_text("RoutingOff")
        expect(page.locator(".routing :is(button, input, select, textarea)")).to_have_count(0)
