"""Events, frames and requests parse unambiguously and raise only the documented errors."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import RpcError
from lever.protocol.mcp import constants
from lever.protocol.mcp.request import parse_message, parse_request
from lever.protocol.sse import EventTooLargeError, SseReader

FRAGMENTS = [b"data: ", b"data", b"id: 1", b"event: e", b":", b"x", b"\r", b"\n", b"\r\n", b"\xef\xbb\xbf"]
CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read","arguments":%b}}'


def read_events(chunks):
    reader = SseReader(max_bytes=12)
    try:
        return [event for chunk in chunks for event in reader.feed(chunk)], reader.last_id
    except EventTooLargeError:
        return None


def parse_body(body, headers=None):
    return parse_request(*parse_message(body), headers or {})


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map(b"".join), st.integers(1, 9))
def test_any_chunking_gives_the_same_events(stream, step):
    assert read_events(stream[offset : offset + step] for offset in range(0, len(stream), step)) == read_events(
        [stream]
    )


def test_truncated_event_does_not_update_the_last_event_id():
    assert read_events([b"id: 1\ndata: a\n\nid: 2\ndata: b"]) == ([(b"message", b"a")], b"1")


def test_event_of_exactly_the_limit_passes():
    assert read_events([b"data: %b\r\n\r\n" % (b"x" * 12)])
    assert read_events([b"data: %b\n\n" % (b"x" * 13)]) is None


@pytest.mark.parametrize("text", [b"\xff", rb"\ud83d"])
def test_broken_character_from_a_server_is_replaced(text):
    frame = jsonrpc.decode_message(b'{"id":1,"result":{"text":"a%b"}}' % text)
    assert json.loads(jsonrpc.encode_result(frame.id, frame.result))["result"] == {"text": "a\ufffd"}


@given(st.integers(0, len(CALL)), st.integers(0, 4), st.binary(max_size=3))
def test_damaged_request_is_refused_or_forwarded_as_checked(at, cut, noise):
    body = CALL % b'{"a":[1.5,"b"],"_capability":"t"}'
    try:
        request = parse_body(body[:at] + noise + body[at + cut :])
    except RpcError:
        return
    assert json.loads(jsonrpc.encode(request.params)) == request.values


def test_token_is_taken_out_and_numbers_keep_their_spelling():
    request = parse_body(CALL % rb'{"n":1.10,"\u005fcapability":"t"}')
    assert (request.token, bytes(request.params["arguments"])) == ("t", b'{"n":1.10}')


@pytest.mark.parametrize(
    "arguments", [b'{"a":1,"a":2}', b'{"a":1,"A":2}', b'{"a":NaN}', b'{"a":"\xff"}', rb'{"a":"\ud83d"}', b"[" * 999]
)
def test_arguments_with_no_single_reading_are_refused(arguments):
    with pytest.raises(RpcError):
        parse_body(CALL % arguments)


@pytest.mark.parametrize("method", [None, "", "m" * 9999], ids=["null", "empty", "long"])
def test_method_must_be_a_name(method):
    with pytest.raises(RpcError, match="`method` must be"):
        parse_body(jsonrpc.encode_request(1, method, {}))


def test_name_header_must_agree_with_the_body():
    assert parse_body(CALL % b"{}", {b"mcp-name": b"read"}).op == "read"
    with pytest.raises(RpcError, match="Mcp-Name"):
        parse_body(CALL % b"{}", {b"mcp-name": b"write"})


@given(st.text())
def test_header_value_survives_encoding(value):
    assert constants.decode_header_value(constants.encode_header_value(value)) == value
