"""A blocking client for the admin socket.

It trusts the listener, because the socket is in the owner's private state directory. It implements the minimal HTTP
itself, because importing an HTTP library would take longer than all of `lever status`.
"""

import json
import pwd
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from lever.common.errors import LeverError
from lever.common.files import shorten_socket_path
from lever.common.limits.cli import ADMIN_TIMEOUT_SECONDS, MAX_ADMIN_RESPONSE_BYTES
from lever.common.limits.net import MAX_HEADER_BYTES
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.method import AdminMethod, Caller, RequestT, ResponseT

AdminResponse = dict[str, Any]

_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")
_RESTART_HINT = "See `lever logs`. To restart it, run `lever down`, then `lever up`."


class BrokerNotRunningError(LeverError):
    """Nothing listens on the admin socket, so the request was not sent."""

    def __init__(self) -> None:
        super().__init__("the broker is not running", "Start it with `lever up`.")


def build_cli_caller(user_id: int) -> Caller:
    try:
        return Caller("cli", pwd.getpwuid(user_id).pw_name)
    except KeyError:
        return Caller("cli", str(user_id))


def call_method(
    path: Path,
    method: AdminMethod[RequestT, ResponseT],
    request: RequestT,
    timeout_seconds: float = ADMIN_TIMEOUT_SECONDS,
) -> ResponseT:
    """Call a declared method on the broker at the socket `path`."""
    return cast(ResponseT, send_request(path, method.route, vars(request), timeout_seconds))


def send_request(
    path: Path, route: str, body: Mapping[str, object] | None = None, timeout_seconds: float = ADMIN_TIMEOUT_SECONDS
) -> AdminResponse:
    """Send one request to the broker at the socket `path`. Raise an error that it reports as an `AdminError`."""
    payload = json.dumps(body or {}).encode()
    head = f"POST /{route} HTTP/1.1\r\nHost: lever\r\nContent-Length: {len(payload)}\r\n\r\n".encode()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_seconds)
        _connect(connection, path)
        try:
            connection.sendall(head + payload)
            status, response = _read_response(connection)
        except TimeoutError:
            message = f"the broker did not answer within {timeout_seconds:.0f} s, and may still carry out `{route}`"
            raise LeverError(message, f"`lever audit` shows whether it did. {_RESTART_HINT}") from None
        except (OSError, ValueError) as error:
            raise LeverError(f"the broker gave no usable answer to `{route}`: {error}", _RESTART_HINT) from None
    if status != 200:
        raise AdminError(
            response.get("code", "failed"),
            response.get("cause", f"the broker answered HTTP {status}"),
            response.get("fix", _RESTART_HINT),
        )
    return response


def _connect(connection: socket.socket, path: Path) -> None:
    try:
        with shorten_socket_path(path) as address:
            connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        raise BrokerNotRunningError from None
    except PermissionError:
        raise LeverError(f"you may not open {path}", "Run lever as the user who owns this instance.") from None
    except OSError as error:
        raise LeverError(f"cannot reach the broker at {path}: {error}", _RESTART_HINT) from None


def _read_response(connection: socket.socket) -> tuple[int, AdminResponse]:
    with connection.makefile("rb") as stream:
        status = _STATUS_LINE.match(stream.readline(MAX_HEADER_BYTES))
        if status is None:
            raise ValueError("it closed the connection")
        length = 0
        while line := stream.readline(MAX_HEADER_BYTES).strip():
            name, _, value = line.partition(b":")
            if name.lower() == b"content-length":
                length = int(value)
        if length > MAX_ADMIN_RESPONSE_BYTES:
            raise ValueError(f"its length ({length}) exceeds {MAX_ADMIN_RESPONSE_BYTES} bytes")
        return int(status[1]), json.loads(stream.read(length) or b"{}")
