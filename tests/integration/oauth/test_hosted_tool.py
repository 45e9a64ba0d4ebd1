"""A tool that needs a login, behind a real broker."""

from concurrent.futures import ThreadPoolExecutor

from tests.integration.oauth.hosted_server import approve_login
from tests.integration.oauth.login_helpers import finish_login, start_lever_login


def test_a_login_serves_agents_who_never_see_it(instance, hosted):
    instance.up()
    assert "lever login notes" in instance.run_lever("status", check=False).stdout

    with start_lever_login(instance) as (process, url):
        status, output = finish_login(process, approve_login(url) + "\n")
    assert status == 0, output
    assert instance.tool("notes")["state"] == "connected"
    manager = instance.enrol("manager")
    replies = [manager.call_with_token("notes", "whoami", {})]

    token = manager.obtain_token("notes", "whoami")
    hosted.access.clear()
    clients = [instance.clone_client(manager) for _ in range(20)]
    with ThreadPoolExecutor(20) as threads:
        replies += threads.map(lambda client: client.call("notes", "whoami", token=token), clients)
    assert {reply.text for reply in replies} == {"you sent ****"}
    assert hosted.refreshes == 1

    assert "Logged out of notes." in instance.run_lever("logout", "notes", "--yes").stdout
    replies.append(manager.call_with_token("notes", "whoami", {}))
    assert replies[-1].reason == "unavailable"
    displayed = instance.run_lever("status", check=False).stdout
    assert "lever login notes" in displayed

    observed = f"{replies} {output} {displayed} {instance.read_audit_records()}".encode()
    observed += b"".join(path.read_bytes() for path in instance.state.rglob("*") if path.is_file())
    assert len(hosted.issued) == 4
    assert not any(issued.encode() in observed for issued in hosted.issued)
