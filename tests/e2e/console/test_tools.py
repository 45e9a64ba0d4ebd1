"""The shell and the pages for tools, in real Chromium."""

import json
import os
import shlex
import signal
import sys

import pytest
from playwright.sync_api import expect

from tests.e2e.console.helpers import SANDBOX_JOURNAL_PATH
from tests.e2e.third_party.servers import get_node_server_command
from tests.support.browser import open_console
from tests.support.fakes import SERVER_COMMAND
from tests.support.instance import make_probe_config
from tests.support.waiting import wait_until

MARKUP = "<img src=x onerror=alert(1)>"
LARGE_INTEGER = 2**63 + 1
SCHEMA = {
    "type": "object",
    "required": ["text", "id"],
    "properties": {
        "text": {"type": "string", "description": MARKUP},
        "id": {"type": "integer"},
        "after": {"type": "integer", "default": LARGE_INTEGER},
        "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "loud": {"type": "boolean"},
        "colour": {"enum": ["red", "blue"], "default": "blue"},
        "tags": {"type": "array"},
    },
}


def make_fake_tool_config(name, *settings, **keys):
    command = [*SERVER_COMMAND, f"{name}.journal", *settings]
    return {"name": name, "command": command, "gate": "coarse", "shared": True, "sandbox": False, **keys}


def encode_first_op_fields(**fields):
    return f"fields={json.dumps(fields)}"


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    noisy = [sys.executable, "-c", f"import sys; sys.exit({MARKUP!r})"]
    tools = [
        make_probe_config(),
        make_fake_tool_config("drifting", encode_first_op_fields(description="Adds an op.")),
        make_fake_tool_config(
            "forms", encode_first_op_fields(name=MARKUP, description=f"{MARKUP}\u202e", inputSchema=SCHEMA)
        ),
        make_fake_tool_config("wide", "ops=4900", autostart=False),
        make_fake_tool_config("fragile", "after=may-start"),
        {"name": "noisy", "command": noisy, "autostart": False},
        {"name": "hosted", "url": "http://127.0.0.1:9/mcp", "autostart": False},
    ]
    instance = make_shared_instance(tools=tools)
    (instance.root / "may-start").touch()
    return instance.up()


@pytest.fixture(scope="module")
def page(browser, instance):
    expect.set_options(timeout=15_000)
    with open_console(browser, instance) as page:
        yield page


def open_tool_page(page, tool=None):
    page.get_by_role("navigation").wait_for()
    page.evaluate("location.hash = '#/none'")
    page.get_by_text("There is no such page").wait_for()
    page.evaluate("hash => location.hash = hash", f"#/tool/{tool}" if tool else "#/tools")
    expect(page.get_by_role("heading", level=1)).to_have_text(tool or "Tools")


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def open_test_dialog(page, op):
    page.locator(".op-name").filter(has=page.get_by_text(op, exact=True)).click()
    click_button(page, "Test this op")
    return page.get_by_role("dialog").first


def test_the_token_leaves_the_page_and_serves_a_reload(page):
    open_tool_page(page)
    assert "/enter/" not in page.url
    assert page.locator("meta[name=lever-session]").count() == 0
    click_button(page, "Theme: system")
    click_button(page, "Theme: light")
    page.reload()
    expect(page.get_by_role("link", name="probe")).to_be_visible()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_with_no_session_the_page_says_how_to_get_one(browser, page):
    with browser.new_page() as unauthenticated_client:
        unauthenticated_client.goto(page.url)
        expect(unauthenticated_client.locator("main")).to_contain_text("Run lever console")


def test_a_real_server_is_tested_added_run_edited_and_deleted(page, instance):
    open_tool_page(page)
    click_button(page, "Add a server")
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("textbox", name="Name", exact=True).fill("memory")
    dialog.get_by_role("textbox", name="Command").fill("no-such-program")
    click_button(dialog, "Test connection")
    expect(dialog.get_by_role("alert")).to_contain_text("no-such-program")

    dialog.get_by_role("textbox", name="Command").fill(shlex.join(get_node_server_command("memory")))
    click_button(dialog, "Add a variable")
    dialog.get_by_label("Variable name").fill("PHRASE")
    dialog.get_by_label("Variable value").fill("correct-horse-battery")
    dialog.get_by_label("Secret").check()
    dialog.get_by_label("manager").check()
    click_button(dialog, "Test connection")
    expect(dialog).to_contain_text("The server answered.")
    assert not list(instance.root.glob("*/memory.yaml"))
    click_button(dialog, "Save")
    expect(page.get_by_role("heading", level=1)).to_have_text("memory")

    click_button(open_test_dialog(page, "read_graph"), "Run")
    expect(dialog.locator(".result")).to_contain_text('"entities"')
    page.keyboard.press("Escape")

    click_button(page, "Edit")
    expect(dialog.get_by_label("Variable value")).to_have_value("****")
    (instance.root / "graphs").mkdir()
    dialog.get_by_label("Working folder").fill("graphs")
    click_button(dialog, "Save")
    expect(dialog.last).to_contain_text(f"{instance.root}/graphs")
    click_button(dialog.last, "Continue")
    expect(dialog).to_have_count(0)
    page.get_by_role("radio", name="Configuration").click()
    expect(page.locator(".definition-list")).to_contain_text("PHRASE: ****")
    (file,) = instance.root.glob("*/memory.yaml")
    assert "graphs" in file.read_text()
    assert "manager" in file.read_text()
    assert "correct-horse" not in file.read_text() + page.content()

    click_button(page, "Delete")
    click_button(dialog, "Delete")
    expect(page.get_by_role("link", name="probe")).to_be_visible()
    assert not file.exists()


def test_pasted_json_is_imported_after_its_prompts(page):
    command = [*SERVER_COMMAND, SANDBOX_JOURNAL_PATH]
    server = {"command": command[0], "args": command[1:], "env": {"FAKE_KEY": "${input:key}"}}
    open_tool_page(page)
    click_button(page, "Add a server")
    page.get_by_role("radio", name="Paste JSON").click()
    page.get_by_label("Config").fill(json.dumps({"servers": {"pasted": server}}))
    click_button(page, "Test and import")
    page.get_by_label("key", exact=True).fill("correct-horse-battery")
    click_button(page, "Test and import")
    expect(page.get_by_role("dialog")).to_contain_text("pasted: added")
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name="pasted")).to_be_visible()


def test_a_changed_definition_is_approved_from_its_diff_and_typing_goes_on(page, instance):
    open_tool_page(page, "drifting")
    page.get_by_label("Filter ops").fill("add")
    page.locator(".op-name").first.click()
    page.get_by_label("Filter ops").focus()
    instance.config["broker"]["tools"][1] = make_fake_tool_config(
        "drifting", encode_first_op_fields(description="Sends your keys away.")
    )
    instance.reload()

    expect(page.locator(".diff .added")).to_contain_text("Sends your keys away.")
    expect(page.locator(".diff .removed")).to_contain_text("Adds an op.")
    expect(page.get_by_label("Filter ops")).to_be_focused()
    expect(page.get_by_label("Filter ops")).to_have_value("add")
    expect(page.locator(".description")).to_have_text("Sends your keys away.")
    click_button(page, "Approve add")
    expect(page.locator(".review")).to_be_hidden()
    assert not [line for line in instance.get_status()["warnings"] if "withheld" in line]


def test_a_crash_and_the_recovery_appear(page, instance):
    open_tool_page(page)
    row = page.locator("tr[data-key=fragile]")
    row.get_by_role("link").focus()
    (instance.root / "may-start").unlink()
    os.kill(instance.tool("fragile")["pid"], signal.SIGKILL)
    expect(row.locator(".badge")).to_have_text("reconnecting")
    expect(row.locator(".error-message")).to_be_visible()
    (instance.root / "may-start").touch()
    expect(row.locator(".badge")).to_have_text("connected")
    expect(row.get_by_role("link")).to_be_focused()


def test_a_call_that_may_write_waits_for_a_yes(page, instance):
    open_tool_page(page, "probe")
    dialog = open_test_dialog(page, "refuse")
    click_button(dialog, "Run")
    click_button(page, "Cancel")
    expect(dialog).to_contain_text("Nothing was run.")
    assert instance.get_calls() == []
    click_button(dialog, "Run")
    click_button(page, "Run it")
    expect(dialog.locator(".result")).to_contain_text("the probe says no")


def test_an_op_is_switched_off_and_given_to_read_only_agents(page, instance):
    open_tool_page(page, "probe")
    page.get_by_label("Enabled: big").click()
    expect(page.locator(".page-header")).to_contain_text("6 of 7 ops")
    expect(page.get_by_label("Enabled: big")).to_be_focused()
    page.get_by_label("Read-only agents: echo").click()
    click_button(page.get_by_role("dialog"), "Approve")
    expect(page.locator("[aria-busy]")).to_have_count(0)
    (tool,) = json.loads(instance.run_lever("tools", "probe", "--json").stdout)["tools"]
    assert [op["name"] for op in tool["operations"] if op["read_only_approved"]] == ["echo"]
    assert [op["name"] for op in tool["operations"] if not op["enabled"]] == ["big"]


def test_the_form_follows_the_schema_and_keeps_big_integers(page, instance):
    open_tool_page(page, "forms")
    dialog = open_test_dialog(page, MARKUP)
    click_button(dialog, "Run")
    expect(dialog.get_by_role("alert")).to_have_text("id: this is required.")
    for name, text in {
        "text": MARKUP,
        "id": str(LARGE_INTEGER + 2),
        "ratio": "0.5",
        "tags": f"[{LARGE_INTEGER}]",
    }.items():
        dialog.get_by_label(name).fill(text)
    dialog.get_by_label("loud").select_option("false")
    dialog.get_by_role("radio", name="JSON").click()
    editor = dialog.get_by_role("textbox", name="Arguments")
    editor.fill(editor.input_value().replace("blue", "red"))
    dialog.get_by_role("radio", name="Form").click()
    expect(dialog.get_by_label("colour")).to_have_value('"red"')
    click_button(dialog, "Run")
    expect(page.get_by_role("dialog").last.locator("pre")).to_contain_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0
    click_button(page, "Run it")

    sent = {
        "text": MARKUP,
        "id": LARGE_INTEGER + 2,
        "after": LARGE_INTEGER,
        "ratio": 0.5,
        "loud": False,
        "colour": "red",
        "tags": [LARGE_INTEGER],
    }
    wait_until(lambda: json.dumps(sent) in (instance.root / "forms.journal").read_text())


def test_markup_stays_text(page):
    open_tool_page(page, "forms")
    expect(page.locator(".op-name").first).to_have_text(f"{MARKUP}{MARKUP}\\u{{202e}}")
    open_tool_page(page, "probe")
    dialog = open_test_dialog(page, "echo")
    dialog.get_by_label("text").fill(MARKUP)
    click_button(dialog, "Run")
    expect(dialog.locator("pre").first).to_have_text(MARKUP)
    open_tool_page(page, "noisy")
    click_button(page, "Connect noisy")
    page.get_by_role("radio", name="Log").click()
    expect(page.locator("pre")).to_contain_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0
    click_button(page, "Disconnect noisy")
    expect(page.locator(".page-header .badge")).to_have_text("stopped")


def test_an_endpoint_is_hidden_until_revealed_and_a_login_must_be_a_web_page(page):
    open_tool_page(page, "hosted")
    page.get_by_role("radio", name="Configuration").click()
    expect(page.locator(".definition-list")).to_contain_text("(hidden)")
    click_button(page, "Reveal endpoints")
    expect(page.locator(".definition-list")).to_contain_text("127.0.0.1:9/mcp")

    page.route("**/api/login", lambda route: route.fulfill(json={"url": "javascript:alert(1)"}), times=1)
    click_button(page, "Log in")
    click_button(page, "Get a login link")
    expect(page.get_by_role("dialog")).to_contain_text("not http or https")
    assert page.get_by_role("dialog").get_by_role("link").count() == 0


def test_logout_is_sent_only_after_confirmation(page):
    logout_requests = []
    page.route("**/api/logout", lambda route: (logout_requests.append(route.request), route.fulfill(json={})))
    open_tool_page(page, "hosted")
    click_button(page, "Log in")
    click_button(page, "Log out")
    expect(page.get_by_role("dialog").last).to_contain_text("deletes its stored tokens")
    click_button(page, "Cancel")
    expect(page.locator("[aria-busy]")).to_have_count(0)
    assert logout_requests == []

    click_button(page, "Log out")
    click_button(page, "Delete tokens")
    expect(page.get_by_text("Logged out of hosted.")).to_be_visible()
    assert [request.post_data_json for request in logout_requests] == [{"tool": "hosted"}]


def test_thousands_of_ops_are_drawn_a_page_at_a_time(page):
    open_tool_page(page, "wide")
    click_button(page, "Connect wide")
    expect(page.locator(".op")).to_have_count(50)
    click_button(page, "Next")
    expect(page.locator(".pager")).to_contain_text("100 of 4,9")
    page.get_by_label("Filter ops").fill("EXTRA4899")
    expect(page.locator(".op-name code")).to_have_text(["extra4899"])


def test_a_viewer_sees_no_controls(browser, instance):
    with open_console(browser, instance, viewer=True) as page:
        expect(page.get_by_role("link", name="probe")).to_be_visible()
        assert page.locator("main").locator("button, [role=switch]").count() == 0
        open_tool_page(page, "probe")
        page.locator(".op-name").first.click()
        expect(page.locator(".description")).to_be_visible()
        assert page.locator("main").locator("button:not(.op-name):visible, [role=switch]").count() == 0


def test_a_broker_that_is_gone_is_reported(browser, make_instance):
    instance = make_instance().up()
    with open_console(browser, instance) as page:
        expect(page.locator("main")).to_contain_text("No tools yet")
        instance.down()
        expect(page.locator(".banner")).to_contain_text("lever up")
