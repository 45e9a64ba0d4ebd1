"""The soak tool, on each transport: it journals a call, waits as long as requested and returns the nonce.

Arguments: the tool's name, the injected bugs, and the agent (stdio) or the port (http). It runs in the run's
directory.
"""

import asyncio
import json
import resource
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from bench.servers.responses import build_response
from bench.soak.history import Reached, append_entry
from bench.soak.scenario import OPS
from lever.sandbox.process.watchdog import TAG_RLIMIT

NAME, INJECTED_BUGS, DETAIL = sys.argv[1:4]
_BUG_INTERVAL_CALLS = 20
_nonces: list[str] = []


def _record_call(agent: str | None, op: str, nonce: str, table: str, pad: str) -> str:
    _nonces.append(nonce)
    active_bugs = INJECTED_BUGS if len(_nonces) % _BUG_INTERVAL_CALLS == 0 else ""
    for _ in range(2 if "twice" in active_bugs else 1):
        append_entry(Path(), Reached(nonce, time.time(), agent, NAME, op, table))
    return f"{_nonces[-2] if 'swap' in active_bugs else nonce}:{pad}"


def _build_response(data: bytes) -> bytes:
    message = json.loads(data)
    result: dict[str, Any]
    match message.get("method"):
        case "tools/list":
            result = {"tools": [{"name": op, "inputSchema": {"type": "object"}} for op in OPS]}
        case "tools/call":
            arguments = message["params"]["arguments"]
            wait = arguments.pop("wait")
            text = _record_call(DETAIL if NAME == "stdio" else None, message["params"]["name"], **arguments)
            time.sleep(wait)
            result = {"content": [{"type": "text", "text": text}]}
        case _:
            return build_response(data)
    complete = {"resultType": "complete"} if "--stateless" in sys.argv else {}
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result | complete}).encode()


def _serve_stdio() -> None:
    """Handle each message in its own thread, so that responses can be reordered."""
    stdout_lock = threading.Lock()

    def reply(line: bytes) -> None:
        if response := _build_response(line):
            with stdout_lock, open(sys.stdout.fileno(), "wb", closefd=False) as output:
                output.write(response + b"\n")

    for line in sys.stdin.buffer:
        threading.Thread(target=reply, args=(line,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = _build_response(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response_only(200 if body else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _serve_captool() -> None:
    from lever.captool import Call, Tool

    tool = Tool(NAME)

    def add(op: str) -> None:
        @tool.op(name=op)
        async def run(call: Call, nonce: str, table: str, pad: str, wait: float) -> str:
            """Say the nonce back."""
            text = _record_call(call.agent, op, nonce, table, pad)
            await asyncio.sleep(wait)
            return text

    for op in OPS:
        add(op)
    del sys.argv[1:]
    tool.run()


if __name__ == "__main__":
    if NAME == "captool":
        _serve_captool()
    elif NAME == "http":
        if "orphan" in INJECTED_BUGS:
            resource.setrlimit(TAG_RLIMIT, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
            subprocess.Popen(["sleep", "120"], env={}, start_new_session=True)
        ThreadingHTTPServer(("127.0.0.1", int(DETAIL)), _Handler).serve_forever()
    else:
        _serve_stdio()
