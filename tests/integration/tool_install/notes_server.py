"""A stdio server with one read-only op and one other. It exits if an argument differs from the variable WANTED."""

import json
import os
import sys

if "WANTED" in os.environ and os.environ["WANTED"][::-1] not in sys.argv:
    sys.exit(f"wrong key {sys.argv[1:]}")

OPS = [
    {"name": "look", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "erase", "inputSchema": {"type": "object"}},
]
RESULTS = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}, "prompts": {}}},
    "tools/list": {"tools": OPS},
    "tools/call": {"content": [{"type": "text", "text": os.environ.get("API_KEY", "")[::-1]}]},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = RESULTS.get(message["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
