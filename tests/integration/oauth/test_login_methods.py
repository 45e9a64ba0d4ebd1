"""Logging in through the running broker, as the console does."""

from lever.upstream.credentials.oauth import token_store
from tests.integration.oauth.hosted_server import approve_login, get_redirect
from tests.integration.oauth.login_helpers import load_notes_tool, open_secret_store
from tests.support.browser import create_console_link
from tests.support.console_client import ConsoleClient


def test_a_login_by_redirect_a_logout_and_a_login_by_paste(instance, hosted):
    owner, tool = ConsoleClient(create_console_link(instance.up())), {"tool": "notes"}

    def get_login_state():
        return owner.send_request("tools").json["tools"][0]["state"]

    assert "no login to notes" in owner.send_request("login_finish", tool).json["cause"]
    assert get_redirect(approve_login(owner.send_request("login", tool).json["url"]))[0] == 200
    assert owner.send_request("login_finish", tool).status == 200
    assert get_login_state() == "connected"
    assert token_store.load_login(open_secret_store(instance), load_notes_tool(instance)).access_token in hosted.access

    assert owner.send_request("logout", tool).json == {"message": "Logged out of notes."}
    assert get_login_state() != "connected"

    replaced, url = (owner.send_request("login", tool).json["url"] for _ in range(2))
    assert (
        "not the address"
        in owner.send_request("login_finish", tool | {"redirected_url": approve_login(replaced)}).json["cause"]
    )
    assert owner.send_request("login_finish", tool | {"redirected_url": f" {approve_login(url)}\r\n"}).status == 200
    assert get_login_state() == "connected"


def test_login_without_a_registration_endpoint_reports_client_id(instance, hosted):
    del hosted.metadata["registration_endpoint"]
    response = ConsoleClient(create_console_link(instance.up())).send_request("login", {"tool": "notes"})
    assert response.status == 400
    assert "client_id" in response.text
