"""The decisions behind a tunnel. Nothing here opens a connection."""

import contextlib
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.auth.policy.authorize import Allow
from lever.auth.policy.egress_rules import authorize_tunnel, is_private_address, parse_egress_rule, parse_host_port
from lever.net.tunnel import is_local_address
from lever.protocol.tls_client_hello import ClientHelloParser
from tests.integration.egress.external_server import build_client_hello

HELLO = build_client_hello("Files.Example.com")
fast_settings = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def get_decision(listed, target, inward=None):
    decision = authorize_tunnel(
        map(parse_egress_rule, listed.split()), parse_host_port(target), inward and ip_address(inward)
    )
    return "allow" if isinstance(decision, Allow) else decision.reason


@pytest.mark.parametrize(
    ("listed", "target", "inward", "expected"),
    [
        ("a.test", "A.test.:443", None, "allow"),
        ("", "a.test:443", None, "no_grant"),
        ("a.test", "a.test:22", None, "no_grant"),
        ("a.test", "b.a.test:443", None, "no_grant"),
        ("*.a.test", "c.b.a.test:443", None, "allow"),
        ("*.a.test", "a.test:443", None, "no_grant"),
        ("*.a.test", "ba.test:443", None, "no_grant"),
        ("a.test", "a.test:443", "10.0.0.5", "address_not_allowed"),
        ("a.test 10.0.0.5", "a.test:443", "10.0.0.5", "allow"),
        ("a.test 10.0.0.5:80", "a.test:443", "10.0.0.5", "address_not_allowed"),
        ("a.test localhost", "a.test:443", "::1", "allow"),
        ("a.test localhost", "a.test:443", "10.0.0.5", "address_not_allowed"),
        ("*", "a.test:22", None, "allow"),
        ("*", "11.0.0.1:80", None, "allow"),
        ("*", "11.0.0.1:80", "11.0.0.1", "address_not_allowed"),
        ("*", "a.test:443", "10.0.0.5", "address_not_allowed"),
        ("*", "localhost:443", None, "no_grant"),
        ("*", "[::ffff:a00:5]:443", None, "no_grant"),
        ("* 10.0.0.5", "a.test:443", "10.0.0.5", "allow"),
        ("* localhost:80", "localhost:80", "127.0.0.1", "allow"),
        ("* localhost:80", "a.test:81", "127.0.0.1", "address_not_allowed"),
        ("10.0.0.5", "[::ffff:a00:5]:443", "10.0.0.5", "allow"),
    ],
)
def test_a_tunnel_needs_its_host_listed_and_an_inward_address_too(listed, target, inward, expected):
    assert get_decision(listed, target, inward) == expected


def test_only_other_public_machines_are_outward():
    inward = """0.0.0.0 0.1.2.3 127.8.8.8 10.1.1.1 172.31.0.1 192.168.1.1 169.254.1.1 100.64.0.1 100.127.255.255
        192.0.0.8 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00::1 ff0e::1 ::ffff:127.0.0.1
        ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1"""
    assert [text for text in inward.split() if not is_private_address(ip_address(text), lambda _: False)] == []
    for text in ("11.0.0.1", "100.128.0.1", "172.32.0.1", "2a00::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"):
        assert not is_private_address(ip_address(text), lambda _: False)
    for text in ("11.0.0.1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"):
        assert is_private_address(ip_address(text), lambda address: str(address) == "11.0.0.1")
    assert is_local_address(ip_address("127.0.0.1"))


@pytest.mark.parametrize(
    "text",
    """127.1 2130706433 0x7f000001 0X7F.1 0177.0.0.1 127.0.0.01 1.2.3.4.5 [fe80::1%eth0] ::1 [1.2.3.4] a.test:0
    a.test:65536 a.test: https://a.test a.test/x u@a.test a..test *:1 *.com a.*.test *.10.0.0.1 \u212a.test""".split(),  # noqa: SIM905
)
def test_a_host_with_another_reading_or_none_is_refused(text):
    with pytest.raises(ValueError):
        parse_egress_rule(text)


@fast_settings
@given(st.text("a1f.:[]x0-", max_size=14))
def test_a_target_reads_back_as_itself(text):
    try:
        target = parse_host_port(text)
    except ValueError:
        return
    assert parse_host_port(str(target)) == target


@fast_settings
@given(st.integers(1, 600), st.integers(1, 600))
def test_the_name_is_found_however_the_hello_is_split(record, part):
    chunks = [HELLO[offset : offset + record] for offset in range(5, len(HELLO), record)]
    data, reader = b"".join(HELLO[:3] + len(chunk).to_bytes(2) + chunk for chunk in chunks), ClientHelloParser()
    *before, last = [reader.feed(data[offset : offset + part]) for offset in range(0, len(data), part)]
    assert last == ["files.example.com"] and before == [None] * len(before)


@fast_settings
@given(st.integers(0, len(HELLO) - 1), st.integers(0, 255))
def test_a_damaged_hello_is_read_or_refused(at, byte):
    with contextlib.suppress(ValueError):
        assert len(ClientHelloParser().feed(HELLO[:at] + bytes([byte]) + HELLO[at + 1 :]) or []) <= 1


def test_what_names_no_host_passes_and_a_hello_behind_another_record_does_not():
    assert ClientHelloParser().feed(b"SSH-2.0-x\r\n") == ClientHelloParser().feed(build_client_hello(None)) == []
    for data in (b"\x15\x03\x03\x00\x02\x01\x5a" + HELLO, b"\x16\x03\x01\xff\xff"):
        with pytest.raises(ValueError):
            ClientHelloParser().feed(data)
