"""An MCP server whose op `run` runs a shell line where the server is. With `--port N` it serves HTTP."""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def build_response(message):
    reply = {"jsonrpc": "2.0", "id": message.get("id")}
    match message["method"]:
        case "initialize":
            about = {"name": "inmate", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        case "tools/list":
            result = {"tools": [{"name": "run", "inputSchema": {"type": "object"}}]}
        case "tools/call":
            line = message["params"]["arguments"]["line"]
            completed = subprocess.run(["sh", "-c", line], stdin=subprocess.DEVNULL, capture_output=True, text=True)
            result = {"content": [{"type": "text", "text": completed.stdout}]}
        case _:
            return json.dumps(reply | {"error": {"code": -32601, "message": "unknown"}})
    return json.dumps(reply | {"result": result})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200 if "id" in message else 202)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(build_response(message).encode() if "id" in message else b"")


def exit_process(*_):
    time.sleep(0.1)  # work that a kill would cut short
    (Path.home() / "farewell").touch()
    os._exit(0)


signal.signal(signal.SIGTERM, exit_process)
if "--port" in sys.argv:
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
for message in map(json.loads, sys.stdin):
    if "id" in message:
        print(build_response(message), flush=True)
signal.pause()
