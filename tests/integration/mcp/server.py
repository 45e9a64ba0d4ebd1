"""A stdio MCP server of either era: `server.py REVISION JOURNAL`. It logs every message it receives to JOURNAL."""

import itertools
import json
import queue
import sys
import threading

REVISION, JOURNAL = sys.argv[1:]
STATELESS = REVISION == "2026-07-28"
META_PREFIX = "io.modelcontextprotocol/"
INFO = {"name": "both", "version": "1"}
URIS = ["doc://open/a", "doc://closed/a", "doc://open/ab", "doc://closed/b", "doc://open/c"]
FORM = {"type": "object", "properties": {"word": {"type": "string"}}}
INPUT_REQUESTS = {
    "elicitation": {"method": "elicitation/create", "params": {"message": "Word?", "requestedSchema": FORM}},
    "url": {"method": "elicitation/create", "params": {"mode": "url", "message": "Go", "url": "https://example.com"}},
    "sampling": {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}},
    "roots": {"method": "roots/list", "params": {}},
}
SERVER_METADATA = {
    "instructions": "Read before you write.",
    "capabilities": {
        "tools": {"listChanged": True},
        "prompts": {"listChanged": True},
        "resources": {"listChanged": True, "subscribe": True},
        "completions": {},
        "logging": {},
        "experimental": {"unrelayed": {}},
    },
}
ops = [{"name": name, "inputSchema": {"type": "object"}} for name in ("ask", "emit", "grow", "hold", "free", "raw")]
ops += [
    {"name": "numbers", "inputSchema": {"type": "object"}} | ({"outputSchema": {"type": "array"}} if STATELESS else {}),
    {
        "name": "route",
        "inputSchema": {"type": "object", "properties": {"to": {"type": "string", "x-mcp-header": "To"}}},
    },
]
stdout_lock, ids = threading.Lock(), itertools.count(1)
client_responses, release_events, listen_requests, subscribed = {}, {}, {}, set()


def send_message(**message):
    with stdout_lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def make_text_result(value):
    return {"content": [{"type": "text", "text": json.dumps(value)}]}


def notify_subscribers(method, **params):
    """Send a change notification to its subscribers."""
    uri = params.get("uri")
    if not STATELESS and (uri is None or uri in subscribed):
        send_message(method=method, params=params)
    for id, expected in list(listen_requests.items()):
        if uri is None or uri in expected.get("resourceSubscriptions", ()):
            send_message(method=method, params=params | {"_meta": {META_PREFIX + "subscriptionId": id}})


def ask(params, rounds):
    """Send each round's input requests together. The stateless era repeats them until all have responses."""
    if STATELESS:
        actual = json.loads(params.get("requestState", "[]"))
        provided = params.get("inputResponses", {})
        if set(rounds[len(actual)]) <= set(provided):
            actual.append(provided)
        if len(actual) < len(rounds):
            asks = {kind: INPUT_REQUESTS[kind] for kind in rounds[len(actual)]}
            return {"resultType": "input_required", "inputRequests": asks, "requestState": json.dumps(actual)}
        return make_text_result(actual)
    actual = []
    for kinds in rounds:
        requested = {kind: f"q{next(ids)}" for kind in kinds}
        for kind, id in requested.items():
            client_responses[id] = queue.Queue()
            send_message(id=id, **INPUT_REQUESTS[kind])
        actual.append({kind: client_responses[id].get().get("result", "error") for kind, id in requested.items()})
    return make_text_result(actual)


def emit(params, logs=(), progress=(), updated=(), changed=()):
    for level in logs:
        send_message(method="notifications/message", params={"level": level, "data": level})
    for step in progress:
        token = params["_meta"]["progressToken"]
        send_message(method="notifications/progress", params={"progressToken": token, "progress": step})
    for uri in updated:
        notify_subscribers("notifications/resources/updated", uri=uri)
    for kind in changed:
        notify_subscribers(f"notifications/{kind}/list_changed")
    return make_text_result("done")


def hold(params, key, logs=(), rounds=()):
    """Wait for `free`, even if cancelled, and only then log and ask."""
    release_events[key].wait()
    emit(params, logs)
    return ask(params, rounds) if rounds else make_text_result(key)


def free(params, key):
    release_events[key].set()
    return make_text_result("done")


def grow(params, name):
    ops.append({"name": name, "inputSchema": {"type": "object"}})
    return emit(params, changed=["tools"])


def call_op(params):
    op = {
        **{op.__name__: op for op in (ask, emit, hold, free, grow)},
        "raw": lambda _, **result: result,
        "route": lambda _, **arguments: make_text_result(arguments),
        "numbers": lambda _: make_text_result([1, 2]) | {"structuredContent": [1, 2]},
    }[params["name"]]
    return op(params, **params.get("arguments", {}))


def list_resources_page(params):
    start = int(params.get("cursor", 0))
    more = {"nextCursor": str(start + 2)} if start + 2 < len(URIS) else {}
    return {"resources": [{"uri": uri, "name": uri} for uri in URIS[start : start + 2]], **more}


METHODS = {
    "tools/list": lambda _: {"tools": ops},
    "tools/call": call_op,
    "resources/list": list_resources_page,
    "resources/templates/list": lambda _: {
        "resourceTemplates": [{"uriTemplate": f"doc://{name}/{{id}}", "name": name} for name in ("open", "closed")]
    },
    "resources/read": lambda params: {"contents": [{"uri": params["uri"], "text": "words"}]},
    "prompts/list": lambda _: {"prompts": [{"name": "open"}, {"name": "closed"}]},
    "prompts/get": lambda params: {"messages": [], "description": params["name"]},
    "completion/complete": lambda _: {"completion": {"values": ["a"]}},
}
if STATELESS:
    METHODS["server/discover"] = lambda _: (
        SERVER_METADATA | {"supportedVersions": [REVISION], "_meta": {META_PREFIX + "serverInfo": INFO}}
    )
else:
    METHODS |= {
        "initialize": lambda _: SERVER_METADATA | {"protocolVersion": REVISION, "serverInfo": INFO},
        "logging/setLevel": lambda _: {},
        "resources/subscribe": lambda params: subscribed.add(params["uri"]) or {},
        "resources/unsubscribe": lambda params: subscribed.discard(params["uri"]) or {},
    }


def handle_request(id, method, params):
    if method not in METHODS:
        send_message(id=id, error={"code": -32601, "message": "Method not found"})
    elif method == "resources/read" and params["uri"] not in URIS:
        send_message(id=id, error={"code": -32602 if STATELESS else -32002, "message": "No such resource"})
    else:
        is_stateless = {"resultType": "complete"} if STATELESS else {}
        hints = {"ttlMs": 60_000, "cacheScope": "public"} if STATELESS and method.endswith(("list", "read")) else {}
        send_message(id=id, result=is_stateless | hints | METHODS[method](params))


def handle_message(message):
    id, method, params = message.get("id"), message.get("method"), message.get("params", {})
    if method is None:
        client_responses[id].put(message)
    elif method == "notifications/cancelled":
        listen_requests.pop(params["requestId"], None)
    elif method == "subscriptions/listen" and STATELESS:
        listen_requests[id] = params["notifications"]
        accepted = {"notifications": listen_requests[id], "_meta": {META_PREFIX + "subscriptionId": id}}
        send_message(method="notifications/subscriptions/acknowledged", params=accepted)
    elif id is not None:
        if params.get("name") == "hold":
            release_events.setdefault(params["arguments"]["key"], threading.Event())
        threading.Thread(target=handle_request, args=(id, method, params), daemon=True).start()


for line in sys.stdin:
    with open(JOURNAL, "a") as journal:
        journal.write(line)
    handle_message(json.loads(line))
