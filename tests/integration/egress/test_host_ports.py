"""A listed `localhost:PORT` in jails and sandboxes, across reloads and restarts, as root and as an ordinary user."""

import contextlib
import os
import sys

import pytest

from tests.integration.egress.external_server import serve_https_site
from tests.integration.egress.site_servers import EchoHandler, HttpHandler, Server, start_server
from tests.integration.jail.helpers import JailInstance, create_instance_as_nobody, make_team_config
from tests.integration.tool_sandbox.test_sandboxed_tools import (
    PROBE_SERVER_COMMAND,
    make_config,
    make_probe_server_config,
)
from tests.support.programs import require_program
from tests.support.waiting import wait_until

EVALUATE_LINES = 'echo ready; exec bash -c \'while read -r line; do echo "$(eval "$line" 2>&1)"; done\''


@contextlib.contextmanager
def serve_on_loopback(handler):
    with Server(("127.0.0.1", 0), handler) as server:
        try:
            yield start_server(server).server_address[1]
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def port():
    require_program("curl")
    with serve_on_loopback(HttpHandler) as listening_port:
        yield listening_port


@pytest.fixture
def jails(tmp_path, port):
    with contextlib.closing(JailInstance(tmp_path, manager={"egress": [f"localhost:{port}"]})) as instance:
        yield instance.up()


def evaluate_line(process, line):
    process.stdin.write(f"{line}\n")
    process.stdin.flush()
    return process.stdout.readline().strip()


def get_egress_records(instance):
    return [
        (record["tool"], record["op"], record["reason"])
        for record in instance.read_audit_records()
        if record["action"] == "egress"
    ]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_a_listed_port_is_the_hosts(jails, port, host):
    assert jails.run_shell("manager", f"curl -gsS http://{host}:{port}/").stdout == f"served {host}:{port}/"


def test_an_unlisted_port_is_the_jails_own(jails):
    with serve_on_loopback(HttpHandler) as unlisted_port:
        address = ("localhost", unlisted_port)
        program = f"import socket as s; a = s.create_server({address}); s.create_connection({address}); a.accept()"
        jails.run_lever("run", "manager", "--", sys.executable, "-c", program)
    assert get_egress_records(jails) == []


def test_a_reload_adds_a_port_to_a_running_jail_and_removal_cuts_its_connection(jails):
    with serve_on_loopback(EchoHandler) as echo_port, jails.running("manager", EVALUATE_LINES) as process:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{echo_port} && echo ping >&3 && head -1 <&3"
        assert "refused" in evaluate_line(process, f"({connect}) 2>&1 | head -1")
        jails.config["manager"]["egress"] = [f"localhost:{echo_port}"]
        jails.reload()
        assert evaluate_line(process, connect) == "ping"
        process.stdin.write(f"{connect} >/dev/null; cat <&3\n")
        process.stdin.flush()
        wait_until(lambda: len(get_egress_records(jails)) == 2)
        jails.config["manager"]["egress"] = []
        jails.reload()
        assert "reset" in process.stdout.readline()


def test_a_running_jail_regains_its_network_after_a_restart(jails, port):
    with jails.running("manager", EVALUATE_LINES) as process:
        jails.kill()
        jails.up()
        assert evaluate_line(process, f"curl -sS http://localhost:{port}/") == f"served localhost:{port}/"


def test_a_connection_fails_while_the_broker_stays_down(jails, port):
    with jails.running("manager", EVALUATE_LINES) as process:
        jails.kill()
        assert "reset" in evaluate_line(process, f"curl -sS -m 50 http://localhost:{port}/")


def test_tls_to_localhost_passes_when_its_address_is_listed(jails, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    (directory / "page").write_text("served")
    with serve_https_site(directory, directory) as site:
        jails.config["manager"]["egress"] = [site.replace("localhost", "127.0.0.1")]
        jails.reload()
        assert jails.run_shell("manager", f"curl -ksS https://{site}/page").stdout == "served"


def test_a_long_list_of_addresses_is_installed_whole(jails, port):
    jails.config["manager"]["egress"] = [*(f"127.0.0.2:{each}" for each in range(100, 1100)), f"localhost:{port}"]
    jails.reload()
    assert jails.run_shell("manager", f"curl -sS http://localhost:{port}/").stdout == f"served localhost:{port}/"


def test_a_revoked_jail_stays_refused_after_a_new_ticket_and_a_restart(jails, port):
    with jails.running("manager", EVALUATE_LINES) as process:
        for record_path in jails.state.glob("runs/*.json"):  # so that the revocation does not end the run
            record_path.unlink()
        jails.run_lever("revoke", "manager")
        jails.create_ticket("manager")
        jails.kill()
        jails.up()
        # Without -4, curl may connect to both ::1 and 127.0.0.1, and each connection has an audit record.
        assert evaluate_line(process, f"curl -4s http://localhost:{port}/ || echo failed") == "failed"
    assert [reason for _, _, reason in get_egress_records(jails)] == ["revoked"]


def test_an_ordinary_user_gets_the_same_network(port):
    if os.geteuid():
        pytest.skip("every other test already runs as an ordinary user")
    keys = make_team_config()
    keys["manager"]["egress"] = [f"localhost:{port}", "site.test"]
    with create_instance_as_nobody(keys) as instance:
        output = instance.up().run_shell("manager", f"curl -sS http://localhost:{port}/; getent hosts site.test").stdout
    assert output.startswith(f"served localhost:{port}/198.19.")


def test_a_sandboxed_server_needs_no_proxy_settings(make_instance, port):
    instance = make_instance(**make_config(make_probe_server_config("shell", egress=[f"localhost:{port}"]))).up()
    line = f"env -i curl -s http://localhost:{port}/ http://unlisted.test/"
    assert instance.enrol("manager").call_with_token("shell", "run", {"line": line}).text == f"served localhost:{port}/"
    assert set(get_egress_records(instance)) >= {
        ("shell", "unlisted.test", "no_grant"),
        ("shell", f"localhost:{port}", None),
    }


@pytest.mark.parametrize("is_broker_up", [False, True])
def test_a_tunnel_during_lever_add_is_audited(make_instance, port, is_broker_up):
    require_program("bwrap")
    instance = make_instance()
    if is_broker_up:
        instance.up()
    script = f'curl -s http://localhost:{port}/ >&2 && exec "$0" "$1"'
    instance.run_lever("add", "shell", "--egress", f"localhost:{port}", "--", "sh", "-c", script, *PROBE_SERVER_COMMAND)
    records = [
        record for record in instance.read_audit_records() if record["action"] == "egress" and not record["agent"]
    ]
    assert [(record["tool"], record["op"]) for record in records] == [("shell", f"localhost:{port}")]


def test_a_tunnel_during_lever_test_is_audited_with_the_broker_down(make_instance, port):
    command = ["sh", "-c", f'curl -s http://localhost:{port}/ >&2 && exec "$0" "$1"', *PROBE_SERVER_COMMAND]
    instance = make_instance(
        **make_config(make_probe_server_config("shell", command=command, egress=[f"localhost:{port}"]))
    )
    instance.run_lever("test", "shell")
    assert get_egress_records(instance) == [("shell", f"localhost:{port}", None)]


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("http://db.test/a", "db.test:80"),
        ("postgres://user@db.test:5432/a", "db.test:5432"),
        ("db.test", "db.test:PORT"),
    ],
)
def test_the_flag_for_a_refused_name_has_the_port_that_the_error_names(make_instance, text, entry):
    command = ["sh", "-c", f"getent ahosts db.test; echo cannot open {text} >&2; exit 1"]
    result = make_instance(**make_config(make_probe_server_config("shell", command=command, egress=[]))).run_lever(
        "test", "shell", check=False
    )
    assert f"--egress {entry}" in result.stdout + result.stderr


def test_listed_localhost_subdomain_resolves_to_a_redirected_address(tmp_path):
    with contextlib.closing(JailInstance(tmp_path, manager={"egress": ["app.localhost:3000"]})) as instance:
        program = "import socket as s; print(*map(s.gethostbyname, ['app.localhost', 'other.localhost']))"
        listed, unlisted = instance.up().run_lever("run", "manager", "--", sys.executable, "-c", program).stdout.split()
    assert listed != unlisted == "127.0.0.1"
