"""How a service host treats an unauthenticated peer, and a paired broker that violates the protocol."""

import contextlib
import json
import socket
import ssl
import threading

import pytest
from cryptography import x509

from lever.common.limits.service_host import MAX_UNAUTHENTICATED_CONNECTIONS
from tests.integration.mcp.peers import make_server_config, read_journal
from tests.integration.service_host.service_host_fixture import load_instance_key, make_hosted_config
from tests.support.client import build_mcp_request
from tests.support.waiting import wait_until

CONTEXT = {"call": 1, "agent": "manager", "stateless": True, "log_level": None, "wants_level": False}


class Peer:
    def __init__(self, service_host, tls):
        self.socket = tls.wrap_socket(socket.create_connection(service_host.at, timeout=10))
        self.lines = self.socket.makefile("rb")

    def send_request(self, line):
        self.socket.sendall(line.encode() + b"\n")
        return next(
            entry for entry in map(json.loads, self.lines) if entry.get("method") not in ("lever/beat", "lever/notify")
        )

    def hello(self, **changes):
        params = {"version": 1, "tool": "new", "agent": "manager"} | changes
        return self.send_request(json.dumps({"jsonrpc": "2.0", "id": 0, "method": "lever/hello", "params": params}))

    def close(self):
        self.lines.close()
        self.socket.close()


def encode_request(method, params, **context):
    return json.dumps(build_mcp_request(method, params | {"_meta": {"lever/context": CONTEXT | context}})[0])


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return [load_instance_key(tmp_path_factory.mktemp("key")) for _ in range(3)]


@pytest.fixture(scope="module")
def service_host(make_shared_service_host, keys):
    tool = {
        "name": "new",
        "command": make_server_config("new")["command"],
        "sandbox": False,
        "allow": ["route", "grow", "grown"],
    }
    service_host = make_shared_service_host([tool])
    service_host.config["brokers"] = [key.fingerprint for key in keys[:2]]
    return service_host.serve()


@pytest.fixture
def connect(service_host, keys):
    with contextlib.ExitStack() as stack:
        yield lambda tls=keys[0].client_context: stack.enter_context(contextlib.closing(Peer(service_host, tls)))


def read_available(sock):
    try:
        return sock.recv(100)
    except (ssl.SSLError, ConnectionError):
        return b""


def test_untrusted_key_receives_no_data(service_host, keys, connect):
    assert b"lever/beat" in read_available(connect().socket)
    bare = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    bare.check_hostname, bare.verify_mode = False, ssl.CERT_NONE
    assert read_available(connect(keys[2].client_context).socket) == read_available(connect(bare).socket) == b""
    assert f"rejected the key {keys[2].fingerprint}" in service_host.log


def test_tls_1_3_is_required_and_certificates_never_expire(service_host, connect, tmp_path):
    cert = x509.load_der_x509_certificate(connect().socket.getpeercert(binary_form=True))
    assert (cert.not_valid_before_utc.year, cert.not_valid_after_utc.year) == (1970, 9999)
    old = load_instance_key(tmp_path).client_context
    old.minimum_version = old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)):
        connect(old)


def test_a_crowd_of_idle_unauthenticated_peers_is_bounded_and_keeps_no_broker_out(service_host, connect):
    with contextlib.ExitStack() as stack:
        idle_connections = [
            stack.enter_context(socket.create_connection(service_host.at, 3))
            for _ in range(MAX_UNAUTHENTICATED_CONNECTIONS + 1)
        ]
        assert read_available(idle_connections[0]) == b""
        assert "result" in connect().hello()
        idle_connections[-1].sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert b"lever" not in read_available(idle_connections[-1])


def test_only_known_methods_with_one_reading_pass(service_host, connect):
    peer, good = connect(), encode_request("tools/call", {"name": "route", "arguments": {"to": "mark"}})
    assert peer.send_request(good)["error"]["code"] == -32600
    assert "result" in peer.hello()
    bad = [
        good.replace('"name": "route"', '"name": "raw", "name": "route"'),
        good.replace('"name": "route"', '"name": "route", "Name": "raw"'),
        good.replace('"method": "tools/call"', '"method": "tools/call", "METHOD": "resources/read"'),
        good.replace('"route"', '"resources/read"'),
        good.replace("tools/call", "tasks/get"),
        good.replace("tools/call", "Tools/Call"),
        good.replace("lever/context", "other"),
        good.replace('"manager"', '"worker"'),
        good.replace('"name": "route"', '"name": "route", "requestState": "1, \\"name\\": \\"raw\\""'),
    ]
    assert all("error" in peer.send_request(line) for line in bad)
    assert read_journal(service_host, "new", "mark") == []
    assert "result" in peer.send_request(good)
    assert len(read_journal(service_host, "new", "mark")) == 1


def test_a_bad_hello_starts_nothing(connect):
    assert connect().hello(agent="../x")["error"]["code"] == -32602
    assert "Did you mean `new`?" in connect().hello(tool="neww")["params"]["cause"]
    assert "`shared` only in the broker" in connect().hello(agent="")["params"]["cause"]
    assert "same version" in connect().hello(version=2)["params"]["cause"]


def test_two_brokers_do_not_share_the_process_of_an_agent(keys, connect):
    peers = [connect(key.client_context) for key in keys[:2]]
    assert all("result" in peer.hello() for peer in peers)
    assert "result" in peers[0].send_request(
        encode_request("tools/call", {"name": "grow", "arguments": {"name": "grown"}})
    )
    assert [len(peer.send_request(encode_request("tools/list", {}))["result"]["tools"]) for peer in peers] == [3, 2]


@pytest.mark.parametrize("pinned", [True, False])
def test_a_broker_sends_nothing_to_another_key(make_service_host, make_instance, keys, pinned):
    service_host, received = make_service_host(), []
    tls = (load_instance_key(service_host.root) if pinned else keys[2]).server_context

    def listen():
        try:
            with listener, tls.wrap_socket(listener.accept()[0], server_side=True) as sock:
                received.append(read_available(sock))
        except (ssl.SSLError, ConnectionError):
            received.append(b"")

    with socket.create_server(service_host.at) as listener:
        threading.Thread(target=listen, daemon=True).start()
        make_instance(**make_hosted_config(service_host, "new")).run_lever("up", check=False)
        assert wait_until(lambda: received)
    assert b"lever/hello" in received[0] if pinned else received == [b""]
