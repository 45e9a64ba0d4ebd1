import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lever.agent.client.request import GatewayRequest, filter_forwarded_headers
from lever.agent.gateway.batches import split_batch
from lever.common.errors import Reason, Refusal
from lever.protocol.mcp import constants

REFUSAL = Refusal(Reason.UNAVAILABLE, "down")
VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda v: st.lists(v) | st.dictionaries(st.text(), v))


def make_post_request(message, headers=None):
    return GatewayRequest("POST", "db", headers or {}, json.dumps(message).encode())


@given(st.text())
def test_the_op_is_the_same_by_header_and_by_body(op):
    message = {"id": 1, "method": "tools/call", "params": {"name": op}}
    headers = {b"mcp-method": b"tools/call", b"mcp-name": constants.encode_header_value(op)}
    assert (
        make_post_request(message).get_op_requiring_token()
        == make_post_request(message, headers).get_op_requiring_token()
        == op
    )


@pytest.mark.slow
@given(st.sampled_from(["name", "arguments"]), VALUES)
def test_a_misshapen_call_is_still_forwarded_or_responded_to(key, value):
    request = make_post_request({"id": 7, "method": "tools/call", "params": {key: value}})
    assert isinstance(request.get_op_requiring_token(), str | None)
    assert isinstance(request.arguments, dict)
    assert json.loads(request.encode_refusal(REFUSAL))["id"] == 7


@pytest.mark.slow
@given(st.lists(VALUES, max_size=5), st.integers(1, 20))
def test_batch_is_split_into_items_unless_truncated(items, cut):
    batch = make_post_request(items)
    assert [json.loads(message.body) for message in split_batch(batch)] == items
    assert split_batch(GatewayRequest("POST", "db", {}, batch.body[:-cut])) == []


def test_a_resource_is_an_op_with_its_uri_as_the_argument():
    request = make_post_request({"id": 1, "method": "resources/read", "params": {"uri": "a:b"}})
    assert (request.get_op_requiring_token(), request.arguments) == ("resources/read", {"uri": "a:b"})


def test_lists_notifications_and_junk_need_no_token():
    assert make_post_request({"id": 1, "method": "tools/list"}).get_op_requiring_token() is None
    for request in (
        make_post_request({"method": "notifications/initialized"}),
        GatewayRequest("POST", "db", {}, b"\xff{"),
    ):
        assert (request.get_op_requiring_token(), request.encode_refusal(REFUSAL)) == (None, None)


def test_only_listed_headers_cross():
    headers = dict.fromkeys([b"accept", b"mcp-param-a", b"lever-turn", b"cookie", b"authorization", b"host"], b"x")
    assert (
        filter_forwarded_headers(headers, frozenset({b"accept"})) == b"accept: x\r\nmcp-param-a: x\r\nlever-turn: x\r\n"
    )
