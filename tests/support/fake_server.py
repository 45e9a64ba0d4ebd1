"""An MCP server that misbehaves to order. It needs only the standard library, and starts in a moment.

    fake_server.py JOURNAL [SETTING=VALUE ...]

It appends each start and each message that it gets to JOURNAL, as JSON lines. The settings:

    port      serve HTTP there (/mcp, or /sse with era=sse), and otherwise stdio
    era       handshake, stateless, sse, or both (which keeps to the first handshake that it makes)
    version   of the handshake
    discover  what a handshake server does at `server/discover`: error, ignore, empty, exit, hang or sulk
    start     exit (with code 1), crash (once it is listed), wrapper, or seconds to wait
    after     a file that it waits for at the start
    noise     any of banner, bom, crlf, ids (as strings), echo (logs each answer on stdout), redirect
    pages     two, loop, blank, endless; `ops` is a number of further ops
    fields    JSON that is put into the definition of the first op
    quiet     it announces no changes

Each `op_` method of `Call` is an op.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time

SETTINGS = dict(word.split("=", 1) for word in sys.argv[2:])
ERA, NOISE = SETTINGS.get("era", "handshake"), SETTINGS.get("noise", "")
STATELESS, VERSION_META_KEY = "2026-07-28", "io.modelcontextprotocol/protocolVersion"
KEY = os.environ.get("FAKE_KEY", "")
EOL = b"\r\n" if "crlf" in NOISE else b"\n"
LIST_CHANGED_NOTIFICATION = {"method": "notifications/tools/list_changed"}

sessions, listeners, client_responses, added_ops, modes = {}, [], {}, [], {}


def write_journal_entry(**entry):
    with open(sys.argv[1], "a") as journal:
        journal.write(json.dumps({"pid": os.getpid(), "at": time.time(), **entry}) + "\n")


def encode_message(message):
    if isinstance(message, bytes):
        return message
    return json.dumps({"jsonrpc": "2.0", **message}).encode().replace(b"<bad>", b"\xff\xfe")


def make_text_result(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.02)


def start_thread(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


def broadcast_message(message):
    for send in list(listeners):
        with contextlib.suppress(OSError):
            send(message)


class RpcError(Exception):
    """A JSON-RPC error with its code and message."""


class RequestHandler:
    def __init__(self, message, send, session):
        self.message, self.send, self.session = message, send, session
        self.params = message.get("params", {})
        self.meta = self.params.get("_meta", {})

    def run(self):
        id, method = self.message.get("id"), self.message.get("method")
        if method is None:
            client_responses[id] = self.message
        elif id is not None:
            try:
                if (result := self.compute_result(method)) is not None:
                    self.send_response(
                        result=result | ({"resultType": "complete"} if VERSION_META_KEY in self.meta else {})
                    )
            except RpcError as error:
                self.send_response(error={"code": error.args[0], "message": error.args[1]})

    def send_response(self, **body):
        message = encode_message(body | {"id": str(self.message["id"]) if "ids" in NOISE else self.message["id"]})
        if "echo" in NOISE:
            self.send(b"sending " + message)
        self.send(message)

    def compute_result(self, method):
        advertised = {"capabilities": {"tools": {"listChanged": "quiet" not in SETTINGS}}}
        if "sulk" in modes:
            raise RpcError(-32600, "out of order")
        if method == "server/discover" and ERA in ("stateless", "both"):
            return {"supportedVersions": [STATELESS], **advertised}
        if method == "server/discover":
            return self.inject_failure(SETTINGS.get("discover", "error"))
        if (
            VERSION_META_KEY not in self.meta
            if ERA == "stateless"
            else VERSION_META_KEY in self.meta and "greeted" in self.session
        ):
            raise RpcError(-32022, "unsupported protocol version")
        if method == "initialize":
            if "greeted" in self.session:
                raise RpcError(-32600, "already initialized")
            self.session["greeted"] = True
            info = {"name": "fake", "version": "1"}
            return {"protocolVersion": SETTINGS.get("version", "2025-11-25"), "serverInfo": info, **advertised}
        if method == "subscriptions/listen":
            listeners.append(self.send)
            return self.send({"method": "notifications/subscriptions/acknowledged", "params": {}})
        if method == "tools/list":
            return self.list_tools_page(self.params.get("cursor"))
        if method == "tools/call":
            return getattr(self, f"op_{self.params['name']}", self.op_echo)(**self.params.get("arguments", {}))
        raise RpcError(-32601, "Method not found")

    def inject_failure(self, failure_mode):
        if failure_mode == "error":
            raise RpcError(-32601, "Method not found")
        if failure_mode == "exit":
            os._exit(1)
        modes[failure_mode] = True
        return {} if failure_mode == "empty" else None

    def list_tools_page(self, cursor):
        if SETTINGS.get("start") == "crash":
            threading.Timer(0.05, os._exit, [3]).start()
        names = [name[3:] for name in dir(self) if name.startswith("op_")] + added_ops
        names += [f"extra{n}" for n in range(int(SETTINGS.get("ops", 0)))]
        ops = [{"name": name, "description": f"uses {KEY}", "inputSchema": {"type": "object"}} for name in names]
        ops[0] |= json.loads(SETTINGS.get("fields", "{}"))
        match SETTINGS.get("pages"):
            case None:
                return {"tools": ops}
            case "endless":
                return {"tools": [{"name": f"op{cursor}-{n}"} for n in range(1000)], "nextCursor": f"{cursor}+"}
            case pages if cursor == "second":
                return {"tools": ops[3:], "nextCursor": {"loop": "first", "blank": ""}.get(pages)}
        return {"tools": ops[:3], "nextCursor": "second"}

    def send_progress(self, message):
        params = {"progressToken": self.meta.get("progressToken"), "progress": 1, "message": message}
        self.send({"method": "notifications/progress", "params": params})

    def op_echo(self, say=""):
        return make_text_result(say)

    def op_raw(self, result):
        return result

    def op_big(self, size):
        return make_text_result("x" * size)

    def op_bad_bytes(self):
        return make_text_result("a<bad>z")

    def op_whoami(self):
        return make_text_result(
            {"pid": os.getpid(), "session": self.session.get("id"), "settings": SETTINGS, "env": {**os.environ}}
        )

    def op_slow(self, until, say=""):
        self.send_progress(say)
        wait_for_file(until)
        return make_text_result(say)

    def op_late(self):
        self.send_response(result=make_text_result("done"))
        with contextlib.suppress(OSError):
            self.send_progress("late")

    def op_never(self):
        pass

    def op_exit(self):
        os._exit(7)

    def op_last_words(self):
        self.send(b".", times=50_000)  # exceeds one read, so the response is still in the pipe at exit
        self.send_response(result=make_text_result("done"))
        os._exit(0)

    def op_drop(self):
        self.send(None)

    def op_stderr(self, size):
        print("e" * size, end="", file=sys.stderr, flush=True)
        return make_text_result("done")

    def op_leak(self, fail=False):
        print(f"stderr has {KEY}", file=sys.stderr, flush=True)
        self.send(f"stdout has {KEY}".encode())
        if fail:
            raise RpcError(-32000, f"bad key {KEY}")
        return make_text_result(f"{KEY} sk-merely-looks-like-a-key")

    def op_ask(self, method):
        if VERSION_META_KEY not in self.meta:
            self.send({"id": method, "method": method, "params": {}})
            while method not in client_responses:
                time.sleep(0.005)
            return make_text_result(client_responses.pop(method).get("result", "refused"))
        if "inputResponses" in self.params:
            return make_text_result(self.params["inputResponses"]["q"])
        return self.send_response(result={"resultType": "input_required", "inputRequests": {"q": {"method": method}}})

    def op_add(self, names):
        added_ops.extend(names)
        broadcast_message(LIST_CHANGED_NOTIFICATION)
        return make_text_result("added")

    def op_flood(self, kind, until):
        log = {"method": "notifications/message", "params": {"level": "info", "data": "flood"}}
        self.send_progress("flooding")
        while not os.path.exists(until):
            self.send({"junk": b"y", "log": log, "changed": LIST_CHANGED_NOTIFICATION}[kind], times=5000)
        return make_text_result("done")

    def op_mode(self, mode, value=True):
        """Set a failure mode. hang: stop reading. close: close stdin. sick: respond 500 until the file `value`
        exists.
        """
        modes[mode] = value
        return make_text_result("set")

    def op_forget(self):
        sessions.clear()
        return make_text_result("forgotten")


def serve_stdio():
    lock, session, stdout = threading.Lock(), {}, sys.stdout.buffer

    def send(message, times=1):
        with lock:
            stdout.write((encode_message(message) + EOL) * times)
            stdout.flush()

    listeners.extend([send] if ERA == "handshake" else [])
    stdout.write(b"\xef\xbb\xbf" if "bom" in NOISE else b"")
    if "banner" in NOISE:
        send(b'Fake server 1.0 \xff\n\n  \n{"level": "info"}\n[1, 2]\n42')
    for line in sys.stdin.buffer:
        call = RequestHandler(json.loads(line), send, session)
        write_journal_entry(**call.message)
        if call.params.get("name") in ("slow", "ask", "flood"):
            start_thread(call.run)
        else:
            call.run()
        if "close" in modes:
            os.close(0)
            write_journal_entry(method="closed")
        if modes.keys() & {"hang", "close"}:
            threading.Event().wait()
    os._exit(0)


class HttpExchange:
    """One HTTP request, on a connection of its own."""

    def __init__(self, connection):
        self.connection, self.lock, self.streaming = connection, threading.Lock(), False

    def run(self):
        with self.connection, self.connection.makefile("rb") as reader, contextlib.suppress(OSError):
            if not (request_line := reader.readline().decode().split()):
                return
            lines = (line.decode().partition(":") for line in iter(lambda: reader.readline().strip(), b""))
            self.headers = {name.lower(): value.strip() for name, _, value in lines}
            self.message = json.loads(reader.read(int(self.headers.get("content-length", 0))) or "{}")
            self.route(*request_line[:2])
            if self.streaming and not reader.read():
                write_journal_entry(method="hung up", id=self.message.get("id"))

    def route(self, http_method, path):
        if "redirect" in NOISE and path == "/mcp":
            return self.respond(307, location=SETTINGS.get("location", "/mcp/"))
        write_journal_entry(**self.message or {"method": http_method}, authorization=self.headers.get("authorization"))
        if "hang" in modes:
            threading.Event().wait()
        if "sick" in modes and not os.path.exists(modes["sick"]):
            return self.respond(500, f"database is down, key {KEY}".encode())
        if ERA == "sse":
            return self.serve_legacy_sse(http_method, path)
        id, session = self.headers.get("mcp-session-id"), {}
        if ERA == "handshake" and self.message.get("method") == "initialize":
            id = os.urandom(8).hex()
            session = sessions[id] = {"id": id}
        elif ERA == "handshake" and self.message.get("method") != "server/discover":
            session = sessions.get(id)
            if session is None:
                error = encode_message({"id": None, "error": {"code": -32000, "message": "No valid session ID"}})
                return self.respond(404 if id else 400, error)
        self.session_header = {"mcp-session-id": session["id"]} if session else {}
        if http_method == "GET" and session:
            listeners.append(self.send)
            return self.send(b"")
        if http_method != "POST":
            return self.respond(405)
        return self.serve(RequestHandler(self.message, self.send, session))

    def serve(self, call):
        if "id" not in self.message or "method" not in self.message:
            self.respond(202)
            call.run()
        elif call.params.get("name") == "slow":
            self.open_stream()
            start_thread(call.run)
        else:
            call.run()
            self.streaming = self.streaming or True  # keeps a request with no response open

    def serve_legacy_sse(self, http_method, path):
        self.session_header = {}
        if http_method == "GET":
            id = os.urandom(8).hex()
            sessions[id] = {"id": id, "send": self.send}
            listeners.append(self.send)
            self.open_stream()
            self.connection.sendall(b"event: endpoint%bdata: /messages?%b%b" % (EOL, id.encode(), EOL * 2))
        elif session := sessions.get(path.partition("?")[2]):
            self.respond(202)
            RequestHandler(self.message, session["send"], session).run()
        else:
            self.respond(404 if "?" in path else 405)

    def build_response_head(self, status, **headers):
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 {status} Fake\r\nconnection: close\r\n{lines}\r\n".encode()

    def respond(self, status, body=b"", **headers):
        headers |= {"content-type": "application/json", "content-length": len(body)}
        self.connection.sendall(self.build_response_head(status, **headers) + body)

    def open_stream(self):
        self.streaming = "open"
        head = self.build_response_head(200, **{"content-type": "text/event-stream"}, **self.session_header)
        self.connection.sendall(head + b": hello%bdata:%b" % (EOL * 2, EOL * 2))

    def send(self, message, times=1):
        with self.lock, contextlib.suppress(OSError):
            if message is None:
                self.connection.shutdown(socket.SHUT_RDWR)
                return
            data = encode_message(message)
            if self.streaming != "open" and b'"code": -32022' in data:
                self.respond(400, data)
                return
            if self.streaming != "open":
                self.open_stream()
            self.connection.sendall((b"data: " + data + EOL * 2) * times)
            if self.message and data.startswith((b'{"jsonrpc": "2.0", "result"', b'{"jsonrpc": "2.0", "error"')):
                self.connection.shutdown(socket.SHUT_WR)


def main():
    write_journal_entry(method="start")
    start = SETTINGS.get("start", "0")
    if start == "exit":
        sys.exit(f"no licence for {KEY}")
    if start == "wrapper" and os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        write_journal_entry(method="grandchild")
        threading.Event().wait()
    time.sleep(float(start) if start[0].isdigit() else 0)
    wait_for_file(SETTINGS.get("after", "/"))
    if "port" not in SETTINGS:
        serve_stdio()
    listener = socket.create_server(("127.0.0.1", int(SETTINGS["port"])), backlog=256)
    write_journal_entry(method="listening")
    while True:
        start_thread(HttpExchange(listener.accept()[0]).run)


if __name__ == "__main__":
    main()
