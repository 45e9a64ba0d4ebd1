"""The DNS stub's parser and address table, and the proxy's request parser."""

from hypothesis import given, settings
from hypothesis import strategies as st

from lever.auth.policy.egress_rules import HostPort
from lever.common.errors import Refusal
from lever.common.limits.egress import SYNTHETIC_NAMES
from lever.net.namespace import dns
from lever.net.namespace.socket_clients import ProxyClient

HEADER = bytes.fromhex("123401000001000000000000")
QUESTION = b"\x01a\x04Test\x00\x00\x01\x00\x01"
seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def test_a_response_repeats_the_question_and_ends_with_the_address():
    address = dns.SyntheticAddresses().assign_address("a.test")
    response = dns.encode_response(dns.parse_query(HEADER + QUESTION), address)
    assert response.startswith(bytes.fromhex("123481800001000100000000") + QUESTION)
    assert response.endswith(address.packed)


def test_a_truncated_query_is_ignored():
    query = HEADER + QUESTION
    assert [length for length in range(len(query)) if dns.parse_query(query[:length])] == []


@seeded
@given(st.binary(max_size=64))
def test_any_question_is_ignored_or_is_a_prefix_of_the_input(data):
    query = dns.parse_query(HEADER + data)
    assert query is None or data.startswith(query.question)


def test_the_address_table_is_bounded_and_never_shares_an_address():
    table, names = dns.SyntheticAddresses(), [f"{index}.a.test" for index in range(2 * SYNTHETIC_NAMES)]
    addresses = {name: table.assign_address(name) for name in names}
    assert [name for name in names if table.get_name(addresses[name]) == name] == names[SYNTHETIC_NAMES:]


@seeded
@given(st.sampled_from([b"", b"CONNECT ", b"GET http://", b"GET http://a.test"]), st.binary(max_size=24))
def test_any_proxy_request_has_a_target_or_a_refusal(prefix, data):
    client = ProxyClient(None, prefix + data + b" HTTP/1.1\r\n\r\n")
    assert isinstance(client.target, HostPort | Refusal)
    assert client.label.isascii() and client.label.isprintable()
