"""An MCP server over stdio whose ops use files and sockets, and return the exception's text as their error."""

import json
import os
import socket
import sqlite3
import sys
import urllib.request
from contextlib import closing
from pathlib import Path


def read_file(path):
    return Path(path).read_text()


def write_file(path):
    return Path(path).write_text("written")


def list_directory(path):
    return " ".join(sorted(os.listdir(path)))


def insert_row():
    """Leave the row in the write-ahead log of the database in argv, as a running server does."""
    connections.append(sqlite3.connect(sys.argv[-1].removeprefix("sqlite:///"), isolation_level=None))
    connections[-1].executescript("PRAGMA journal_mode=WAL; CREATE TABLE IF NOT EXISTS t(a); INSERT INTO t VALUES (1)")


def replace_file():
    """Write the file in argv through a temporary file and a rename."""
    Path(f"{sys.argv[-1]}.new").write_text("replaced")
    os.replace(f"{sys.argv[-1]}.new", sys.argv[-1])


def write_output():
    """Create the directory in argv, and a file in it."""
    os.makedirs(sys.argv[-1], exist_ok=True)
    write_file(f"{sys.argv[-1]}/output")


def fetch_url(url):
    with closing(urllib.request.urlopen(url, timeout=20)) as response:
        return response.read().decode()


def connect_socket(address):
    host, port = address.split(":")
    socket.create_connection((host, int(port)), 20).close()


def raise_error(text, path=None):
    raise RuntimeError(text)


connections = []
OPS = (
    read_file,
    write_file,
    list_directory,
    insert_row,
    replace_file,
    write_output,
    fetch_url,
    connect_socket,
    raise_error,
)


def handle_request(method, params):
    if method == "initialize":
        info = {"name": "files", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        common = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": "--read-only-ops" in sys.argv}}
        return {"result": {"tools": [{"name": op.__name__, **common} for op in OPS]}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "unknown method"}}
    try:
        text = str(globals()[params["name"]](**params["arguments"]))
    except Exception as error:
        if "--protocol-errors" in sys.argv:
            return {"error": {"code": -32603, "message": str(error)}}
        return {"result": {"isError": True, "content": [{"type": "text", "text": str(error)}]}}
    return {"result": {"isError": False, "content": [{"type": "text", "text": text}]}}


for message in map(json.loads, sys.stdin):
    if "id" in message:
        response = handle_request(message["method"], message.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **response}), flush=True)
