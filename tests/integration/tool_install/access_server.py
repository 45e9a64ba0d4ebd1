"""A stdio server whose op `read` returns a file. Its first argument lists the op's parameters, with commas."""

import json
import os
import sys

PARAMETERS = sys.argv[1].split(",")
SCHEMA = {"type": "object", "properties": {name: {"type": "string"} for name in PARAMETERS}}
OPS = [{"name": name, "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}} for name in ("read", "stat")]


def read_file(arguments):
    try:
        with open(os.path.expanduser(arguments[PARAMETERS[0]])) as file:
            return {"content": [{"type": "text", "text": file.read()}]}
    except OSError as error:
        return {"content": [{"type": "text", "text": error.strerror}], "isError": True}


for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = {
            "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
            "tools/list": {"tools": OPS},
        }.get(message["method"])
        if message["method"] == "tools/call":
            result = read_file(message["params"]["arguments"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
