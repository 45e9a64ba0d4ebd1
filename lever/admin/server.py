"""Serves admin methods as `POST /<route>` on a Unix socket.

Any process that can open the socket, in the 0700 state directory, has the role `cli`. The console lowers its own role
with a header.
"""

import asyncio
import os
import socket
import struct
import sys
from typing import Any

from lever.admin.dispatcher import AdminDispatcher
from lever.net.admin_client import build_cli_caller
from lever.net.http_server import HttpExchange, HttpServer, PeerInfo
from lever.protocol import jsonrpc
from lever.protocol.admin.errors import AdminError
from lever.protocol.admin.method import CONSOLE_ROLE_HEADER, Caller

_ROLE_HEADER = CONSOLE_ROLE_HEADER.lower().encode()
_CONSOLE_CALLERS = {b"owner": Caller("owner"), b"viewer": Caller("viewer")}
_UCRED = struct.Struct("iII")  # pid, uid, gid


def create_admin_server(dispatcher: AdminDispatcher) -> HttpServer:
    async def handle_request(exchange: HttpExchange) -> None:
        try:
            response = await dispatcher.dispatch(exchange.path[1:], parse_request_body(exchange), _get_caller(exchange))
        except AdminError as error:
            exchange.respond(error.http_status, jsonrpc.encode(error.to_json()))
        else:
            exchange.respond(200, jsonrpc.encode(response))

    return HttpServer(handle_request, _identify_peer)


def parse_request_body(exchange: HttpExchange) -> dict[str, Any]:
    if exchange.method != "POST":
        raise AdminError("invalid_request", f"the admin API accepts only POST, not {exchange.method}")
    try:
        body = jsonrpc.parse_strict(exchange.body or b"{}")
    except ValueError as error:
        raise AdminError("invalid_request", f"the request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise AdminError("invalid_request", "the request is not a JSON object")
    return body


def _identify_peer(transport: asyncio.Transport) -> PeerInfo:
    user_id = os.getuid()  # without SO_PEERCRED, the socket's mode admits only this user and root
    if sys.platform == "linux":
        credentials = transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
        _, user_id, _ = _UCRED.unpack(credentials)
    return PeerInfo(identity=build_cli_caller(user_id))


def _get_caller(exchange: HttpExchange) -> Caller:
    role = exchange.headers.get(_ROLE_HEADER)
    caller = exchange.identity if role is None else _CONSOLE_CALLERS.get(role)
    if caller is None:
        raise AdminError("forbidden", f"the header {CONSOLE_ROLE_HEADER} is neither `owner` nor `viewer`")
    return caller
