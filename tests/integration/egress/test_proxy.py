"""Real clients, through a gateway and a broker, to servers on loopback."""

import contextlib
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.integration.egress.external_server import build_client_hello, open_tunnel, read_all, serve_https_site
from tests.support.programs import require_program
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def proxy_setup(make_shared_instance, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    with serve_https_site(directory, directory) as site, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(15)
        bare = f"localhost:{listener.getsockname()[1]}"
        workers = [{"name": "worker", "egress": [bare]}]
        instance = make_shared_instance(manager={"egress": [site]}, workers=workers)
        (instance.root / "lever.d").mkdir()
        (instance.root / "lever.d/more.yaml").write_text(f"manager: {{egress: ['{bare}']}}")
        proxy = instance.up().boot_gateway("manager", "--harness", "none").info["proxy"]
        yield SimpleNamespace(
            instance=instance, directory=directory, site=site, bare=bare, listener=listener, proxy=proxy
        )


def run_client(proxy_setup, program, *args, proxy=None):
    cert, proxy = str(proxy_setup.directory / "site.crt"), proxy or proxy_setup.proxy
    env = {"HTTPS_PROXY": proxy, "http_proxy": proxy, "CURL_CA_BUNDLE": cert, "GIT_SSL_CAINFO": cert}
    env |= {"HOME": str(proxy_setup.directory), "PATH": os.defpath}
    return subprocess.run(
        [require_program(program), *args], env=env, cwd=proxy_setup.directory, capture_output=True, timeout=30
    )


@contextlib.contextmanager
def open_test_tunnel(proxy_setup, early=b"", proxy=None):
    client_socket, status, _ = open_tunnel(proxy or proxy_setup.proxy, proxy_setup.bare, early)
    assert status == 200
    with client_socket, proxy_setup.listener.accept()[0] as server_socket:
        server_socket.settimeout(15)
        yield client_socket, server_socket


def get_audit_records(proxy_setup, **expected):
    return [
        row
        for row in proxy_setup.instance.read_audit_records()
        if row.items() >= {"action": "egress", **expected}.items()
    ]


def test_curl_downloads_from_a_listed_host_and_that_is_audited(proxy_setup):
    (proxy_setup.directory / "big").write_bytes(data := os.urandom(8 << 20))
    assert run_client(proxy_setup, "curl", "-sS", f"https://{proxy_setup.site}/big").stdout == data
    [record] = wait_until(lambda: get_audit_records(proxy_setup, op=proxy_setup.site, outcome="ok"))
    assert record["agent"] == "manager" and record["rule"].startswith("lever.yaml:")


def test_git_clones(proxy_setup):
    for command in (
        "init -q repo",
        "-C repo -c user.name=T -c user.email=t@example.com commit -q --allow-empty -m first",
        "-C repo update-server-info",
        f"clone https://{proxy_setup.site}/repo/.git copy",
    ):
        result = run_client(proxy_setup, "git", *command.split())
        assert result.returncode == 0, result.stderr
    assert run_client(proxy_setup, "git", "-C", "copy", "log", "--format=%s").stdout == b"first\n"


def test_what_is_not_listed_is_refused_and_audited(proxy_setup):
    target = proxy_setup.site.replace("localhost", "127.0.0.1")
    assert b"is not under `egress`" in run_client(proxy_setup, "curl", "-v", f"https://{target}/").stderr
    assert get_audit_records(proxy_setup, op=target, outcome="refused", reason="no_grant")
    assert open_tunnel(proxy_setup.proxy, proxy_setup.site.replace("localhost", "127.1"))[1:] == (400, "bad_request")


def test_the_proxy_needs_its_password_and_carries_no_plain_http(proxy_setup):
    assert open_tunnel(proxy_setup.proxy.replace("lever:", "lever:x"), proxy_setup.bare)[1] == 407
    assert b"carries only HTTPS" in run_client(proxy_setup, "curl", "-s", f"http://{proxy_setup.bare}/").stdout
    assert proxy_setup.instance.make_unauthenticated_client().request("CONNECT", proxy_setup.bare).status == 403


def test_either_side_may_end_first_and_still_read(proxy_setup):
    with open_test_tunnel(proxy_setup, b"early ") as (client_socket, server_socket):
        client_socket.sendall(b"question"), client_socket.shutdown(socket.SHUT_WR)
        assert read_all(server_socket) == b"early question"
        server_socket.sendall(b"answer"), server_socket.close()
        assert read_all(client_socket) == b"answer"
    with open_test_tunnel(proxy_setup) as (client_socket, server_socket):
        server_socket.sendall(b"greeting"), server_socket.shutdown(socket.SHUT_WR)
        assert read_all(client_socket) == b"greeting"
        client_socket.sendall(b"reply"), client_socket.close()
        assert read_all(server_socket) == b"reply"


@pytest.mark.parametrize("direction", [1, -1])
def test_a_side_that_does_not_read_stops_the_other_and_loses_nothing(proxy_setup, direction):
    with open_test_tunnel(proxy_setup) as ends, ThreadPoolExecutor() as pool:
        (sender, reader), sent, part = ends[::direction], 0, b"x" * (1 << 20)
        sender.settimeout(0.3)
        with pytest.raises(TimeoutError):
            while sent < 200 << 20:
                sent += sender.send(part)
        received = pool.submit(read_all, reader)
        sender.close()
        assert len(received.result()) == sent


def test_a_hello_for_another_host_never_arrives(proxy_setup):
    with open_test_tunnel(proxy_setup, hello := build_client_hello("localhost")) as (client_socket, server_socket):
        client_socket.shutdown(socket.SHUT_WR)
        assert read_all(server_socket) == hello
    with open_test_tunnel(proxy_setup) as (client_socket, server_socket):
        client_socket.sendall(build_client_hello("other.test"))
        assert read_all(server_socket) == read_all(client_socket) == b""
    assert get_audit_records(proxy_setup, outcome="refused", reason="wrong_host")


@pytest.mark.parametrize("failure_mode", ["revoked", "no_grant"])
def test_a_revocation_or_reload_cuts_only_the_tunnels_that_lose_their_right(proxy_setup, failure_mode):
    instance = proxy_setup.instance
    proxy = instance.boot_gateway("worker", "--harness", "none").info["proxy"]
    assert open_tunnel(proxy, proxy_setup.site)[1:] == (403, "no_grant")
    with (
        open_test_tunnel(proxy_setup) as (retained, kept_far),
        open_test_tunnel(proxy_setup, proxy=proxy) as (client_socket, server_socket),
    ):
        if failure_mode == "revoked":
            instance.run_lever("revoke", "worker")
        else:
            instance.config["workers"][0]["egress"] = []
            instance.reload()
        assert read_all(client_socket) == read_all(server_socket) == b""
        retained.sendall(b"x")
        assert kept_far.recv(1) == b"x"
    assert open_tunnel(proxy, proxy_setup.bare)[1:] == (403, failure_mode)
