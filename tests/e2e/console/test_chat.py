"""The Chat page, in Chromium, with a scripted agent in its jail. `make harnesses` tests real speech."""

import json

import pytest
from playwright.sync_api import expect

from tests.e2e.console.helpers import MARKUP, PHONE_VIEWPORT, get_button, open_page
from tests.integration.approvals.helpers import call_admin
from tests.support import acp_agent
from tests.support.checks import assert_tool_not_called, make_grant, make_worker
from tests.support.instance import make_probe_config
from tests.support.programs import require_program

LONG_MESSAGE = "say " + "line\\n\\n" * 60


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    require_program("bwrap")
    manager = {"obtain": [make_grant("echo"), make_grant("whoami"), make_grant("read", ask=True)]}
    return acp_agent.install_agent(
        make_shared_instance(tools=[make_probe_config()], manager=manager, workers=[make_worker("mute")])
    ).up()


@pytest.fixture(scope="module")
def page(browser, instance):
    with open_page(browser, instance, "Chat") as page:
        yield page


def get_message_box(page):
    return page.get_by_role("textbox", name="Message")


def send_message(page, *steps):
    expect(get_button(page, "Send")).to_be_visible()
    get_message_box(page).fill("\n".join(steps))
    get_message_box(page).press("Enter")
    expect(get_message_box(page)).to_have_value("")
    expect(page.get_by_role("group", name="You", exact=True).last).to_contain_text(steps[0][:30])


def get_last_reply(page):
    return page.get_by_role("group", name="manager says").last


def get_audit_cards(page):
    return page.get_by_role("group", name="Broker's record")


def click_decision(card, name):
    """Click a decision button. A click that waits scrolls its target first, and a card that has moved ignores
    clicks.
    """
    expect(get_button(card, name)).to_have_attribute("aria-disabled", "false")
    get_button(card, name).click()


def test_a_reply_streams_in_and_the_turn_is_stopped(page):
    expect(page.get_by_text("Talk to manager")).to_be_visible()
    send_message(page, "say The first half", "stall", "say never said")
    expect(get_last_reply(page)).to_contain_text("The first half")
    get_button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    expect(get_last_reply(page)).not_to_contain_text("never")
    expect(get_message_box(page)).to_be_focused()


def test_a_reply_is_lightly_formatted_and_markup_stays_text(page):
    links = "[go](http://127.0.0.1:9/) ![see](http://127.0.0.1:9/x.png)"
    send_message(
        page, rf"say {MARKUP} {links}\n\n- **one**\n- `two`" + "\u202e" + r"\n\n3. three\n```py\na\n\n  b\n```\nEnd."
    )
    expect(get_last_reply(page).locator("p")).to_have_text([f"{MARKUP} {links}", "End."])
    expect(get_last_reply(page).locator("ul li")).to_have_text(["one", "two\\u{202e}"])
    expect(get_last_reply(page).locator("ol[start='3']")).to_have_text("three")
    assert get_last_reply(page).locator("pre").text_content() == "a\n\n  b"
    assert get_last_reply(page).locator("a, img, b").count() == 0


def test_text_is_drawn_alike_however_it_is_cut(page):
    text = "# Top\r\nOne\ntwo\n- a\n  more\n- b\n1. c\n\n```\nx\n\ny\n```\n-not a list\n\n**bold** end"
    drawn = page.evaluate(
        """async (text) => {
          const { StreamingMarkdown } = await import("/static/pages/chat-markdown.js");
          return [[text], [...text]].map((chunks) => {
            const body = new StreamingMarkdown();
            for (const chunk of chunks) body.appendChunk(chunk), body.render();
            return body.node.innerHTML;
          });
        }""",
        text,
    )
    assert drawn[0] == drawn[1]
    assert drawn[0].count("<li>") == 3


def test_only_the_brokers_records_are_shown_as_calls(page):
    send_message(page, "forge", 'call probe echo {"text": "hi"}', "call probe big", "say Over.")
    expect(get_last_reply(page)).to_contain_text("Over.")
    expect(get_audit_cards(page).filter(has_text="call probe.echo")).to_contain_text("ok")
    expect(get_audit_cards(page).filter(has_text="probe.big").last).to_contain_text("refused")
    expect(page.get_by_role("log")).not_to_contain_text("forged")


def test_a_waiting_call_is_decided_inline(page, instance):
    card = page.get_by_role("article").last
    with assert_tool_not_called(instance):
        send_message(page, 'call probe read {"table": "first"}')
        expect(card).to_contain_text("first")
        click_decision(card, "Deny")
        expect(card).to_contain_text("Denied")
    send_message(page, 'call probe read {"table": "second"}')
    expect(card).to_contain_text("second")
    click_decision(card, "Allow")
    expect(card).to_contain_text("Allowed")
    expect(get_audit_cards(page).last.locator(".badge")).to_have_text("ok")
    assert instance.get_calls()[-1]["arguments"]["table"] == "second"


def test_a_waiting_call_that_has_scrolled_accepts_no_decision(page, instance):
    send_message(page, LONG_MESSAGE)
    send_message(page, 'call probe read {"table": "moved"}')
    allow = get_button(page.get_by_role("article").filter(has_text="moved"), "Allow")
    expect(allow).to_have_attribute("aria-disabled", "false")
    allow.evaluate("""(allow) => new Promise((done) => {
      const log = allow.closest("[role=log]");
      log.addEventListener("scroll", () => done(allow.click()), { once: true });
      log.scrollTop -= 10;
    })""")
    expect(allow).to_have_attribute("aria-disabled", "false")
    assert len(call_admin(instance, "pending")["pending"]) == 1
    get_button(page, "Stop").click()
    expect(allow).to_be_hidden()


def test_an_op_is_picked_by_keyboard(page):
    expect(get_button(page, "Send")).to_be_visible()
    get_message_box(page).fill("prompt")
    get_message_box(page).press("Shift+Enter")
    get_message_box(page).press_sequentially("@")
    options = page.get_by_role("listbox").get_by_role("option")
    expect(options.locator(".mono")).to_have_text(["probe", "probe.echo", "probe.read", "probe.whoami"])
    get_message_box(page).press("Escape")
    expect(options).to_have_count(0)
    get_message_box(page).press_sequentially("PRO")
    for key in ("ArrowDown", "Enter"):
        get_message_box(page).press(key)
    expect(get_message_box(page)).to_have_value("prompt\n@probe.echo ")
    with page.expect_request("**/api/chat_send") as sent:
        get_message_box(page).press("Enter")
    assert json.loads(sent.value.post_data)["mentions"] == ["probe.echo"]
    expect(get_last_reply(page)).to_contain_text("@probe.echo means")


def test_enter_during_a_composition_sends_nothing(page):
    expect(get_button(page, "Send")).to_be_visible()
    get_message_box(page).fill("にほん")
    get_message_box(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    send_message(page, "日本")
    expect(get_last_reply(page)).to_contain_text("You said: 日本")
    expect(page.get_by_role("log")).not_to_contain_text("にほん")


def test_the_log_follows_only_from_its_bottom(page, instance):
    send_message(page, LONG_MESSAGE + "bottom", 'call probe read {"table": "pause"}', LONG_MESSAGE + "later")
    card = page.get_by_role("article").filter(has_text="pause")
    expect(card).to_be_attached()
    expect(get_last_reply(page)).to_contain_text("bottom")
    assert page.get_by_role("log").evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") <= 1
    page.get_by_role("log").evaluate("log => log.scrollTop = 5")
    get_button(page, "A call waits for you").click()
    expect(card).to_be_in_viewport()
    page.get_by_role("log").evaluate("log => log.scrollTop = 5")
    call_admin(instance, "deny", id=call_admin(instance, "pending")["pending"][0]["id"])
    expect(get_last_reply(page)).to_contain_text("later")
    assert page.get_by_role("log").evaluate("log => log.scrollTop") == 5


def test_without_voice_tools_or_a_microphone_the_page_says_what_to_do(page):
    get_button(page, "Dictate").click()
    expect(page.get_by_role("alert")).to_contain_text("lever-tool-whisper")
    get_button(get_last_reply(page), "Read aloud").click()
    expect(page.get_by_role("alert")).to_contain_text("lever-tool-tts")
    page.route("**/api/voice", lambda route: route.fulfill(json={"dictation": True}), times=1)
    get_button(page, "Dictate").click()
    expect(page.get_by_role("alert")).to_contain_text("microphone")
    expect(get_button(page, "Dictate")).to_have_attribute("aria-pressed", "false")


def test_a_conversation_outlasts_a_reload_until_a_new_one_is_started(page):
    send_message(page, "say Kept.", "crash")
    expect(page.get_by_role("log").get_by_role("alert")).to_contain_text("code 3")
    page.reload()
    expect(get_last_reply(page)).to_contain_text("Kept.")
    get_button(page, "New conversation").click()
    get_button(page, "Start anew").click()
    expect(page.get_by_text("Talk to manager")).to_be_visible()
    send_message(page, "count")
    expect(page.locator(".markdown")).to_have_text(["1"])


def test_an_agent_with_no_command_and_a_viewer_cannot_chat(browser, instance):
    with open_page(browser, instance, "Chat", **PHONE_VIEWPORT) as page:
        page.get_by_role("combobox", name="Agent").select_option("mute")
        expect(page.locator("main")).to_contain_text("mute has no command")
        expect(get_message_box(page)).to_have_count(0)
    with open_page(browser, instance, "Chat", viewer=True) as page:
        expect(page.get_by_text("Only an owner can chat")).to_be_visible()
        expect(get_message_box(page)).to_have_count(0)


def test_the_page_may_use_the_microphone_and_not_the_camera(page):
    allowed = page.evaluate("document.featurePolicy.allowedFeatures()")
    assert {"microphone", "camera", "display-capture", "geolocation"} & set(allowed) == {"microphone"}
