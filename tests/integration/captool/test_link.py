"""A real tool process, with the test as its broker."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import time

import pytest
from mcp.types import DiscoverResult, ListToolsResult

from lever.auth.tokens.claims import Claims
from lever.auth.tokens.jwt import TokenSigner
from lever.common.limits.captool import MAX_HELLO_BYTES, MAX_UNAUTHENTICATED_CONNECTIONS
from lever.protocol import jsonrpc
from lever.protocol.captool import CALL_META_KEY, HELLO, LAUNCH_ENV_VAR, CaptoolLaunch, compute_handshake_hmac
from tests.support.waiting import wait_until

PROGRAM = """
import os, sys, threading
from lever.captool import Call, Tool
from lever.common.limits import captool as limits

timeouts = map(float, sys.argv[1:])
limits.HELLO_TIMEOUT_SECONDS, limits.TOOL_EXIT_TIMEOUT_SECONDS, limits.BROKER_WAIT_TIMEOUT_SECONDS = timeouts
tool = Tool("sample", "Says things back.")

@tool.op
async def echo(text: str) -> str:
    print("echo ran")
    return text

@tool.op
def environment() -> list[str]:
    return list(os.environ)

@tool.op
def stuck(call: Call) -> None:
    call.progress(1)
    threading.Event().wait()

tool.run()
"""
SIGNER = TokenSigner(bytes(32))


class ToolProcess:
    def __init__(self, stack, port, hello_seconds=600, wait_seconds=600):
        self.stack = stack
        self.launch = CaptoolLaunch("mine", "shop", "127.0.0.1", port, "the-secret", SIGNER.public_key)
        self.child = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", PROGRAM, str(hello_seconds), "0.2", str(wait_seconds)],
                env=os.environ | {LAUNCH_ENV_VAR: self.launch.dump()},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        stack.callback(self.child.kill)

    def connect(self):
        def attempt():
            with contextlib.suppress(ConnectionRefusedError):
                return socket.create_connection((self.launch.host, self.launch.port), timeout=30)

        with wait_until(attempt) as connection:
            return Link(self.stack.enter_context(connection.makefile("rwb")))

    def authenticate(self):
        link = self.connect()
        assert link.send_request(encode_hello())["result"] == {
            "proof": compute_handshake_hmac("the-secret", "tool", "n")
        }
        return link


class Link:
    def __init__(self, file):
        self.file = file

    def send(self, data):
        self.file.write(data)
        self.file.flush()

    def send_request(self, message):
        self.send(message + b"\n")
        return json.loads(self.file.readline())

    def is_closed_without_response(self):
        try:
            return self.file.read() == b""
        except ConnectionResetError:
            return True


def encode_hello(secret="the-secret", side="broker"):
    return jsonrpc.encode_request(0, HELLO, {"nonce": "n", "proof": compute_handshake_hmac(secret, side, "n")})


def encode_call(op, arguments=None, id=1, **changes):
    claims = Claims("t", "shop", "ann", 0, "mine", op, time.time() + 600, None, 0, None, ({},), ())
    caller = {"token": SIGNER.sign(dataclasses.replace(claims, **changes)), "agent": "ann", "folder": "/"}
    params = {"name": op, "arguments": arguments, "_meta": {CALL_META_KEY: caller, "progressToken": "p"}}
    return jsonrpc.encode_request(id, "tools/call", params)


def get_result_text(response):
    return response["result"]["content"][0]["text"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def broker():
    with contextlib.ExitStack() as stack:
        yield ToolProcess(stack, find_free_port()).authenticate()


def test_discovery_and_the_list_are_valid_mcp(broker):
    matches = DiscoverResult.model_validate(
        broker.send_request(jsonrpc.encode_request(1, "server/discover", {}))["result"]
    )
    listed = ListToolsResult.model_validate(broker.send_request(jsonrpc.encode_request(2, "tools/list", {}))["result"])
    assert (matches.supported_versions, matches.instructions) == (["2026-07-28"], "Says things back.")
    assert [op.name for op in listed.tools] == ["echo", "environment", "stuck"]


def test_large_value_is_returned_intact(broker):
    value = "é\n" * 2_000_000
    assert get_result_text(broker.send_request(encode_call("echo", {"text": value}))) == value


def test_the_secret_leaves_the_environment(broker):
    assert LAUNCH_ENV_VAR not in json.loads(get_result_text(broker.send_request(encode_call("environment"))))


@pytest.mark.parametrize("changes", [{"instance": "other"}, {"tool": "sample"}])
def test_even_the_broker_needs_a_token_for_this_tool(broker, changes):
    assert (
        json.loads(get_result_text(broker.send_request(encode_call("echo", {"text": "hi"}, **changes))))["reason"]
        == "bad_token"
    )
    assert (
        json.loads(get_result_text(broker.send_request(jsonrpc.encode_request(1, "tools/call", {"name": "echo"}))))[
            "reason"
        ]
        == "no_token"
    )


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (b"nonsense", jsonrpc.PARSE_ERROR),
        (jsonrpc.encode_request(1, "resources/list", {}), jsonrpc.METHOD_NOT_FOUND),
        (jsonrpc.encode_request(1, "tools/call", {}), jsonrpc.INVALID_PARAMS),
        (jsonrpc.encode_request(1, "tools/call", {"name": "echo", "arguments": [1]}), jsonrpc.INVALID_PARAMS),
    ],
)
def test_a_bad_message_is_an_error_and_the_link_lives(broker, message, code):
    assert broker.send_request(message)["error"]["code"] == code
    assert get_result_text(broker.send_request(encode_call("echo", {"text": "hi"}))) == "hi"


def test_only_the_first_proven_connection_is_served(stack):
    process = ToolProcess(stack, find_free_port())
    good_call = encode_call("echo", {"text": "hi"}) + b"\n"
    for opening in [
        good_call,
        b"POST /mcp HTTP/1.1\r\n\r\n",
        encode_hello(secret="guess") + b"\n" + good_call,
        encode_hello(side="tool") + b"\n",
        b"{}\n" + encode_hello() + b"\n",
        b" " * (MAX_HELLO_BYTES + 1),
    ]:
        unauthenticated_client = process.connect()
        unauthenticated_client.send(opening)
        assert unauthenticated_client.is_closed_without_response()

    idle_connections = [process.connect() for _ in range(MAX_UNAUTHENTICATED_CONNECTIONS + 1)]
    assert idle_connections[0].is_closed_without_response()
    broker = process.authenticate()
    second = process.connect()
    second.send(encode_hello() + b"\n")
    assert second.is_closed_without_response()
    assert get_result_text(broker.send_request(good_call.strip())) == "hi"

    broker.file.close()
    assert process.child.communicate(timeout=30)[0] == "echo ran\n"
    assert process.child.returncode == 0


def test_an_idle_unauthenticated_peer_is_dropped_and_a_stuck_op_does_not_outlive_the_broker(stack):
    process = ToolProcess(stack, find_free_port(), hello_seconds=0.5)
    broker = process.authenticate()
    assert process.connect().is_closed_without_response()
    assert broker.send_request(encode_call("stuck"))["params"] == {"progressToken": "p", "progress": 1}
    assert broker.send_request(encode_call("echo", {"text": "hi"}))["error"]["code"] == jsonrpc.INVALID_REQUEST
    assert get_result_text(broker.send_request(encode_call("echo", {"text": "hi"}, id=2))) == "hi"
    broker.file.close()
    assert process.child.wait(30) == 0


def test_a_tool_that_no_broker_claims_exits(stack):
    process = ToolProcess(stack, find_free_port(), wait_seconds=0)
    assert "before a broker connected" in process.child.communicate(timeout=30)[0]


def test_a_taken_port_is_named(stack):
    port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    child = ToolProcess(stack, port).child
    assert child.communicate(timeout=30)[0].startswith(f"sample: cannot listen on 127.0.0.1:{port}")
    assert child.returncode == 1


def test_a_launch_round_trips_and_hides_its_secret():
    launch = CaptoolLaunch("mine", "shop", "127.0.0.1", 1, "the-secret", SIGNER.public_key)
    assert CaptoolLaunch.load(launch.dump()) == launch
    assert "the-secret" not in repr(launch)
