"""JSON-RPC 2.0 messages.

A message is opened one level below `params` or `result`. The values there stay the bytes they came in, so numbers,
order and unknown fields pass through unchanged, and a large value is never rebuilt.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jiter
import msgspec
from msgspec import Raw

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

T = TypeVar("T")
Fields = dict[str, Raw]
Id = Raw | int | str | None


class Frame(msgspec.Struct, gc=False):
    """A request (`id` and `method`), a notification (`method`) or a response (`result` or `error`)."""

    id: Raw = Raw()
    method: str | None = None
    params: Fields | None = None
    result: Fields | None = None
    error: Fields | None = None


class ToolRefusalFrame(Frame):
    """A response that lever's own code made a refusal: the captool SDK or a service host. No parser creates one."""


class RpcError(Exception):
    """A JSON-RPC error of lever's own making."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.data = data

    def to_json(self) -> dict[str, object]:
        body: dict[str, object] = {"code": self.code, "message": self.message}
        return body if self.data is None else body | {"data": self.data}


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode
read_items = msgspec.json.Decoder(list[Raw]).decode
_read_frame = msgspec.json.Decoder(Frame).decode
_read_fields = msgspec.json.Decoder(Fields).decode
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


def read_frame(data: bytes) -> Frame:
    """Open one message, or raise ValueError."""
    return _read_mended(_read_frame, data)


def _read_mended(read: Callable[[bytes], T], data: bytes) -> T:
    if not data.isascii():
        # The decoder does not check the values that it leaves as bytes, and one bad byte would fail the next reader.
        try:
            data.decode()
        except UnicodeDecodeError:
            data = data.decode(errors="replace").encode()
    try:
        try:
            return read(data)
        except msgspec.DecodeError:
            # JavaScript writes half of a surrogate pair when it cuts a string inside one; the decoder takes none.
            return read(_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data))
    except (msgspec.DecodeError, RecursionError) as fault:
        raise ValueError(str(fault)) from None


def read_frames(data: bytes) -> list[Frame]:
    """Open one message or, as MCP 2025-03-26 lets a server send, a batch of them. Or ValueError."""
    if not data.lstrip().startswith(b"["):
        return [read_frame(data)]
    return [read_frame(bytes(item)) for item in _read_mended(read_items, data)]


def strict(data: bytes) -> Any:
    """Parse JSON that has one reading only: valid UTF-8, no repeated key, no NaN, at most 200 deep. Or ValueError."""
    return jiter.from_json(data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")


def raw(item: object) -> Raw:
    return Raw(encode(item))


def fields(encoded: Raw | None) -> Fields:
    """Open one more level of an object. Anything that is not an object has no fields."""
    try:
        return _read_fields(encoded) if encoded else {}
    except (ValueError, RecursionError):
        return {}


def value(encoded: Raw | None) -> Any:
    """Decode a value; None if it is missing or can't be decoded."""
    try:
        return decode(encoded) if encoded else None
    except (ValueError, RecursionError):
        return None


def field(source: Mapping[str, Raw] | None, key: str) -> Any:
    return value(source.get(key)) if source else None


def request(id: Id, method: str, params: Mapping[str, object]) -> bytes:
    return encode({"jsonrpc": "2.0", "id": id, "method": method, "params": params})


def notification(method: str, params: Mapping[str, object] | None = None) -> bytes:
    message: dict[str, object] = {"jsonrpc": "2.0", "method": method}
    return encode(message if params is None else message | {"params": params})


def result(id: Id, result: Mapping[str, object]) -> bytes:
    return encode({"jsonrpc": "2.0", "id": id, "result": result})


def error(id: Id, error: RpcError | Mapping[str, object]) -> bytes:
    body = error.to_json() if isinstance(error, RpcError) else error
    return encode({"jsonrpc": "2.0", "id": id or None if isinstance(id, Raw) else id, "error": body})


def one_line(message: bytes) -> bytes:
    """In valid JSON a line break can only be white space, so a space may take its place."""
    return message.replace(b"\n", b" ").replace(b"\r", b" ") if b"\n" in message or b"\r" in message else message
