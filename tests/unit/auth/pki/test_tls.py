"""Real handshakes. OpenSSL reads the real clock, so a jump is made by issuing at another time."""

import contextlib
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lever.auth.pki.certificate_authority import CertificateAuthority
from lever.auth.pki.client_tls import create_client_context
from lever.auth.pki.keys import generate_key, load_key
from lever.auth.pki.peer import Peer, parse_peer
from lever.proxy.server_tls import ServerIdentity
from lever.store.state_paths import StatePaths

DAY_SECONDS = 86400
NOW = int(time.time())
AUTHORITY = CertificateAuthority.create("shop", NOW)
UNTRUSTED_AUTHORITY = CertificateAuthority.create("shop", NOW)
NAMES = ["127.0.0.1", "::1", "localhost", "bücher.example"]


@pytest.fixture
def state_paths(tmp_path):
    return StatePaths(tmp_path)


@pytest.fixture
def server(state_paths):
    identity = ServerIdentity(AUTHORITY, state_paths, NAMES, lambda: DAY_SECONDS)
    identity.renew_if_due(NOW)
    return identity


@pytest.fixture
def agent_file(tmp_path):
    def issue(authority=AUTHORITY, name="worker", now=NOW):
        key, path = generate_key(), tmp_path / "agent.pem"
        path.write_bytes(
            authority.issue_agent_certificate(load_key(key).public_key(), name, 3, DAY_SECONDS, now).pem.encode() + key
        )
        return path

    return issue


def perform_handshake(server_context, client, host="127.0.0.1"):
    """Return the peer as the server identifies it, or raise the error of the side that rejected the handshake."""
    client_socket, server_socket = socket.socketpair()
    with (
        server_context.wrap_socket(server_socket, server_side=True, do_handshake_on_connect=False) as accepted,
        client.wrap_socket(client_socket, server_hostname=host, do_handshake_on_connect=False) as connected,
        ThreadPoolExecutor(1) as pool,
    ):
        accepted.settimeout(10)
        connected.settimeout(10)
        served = pool.submit(accepted.do_handshake)
        connected.do_handshake()
        served.result()
        return parse_peer(accepted.getpeercert())


@pytest.mark.parametrize("name", ["worker", "w" * 200])
def test_the_broker_reads_the_agent_from_its_certificate(server, agent_file, name):
    client = create_client_context(AUTHORITY.cert_pem, agent_file(name=name))
    assert perform_handshake(server.context, client) == Peer(name, 3, NOW + DAY_SECONDS)


@pytest.mark.parametrize("host", NAMES)
def test_client_without_a_certificate_is_unauthenticated(server, tmp_path, host):
    (ca := tmp_path / "ca.pem").write_text(AUTHORITY.cert_pem)
    assert perform_handshake(server.context, create_client_context(ca), host) is None


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"authority": UNTRUSTED_AUTHORITY}, "issuer"),
        ({"now": NOW - 2 * DAY_SECONDS}, "expired"),
        ({"now": NOW + DAY_SECONDS}, "not yet valid"),
    ],
)
def test_an_untrusted_or_out_of_date_certificate_fails_the_handshake(server, agent_file, change, error):
    with pytest.raises(ssl.SSLCertVerificationError, match=error):
        perform_handshake(server.context, create_client_context(AUTHORITY.cert_pem, agent_file(**change)))


def test_clocks_that_differ_by_minutes_agree(server, agent_file):
    server.renew_if_due(NOW - DAY_SECONDS)
    server.renew_if_due(NOW + 600)
    assert (
        perform_handshake(server.context, create_client_context(AUTHORITY.cert_pem, agent_file(now=NOW + 600))).agent
        == "worker"
    )


def test_the_agent_trusts_only_its_own_broker(server):
    with pytest.raises(ssl.SSLCertVerificationError):
        perform_handshake(server.context, create_client_context(UNTRUSTED_AUTHORITY.cert_pem))
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        perform_handshake(server.context, create_client_context(AUTHORITY.cert_pem), "other.example")


def test_neither_end_can_pose_as_the_other(server, state_paths, agent_file):
    with pytest.raises(ssl.SSLCertVerificationError, match="purpose"):
        perform_handshake(server.context, create_client_context(AUTHORITY.cert_pem, state_paths.server_identity))

    server.context.load_cert_chain(agent_file())
    client = create_client_context(AUTHORITY.cert_pem)
    client.check_hostname = False
    with pytest.raises(ssl.SSLCertVerificationError, match="purpose"):
        perform_handshake(server.context, client)


def test_tls_1_2_is_refused(server):
    client = create_client_context(AUTHORITY.cert_pem)
    client.minimum_version = client.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        perform_handshake(server.context, client)


@pytest.mark.parametrize("jump", [-30 * DAY_SECONDS, 30 * DAY_SECONDS])
def test_the_brokers_certificate_follows_a_clock_that_jumps(server, jump):
    server.renew_if_due(NOW + jump)
    with pytest.raises(ssl.SSLCertVerificationError):
        perform_handshake(server.context, create_client_context(AUTHORITY.cert_pem))
    server.renew_if_due(NOW)
    assert perform_handshake(server.context, create_client_context(AUTHORITY.cert_pem)) is None


def test_the_broker_renews_at_half_life_and_not_before(server, state_paths):
    first = state_paths.server_identity.read_bytes()
    server.renew_if_due(NOW + DAY_SECONDS / 2 - 1)
    assert state_paths.server_identity.read_bytes() == first
    server.renew_if_due(NOW + DAY_SECONDS / 2)
    assert state_paths.server_identity.read_bytes() != first


def test_a_certificate_that_cannot_be_saved_leaves_the_old_one_serving(server, state_paths, caplog):
    state_paths.server_identity.unlink()
    with contextlib.ExitStack() as obstacle:
        state_paths.server_identity.mkdir()
        obstacle.callback(state_paths.server_identity.rmdir)
        server.renew_if_due(NOW + DAY_SECONDS)
        assert "cannot renew" in caplog.text
        assert perform_handshake(server.context, create_client_context(AUTHORITY.cert_pem)) is None
    server.renew_if_due(NOW + DAY_SECONDS + 1)
    assert state_paths.server_identity.is_file()


@pytest.mark.parametrize("names", [(), (("DNS", "worker"),), (("URI", "urn:lever:agent:worker:x"),)])
def test_certificate_without_an_agent_name_is_unauthenticated(names):
    assert parse_peer({"subjectAltName": names, "notAfter": "Jan  5 09:34:43 2038 GMT"}) is None
