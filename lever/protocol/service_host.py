"""The protocol between a broker and a service host: JSON-RPC, one message per line, for one tool and one agent.

It carries the `UpstreamClient` interface, so eras are translated once, next to the server. A client's request is
sent as a stateless request with a `RemoteCallContext` in its `_meta`. Tokens are never sent.
"""

from typing import Any, TypeVar

import msgspec

from lever.protocol import jsonrpc
from lever.protocol.jsonrpc import RawFields, RpcError

T = TypeVar("T")

VERSION = 1

# From the broker.
HELLO = "lever/hello"  # the first request: `HelloRequest`; returns `HelloResponse` once the tool runs
SUBSCRIBE = "lever/follow"  # `SubscribeRequest`; returns the error for each rejected resource
ROOTS_CHANGED = "lever/roots_changed"
CONTEXT_META_KEY = "lever/context"  # a key of `_meta`
# From the service host.
NOTIFY = "lever/notify"  # `RelayedMessage`
INPUT_REQUEST = "lever/ask"  # `RelayedMessage`; returns the client's response
FAILED = "lever/failed"  # sent instead of a response. A server cannot forge it, as it could an error
REFUSED = "lever/refused"  # a key of a result that is a refusal. The service host removes it from a server's results
# From either.
HEARTBEAT = "lever/beat"  # from the service host, its `trouble` field has the tool's health error, if any
BYE = "lever/bye"  # from the broker: the process is no longer needed; from the service host: has a `cause`

NO_CLIENT_ERROR_CODE = -32090  # the response to `INPUT_REQUEST` when no client can receive it


class HelloRequest(msgspec.Struct, frozen=True):
    version: int
    tool: str
    agent: str  # empty if the broker shares one link among its agents


class HelloResponse(msgspec.Struct, frozen=True):
    info: Any
    capabilities: dict[str, Any]
    instructions: str | None
    stateless: bool
    may_request_input: bool = msgspec.field(name="asks")


class RemoteCallContext(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Call metadata that the broker knows and the request does not contain."""

    call: int
    agent: str
    stateless: bool  # the client's era
    log_level: str | None
    has_explicit_log_level: bool = msgspec.field(name="wants_level")


class SubscribeRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    uris: dict[str, bool]


class RelayedMessage(msgspec.Struct, frozen=True):
    """A server's notification or request, and the id of its call, if any."""

    call: int | None
    method: str
    params: RawFields | None


def decode_message(encoded: object, message_type: type[T]) -> T:
    """Decode `encoded` as `message_type`, or raise RpcError."""
    try:
        return msgspec.json.decode(jsonrpc.encode(encoded), type=message_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RpcError(
            jsonrpc.INVALID_PARAMS, f"Invalid {message_type.__name__} in the service host protocol: {error}"
        ) from None


def to_params(message: msgspec.Struct) -> dict[str, Any]:
    """Return the fields of `message` under their encoded names, which can differ from the attribute names."""
    return dict(zip(message.__struct_encode_fields__, msgspec.structs.astuple(message), strict=True))
