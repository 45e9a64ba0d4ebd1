"""The flags of `lever run`, and a run's audit record."""

import contextlib
import socket
import sys

import pytest

from lever.common.errors import LeverError
from lever.sandbox.bubblewrap import apparmor, command
from tests.support.programs import require_program
from tests.support.waiting import wait_until

ECHO_SERVER = """
import socket, sys
address = sys.argv[1]
listener = socket.create_server((address, 3000), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
print("listening", flush=True)
connection = listener.accept()[0]
connection.sendall(connection.makefile("rb").read().upper())
connection.close()
sys.stdin.read()
"""


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def publish_echo_server(jails, address):
    port = get_free_port()
    arguments = ("--publish", f"{port}:3000", "--", sys.executable, "-c", ECHO_SERVER, address)
    with jails.start("run", "a", *arguments) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield port
        finally:
            process.terminate()


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", "::1"])
def test_a_published_port_carries_both_directions(jails, address):
    with publish_echo_server(jails, address) as port, socket.create_connection(("127.0.0.1", port), 30) as client:
        client.sendall(b"hello" * 100_000)
        client.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read() == b"HELLO" * 100_000


def test_a_client_waits_for_a_server_that_is_still_starting(jails):
    port = get_free_port()
    code = f"print('started', flush=True); input(){ECHO_SERVER}"
    with jails.start("run", "a", "--publish", f"{port}:3000", "--", sys.executable, "-c", code, "127.0.0.1") as process:
        assert process.stdout.readline(), process.stderr.read()
        with socket.create_connection(("127.0.0.1", port), 30) as client:
            client.sendall(b"early")
            client.shutdown(socket.SHUT_WR)
            print(file=process.stdin, flush=True)
            assert client.recv(16) == b"EARLY"


def test_a_published_port_is_bound_to_the_loopback_address_only(jails):
    # A wildcard listener would make this bind fail.
    with publish_echo_server(jails, "127.0.0.1") as port, socket.create_server(("127.0.0.2", port)) as listener:
        assert listener.getsockname() == ("127.0.0.2", port)


def test_a_port_in_use_is_an_error_and_nothing_runs(jails):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = jails.run_lever("run", "a", "--publish", port, "--", "echo", "ran", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot publish on port {port} of 127.0.0.1: the port is in use" in result.stderr


@pytest.mark.parametrize("option", [("--publish", "0.0.0.0:80"), ("--timeout", "soon"), ("--read", "missing")])
def test_an_invalid_flag_is_a_usage_error(jails, option):
    result = jails.run_lever("run", "a", *option, "--", "true", check=False)
    assert (result.returncode, option[0] in result.stderr) == (2, True)


def test_read_and_write_show_host_paths(jails, tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    source.mkdir()
    output.mkdir()
    (source / "file").write_text("text")
    script = f"cp {source}/file {output}; touch {source}/new || echo refused"
    result = jails.run_lever("run", "a", "--read", source, "--write", output, "--", "sh", "-c", script)
    assert (result.stdout, (output / "file").read_text()) == ("refused\n", "text")


@pytest.mark.parametrize("path", [".", "lever.yaml", ".lever-state", "workspace", sys.prefix + "/bin", "/proc"])
def test_write_refuses_the_files_that_control_lever(jails, path):
    result = jails.run_lever("run", "a", "--write", path, "--", "echo", "ran", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert get_last_run(jails)["outcome"] == "refused"


def get_last_run(jails):
    return [record for record in jails.read_audit_records() if record["action"] == "run"][-1]


@pytest.mark.parametrize(("status", "outcome", "reason"), [(0, "ok", None), (7, "error", "exit status 7")])
def test_the_audit_record_has_the_command_status_and_duration(jails, status, outcome, reason):
    jails.run_shell("a", f"sleep 0.2; exit {status}", check=False)
    record = get_last_run(jails)
    assert record["detail"] == f"sh -c 'sleep 0.2; exit {status}'"
    assert (record["outcome"], record["reason"]) == (outcome, reason)
    assert record["ms"] >= 200


def test_the_audit_record_has_no_credential_from_the_command(jails):
    words = ["API_KEY=hunter2", "true", "--token", "hunter2", "Authorization: Bearer hunter2", "db://me:hunter2@host"]
    jails.run_lever("run", "a", "--", "env", *words)
    expected = "env 'API_KEY=****' true --token '****' 'Authorization: Bearer ****' 'db://me:****@host'"
    assert get_last_run(jails)["detail"] == expected


def test_a_killed_lever_run_is_audited_as_interrupted(jails):
    with jails.running("a", "echo started; sleep 20"):
        assert get_last_run(jails)["outcome"] == "started"
    wait_until(lambda: get_last_run(jails)["outcome"] == "interrupted")


@pytest.mark.parametrize(("sysctl", "has_profile"), [("1\n", True), ("0\n", False)])
def test_a_failed_sandbox_check_gives_the_apparmor_profile(monkeypatch, tmp_path, sysctl, has_profile):
    require_program("bwrap")
    (tmp_path / "sysctl").write_text(sysctl)
    monkeypatch.setattr(apparmor, "RESTRICTION_SYSCTL", tmp_path / "sysctl")
    monkeypatch.setattr(command, "_ISOLATION_OPTIONS", "--no-such-option")
    with pytest.raises(LeverError) as caught:
        command.check_bubblewrap()
    assert ("bwrap flags=(unconfined) { userns, }" in caught.value.hint) == has_profile
