"""Fuzz targets. Each accepts any bytes and raises only if a parser violates an invariant. NUL separates some inputs."""

import contextlib
import functools
import io
import json
import re
import struct
import tempfile
import wave
import zlib
from pathlib import Path

import numpy as np

from lever.auth.policy.argument_rules import check_argument_rules, dump_argument_rules, parse_argument_rules
from lever.auth.policy.glob_matcher import GlobMatcher
from lever.captool import Refused
from lever.common import dotenv, jsonc
from lever.common.errors import ConfigError, Refusal
from lever.common.masking.masker import SecretMasker
from lever.common.text import fold_case
from lever.config import load_config
from lever.net.line_protocol import LineProtocol
from lever.protocol import jsonrpc
from lever.protocol.llm import API_STYLES
from lever.protocol.llm.request_body import check_features, parse_request_body
from lever.protocol.llm.stream_masking import StreamingKeyMasker
from lever.protocol.mcp.request import parse_message, parse_request
from lever.protocol.sse import EventTooLargeError, SseReader
from lever.protocol.tls_client_hello import ClientHelloParser
from lever.sandbox.jail.escape_filter import EscapeSequenceFilter
from lever_tool_github.bundle import measure_pack, read_header
from lever_tool_whisper.audio import read_wav

SECRET = "k3y/s3cr3t"


def read_with_any_chunking(read, data):
    """Return the result of `read` on the chunks of a stream, asserting that it is independent of chunk size."""
    unchunked_result = read([data] if data else [])
    for step in (1, 2, 7):
        assert read([data[offset : offset + step] for offset in range(0, len(data), step)]) == unchunked_result
    return unchunked_result


def split_at_nul(data):
    return data.decode(errors="replace").partition("\0")[::2]


def parse_or_none(expected_errors, parse, *arguments):
    with contextlib.suppress(expected_errors):
        return parse(*arguments)


def check_request(data):
    """The forwarded request, decoded by `json`, equals the checked request and contains no token."""
    body, *lines = data.split(b"\0")
    headers = dict(line.partition(b":")[::2] for line in lines)
    read = parse_or_none(jsonrpc.RpcError, lambda: parse_request(*parse_message(body), headers))
    if read is None:
        return
    sent = json.loads(jsonrpc.remove_line_breaks(jsonrpc.encode_request(1, read.method, read.params)))["params"]
    assert sent == {key: value for key, value in read.values.items() if key != "task"}
    assert not any(key.lower().startswith("lever/") for key in read.meta)
    if read.method == "tools/call":
        assert (sent["name"], sent.get("arguments") or {}) == (read.op, read.arguments)
        folded = {fold_case(key) for key in read.arguments}
        assert len(folded) == len(read.arguments) and "_capability" not in folded


def check_frames(data):
    """A message decodes identically in a batch and after whitespace, and re-encodes as valid JSON."""
    matches = parse_or_none(ValueError, jsonrpc.decode_messages, data)
    assert parse_or_none(ValueError, jsonrpc.decode_messages, b" " + data) == matches
    if frame := parse_or_none(ValueError, jsonrpc.decode_message, data):
        assert jsonrpc.decode_messages(b"[%b]" % data) == matches == [frame]
        line = jsonrpc.remove_line_breaks(jsonrpc.encode_result(1, frame.result or frame.params or frame.error or {}))
        assert json.loads(line.decode(), parse_int=str).keys() == {"jsonrpc", "id", "result"}


def check_sse(data):
    def read(chunks):
        reader = SseReader(max_bytes=64)
        events = parse_or_none(EventTooLargeError, lambda: [event for chunk in chunks for event in reader.feed(chunk)])
        return events and (events, reader.last_id, reader.retry_ms)

    expected, kind, lines = [], b"", []
    for line in re.split(rb"\r\n|\r|\n", data.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        name, value = re.fullmatch(rb"([^:]*):? ?(.*)", line).groups()
        if not line:
            expected += [(kind or b"message", text)] if (text := b"\n".join(lines)) else []
            kind, lines = b"", []
        kind = value if name == b"event" else kind
        lines += [value] if name == b"data" else []
    matches = read_with_any_chunking(read, data)
    assert len(data) > 64 if matches is None else (matches and matches[0]) == expected


class _LineRecorder(LineProtocol):
    max_line_bytes = 256

    def __init__(self, chunks):
        super().__init__()
        self.lines = []
        for chunk in chunks:
            self.data_received(chunk)

    def line_received(self, line):
        self.lines.append(line)

    def line_too_long(self, head, tail):
        self.lines.append((head, tail))


def check_stdio(data):
    expected = [line if len(line) <= 256 else (line[:256], line[-256:]) for line in data.split(b"\n")[:-1]]
    assert read_with_any_chunking(lambda chunks: _LineRecorder(chunks).lines, data) == expected


def check_rules(data):
    """Rules keep their meaning after a round trip through a token, and `under` matches no path outside its
    directory.
    """
    raw_value, arguments = (
        parse_or_none(ValueError, jsonrpc.parse_strict, part.encode()) for part in split_at_nul(data)
    )
    if (where := parse_or_none(ValueError, parse_argument_rules, raw_value)) is None:
        return
    reparsed_rules = parse_argument_rules(json.loads(json.dumps(dump_argument_rules(where))))
    assert reparsed_rules == where
    if isinstance(arguments, dict):
        refusal = check_argument_rules(where, arguments)
        assert check_argument_rules(reparsed_rules, arguments) == refusal
        for name, rule in raw_value.items() if refusal is None else ():
            assert arguments[name] not in (None, [])
            if isinstance(rule, dict) and "under" in rule and isinstance(path := arguments[name], str):
                assert Path(path).is_relative_to(rule["under"]) and ".." not in Path(path).parts


def check_glob(data):
    """The matcher agrees with the definition, written as a recursion."""
    pattern, text = (part[:24] for part in split_at_nul(data))

    @functools.cache
    def matches(offset, rest):
        if offset == len(pattern):
            return not rest
        after = len(pattern) - len(pattern[offset:].lstrip("*"))
        if after == offset:
            return (
                bool(rest)
                and (rest[0] != "/" if pattern[offset] == "?" else rest[0] == pattern[offset])
                and (matches(offset + 1, rest[1:]))
            )
        deep, opens, follows = after - offset > 1, offset == 0 or pattern[offset - 1] == "/", pattern[after : after + 1]
        if deep and opens and follows == "/" and matches(after + 1, rest):
            return True
        min_count = int(not deep and opens and follows in ("", "/"))
        return any(matches(after, rest[n:]) for n in range(min_count, len(rest) + 1) if deep or "/" not in rest[:n])

    assert GlobMatcher(pattern).matches(text) == matches(0, text)


def check_bundle(data):
    file = io.BytesIO(data)
    with contextlib.suppress(Refused):
        header = read_header(file, "b")
        assert header.pack_offset == data.index(b"\n\n") + 2
        assert f"\n{header.commit} refs/heads/b\n".encode() in data[: header.pack_offset]
        assert measure_pack(file, 4096, lambda: None) <= 4096


def check_pack(data):
    """A pack measures as the sum of its blobs. It is refused above the limit, if truncated or with trailing data."""
    blobs = [blob * (1 + 70_000 * blob.startswith(b"big") // len(blob or b".")) for blob in data.split(b"\0")[:8]]
    pack_bytes, size = struct.pack(">4sII", b"PACK", 2, len(blobs)), sum(map(len, blobs))
    for blob in blobs:
        n = len(blob)
        pack_bytes += bytes([0xB0 | n & 15, 128 | n >> 4 & 127, n >> 11]) + zlib.compress(blob, len(data) % 10)
    pack_bytes += bytes(20)
    assert measure_pack(io.BytesIO(pack_bytes), size, lambda: None) == size
    for bad, limit in ((pack_bytes, size - 1), (pack_bytes[:-1], size), (pack_bytes + b".", size)):
        assert parse_or_none(Refused, measure_pack, io.BytesIO(bad), limit, lambda: None) is None


def check_config(data):
    """Every error has a hint, and a config that loads has grants only for what exists."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "lever.yaml")
        path.write_bytes(data)
        try:
            read = load_config(path)
        except ConfigError as error:
            assert error.message and error.hint
            return
        assert list(Path(directory).iterdir()) == [path]
    assert all(agent.directory.is_relative_to(read.workspace) for agent in read.agents.values())
    for grant in read.policy.grants:
        assert grant.tool in {*read.tools, *read.models} and {grant.holder, *grant.to} <= read.agents.keys()


def check_mask(data):
    """The secret is masked in text, in streams and under any JSON escaping, and masked JSON remains valid."""
    masker, secret = SecretMasker(), SECRET.encode()
    masker.add(SECRET)
    data = data.replace(b"$", secret)
    assert secret not in masker.mask_text(data)
    for step in (1, 7):
        stream = StreamingKeyMasker(SECRET)
        passed = b"".join(stream.feed(data[offset : offset + step]) for offset in range(0, len(data), step))
        assert secret not in passed + stream.flush()
    for text in (b'"%b"' % data, json.dumps(data.decode(errors="replace")).encode()):
        if parse_or_none(ValueError, jsonrpc.parse_strict, text) is not None:
            assert SECRET not in json.loads(masker.mask_json(text))


def check_model_body(data):
    """Argument rules receive the forwarded body, and re-encoding the JSON does not change the detected features."""
    for style in API_STYLES:
        body = parse_request_body(style, "/v1/messages", data)
        if isinstance(body, Refusal):
            continue
        sent = json.loads(data)
        assert body.arguments | {"model": None} == sent | {"model": None}
        assert (check_features(body.features, ()) is None) == (not body.features)
        if "Infinity" not in (reencoded := json.dumps(sent, sort_keys=True)):
            assert set(parse_request_body(style, "/v1/messages", reencoded.encode()).features) == set(body.features)


def _generate_edits(old):
    yield old | {"added": "v"}
    for key, value in list(old.items())[:4]:
        yield {other: old[other] for other in old if other != key}
        yield old | {key: "v"}
        if isinstance(value, dict):
            yield from (old | {key: edited} for edited in _generate_edits(value))
        elif isinstance(value, list):
            yield from (old | {key: edited} for edited in (value[1:], value[:-1], [*value[1:], {"a": [2]}]))


def _check_round_trip(file_format, data):
    text = data.decode(errors="replace")
    if isinstance(old := parse_or_none((ValueError, RecursionError), file_format.loads, text), dict):
        assert file_format.rewrite_text(text, old, old) == text or not old
        for new in _generate_edits(old):
            assert file_format.loads(file_format.rewrite_text(text, old, new)) == new


def check_json_with_comments(data):
    _check_round_trip(jsonc, data)


def check_env_file(data):
    _check_round_trip(dotenv, data)


def check_hello(data):
    def read(chunks):
        reader = ClientHelloParser()
        for chunk in chunks:
            if (names := reader.feed(chunk)) is not None:
                assert data.startswith(reader.received)
                return names
        return "more"

    names = read_with_any_chunking(lambda chunks: parse_or_none(ValueError, read, chunks), data)
    assert not isinstance(names, list) or all(
        name == name.encode("latin-1").lower().decode("latin-1") for name in names
    )


def check_terminal(data):
    """The filter is idempotent, and its output has no control string other than a title or a hyperlink."""

    def read(chunks):
        escapes = EscapeSequenceFilter()
        return b"".join(escapes.feed(chunk, is_input_forwarded=False) for chunk in chunks)

    displayed = read_with_any_chunking(read, data)
    assert read([displayed]) == displayed
    assert not re.search(r"[\x80-\x9f\x05]|\x1b([PX^_k]|\](?![0128];)|\[[0-9]*[cnt]|\Z)", displayed.decode())


def check_wav(data):
    """Samples are finite and within the limit, and equal to what the standard library reads."""
    if (samples := parse_or_none(Refused, read_wav, data, 1)) is None:
        return
    assert len(samples) <= 16_000 and np.isfinite(samples).all()
    if data[12:40] == struct.pack("<4sIHHIIHH4s", b"fmt ", 16, 1, 1, 16_000, 32_000, 2, 16, b"data"):
        with wave.open(io.BytesIO(b"RIFF\xff\xff\xff\x7fWAVE" + data[12:])) as file:
            plain = file.readframes(16_000)
        assert not plain or np.array_equal(samples * 2**15, np.frombuffer(plain, "<i2", len(plain) // 2))
