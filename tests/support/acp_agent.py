"""A scripted agent that speaks the Agent Client Protocol, with the standard library alone, so that it runs in a jail.

    instance = make_instance(tools=[probe()], manager={"obtain": [{"tool": "probe", "op": "*"}]})
    acp_agent.install(instance).up()

Each line of the owner's message is a step. Any other line is answered with `You said: LINE`.

    say TEXT | think TEXT     stream it, a word at a time; `\\n` is a line break
    call TOOL OP [JSON]       call through the gateway, and say `Result: ...`; TOOL `-` is the combined endpoint
    list                      say the names on the combined endpoint
    infer                     send the model `brain` a request, and say the status
    prompt | hello | count    say the whole prompt, the client's `initialize`, or how many prompts it has had
    request METHOD [JSON]     ask the client, and say its answer
    stall | deaf              wait for session/cancel, or for ever
    forge                     report a tool call that it never made
    junk | long | flood       write lines that are no messages, one that is too long, or text without end
    clog                      send requests and read no answer
    fail | crash              answer with an error, or exit with code 3

For a real harness, see tests/e2e/third_party/chat_harness.py.
"""

import json
import os
import queue
import re
import sys
import threading
import urllib.error
import urllib.request

SESSION_ID = "scripted"
cancel_event, stop_reading_event, client_responses, stdout_lock = (
    threading.Event(),
    threading.Event(),
    queue.Queue(),
    threading.Lock(),
)
recorded_state = {"count": 0}


def install_agent(instance, agent="manager", model=None):
    """Set this script as the agent's `command` and grant it an LLM named `brain`: `model`, or an unused placeholder."""
    workers = instance.config.get("workers", [])
    entry = next((item for item in workers if item["name"] == agent), None) or instance.config.setdefault("manager", {})
    directory = instance.root / instance.config["tree"] / entry.get("dir", entry.get("name", ""))
    directory.mkdir(parents=True, exist_ok=True)
    with open(__file__) as source:
        (directory / "acp_agent.py").write_text(source.read())
    entry["command"] = [sys.executable, "/workspace/acp_agent.py"]
    entry["obtain"] = [*entry.get("obtain", []), {"tool": "brain", "op": "infer"}]
    placeholder_model = {"name": "brain", "style": "anthropic", "url": f"http://127.0.0.1:{instance.port}"}
    instance.config["broker"]["models"] = [
        model.make_config_entry("brain", "anthropic", instance.root) if model else placeholder_model
    ]
    return instance


def write_line(line):
    with stdout_lock:
        print(line, flush=True)


def send_message(**message):
    write_line(json.dumps({"jsonrpc": "2.0", **message}))


def send_update(kind, **fields):
    send_message(method="session/update", params={"sessionId": SESSION_ID, "update": {"sessionUpdate": kind, **fields}})


def stream_text(text, kind="agent_message_chunk"):
    for token in re.findall(r"\s*\S+\s*", text):
        send_update(kind, content={"type": "text", "text": token})


def post_to_gateway(path, body):
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    with open(os.path.expanduser("~/.lever-agent/gateway.json")) as file:
        gateway = "http://127.0.0.1:{port}/{secret}".format(**json.load(file))
    request = urllib.request.Request(gateway + path, json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def send_mcp_request(tool, method, **params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    body = post_to_gateway("/mcp/" if tool == "-" else f"/mcp/{tool}/", message)[1]
    messages = re.findall(r"^(?:data: ?)?(\{.+)$", body, re.MULTILINE)
    response = json.loads(messages[-1]) if messages else {}  # a cancelled call has no response
    return response.get("result", response)


def call_tool(step_arguments):
    tool, op, *arguments = step_arguments.split(" ", 2)
    result = send_mcp_request(tool, "tools/call", name=op, arguments=json.loads(*arguments or ["{}"]))
    stream_text(f"Result: {result['content'][0]['text'] if 'content' in result else json.dumps(result)}")


def send_client_request(step_arguments):
    method, _, params = step_arguments.partition(" ")
    send_message(id="asked", method=method, params={"sessionId": SESSION_ID, **json.loads(params or "{}")})
    stream_text(json.dumps(client_responses.get()))


def flood_output(_):
    while True:
        stream_text("x" * 50_000)


def flood_requests(_):
    stop_reading_event.set()
    while True:
        send_message(id="x" * 100_000, method="fs/read_text_file")


def exit_with_error(_):
    os.write(2, b"the agent crashed\n")
    os._exit(3)


INFERENCE_REQUEST = {"model": "scripted", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
INVALID_LINES = (
    "a banner",
    "[]",
    "[" * 5000,
    '{"id": [], "method": 1}',
    '{"id": 2, "error": 7}',
    '{"method": "session/update"}',
)
STEPS = {
    "say": lambda rest: stream_text(rest.replace("\\n", "\n")),
    "think": lambda rest: stream_text(rest, "agent_thought_chunk"),
    "call": call_tool,
    "list": lambda _: stream_text(" ".join(tool["name"] for tool in send_mcp_request("-", "tools/list")["tools"])),
    "infer": lambda _: stream_text(str(post_to_gateway("/models/brain/v1/messages", INFERENCE_REQUEST)[0])),
    **{
        name: lambda _, name=name: stream_text(json.dumps(recorded_state[name]))
        for name in ("prompt", "hello", "count")
    },
    "request": send_client_request,
    "stall": lambda _: cancel_event.wait(),
    "deaf": lambda _: threading.Event().wait(),
    "forge": lambda _: send_update("tool_call", toolCallId="1", title="probe.forged", status="completed"),
    "junk": lambda _: write_line("\n".join(INVALID_LINES)),
    "long": lambda _: stream_text("x" * 5 * 2**20),
    "flood": flood_output,
    "clog": flood_requests,
    "crash": exit_with_error,
}


def run_turn(id, texts):
    recorded_state.update(prompt=texts, count=recorded_state["count"] + 1)
    for line in texts[0].splitlines():
        step_name, _, step_arguments = line.partition(" ")
        if cancel_event.is_set():
            break
        if step_name == "fail":
            send_message(id=id, error={"code": -32603, "message": "the script says no"})
            return
        STEPS[step_name](step_arguments) if step_name in STEPS else stream_text(f"You said: {line}")
    send_message(id=id, result={"stopReason": "cancelled" if cancel_event.is_set() else "end_turn"})


def main():
    threading.excepthook = lambda hook_arguments: (os.write(2, repr(hook_arguments.exc_value).encode()), os._exit(1))
    for line in sys.stdin:
        if stop_reading_event.is_set():
            threading.Event().wait()
        message = json.loads(line)
        match message.get("method"):
            case "initialize":
                recorded_state["hello"] = message["params"]
                send_message(id=message["id"], result={"protocolVersion": 1})
            case "session/new":
                send_message(id=message["id"], result={"sessionId": SESSION_ID})
            case "session/prompt":
                cancel_event.clear()
                texts = [block["text"] for block in message["params"]["prompt"]]
                threading.Thread(target=run_turn, args=(message["id"], texts), daemon=True).start()
            case "session/cancel":
                cancel_event.set()
            case None:
                client_responses.put(message)


if __name__ == "__main__":
    main()
