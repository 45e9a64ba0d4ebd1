"""Input at and past the limits, on a broker and a gateway whose memory is capped. `make limits` runs this."""

import contextlib
import json
import resource
import select
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lever.common.limits import MIB, aggregate, calls, capability, config, net
from tests.support.client import JSON_HEADERS, build_mcp_request
from tests.support.instance import make_probe_config
from tests.support.waiting import wait_until

MAX_MEMORY_BYTES = 768 * MIB
MAX_RESPONSE_SECONDS = 5  # on a busy machine; a refusal takes well under one
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap a running process")


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    grants = [{"tool": "probe", "op": "*"}, {"tool": "ruled", "op": "read", "where": {"table": {"glob": "a*"}}}]
    instance = make_shared_instance(
        tools=[make_probe_config(), make_probe_config("ruled")],
        manager={"obtain": grants},
        workers=[{"name": "other", "obtain": grants}],
    ).up()
    instance.agent, instance.other = instance.enrol("manager"), instance.enrol("other")
    instance.gateway = instance.boot_gateway("manager", "--harness", "none")
    assert (
        instance.agent.call_with_token("probe", "whoami").ok
        and instance.agent.call_with_token("ruled", "read", {"table": "a"}).ok
    )
    for pid in (instance.pid, instance.gateway.pid):
        resource.prlimit(pid, resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    return instance


@pytest.fixture(autouse=True)
def assert_still_serving(instance):
    pids = instance.pid, instance.gateway.pid
    yield
    assert instance.other.call_with_token("probe", "echo", {"text": "hi"}).text == "hi"
    wait_until(lambda: instance.gateway.call("probe", "echo", {"text": "hi"}).ok)
    assert (instance.pid, instance.gateway.pid) == pids
    for log in (*instance.state.rglob("lever.log"), *instance.gateway.dir.rglob("*.log")):
        log_text = log.read_text()
        log.write_text("")
        assert not log_text.count("MemoryError"), log_text[:2000]


@pytest.fixture(params=["broker", "gateway"])
def call_read_op(request, instance):
    """Return a function that calls the op `read` with raw JSON arguments."""
    client = instance.agent if request.param == "broker" else instance.gateway

    def send(limit=b"0", table=b'"a"', tool="probe", id=1, headers=None):
        token = {"Lever-Capability": instance.agent.obtain_token(tool, "read")} if request.param == "broker" else {}
        body, defaults = build_call("read", b'{"table":%b,"limit":%b}' % (table, limit), id)
        return client.post(f"/mcp/{tool}/", body, defaults | token | (headers or {}))

    return send


@pytest.fixture
def send_raw(instance):
    """Return a function that sends bytes on a new mTLS connection, which stays open until the test ends."""
    with contextlib.ExitStack() as stack:

        def send(data):
            plain = socket.create_connection(("127.0.0.1", instance.port), timeout=30)
            connection = stack.enter_context(instance.agent.tls.wrap_socket(plain, server_hostname="127.0.0.1"))
            connection.sendall(data)
            return connection

        yield send


def build_call(op, arguments, id=1):
    message, headers = build_mcp_request("tools/call", {"name": op, "arguments": "HERE"}, id=id)
    return json.dumps(message).encode().replace(b'"HERE"', arguments), headers


def encode_http_request(agent, op, arguments):
    body, headers = build_call(op, arguments)
    headers |= JSON_HEADERS | {"Lever-Capability": agent.obtain_token("probe", op), "Content-Length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /mcp/probe/ HTTP/1.1\r\n{lines}\r\n".encode() + body


def assert_refused(send, expected_text):
    start = time.monotonic()
    reply = send()
    assert time.monotonic() - start < MAX_RESPONSE_SECONDS
    assert not reply.ok and str(expected_text) in reply.body.decode(), reply


def get_rss_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def build_json_array(item, count):
    return b"[%b]" % b",".join([item] * count)


def build_json_string(size):
    return b'"%b"' % (b"a" * size)


def build_json_object(count):
    return b"{%b}" % b",".join(b'"%d":0' % n for n in range(count))


def test_size_of_a_message(call_read_op):
    assert call_read_op(build_json_string(net.MAX_MESSAGE_BYTES - 2000)).ok
    assert_refused(lambda: call_read_op(build_json_string(net.MAX_MESSAGE_BYTES)), net.MAX_MESSAGE_BYTES)


def test_size_of_headers(call_read_op):
    assert call_read_op(headers={"Lever-Padding": "a" * (net.MAX_HEADER_BYTES - 2000)}).ok
    assert_refused(lambda: call_read_op(headers={"Lever-Padding": "a" * net.MAX_HEADER_BYTES}), net.MAX_HEADER_BYTES)


@pytest.mark.parametrize(
    "build", [build_json_object, lambda count: build_json_array(b"0", count)], ids=["keys", "numbers"]
)
def test_count_of_values(call_read_op, build):
    assert call_read_op(build(net.MAX_MESSAGE_VALUES - 100)).ok
    over_limit = build(net.MAX_MESSAGE_VALUES)
    assert_refused(lambda: call_read_op(over_limit), net.MAX_MESSAGE_VALUES)


@pytest.mark.parametrize("item", [b"[]", b"{}", b'""', b'{"a":0}', b'"\\""'])
def test_a_full_message_of_tiny_values(call_read_op, item):
    over_limit = build_json_array(item, (net.MAX_MESSAGE_BYTES - 2000) // (len(item) + 1))
    assert_refused(lambda: call_read_op(over_limit), net.MAX_MESSAGE_VALUES)


def test_nesting(call_read_op):
    assert call_read_op(b"[" * 190 + b"]" * 190).ok
    for depth in (201, 100_000):
        assert_refused(lambda depth=depth: call_read_op(b"[" * depth + b"]" * depth), "recursion limit")


def test_digits_of_a_number(call_read_op):
    assert call_read_op(b"9" * 4000).ok
    assert_refused(lambda: call_read_op(b"9" * 30_000_000), "number out of range")


def test_length_of_an_id(call_read_op):
    assert call_read_op(id="a" * (calls.MAX_NAME_CHARS - 2)).ok
    assert_refused(lambda: call_read_op(id="a" * calls.MAX_NAME_CHARS), calls.MAX_NAME_CHARS)


def test_size_of_values_checked_by_a_rule(call_read_op):
    assert call_read_op(table=build_json_string(capability.MAX_CHECKED_TEXT_CHARS), tool="ruled").ok
    assert_refused(
        lambda: call_read_op(table=build_json_string(capability.MAX_CHECKED_TEXT_CHARS + 1), tool="ruled"), "table"
    )
    assert call_read_op(table=build_json_array(b'"a"', capability.MAX_CHECKED_ITEMS), tool="ruled").ok
    assert_refused(
        lambda: call_read_op(table=build_json_array(b'"a"', capability.MAX_CHECKED_ITEMS + 1), tool="ruled"), "table"
    )


@pytest.mark.parametrize(
    ("limit", "where"),
    [
        (capability.MAX_ARGUMENT_RULES, lambda count: {f"a{n}": "a" for n in range(count)}),
        (capability.MAX_GLOB_CHARS, lambda size: {"table": {"glob": "a" * size}}),
    ],
)
def test_rules_in_a_token(instance, limit, where):
    assert instance.agent.request_tokens("probe", "read", where=where(limit)).ok
    assert_refused(lambda: instance.agent.request_tokens("probe", "read", where=where(limit + 1)), limit)


def test_verified_token_cache_eviction(instance):
    first = instance.agent.obtain_token("probe", "read")
    for _ in range(2 * capability.MAX_VERIFIED_TOKEN_BYTES // 30_000):
        token = instance.agent.obtain_token("probe", "read", where={"table": "a" * 30_000})
        assert instance.agent.call("probe", "read", {"table": "a" * 30_000}, token=token).ok
    assert instance.agent.call("probe", "read", token=first).ok


def test_size_of_a_turn(instance):
    assert instance.agent.post("/turn", {"message": "a " * (aggregate.MAX_TURN_BYTES // 2 - 10)}).ok
    assert_refused(
        lambda: instance.agent.post("/turn", {"message": "a" * aggregate.MAX_TURN_BYTES}), aggregate.MAX_TURN_BYTES
    )


def test_size_of_an_unauthenticated_request(instance):
    assert_refused(
        lambda: instance.make_unauthenticated_client().post("/enrol", b" " * (net.MAX_SMALL_BODY_BYTES + 1)),
        net.MAX_SMALL_BODY_BYTES,
    )


def test_size_of_a_response(instance):
    assert instance.agent.call_with_token("probe", "big", {"size": net.MAX_MESSAGE_BYTES - 2000}).ok
    assert_refused(lambda: instance.agent.call_with_token("probe", "big", {"size": net.MAX_MESSAGE_BYTES + 1}), "large")


def test_many_values_in_calls_that_wait(instance, send_raw):
    request = encode_http_request(
        instance.agent, "slow", b'{"seconds":30},"more":%b' % build_json_array(b'{"":0}', 200_000)
    )
    last = [send_raw(request) for _ in range(40)][-1]
    assert str(net.MAX_PEER_BUFFERED_BYTES).encode() in last.recv(4096)


@pytest.mark.parametrize("first", [b"", "😀".encode()], ids=["narrow", "wide"])
def test_large_calls_that_wait(instance, send_raw, first):
    request = encode_http_request(instance.agent, "slow", b'{"seconds":30},"more":"%b%b"' % (first, b"a" * 30 * MIB))
    last = [send_raw(request) for _ in range(12)][-1]
    assert str(net.MAX_PEER_BUFFERED_BYTES).encode() in last.recv(4096)


def test_abandoned_calls_release_memory(instance, send_raw):
    request = encode_http_request(instance.agent, "slow", b'{"seconds":30},"more":%b' % build_json_string(16 * MIB))
    for _ in range(32):  # with their copies, twice the cap
        before = len(instance.read_audit_records("--op", "slow"))
        with send_raw(request):
            wait_until(lambda count=before: len(instance.read_audit_records("--op", "slow")) > count)
    wait_until(lambda: get_rss_bytes(instance.pid) < 128 * MIB)


def test_large_responses_that_are_never_read(instance, send_raw):
    request = encode_http_request(instance.agent, "big", b'{"size":%d}' % (8 * MIB))
    connections = [send_raw(request) for _ in range(256)]
    wait_until(lambda: len(select.select(connections, [], [], 0)[0]) == len(connections), 60)  # answered, or dropped
    # The broker closes connections whose responses exceed the quota, which frees the quota.
    wait_until(lambda: instance.agent.request_tokens("probe", "whoami").ok)


def test_idle_connections_release_response_buffers(instance):
    token = instance.agent.obtain_token("probe", "big")
    for _ in range(64):
        assert instance.clone_client(instance.agent).call("probe", "big", {"size": 16 * MIB}, token=token).status == 200


def test_gateway_releases_request_buffers(instance):
    def send(_):
        return instance.gateway.post("/mcp/probe/", body, headers, stream=True).ok

    body, headers = build_call("slow", b'{"seconds":1},"more":%b' % build_json_string(6 * MIB))
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(send, range(16)))
    wait_until(lambda: get_rss_bytes(instance.gateway.pid) < 64 * MIB)  # less than was carried


def test_depth_of_a_pipeline(send_raw):
    request = b"GET /grants HTTP/1.1\r\n\r\n"
    with send_raw(request * (net.MAX_PIPELINED_REQUESTS + 1)).makefile("rb") as stream:
        responses = stream.read()
    assert responses.count(b"HTTP/1.1 200") == net.MAX_PIPELINED_REQUESTS
    assert b"more than %d requests" % net.MAX_PIPELINED_REQUESTS in responses


def test_count_of_connections(send_raw):
    first = send_raw(b"GET ")
    last = [send_raw(b"GET ") for _ in range(net.MAX_PEER_CONNECTIONS)][-1]
    last.sendall(b"/grants HTTP/1.1\r\n\r\n")
    assert last.recv(4096).startswith(b"HTTP/1.1 200")
    with contextlib.suppress(ConnectionError):
        assert first.recv(1) == b""


@pytest.mark.parametrize(
    ("extra_text", "expected_text"),
    [
        ("#" * config.MAX_CONFIG_FILE_BYTES, "larger"),
        ("x: " + "[" * 100_000 + "]" * 100_000, "nesting depth"),
        (
            "x0: &x0 [a, a]\n" + "".join(f"x{n + 1}: &x{n + 1} [{f'*x{n},' * 9}]\n" for n in range(20)),
            "aliases are expanded",
        ),
    ],
    ids=["size", "nesting", "aliases"],
)
def test_config_file_limits(instance, extra_text, expected_text):
    path = instance.root / "lever.yaml"
    valid_text = path.read_text()
    try:
        path.write_text(valid_text + extra_text)
        result = instance.run_lever("reload", check=False)
        assert result.returncode and expected_text in result.stderr, result.stderr
    finally:
        path.write_text(valid_text + "#" * (config.MAX_CONFIG_FILE_BYTES - len(valid_text)))
        instance.run_lever("reload")
        path.write_text(valid_text)
