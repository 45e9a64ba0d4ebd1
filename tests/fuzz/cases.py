"""For each target, a few seeds, and every input that has made it fail."""

import ssl
import struct
import zlib
from contextlib import suppress
from pathlib import Path


def _build_client_hello():
    sent = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, server_hostname="A.test").do_handshake()
    return sent.read()


def _build_wav(kind, channels, rate, width):
    form = struct.pack("<HHIIHH", kind, channels, rate, rate * width * channels, width * channels, width * 8)
    return b"RIFF\x3c\0\0\0WAVEfmt \x10\0\0\0%bdata\x18\0\0\0%b" % (form, bytes(range(232, 256)))


_CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read",%b}}'
_PACK = b"PACK\0\0\0\2\0\0\0\2\x32%b\x64\x0b%b" % (zlib.compress(b"hi"), zlib.compress(b"\2\2\x90\2")) + bytes(20)
_CONFIG = b"""name: a
broker:
  address: a.test
  service_hosts: {}
  models: [{name: m, style: openai, url: "https://a.test/v1", key: {file: k}}]
  tools:
  - &t {name: t, url: "http://a.test:1/m", headers: {A: {secret: s}}, timeout: 1s}
  - {name: u, command: [cat, workspace/a], env: {A: b}, egress: [a.test]}
workers:
- {name: w, dir: ./d, obtain: [{tool: t, op: "*", limit: 1/day, where: {a: {min: 1}, b: {glob: a*}}}]}
"""

CASES = {
    "request": [
        _CALL % rb'"arguments":{"a":[1.5,"\u0062"],"_capability":"t"},"task":{}' + b"\0mcp-name:read",
        _CALL % b'"_meta":{"lever/a":1,"progressToken":2}' + b"\0mcp-name:=?base64?cmVhZA==?=\0mcp-method:tools/call",
    ],
    "frames": [
        b'{"id":1,"result":{"a":[1e3,"\\n"]}}',
        b'[{"method":"m","params":{}},{"id":"a","error":{"code":1}}]',
        b'{"id":1,"result":{"a":"\\ud83d"}}',
    ],
    "sse": [b"\xef\xbb\xbfevent: e\r\nid: 1\rdata: a\ndata\nretry: 5\n\n:c\ndata:b\r\r"],
    "stdio": [b"a\r\n\n%b\n%b\nrest" % (b"b" * 256, b"cde" * 90)],
    "rules": [
        b'{"a":{"under":"/s/d"},"b":{"glob":"x/**"}}\0{"a":"/s/./d/%2e","b":["x/y"]}',
        b'{"a":{"min":1,"max":2.5},"b":[1,true,"x"],"c":{"host":["a.b:80"]}}\0{"a":2,"b":1,"c":"http://a.b/"}',
    ],
    "glob": [b"a/**/*/b?*\0a/x/y/bc", b"**/**/a**\0a/b"],
    "bundle": [b"# v3 git bundle\n@object-format=sha1\n-%b c\n%b refs/heads/b\n\n%b" % (b"1" * 40, b"a" * 40, _PACK)],
    "pack": [b"one\0\0big"],
    "config": [(Path(__file__).parents[2] / "lever.yaml.example").read_bytes(), _CONFIG],
    "mask": [rb"a$$\n\u006b3y\/s3cr3t", rb"\\$ k3y\\/s3cr3t \ud83d\ude00"],
    "model_body": [
        b'{"model":"m","tools":[{"type":"web_search"},{"type":"function","name":"f"},{"googleSearch":{}}]}',
        b'{"models":["a",{"model":"b"}],"prompt":{"variables":{"a":{"file_id":"f"}}},"content":[{"type":1,"url":"u"}]}',
    ],
    "json_with_comments": [
        b'// c\n{\n  "a": [1, 2,], /* d */\n  "b": {"c": "//"} // e\n  ,\r\n}',
        b'{"a":{},"b":[]}',
        b'{"a":0// c\r}',
        b"\f//",
    ],
    "env_file": [b"# c\nexport A=1 # d\r\nB='x\ny'\nC: \"z\"\nD=", b'A="x"y'],
    "hello": [_build_client_hello(), b"GET / HTTP/1.1\r\n"],
    "terminal": ["é\x1b[1;2m\x1b]52;c;YQ==\x07\x1b]0;t\x1b\\\x1bP$q\x1b\\\x9b\x1b[?25l\x1b[6n\x1b(B".encode()],
    "wav": [_build_wav(1, 1, 16_000, 2), _build_wav(3, 2, 16_000, 4), _build_wav(1, 2, 8_000, 3)],
}
