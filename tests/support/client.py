"""Plain HTTP clients that can send anything, to the broker or to a gateway."""

import http.client
import json
import select
from functools import cached_property
from urllib.parse import urlsplit

STATELESS = "2026-07-28"
HANDSHAKE = "2025-11-25"
ERAS = (STATELESS, HANDSHAKE)
CLIENT_INFO = {"name": "tests", "version": "1"}
JSON_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


def build_mcp_request(method, params=None, *, era=STATELESS, id=1):
    """Return the body and headers that a conforming client of `era` sends."""
    params = dict(params or {})
    headers = {"MCP-Protocol-Version": era}
    if era == STATELESS:
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": era,
            "io.modelcontextprotocol/clientInfo": CLIENT_INFO,
            "io.modelcontextprotocol/clientCapabilities": {},
        } | params.get("_meta", {})
        headers["Mcp-Method"] = method
        if name := params.get("name", params.get("uri")):
            headers["Mcp-Name"] = name
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}, headers


class Reply:
    """An HTTP response. The body is read lazily, so a stream can be consumed with `events()`."""

    def __init__(self, response, connection):
        self.status = response.status
        self.headers = response.headers
        self.is_stream = response.headers.get_content_type() == "text/event-stream"
        self._response = response
        self._connection = connection

    def __repr__(self):
        return f"<Reply {self.status} {vars(self).get('body', b'(unread)')[:400]!r}>"

    @cached_property
    def body(self):
        return self._response.read()

    def events(self):
        """Yield each JSON message of an event stream, as it arrives if the request had `stream=True`."""
        data = []
        for line in self.body.splitlines() if "body" in vars(self) else self._response:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif not line.strip():
                if text := b"".join(data).strip():
                    yield json.loads(text)
                data = []

    def close_connection(self):
        self._response.close()
        self._connection.close()

    @cached_property
    def json(self):
        """The JSON body, or the last message of a stream."""
        return list(self.events())[-1] if self.is_stream else json.loads(self.body)

    @property
    def result(self):
        assert "result" in self.json, self
        return self.json["result"]

    @property
    def text(self):
        return self.result["content"][0]["text"]

    @property
    def ok(self):
        return self.status < 300 and "error" not in self.json and not self.json.get("result", {}).get("isError")

    @property
    def refusal(self):
        """The refusal object from a tool result, a JSON-RPC error or a plain HTTP response; None on success."""
        if self.ok:
            return None
        if "result" in self.json:
            return json.loads(self.text)
        return self.json["error"].get("data") if "jsonrpc" in self.json else self.json

    @property
    def reason(self):
        return self.refusal and self.refusal["reason"]


class Client:
    """One keep-alive connection to `url`, reopened only if the server has closed it. Not thread-safe."""

    def __init__(self, url, tls=None):
        self.url = url
        self.tls = tls
        self._url_parts = urlsplit(url)
        self._connection = self._connect()
        self._streams = []
        self._sessions = {}

    def request(self, method, path, body=None, headers=None, *, stream=False):
        """Send bytes as they are, and anything else as JSON. A header set to None is left out.

        With `stream`, the request gets a connection of its own and returns as soon as the headers arrive.
        """
        connection = self._connect() if stream else self._connection
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:
            connection.close()
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        headers = {name: value for name, value in (JSON_HEADERS | (headers or {})).items() if value is not None}
        try:
            connection.request(method, self._url_parts.path.rstrip("/") + path, body, headers)
            reply = Reply(connection.getresponse(), connection)
            if stream:
                self._streams.append(reply)
            else:
                _ = reply.body
        except BaseException:
            connection.close()
            raise
        return reply

    def post(self, path, body, headers=None, **options):
        return self.request("POST", path, body, headers, **options)

    def open_session(self, tool, era=HANDSHAKE):
        """Perform the MCP handshake with `tool` once, and return the headers that later requests need."""
        if (tool, era) not in self._sessions:
            initialize_params = {"protocolVersion": era, "capabilities": {}, "clientInfo": CLIENT_INFO}
            reply = self.post(_get_mcp_path(tool), build_mcp_request("initialize", initialize_params, era=era)[0])
            assert reply.ok, reply
            headers = {"MCP-Protocol-Version": era, "Mcp-Session-Id": reply.headers["Mcp-Session-Id"]}
            self.post(_get_mcp_path(tool), {"jsonrpc": "2.0", "method": "notifications/initialized"}, headers)
            self._sessions[tool, era] = headers
        return self._sessions[tool, era]

    def rpc(self, tool, method, params=None, *, token=None, era=STATELESS, id=1, headers=None, stream=False):
        """Send one MCP request. `tool=None` selects a gateway's aggregate endpoint."""
        body, default_headers = build_mcp_request(method, params, era=era, id=id)
        if era != STATELESS:
            default_headers |= self.open_session(tool, era)
        return self.post(
            _get_mcp_path(tool), body, default_headers | {"Lever-Capability": token} | (headers or {}), stream=stream
        )

    def call(self, tool, op, arguments=None, *, meta=None, **options):
        params = {"name": op, "arguments": arguments or {}} | ({"_meta": meta} if meta else {})
        return self.rpc(tool, "tools/call", params, **options)

    def ops(self, tool, **options):
        return sorted(op["name"] for op in self.rpc(tool, "tools/list", **options).result["tools"])

    def close(self):
        for reply in self._streams:
            reply.close_connection()
        self._connection.close()

    def _connect(self):
        if self.tls:
            return http.client.HTTPSConnection(
                self._url_parts.hostname, self._url_parts.port, timeout=30, context=self.tls
            )
        return http.client.HTTPConnection(self._url_parts.hostname, self._url_parts.port, timeout=30)


class Agent(Client):
    """An enrolled agent with a direct mTLS connection to the broker.

    `call` sends a token only if one is passed; `call_with_token` obtains one first.
    """

    def __init__(self, name, url, tls, directory):
        super().__init__(url, tls)
        self.name = name
        self.ca, self.cert, self.key = (directory / f"{part}.pem" for part in ("ca", "cert", "key"))

    def request_tokens(self, tool, op, **restrictions):
        return self.post("/tokens", {"tool": tool, "op": op, **restrictions})

    def obtain_token(self, tool, op, **restrictions):
        reply = self.request_tokens(tool, op, **restrictions)
        assert reply.ok, reply
        return reply.json["tokens"][0]["token"]

    def delegate(self, tool, op, to, **restrictions):
        return self.post("/delegate", {"tool": tool, "op": op, "to": to, **restrictions})

    def call_with_token(self, tool, op, arguments=None, **options):
        """Obtain a token and call with it."""
        return self.call(tool, op, arguments, token=self.obtain_token(tool, op), **options)


def _get_mcp_path(tool):
    return f"/mcp/{tool}/" if tool else "/mcp"
