"""The console's own process: its lifecycle, and the limits of its HTTP server."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import pytest

from lever.common.limits.net import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES
from tests.support.browser import create_console_link
from tests.support.console_client import ConsoleClient, send_http_request
from tests.support.instance import find_free_port, make_probe_config
from tests.support.waiting import is_process_alive, wait_until


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    return make_shared_instance(tools=[make_probe_config()]).up()


@pytest.fixture
def owner(instance):
    return ConsoleClient(create_console_link(instance))


def find_console_pids(instance):
    rows = subprocess.run(["ps", "-Aww", "-o", "pid=,ppid=,args="], capture_output=True, text=True, check=True).stdout
    processes = (row.split(maxsplit=2) for row in rows.splitlines() if "lever.console.main" in row)
    return [int(pid) for pid, parent_pid, _ in processes if int(parent_pid) == instance.pid]


def test_first_link_starts_one_process(make_instance):
    instance = make_instance().up()
    assert find_console_pids(instance) == []
    create_console_link(instance)
    create_console_link(instance, viewer=True)
    assert len(find_console_pids(instance)) == 1


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_session_and_link_survive_a_restart_on_the_same_port(instance, owner, signal_number):
    unused_link = create_console_link(instance, viewer=True)
    (pid,) = find_console_pids(instance)
    os.kill(pid, signal_number)
    wait_until(lambda: not is_process_alive(pid))
    assert owner.send_request("tools").status == 200
    assert ConsoleClient(unused_link).send_request("session").json["role"] == "viewer"


@pytest.mark.parametrize("stop_method", ["down", "kill"])
def test_process_exits_with_the_broker(make_instance, stop_method):
    instance = make_instance().up()
    port = ConsoleClient(create_console_link(instance)).port
    (pid,) = find_console_pids(instance)
    getattr(instance, stop_method)()
    wait_until(lambda: not is_process_alive(pid))
    socket.create_server(("127.0.0.1", port)).close()


def test_changed_port_replaces_the_process(make_instance):
    instance = make_instance(broker={"console_port": find_free_port()}).up()
    old_port = ConsoleClient(create_console_link(instance)).port
    new_port = instance.config["broker"]["console_port"] = find_free_port()
    instance.reload()
    assert ConsoleClient(create_console_link(instance)).port == new_port
    assert len(find_console_pids(instance)) == 1
    socket.create_server(("127.0.0.1", old_port)).close()


def test_sign_in_is_audited_with_its_role(instance):
    ConsoleClient(create_console_link(instance, viewer=True))
    records = [record for record in instance.read_audit_records() if record["action"] == "console"]
    assert ("console:viewer", "sign-in with the role viewer") in [(row["by"], row["detail"]) for row in records]


def test_change_is_audited_as_the_sessions_role_despite_a_role_header(instance, owner):
    response = owner.send_request("disable", {"tool": "probe", "ops": ["big"]}, {"Lever-Console-Role": "cli"})
    assert response.status == 200
    assert [row["by"] for row in instance.read_audit_records() if row["action"] == "disable"] == ["console:owner"]


def test_disconnect_cancels_the_call(instance, owner):
    def get_outcomes():
        return [row["outcome"] for row in instance.read_audit_records() if row["op"] == "slow"]

    body = json.dumps({"tool": "probe", "op": "slow", "arguments": '{"seconds": 100}', "confirmed": True})
    head = f"POST /api/call HTTP/1.1\r\nHost: 127.0.0.1:{owner.port}\r\nAuthorization: Bearer {owner.token}\r\n"
    with socket.create_connection(("127.0.0.1", owner.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: get_outcomes() == ["started"])
    wait_until(lambda: get_outcomes() == ["cancelled"])


def test_oversized_body_is_refused_before_it_is_sent(owner):
    assert owner.send_request("call", headers={"Content-Length": str(MAX_MESSAGE_BYTES + 1)}).status == 413


def test_chunked_body_is_refused(owner):
    headers = {"Authorization": f"Bearer {owner.token}"}
    assert send_http_request(owner.port, "POST", "/api/tools", headers, iter([b"{}"])).status == 411


def test_unfinished_headers_are_refused_at_the_size_limit(owner):
    with socket.create_connection(("127.0.0.1", owner.port), timeout=30) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX-Padding: ".ljust(MAX_HEADER_BYTES + 1, b"x"))
        with contextlib.closing(connection.makefile("rb")) as stream:
            assert stream.readline().startswith(b"HTTP/1.1 400")


def test_response_does_not_name_the_server(owner):
    assert "server" not in send_http_request(owner.port, "GET", "/").headers


def test_tokens_are_not_logged(instance):
    link = create_console_link(instance)
    session = ConsoleClient(link)
    session.send_request("tools")
    logs = "".join(path.read_text() for path in (instance.state / "logs").iterdir())
    assert link.rpartition("/")[2] not in logs
    assert session.token not in logs
