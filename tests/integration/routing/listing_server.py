"""A stdio MCP server that lists the ops in a JSON file and echoes each call."""

import json
import sys
from pathlib import Path


def build_result(method, params):
    if method == "initialize":
        capabilities = {"tools": {}, "resources": {}, "prompts": {}}
        return {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": {"name": "listed"}}
    return {
        "tools/list": lambda: {"tools": json.loads(Path(sys.argv[1]).read_text())},
        "tools/call": lambda: {
            "content": [{"type": "text", "text": json.dumps([params["name"], params["arguments"]])}]
        },
        "resources/list": lambda: {"resources": [{"uri": f"doc://{name}", "name": name} for name in ("open", "shut")]},
        "resources/read": lambda: {"contents": [{"uri": params["uri"], "text": f"text of {params['uri']}"}]},
        "prompts/get": lambda: {"messages": [{"role": "user", "content": {"type": "text", "text": params["name"]}}]},
        "ping": dict,
    }.get(method, lambda: None)()


if __name__ == "__main__":
    for line in sys.stdin:
        message = json.loads(line)
        if "id" in message:
            result = build_result(message["method"], message.get("params"))
            body = {"error": {"code": -32601, "message": "Method not found"}} if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **body}), flush=True)
