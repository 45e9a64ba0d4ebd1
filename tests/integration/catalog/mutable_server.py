"""A stdio server that lists the ops in a JSON file and notifies when it is replaced: mutable_server.py FILE.

Its op `wait` never answers. The name of each op that is called is appended to FILE.calls.
"""

import json
import sys
import threading
import time
from pathlib import Path

FILE, LOCK = Path(sys.argv[1]), threading.Lock()


def send_message(**message):
    with LOCK:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def watch_file(last_content):
    while True:
        time.sleep(0.02)
        if (content := FILE.read_text()) != last_content:
            last_content = content
            send_message(method="notifications/tools/list_changed")


threading.Thread(target=watch_file, args=[FILE.read_text()], daemon=True).start()
for request in map(json.loads, sys.stdin):
    listing, method = json.loads(FILE.read_text()), request.get("method")
    if method == "tools/call":
        with open(f"{FILE}.calls", "a") as calls:
            print(request["params"]["name"], file=calls)
    results = {
        "initialize": {
            "protocolVersion": "2025-11-25",
            "serverInfo": {"name": "changing", "version": "1"},
            "capabilities": {"tools": {"listChanged": True}, "resources": {}},
            "instructions": listing["instructions"],
        },
        "tools/list": {"tools": listing["tools"]},
        "tools/call": {"content": []},
        "resources/list": {"resources": [{"uri": "note:1", "name": "one"}]},
        "resources/read": {"contents": []},
    }
    if "id" in request and method not in results:
        send_message(id=request["id"], error={"code": -32601, "message": "Method not found"})
    elif "id" in request and request.get("params", {}).get("name") != "wait":
        send_message(id=request["id"], result=results[method])
